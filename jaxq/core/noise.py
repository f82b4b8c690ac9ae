"""Noise for stochastic rounding, uniform in [0, 1): from a caller's key, or from a hash of the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.devices import may_be_split, varying_axes
from jaxq.core.granularity import Shape, block_count
from jaxq.core.sizes import is_symbolic

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its multiples spread consecutive numbers over all 32 bits.
_SAMPLE_SIZE = 2**14


def as_key(key: Any) -> Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and len(key.shape) == 1):
        found = type(key).__name__ if dtype is None else f"{dtype}{list(key.shape)}"
        raise TypeError(f"key must be one key from jax.random, got {found}. Write key=jax.random.key(0).")
    return key


def _device_index(x: Array) -> Array:
    """Tells apart the devices that hold different parts of `x`. Those that hold copies must round them alike."""
    axes = tuple(sorted(varying_axes(x), key=str))
    return jnp.uint32(lax.axis_index(axes) if axes else 0)


def noise_from_key(key: Array, x: Array) -> Array:
    key = jax.random.fold_in(key, _device_index(x)) if varying_axes(x) else key
    sharding = jax.typeof(x).sharding
    return jax.random.uniform(key, x.shape, jnp.float32, out_sharding=sharding if sharding.mesh.explicit_axes else None)


def mixed(bits: Array) -> Array:
    """MurmurHash3's finalizer, in which every bit of the input flips half of the bits of the result."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def checksum(tree: Any) -> Array:
    """A hash of an even sample of each array. It adds integers, so the order of a device's sums does not matter."""
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        if leaf.ndim and not is_symbolic(*leaf.shape) and leaf.size > _SAMPLE_SIZE and not may_be_split(leaf):
            # Whole rows miss no channel. An odd step does not meet the same position in every sequence.
            rows = leaf.reshape(-1, leaf.shape[-1])
            leaf = rows[:: block_count(leaf.size, _SAMPLE_SIZE) | 1]
        bits = lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
        total = mixed(total + mixed(bits.astype(jnp.uint32)).sum(dtype=jnp.uint32) + _GOLDEN_RATIO)
    return total


def noise_from_seed(seed: Array, x: Array) -> Array:
    """A hash of the seed, the device and each value's position. It is many times cheaper than `jax.random`."""
    bits = mixed(_positions(x.shape) * _GOLDEN_RATIO + mixed(seed + _device_index(x)))
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _positions(shape: Shape) -> Array:
    """Numbers the values in order. Unlike a reshaped `arange`, this can be sharded along any axis."""
    positions = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        positions = positions * jnp.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return positions

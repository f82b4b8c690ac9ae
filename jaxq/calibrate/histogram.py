"""A histogram with fixed bins, 32 to the octave, read straight from a float's bits.

Bins never move, so the order of batches does not matter and an outlier costs the other values no resolution.
Magnitudes under 2**-32 count as zero, and those over 2**32 share the last bin.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxq.core.granularity import Blocks, Shape, spread

_SHIFT = 23 - 5  # Shifting by this keeps the exponent and five bits of the mantissa.
_FIRST = int(np.float32(2.0**-32).view(np.int32)) >> _SHIFT
_PER_SIGN = 64 * 32
BINS = 2 * _PER_SIGN


def tally(x: Array, kept: Array, counts: Shape, blocks: Blocks) -> Array:
    """Count, for each scale, how many kept values fall in each bin. Bins run from the lowest to the highest."""
    magnitude = jnp.clip((lax.bitcast_convert_type(abs(x), jnp.int32) >> _SHIFT) - _FIRST, 0, _PER_SIGN - 1)
    bins = jnp.where(x < 0, _PER_SIGN - 1 - magnitude, _PER_SIGN + magnitude)
    scales = math.prod(counts)
    owner = jnp.broadcast_to(spread(jnp.arange(scales, dtype=jnp.int32).reshape(counts), blocks, x.shape), x.shape)
    # With explicit sharding JAX must be told where the sum goes, so replicate it on every device.
    mesh = jax.typeof(x).sharding.mesh
    everywhere = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
    found = jnp.zeros((scales, BINS), jnp.int32).at[owner, bins].add(kept.astype(jnp.int32), out_sharding=everywhere)
    return found.reshape(*counts, BINS).astype(jnp.float32)


def edges(low: Array, high: Array) -> tuple[Array, Array]:
    """Return where each bin starts and ends, for data within `low..high`. Both bounds have a last axis of length 1."""
    inner = ((np.arange(1, _PER_SIGN, dtype=np.int32) + _FIRST) << _SHIFT).view(np.float32)
    starts, ends = np.concatenate([[0], inner]), np.concatenate([[0], inner[1:], [np.inf]])
    starts, ends = np.append(-ends[::-1], starts), np.append(-starts[::-1], ends)
    return jnp.clip(starts.astype(np.float32), low, high), jnp.clip(ends.astype(np.float32), low, high)


def quantile(histogram: Array, low: Array, high: Array, share: float, of_magnitudes: bool) -> Array:
    """Return the value that `share` of the data lies below, assuming that each bin is filled evenly."""
    if share < 0.5:
        return -quantile(histogram[..., ::-1], -high, -low, 1 - share, False)
    if of_magnitudes:
        histogram = (histogram + histogram[..., ::-1]) * (np.arange(BINS) >= _PER_SIGN).astype(np.float32)
        high = jnp.maximum(-low, high)
    starts, ends = edges(low, high)
    # Count from the top, so that the sums in the tail are small enough for float32 to hold exactly.
    from_here_up = lax.cumsum(histogram, histogram.ndim - 1, reverse=True)
    cut = from_here_up[..., :1] * (1 - share)
    covered = jnp.clip((from_here_up - cut) / jnp.maximum(histogram, 1), 0, 1)
    reached = jnp.where(from_here_up > cut, starts + covered * (ends - starts), low)
    return reached.max(-1, keepdims=True)

"""Sliding windows as shifted slices, for convolution and pooling. Spatial axes are 1 to n."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jaxq.core.granularity import Shape
from jaxq.core.sizes import at_most, is_symbolic


class Window(NamedTuple):
    size: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    dilation: Shape


def padded(x: Array, fill: Array, window: Window) -> Array:
    """`x` padded and dilated with `fill`, which broadcasts against it and is constant in space."""
    spatial = [(low, high, gap - 1) for (low, high), gap in zip(window.padding, window.input_dilation)]
    config = [(0, 0, 0), *spatial] + [(0, 0, 0)] * (x.ndim - len(spatial) - 1)
    fill = fill.astype(x.dtype)
    if fill.size == 1:
        return lax.pad(x, fill.reshape(()), config)
    return lax.pad(x - fill, jnp.zeros((), x.dtype), config) + fill  # wraps there and back


def _taps(x: Array, axis: int, window: Window) -> list[Array]:
    """For each place in the window along a spatial axis, what it sees of padded `x` at every output."""
    size, stride, gap = (part[axis - 1] for part in (window.size, window.strides, window.dilation))
    if is_symbolic(x.shape[axis]) and not at_most((size - 1) * gap, x.shape[axis]):  # it may be shorter than the window
        count = max_dim(x.shape[axis] - (size - 1) * gap - 1 + stride, 0) // stride  # so JAX sees it is not negative
        starts = stride * jnp.arange(count, dtype=jnp.int32)
        return [jnp.take(x, starts + at * gap, axis, mode="clip") for at in range(size)]
    return [lax.slice_in_dim(x, at * gap, x.shape[axis] - (size - 1 - at) * gap, stride, axis) for at in range(size)]


def taps(x: Array, window: Window) -> list[Array]:
    """For each place in the window, in row-major order, what it sees of padded `x` at every output."""
    found = [x]
    for axis in range(1, len(window.size) + 1):
        found = [tap for part in found for tap in _taps(part, axis, window)]
    return found


def _side_by_side(seen: list[Array]) -> Array:
    """A concatenation as a sum of padded parts. Inside a fusion, that is faster for a few parts of whole vectors."""
    width, others = seen[0].shape[-1], [(0, 0)] * (seen[0].ndim - 1)
    parts = [jnp.pad(tap, [*others, (i * width, (len(seen) - 1 - i) * width)]) for i, tap in enumerate(seen)]
    return sum(parts[1:], parts[0])


def patches(x: Array, fill: Array, window: Window) -> Array:
    """`[batch, *space, groups, channels]` as `[batch, *space, groups, *window, channels]`."""
    x, whole_vectors = padded(x, fill, window), x.shape[-1] % 16 == 0
    # An axis at a time: XLA repeats the work that made `x` in every tap that reads it.
    for axis in range(len(window.size), 0, -1):
        seen = _taps(x, axis, window)
        x = _side_by_side(seen) if axis > 1 and whole_vectors and len(seen) <= 3 else jnp.concatenate(seen, -1)
    return x.reshape(*x.shape[:-1], *window.size, -1)


def depthwise_sum(x: Array, zero_point: Array, kernel: Array, window: Window) -> Array:
    """Exact sums for 8-bit codes `[n, *space, channels]` and a centred int32 kernel `[taps, channels]`.

    XLA's own depthwise convolution is tens of times slower on a CPU, and has no integer form on a GPU.
    """
    # One array, which XLA computes before the loop and not again for every pixel.
    table = jnp.concatenate([kernel, kernel.sum(0, jnp.int32, keepdims=True)])
    x, table = lax.optimization_barrier((padded(x, zero_point, window), table))
    table = jnp.expand_dims(table, range(1, x.ndim))
    terms = (tap.astype(jnp.int32) * weights for tap, weights in zip(taps(x, window), table))
    return sum(terms, -zero_point * table[-1]).astype(jnp.float32)

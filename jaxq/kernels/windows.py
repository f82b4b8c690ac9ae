"""Sliding windows as shifted slices, for convolution and pooling. Spatial axes are 1 to n."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.granularity import Shape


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


def taps(x: Array, window: Window) -> Iterator[Array]:
    """For each place in the window, in row-major order, what it sees of padded `x` at every output."""
    for place in itertools.product(*map(range, window.size)):
        index = [
            slice(at * gap, length - (size - 1 - at) * gap, stride)
            for at, size, stride, gap, length in zip(place, window.size, window.strides, window.dilation, x.shape[1:])
        ]
        yield x[(slice(None), *index)]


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

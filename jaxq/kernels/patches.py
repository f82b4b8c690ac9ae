"""The windows of an image side by side, so that a convolution becomes one dot. Spatial axes are 1 to n."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.granularity import block_count
from jaxq.core.sizes import is_symbolic
from jaxq.kernels import platform
from jaxq.kernels.devices import may_be_split
from jaxq.kernels.sliding import Window, padded, taps_along

_LONGEST_REPEATED_AXIS = 256  # `_by_repeating` indexes into an array with the square of this length.


def patches(x: Array, fill: Array, window: Window) -> Array:
    """Gather the windows of `[batch, *space, groups, channels]` into `[batch, *space, groups, *window, channels]`.

    On a CPU one loop does it, which is quicker to compile and to run than a loop for each slice.
    """
    x = padded(x, fill, window)
    is_plain = x.shape[-2] == 1 and set(window.dilation) == {1} and not is_symbolic(*x.shape) and not may_be_split(x)
    one_loop = None
    if is_plain and max(window.size) > 1 and jax.__version_info__ >= (0, 12):
        one_loop = _by_gathering
    elif is_plain and max(window.size) > 1 and x.shape[-1] % 16 == 0 and max(x.shape[1:-2]) <= _LONGEST_REPEATED_AXIS:
        one_loop = _by_repeating
    if one_loop is None:
        return _by_slicing(x, window)
    # Without the barrier XLA would repeat the work that made `x` for every window that holds a value.
    return platform.choose(
        x, cpu=lambda x: one_loop(lax.optimization_barrier(x), window), accelerator=lambda x: _by_slicing(x, window)
    )


def _by_slicing(x: Array, window: Window) -> Array:
    whole_vectors = x.shape[-1] % 16 == 0
    # Go one axis at a time, because XLA repeats the work that made `x` in every tap that reads it.
    for axis in range(len(window.size), 0, -1):
        seen = taps_along(x, axis, window)
        x = _side_by_side(seen) if axis > 1 and whole_vectors and len(seen) <= 3 else jnp.concatenate(seen, -1)
    return x.reshape(*x.shape[:-1], *window.size, -1)


def _side_by_side(seen: list[Array]) -> Array:
    """Concatenate by adding padded parts. Inside a fusion, that is faster for a few parts that fill whole vectors."""
    width, others = seen[0].shape[-1], [(0, 0)] * (seen[0].ndim - 1)
    parts = [jnp.pad(tap, [*others, (i * width, (len(seen) - 1 - i) * width)]) for i, tap in enumerate(seen)]
    return sum(parts[1:], parts[0])


def _by_gathering(x: Array, window: Window) -> Array:
    """The last spatial axis is merged with the channels, so that each row of a window is one run of memory."""
    (batch, *lengths, _, channels), space = x.shape, len(window.size)
    starts = [np.arange(0, n - size + 1, stride) for n, size, stride in zip(lengths, window.size, window.strides)]
    corners = np.stack(np.meshgrid(*starts[:-1], starts[-1] * channels, indexing="ij"), -1).astype(np.int32)
    numbers = lax.GatherDimensionNumbers((0, *range(space + 1, 2 * space + 1)), (), tuple(range(1, space + 1)))
    sizes = batch, *window.size[:-1], window.size[-1] * channels
    found = lax.gather(x.reshape(batch, *lengths[:-1], -1), corners, numbers, sizes, mode="promise_in_bounds")
    return found.reshape(batch, *map(len, starts), 1, *window.size, channels)


def _by_repeating(x: Array, window: Window) -> Array:
    """For JAX before 0.12, where a gather is slow.

    If an axis is repeated and then cut into rows that are longer by the stride, each row starts one window later. XLA
    only computes indices for this, and never writes the repeats.
    """
    space, lengths = len(window.size), x.shape
    # These versions fuse through a barrier, but not through a concatenation of long rows. No window reads the filler,
    # and its values differ because XLA would turn a concatenation with one value into padding.
    filler = np.arange(block_count(128, lengths[-1]) * lengths[-1]).astype(x.dtype)
    rows = x.reshape(*lengths[:space], -1), jnp.broadcast_to(filler, (*lengths[:space], len(filler)))
    x = jnp.concatenate(rows, -1).reshape(*lengths[:space], -1, *lengths[-2:])
    for axis in range(space, 0, -1):
        size, stride, length = window.size[axis - 1], window.strides[axis - 1], x.shape[axis]
        count, before, after = (lengths[axis] - size) // stride + 1, x.shape[:axis], x.shape[axis + 1 :]
        repeats = -(-count * (length + stride) // length)
        x = lax.broadcast_in_dim(x, (*before, repeats, length, *after), [i + (i >= axis) for i in range(x.ndim)])
        x = lax.slice_in_dim(lax.reshape(x, (*before, repeats * length, *after)), 0, count * (length + stride), 1, axis)
        x = lax.slice_in_dim(lax.reshape(x, (*before, count, length + stride, *after)), 0, size, 1, axis + 1)
    return x.transpose(0, *range(1, 2 * space + 2, 2), *range(2, 2 * space + 3, 2))

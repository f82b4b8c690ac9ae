"""The windows of an image side by side, so that a convolution becomes one dot. Spatial axes are 1 to n."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.devices import may_be_split
from jaxq.core.sizes import is_symbolic
from jaxq.kernels import platform
from jaxq.kernels.matrix import total
from jaxq.kernels.sliding import Window, padded, taps_along

_MOST_GATHERED_CHANNELS = 4  # With 16 channels, slices run three times as fast as a gather.


def patches(x: Array, fill: Array, window: Window) -> Array:
    """Gather the windows of `[batch, *space, groups, channels]` into `[batch, *space, groups, *window, channels]`.

    On a CPU one loop does it where that runs as fast as a loop for each slice, since it is quicker to compile.
    """
    x = padded(x, fill, window)
    is_plain = x.shape[-2] == 1 and set(window.dilation) == {1} and not is_symbolic(*x.shape) and not may_be_split(x)
    is_thin = is_plain and x.shape[-1] <= _MOST_GATHERED_CHANNELS
    if not is_thin or max(window.size) == 1 or jax.__version_info__ < (0, 12):  # Before that, every gather is slow.
        return _by_slicing(x, window)
    # Without the barrier XLA would repeat the work that made `x` for every window that holds a value.
    return platform.choose(
        x,
        cpu=lambda x: _by_gathering(lax.optimization_barrier(x), window),
        accelerator=lambda x: _by_slicing(x, window),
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
    return total(parts)


def _by_gathering(x: Array, window: Window) -> Array:
    """The last spatial axis is merged with the channels, so that each row of a window is one run of memory."""
    (batch, *lengths, _, channels), space = x.shape, len(window.size)
    starts = [np.arange(0, n - size + 1, stride) for n, size, stride in zip(lengths, window.size, window.strides)]
    corners = np.stack(np.meshgrid(*starts[:-1], starts[-1] * channels, indexing="ij"), -1).astype(np.int32)
    numbers = lax.GatherDimensionNumbers((0, *range(space + 1, 2 * space + 1)), (), tuple(range(1, space + 1)))
    sizes = batch, *window.size[:-1], window.size[-1] * channels
    found = lax.gather(x.reshape(batch, *lengths[:-1], -1), corners, numbers, sizes, mode="promise_in_bounds")
    return found.reshape(batch, *map(len, starts), 1, *window.size, channels)

"""Pools and means. Without an output grid, the result keeps the grid of the input."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.arguments import Scale, as_qtensor, output_qparams
from jaxq.core.granularity import Axis, Shape, block_count
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, assemble, codes_of
from jaxq.core.qtype import QTypeLike
from jaxq.core.real import real
from jaxq.core.sizes import at_most
from jaxq.core.ste import from_real
from jaxq.kernels.sliding import Window
from jaxq.ops.average import Ties, average, checked_ties, shared_grid
from jaxq.ops.window_arguments import Padding, Sizes, as_window


def max_pool(
    q: QTensor, window: Sizes, strides: Sizes | None = None, padding: Padding = "VALID", *, ceil_mode: bool = False
) -> QTensor:
    """Take the highest value in each window.

    Args:
        q: The input, of shape `[batch, *space, channels]`.
        window: An int for all spatial axes, a tuple for the axes before the last, or a tuple for every axis, such as
            `(1, 1, 2, 2)` for channels first.
        strides: The steps between windows. Defaults to `window`, as in PyTorch (Flax's default is 1).
        padding: The padding, in any form that `conv` takes. It must be smaller than the window.
        ceil_mode: Whether to keep a last window that hangs over the edge, as in PyTorch.

    Returns:
        A QTensor on the grid of `q`.

    Raises:
        ValueError: If the grid of `q` varies along a pooled axis.

    Examples:
        >>> q = jaxq.QTensor(jnp.array([[[1], [3], [2], [0]]], jnp.int8), 1.0)
        >>> jaxq.max_pool(q, 2).int_repr.tolist()
        [[[3], [2]]]
    """
    pool = _as_pool_window(as_qtensor(q).shape, window, strides, padding)
    return _max_pool(q, window=_with_last_window(q.shape, pool) if ceil_mode else pool)


def avg_pool(
    q: QTensor,
    window: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    ties: Ties = "even",
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    out_dtype: QTypeLike | None = None,
) -> QTensor:
    """Take the mean of each window.

    The input is padded with real zero. The part of a window that hangs over the edge under `ceil_mode` is not padding,
    and never counts towards the mean.

    Args:
        q: The input, of shape `[batch, *space, channels]`.
        window: An int for all spatial axes, a tuple for the axes before the last, or a tuple for every axis, such as
            `(1, 1, 2, 2)` for channels first.
        strides: The steps between windows. Defaults to `window`, as in PyTorch (Flax's default is 1).
        padding: The padding, in any form that `conv` takes. It must be smaller than the window.
        ceil_mode: Whether to keep a last window that hangs over the edge, as in PyTorch.
        count_include_pad: Whether the padding counts towards the number of values in a window.
        ties: How to round a result halfway between two codes. `"even"` picks the even code, and `"away"` rounds away
            from zero, which gives the codes of a full-integer plan.
        out_scale: The scale of the result, or a `QParams`. If None, the result keeps the grid of `q`.
        out_zero_point: The zero point of the result. Defaults to 0.
        out_dtype: The type of the result's codes. Defaults to that of `q`.

    Returns:
        A QTensor on the output grid, or on the grid of `q` if there is no `out_scale`.

    Raises:
        ValueError: If there is no `out_scale` and the grid of `q` varies along a pooled axis.

    Examples:
        >>> q = jaxq.QTensor(jnp.array([[[1], [3], [2], [0]]], jnp.int8), 1.0)
        >>> jaxq.avg_pool(q, 2).int_repr.tolist()
        [[[2], [1]]]
    """
    out = output_qparams(out_scale, out_zero_point, out_dtype, as_qtensor(q))
    pool = _as_pool_window(q.shape, window, strides, padding)
    options = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return _avg_pool(q, out, window=pool, ties=checked_ties(ties, q, out), **options)


def mean(
    q: QTensor,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    out_dtype: QTypeLike | None = None,
) -> QTensor:
    """Take the mean over some axes, or over all values.

    The mean of no values is zero.

    Args:
        q: The input.
        axis: The axis or axes to average over. None means all of them.
        keepdims: Whether to keep those axes, with length 1.
        out_scale: The scale of the result, or a `QParams`. If None, the result keeps the grid of `q`.
        out_zero_point: The zero point of the result. Defaults to 0.
        out_dtype: The type of the result's codes. Defaults to that of `q`.

    Returns:
        A QTensor on the output grid, or on the grid of `q` if there is no `out_scale`.

    Raises:
        ValueError: If there is no `out_scale` and the grid of `q` varies along `axis`.

    Examples:
        >>> jaxq.mean(jaxq.QTensor(jnp.array([1, 3], jnp.int8), 1.0)).int_repr.tolist()
        2
    """
    out = output_qparams(out_scale, out_zero_point, out_dtype, as_qtensor(q))
    axes = tuple(range(q.ndim)) if axis is None else checks.as_axes(axis, q.ndim)
    return _mean(q, out, axes=axes, keepdims=bool(keepdims))


def _as_pool_window(shape: Shape, size: Any, strides: Any, padding: Any) -> Window:
    """Check a pool's arguments, and extend its window to every axis."""
    count = len(size) if isinstance(size, tuple | list) else len(shape) - 2
    if not 1 <= count <= len(shape):
        raise ValueError(
            f"window {size} does not fit shape {shape}. Pass [batch, *space, channels], or a size for every axis."
        )
    after = int(count < len(shape))
    before = len(shape) - count - after
    if not after:  # A single stride or padding applies to the pooled axes, and not to the batch and the channels.
        pooled = [n > 1 for n in checks.as_ints(size, "window")]
        if strides is not None and len(given := checks.as_ints(strides, "strides")) == 1 < count:
            strides = [given[0] if is_pooled else 1 for is_pooled in pooled]
        if isinstance(padding, int | np.integer):
            padding = [padding * is_pooled for is_pooled in pooled]
    window = as_window(shape[before:][:count], size, size if strides is None else strides, padding)
    if any(at_most(pad, -1) or at_most(n, pad) for pair, n in zip(window.padding, window.size) for pad in pair):
        raise ValueError(f"padding {padding} must be smaller than window {size}, and not negative. Pad less.")
    fills = 1, 1, (0, 0), 1, 1
    return Window._make((fill,) * before + part + (fill,) * after for fill, part in zip(fills, window))


def _with_last_window(shape: Shape, window: Window) -> Window:
    """Add padding at the high end, to fit a last window that starts before the data ends."""
    padding = []
    for length, size, stride, (low, high) in zip(shape, *window[:3]):
        last = min_dim(block_count(length + low + high - size, stride), (length + low - 1) // stride)
        padding.append((low, max_dim(high, last * stride + size - length - low)))
    return window._replace(padding=tuple(padding))


def _pooled_axes(window: Window) -> Shape:
    return tuple(axis for axis, pair in enumerate(zip(window.size, window.strides)) if pair != (1, 1))


def _pool(x: Array, start: Any, combine: Callable[[Array, Array], Array], window: Window) -> Array:
    return lax.reduce_window(x, np.array(start, x.dtype), combine, window.size, window.strides, window.padding)


@compiled
def _max_pool(q: QTensor, *, window: Window) -> QTensor:
    grid, codes = shared_grid(q, _pooled_axes(window), "Requantize it first"), codes_of(q)
    float_reference = _pool(real(q), -np.inf, lax.max, window)
    if not q.dtype.is_integer:
        return assemble(codes_of(from_real(float_reference, grid)), grid, float_reference)
    # Under a negative scale the lowest code is the highest value, and flipping every bit reverses their order.
    flip = -(grid.spread(q.shape).scale < 0).astype(codes.dtype)
    highest = _pool(codes ^ flip, jnp.iinfo(codes.dtype).min, lax.max, window) ^ flip
    return assemble(highest, grid, float_reference)


@compiled
def _avg_pool(
    q: QTensor, out: QParams | None, *, window: Window, ceil_mode: bool, count_include_pad: bool, ties: Ties
) -> QTensor:
    whole = _with_last_window(q.shape, window) if ceil_mode else window
    add_up = functools.partial(_pool, start=0, combine=lax.add, window=whole)
    axes, terms = _pooled_axes(window), math.prod(window.size)
    present = jnp.ones([n if axis in axes else 1 for axis, n in enumerate(q.shape)], jnp.float32)
    if not count_include_pad:
        count = add_up(present)
    elif whole == window:
        count = jnp.float32(terms)
    else:
        overhang = tuple((0, more - high) for (_, more), (_, high) in zip(whole.padding, window.padding))
        padded = jnp.pad(present, window.padding, constant_values=1)
        count = _pool(padded, 0, lax.add, window._replace(padding=overhang))
    return average(q, out, axes, terms, add_up, count, ties)


@compiled
def _mean(q: QTensor, out: QParams | None, *, axes: Shape, keepdims: bool) -> QTensor:
    add_up = functools.partial(jnp.sum, axis=axes, keepdims=True, promote_integers=False)
    terms = max_dim(1, math.prod(q.shape[axis] for axis in axes))
    return average(q, out, axes, terms, add_up, jnp.float32(terms), "even", () if keepdims else axes)

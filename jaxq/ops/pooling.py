"""Pools and means. Without an output grid they keep the tensor's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.arguments import Scale, as_qtensor, output_qparams
from jaxq.core.granularity import Axis, Shape
from jaxq.core.grid import Grid
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, assemble, codes_of, grid_of
from jaxq.core.qtype import QTypeLike
from jaxq.core.real import real
from jaxq.core.rounding import divide, rounding_barrier
from jaxq.core.ste import from_real, from_scaled
from jaxq.kernels.sliding import Window
from jaxq.ops.hints import explained
from jaxq.ops.window_arguments import Padding, Sizes, as_window


@explained
def max_pool(q: QTensor, window: Sizes, strides: Sizes | None = None, padding: Padding = "VALID") -> QTensor:
    """The highest code in each window.

    `q` is `[batch, *space, channels]`. `window` is an int for all spatial axes, a tuple for the axes before the
    last, or a tuple for every axis, such as `(1, 1, 2, 2)` for channels first. `strides` defaults to the window,
    as in PyTorch (Flax's default is 1). `padding` is as in `conv`.

    >>> q = jaxq.QTensor(jnp.array([[[1], [3], [2], [0]]], jnp.int8), 1.0)
    >>> jaxq.max_pool(q, 2).int_repr.tolist()
    [[[3], [2]]]
    """
    return _max_pool(q, window=_as_pool_window(as_qtensor(q).shape, window, strides, padding))


@explained
def avg_pool(
    q: QTensor,
    window: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    *,
    count_include_pad: bool = True,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    out_dtype: QTypeLike | None = None,
) -> QTensor:
    """The mean of each window, with the arguments of `max_pool`. Padding is real zero.

    >>> q = jaxq.QTensor(jnp.array([[[1], [3], [2], [0]]], jnp.int8), 1.0)
    >>> jaxq.avg_pool(q, 2).int_repr.tolist()
    [[[2], [1]]]
    """
    out = output_qparams(out_scale, out_zero_point, out_dtype, as_qtensor(q))
    pool = _as_pool_window(q.shape, window, strides, padding)
    return _avg_pool(q, out, window=pool, count_include_pad=bool(count_include_pad))


@explained
def mean(
    q: QTensor,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    out_dtype: QTypeLike | None = None,
) -> QTensor:
    """The mean over `axis`, or over all values. The mean of nothing is zero.

    >>> jaxq.mean(jaxq.QTensor(jnp.array([1, 3], jnp.int8), 1.0)).int_repr.tolist()
    2
    """
    out = output_qparams(out_scale, out_zero_point, out_dtype, as_qtensor(q))
    axes = tuple(range(q.ndim)) if axis is None else checks.as_axes(axis, q.ndim)
    return _mean(q, out, axes=axes, keepdims=bool(keepdims))


def _as_pool_window(shape: Shape, size: Any, strides: Any, padding: Any) -> Window:
    """A window over every axis."""
    count = len(size) if isinstance(size, tuple | list) else len(shape) - 2
    if not 1 <= count <= len(shape):
        raise ValueError(
            f"window {size} does not fit shape {shape}. Pass [batch, *space, channels], or a size for every axis."
        )
    after = int(count < len(shape))
    before = len(shape) - count - after
    if not after:  # one number is meant for the pooled axes, not for the batch and the channels
        pooled = [n > 1 for n in checks.as_ints(size, "window")]
        if strides is not None and len(given := checks.as_ints(strides, "strides")) == 1 < count:
            strides = [given[0] if is_pooled else 1 for is_pooled in pooled]
        if isinstance(padding, int | np.integer):
            padding = [padding * is_pooled for is_pooled in pooled]
    window = as_window(shape[before:][:count], size, size if strides is None else strides, padding)
    if any(not 0 <= pad < n for pair, n in zip(window.padding, window.size) for pad in pair):
        raise ValueError(f"padding {padding} must be smaller than window {size}, and not negative. Pad less.")
    fills = 1, 1, (0, 0), 1, 1
    return Window._make((fill,) * before + part + (fill,) * after for fill, part in zip(fills, window))


def _pooled_axes(window: Window) -> Shape:
    return tuple(axis for axis, pair in enumerate(zip(window.size, window.strides)) if pair != (1, 1))


def _pool(x: Array, start: Any, combine: Callable[[Array, Array], Array], window: Window) -> Array:
    return lax.reduce_window(x, np.array(start, x.dtype), combine, window.size, window.strides, window.padding)


def _shared_grid(q: QTensor, axes: Shape, fix: str) -> Grid:
    """The tensor's grid, which must be constant along `axes`."""
    if any(grid_of(q).counts[axis] != 1 for axis in axes):
        raise ValueError(f"q is {grid_of(q).describe()}, so it has no one grid to keep across axes {axes}. {fix}.")
    return grid_of(q).spread(q.shape, axes)


@compiled
def _max_pool(q: QTensor, *, window: Window) -> QTensor:
    grid, codes = _shared_grid(q, _pooled_axes(window), "Requantize it first"), codes_of(q)
    highest = _pool(codes, jnp.iinfo(codes.dtype).min, lax.max, window)
    return assemble(highest, grid, _pool(real(q), -np.inf, lax.max, window))


def _average(
    q: QTensor, out: QParams | None, axes: Shape, terms: int, add_up: Callable[..., Array], count: Any, drop: Shape = ()
) -> QTensor:
    """`add_up(q) / count`, a sum of at most `terms` values along `axes`, without the axes in `drop`."""
    float_reference = divide(add_up(real(q)), count).squeeze(drop)
    if out is not None and any(grid_of(q).counts[axis] != 1 for axis in axes):
        return from_real(float_reference, out)
    # Ties are common here, so add integers: their sum does not depend on its order.
    grid = _shared_grid(q, axes, "Pass out_scale").spread(q.shape, tuple(range(max(drop, default=0))))
    full = grid.spread(q.shape)
    codes = codes_of(q).astype(jnp.int32)
    width = max(1, 30 - terms.bit_length())
    total = jnp.float32(0)
    for shift in reversed(range(0, q.dtype.bits, width)):
        mask = -1 if shift + width >= q.dtype.bits else 2**width - 1
        digits = ((codes >> shift) & mask) - ((full.zero_point >> shift) & mask)
        total = total + add_up(digits).astype(jnp.float32) * 2.0**shift
    scaled = divide(total, count).squeeze(drop)
    if out is None:
        return from_scaled(scaled, float_reference, grid.map(lambda leaf: leaf.squeeze(drop)))
    target = fit(out, scaled.shape)
    ratio = divide(full.step.squeeze(drop), target.spread(scaled.shape).step)
    return from_scaled(rounding_barrier(scaled * lax.stop_gradient(ratio)), float_reference, target)


@compiled
def _avg_pool(q: QTensor, out: QParams | None, *, window: Window, count_include_pad: bool) -> QTensor:
    add_up = functools.partial(_pool, start=0, combine=lax.add, window=window)
    axes, terms = _pooled_axes(window), math.prod(window.size)
    present = jnp.ones([n if axis in axes else 1 for axis, n in enumerate(q.shape)], jnp.float32)
    return _average(q, out, axes, terms, add_up, np.float32(terms) if count_include_pad else add_up(present))


@compiled
def _mean(q: QTensor, out: QParams | None, *, axes: Shape, keepdims: bool) -> QTensor:
    add_up = functools.partial(jnp.sum, axis=axes, keepdims=True, promote_integers=False)
    terms = max(1, math.prod(q.shape[axis] for axis in axes))
    return _average(q, out, axes, terms, add_up, np.float32(terms), () if keepdims else axes)

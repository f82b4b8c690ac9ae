"""Choosing a grid for one array."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.calibrate import microscaling, ranges
from jaxq.calibrate.observers import Observer
from jaxq.calibrate.range_methods.interface import Sample, Values, check_method, range_method
from jaxq.core import checks
from jaxq.core.devices import replicated
from jaxq.core.granularity import Axis, Blocks, BlockSize, Shape, grouped
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, from_grid, with_signs
from jaxq.core.qtype import QTypeLike, iq4_nl, qint8
from jaxq.core.scales import ScaleDtype, as_scale_dtype, check_scale_fits, chosen_scale, stored_scale, with_sign_of
from jaxq.core.two_level import byte_multipliers


def choose_qparams(
    x: ArrayLike,
    dtype: QTypeLike = qint8,
    *,
    symmetric: bool | None = None,
    axis: Axis = None,
    block_size: BlockSize = None,
    method: str = "minmax",
    percentile: float = ranges.DEFAULT_PERCENTILE,
    scale_dtype: DTypeLike | None = None,
) -> QParams:
    """Choose a grid for the values of an array.

    NaN, infinities and masks made of the lowest float are left out, and the result has no gradient. An affine range
    always includes zero.

    For `jaxq.iq4_nl`, each scale has the sign that puts its largest value on the table's longer side, and `"mse"` fits
    it by least squares.

    With a half-precision `scale_dtype`, the chosen scales are rounded up so that they still cover their range. For MX
    and NVFP4, min-max is the format's own rule, which may clip, and `"mse"` tries the storable scales around it.

    Args:
        x: The values that the grid should cover.
        dtype: The type of the codes.
        symmetric: Whether the grid is symmetric around zero. Defaults to True for signed and float types.
        axis: The axis or axes with one scale per index.
        block_size: Maps an axis to a size, for one scale per block. The last block may be short.
        method: How the range is picked. `"minmax"` covers all values, so a symmetric scale is `absmax / qmax`.
            `"tight"` is the finest symmetric grid that clips nothing: it uses the lowest code, and the half step past
            each end. `"percentile"` covers that share of the magnitudes or, if affine, cuts the rest off each end.
            `"mse"` searches for the range with the least squared error, and is never worse than min-max by that
            measure.
        percentile: The percentage that the `"percentile"` method covers, above 50 and up to 100. The default is 99.99.
        scale_dtype: The type in which the scales are stored, as in `QParams`. Defaults to float32.

    Returns:
        A `QParams` that can be passed to `quantize`.

    Examples:
        >>> jaxq.choose_qparams(jnp.array([-1.0, 4.1]), jaxq.quint8)
        QParams(scale=0.02, zero_point=50, dtype=quint8)
        >>> jaxq.choose_qparams(jnp.arange(11.0), jaxq.quint2, method="percentile", percentile=90)
        QParams(scale=3, zero_point=0, dtype=quint2)
    """
    check_method(method, percentile)
    options = Observer(dtype, symmetric=symmetric, axis=axis, block_size=block_size, percentile=percentile)
    return checked_choice(functools.partial(choose, method=method), x, options, scale_dtype)


def checked_choice(chooser: Callable[..., QParams], x: ArrayLike, options: Observer, scale_dtype: Any) -> QParams:
    """Call `choose` or `choose_enclosing`, and check that the scales can be stored as `scale_dtype`."""
    stored_as = as_scale_dtype(scale_dtype)
    microscaling.check_symmetric(stored_as, options.symmetric)
    qparams = chooser(checks.as_array(x, "x"), options=options, scale_dtype=stored_as)
    check_scale_fits(qparams._leaves[0], stored_as, "A scale for x", was_chosen=True)
    return qparams


@compiled
def choose(
    x: Array, importance: Array | None = None, *, method: str, options: Observer, scale_dtype: ScaleDtype
) -> QParams:
    """Choose a grid of the kind that `options` describes.

    `importance` has an entry for each value. It is given if the method needs the energy of a weight's inputs.
    """
    dtype, symmetric, chosen = options.dtype, options.symmetric, range_method(method if x.size else "minmax")
    counts, blocks = options.granularity.layout(x.shape)
    if method == "minmax" and symmetric and dtype != iq4_nl:  # This takes one pass over the values in place of two.
        low = -(high := ranges.finite_extent(x, counts, blocks))
    else:
        low, high = ranges.finite_range(x, counts, blocks)
    if data := _values(x, importance, counts, blocks) if chosen.reads_values else None:
        per_scale = [1 if axis in data.axes else n for axis, n in enumerate(data.values.shape)]
        low, high = low.reshape(per_scale), high.reshape(per_scale)
    sample = Sample(low, high, dtype, symmetric, options.percentile, data)
    if byte_multipliers(scale_dtype):
        grid = chosen.microscaled_grid(sample, blocks, str(scale_dtype))
        return from_grid(grid.map(lambda leaf: leaf.reshape(counts if leaf.size != 1 else (1,) * len(counts))))
    if chosen.gives_signs or dtype == iq4_nl:
        scale, grid = (
            chosen.signed_scale(sample),
            ranges.range_grid(low.reshape(counts), high.reshape(counts), dtype, True, blocks),
        )
        # A fitted scale is left to be rounded to nearest, since it need not cover its values.
        scale = scale if chosen.reads_values else with_sign_of(scale, chosen_scale(abs(scale), scale_dtype))
        qparams = from_grid(grid._replace(scale=scale.reshape(counts), scale_dtype=scale_dtype))
        return qparams if dtype == iq4_nl else with_signs(qparams)
    low, high = (bound.reshape(counts) for bound in chosen.range(sample))
    grid = ranges.range_grid(low, high, dtype, symmetric, blocks)
    grid = grid._replace(scale=chosen_scale(grid.scale, scale_dtype), scale_dtype=scale_dtype)
    if scale_dtype is not None and not symmetric:
        grid = grid._replace(zero_point=ranges.affine_zero_point(low, stored_scale(grid.scale, scale_dtype), dtype))
    return from_grid(grid)


@compiled
def choose_enclosing(x: Array, *, options: Observer, scale_dtype: ScaleDtype) -> QParams:
    """Choose a grid on which every value lies between two codes, as unbiased rounding needs.

    A min-max grid can fall short at one end, because its zero point or its one-byte scale is rounded.
    """
    dtype, (counts, blocks) = options.dtype, options.granularity.layout(x.shape)
    low, high = ranges.finite_range(x, counts, blocks)
    if byte_multipliers(scale_dtype):
        return from_grid(microscaling.enclosing_grid(jnp.maximum(-low, high), dtype, blocks, str(scale_dtype)))
    grid = ranges.range_grid(low, high, dtype, options.symmetric, blocks)
    if not options.symmetric:
        zero_point = jnp.clip(grid.zero_point, jnp.int32(low < 0) + dtype.qmin, dtype.qmax - jnp.int32(high > 0))
        grid = grid._replace(scale=ranges.scale_around(low, high, zero_point, dtype), zero_point=zero_point)
    return from_grid(grid._replace(scale=chosen_scale(grid.scale, scale_dtype), scale_dtype=scale_dtype))


def _values(x: Array, importance: Array | None, counts: Shape, blocks: Blocks) -> Values:
    x, kept = ranges.counted(x)
    (values, axes), (kept, _) = grouped(jnp.where(kept, x, 0), counts, blocks), grouped(kept, counts, blocks, False)

    def quantile(share: float, of_magnitudes: bool) -> Array:
        return _quantile(jnp.where(kept, abs(values) if of_magnitudes else values, np.nan), share, axes)

    weights = None if importance is None else grouped(importance, counts, blocks)[0]
    return Values(values, kept.astype(jnp.float32), axes, quantile, importance=weights)


def _quantile(values: Array, share: float, axes: Shape) -> Array:
    """A sort needs all its values on one device, so a sharded stack is gathered one layer at a time."""
    if not axes:
        return values
    sharding = jax.typeof(values).sharding
    if not any(spec := sharding.spec):
        return jnp.nanquantile(values, share, axes, keepdims=True)
    if values.ndim > 2 and 0 not in axes and not spec[0]:
        return lax.map(lambda layer: _quantile(layer, share, tuple(axis - 1 for axis in axes)), values)
    like_scales = sharding.update(spec=jax.P(*(None if axis in axes else names for axis, names in enumerate(spec))))
    return jax.sharding.reshard(jnp.nanquantile(replicated(values), share, axes, keepdims=True), like_scales)

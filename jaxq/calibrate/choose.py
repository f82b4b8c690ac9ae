"""A grid for one array."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxq.calibrate import microscaling, ranges
from jaxq.calibrate.observers import Observer
from jaxq.core import checks
from jaxq.core.granularity import Axis, BlockSize, grouped
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, from_grid
from jaxq.core.qtype import QTypeLike, qint8
from jaxq.core.scales import ScaleDtype, as_scale_dtype, check_scale_fits, chosen_scale, stored_scale
from jaxq.core.two_level import byte_multipliers
from jaxq.kernels.devices import replicated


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
    """A grid for `x`. NaN, infinities and masks of the lowest float are left out, and the result has no gradient.

    Min-max is `absmax / qmax` when symmetric, the default for signed types. An affine range includes zero.
    `"tight"` is the finest symmetric grid that clips nothing: it uses the lowest code, and the half step past
    each end. `"percentile"` covers that share of the magnitudes or, if affine, cuts the rest off each end.
    `"mse"` searches for the range with the least squared error, and is never worse than min-max by that measure.
    With a `scale_dtype` of half precision, scales are then rounded up, so that they still cover their range. For MX
    and NVFP4, min-max is the format's own rule, which may clip, and `"mse"` tries the stored scales around it.

    >>> jaxq.choose_qparams(jnp.array([-1.0, 4.1]), jaxq.quint8)
    QParams(scale=0.02, zero_point=50, dtype=quint8)
    >>> jaxq.choose_qparams(jnp.arange(11.0), jaxq.quint2, method="percentile", percentile=90)
    QParams(scale=3, zero_point=0, dtype=quint2)
    """
    ranges.check_method(method, percentile)
    options = Observer(
        dtype, symmetric=symmetric, axis=axis, block_size=block_size, method=method, percentile=percentile
    )
    stored_as = as_scale_dtype(scale_dtype)
    microscaling.check_symmetric(stored_as, options.symmetric)
    qparams = choose(checks.as_array(x, "x"), options=options, scale_dtype=stored_as)
    check_scale_fits(qparams._leaves[0], stored_as, "A scale for x", was_chosen=True)
    return qparams


@compiled
def choose(x: Array, importance: Array | None = None, *, options: Observer, scale_dtype: ScaleDtype) -> QParams:
    """With an `importance` for each value, "mse" weighs the squared errors by it."""
    dtype, symmetric, named, method = options.dtype, options.symmetric, options.granularity, options.method
    counts, blocks = named.layout(x.shape)

    def covering(low: Array, high: Array) -> QParams:
        if byte_multipliers(scale_dtype):
            return from_grid(microscaling.covering_grid(jnp.maximum(-low, high), dtype, blocks, str(scale_dtype)))
        grid = ranges.range_grid(low, high, dtype, symmetric, blocks)
        grid = grid._replace(scale=chosen_scale(grid.scale, scale_dtype), scale_dtype=scale_dtype)
        if scale_dtype is not None and not symmetric:
            grid = grid._replace(zero_point=ranges.affine_zero_point(low, stored_scale(grid.scale, scale_dtype), dtype))
        return from_grid(grid)

    if method == "minmax" or not x.size:
        return covering(*ranges.finite_range(x, counts, blocks))
    x, kept = ranges.counted(replicated(x) if method == "percentile" else x)  # a sort needs all of it
    left_out = np.float32(np.nan if method == "percentile" else 0)  # zero has no error on any grid
    x = jnp.where(kept, x, left_out)
    values, shared = grouped(x, counts, blocks, left_out)
    per_scale = [1 if i in shared else n for i, n in enumerate(values.shape)]
    low, high = (bound.reshape(per_scale) for bound in ranges.finite_range(x, counts, blocks))

    def quantile(share: float, of_magnitudes: bool) -> Array:
        return jnp.nanquantile(abs(values) if of_magnitudes else values, share, shared, keepdims=True)

    weights = None if importance is None else grouped(importance, counts, blocks)[0]
    if byte_multipliers(scale_dtype) and method != "percentile":
        grid = microscaling.covering_grid(extent := jnp.maximum(-low, high), dtype, blocks, str(scale_dtype))
        if method == "mse":
            grid = microscaling.with_least_error(grid, values, shared, weights)
        else:
            grid = microscaling.without_clipping(grid, extent)
        return from_grid(grid.map(lambda leaf: leaf.reshape(counts if leaf.size > 1 else (1,) * len(counts))))
    if method == "mse":
        low, high = ranges.least_error_range(values, shared, low, high, dtype, symmetric, importance=weights)
    elif method == "tight":
        low, high = ranges.tight_range(low, high, dtype, symmetric)
    elif shared:
        low, high = ranges.percentile_range(quantile, low, high, options.percentile, symmetric)
    return covering(low.reshape(counts), high.reshape(counts))

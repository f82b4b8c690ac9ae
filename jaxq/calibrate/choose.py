"""A grid for one array."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxq.calibrate import ranges
from jaxq.calibrate.observers import Observer
from jaxq.core import checks
from jaxq.core.granularity import Axis, BlockSize, grouped
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, from_grid
from jaxq.core.qtype import QTypeLike, qint8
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
) -> QParams:
    """A grid for `x`. NaN, infinities and masks of the lowest float are left out, and the result has no gradient.

    Min-max is `absmax / qmax` when symmetric, the default for signed types. An affine range includes zero.
    `"tight"` is the finest symmetric grid that clips nothing: it uses the lowest code, and the half step past
    each end. `"percentile"` covers that share of the magnitudes or, if affine, cuts the rest off each end.
    `"mse"` searches for the range with the least squared error, and is never worse than min-max by that measure.

    >>> jaxq.choose_qparams(jnp.array([-1.0, 4.1]), jaxq.quint8)
    QParams(scale=0.02, zero_point=50, dtype=quint8)
    >>> jaxq.choose_qparams(jnp.arange(11.0), jaxq.quint2, method="percentile", percentile=90)
    QParams(scale=3, zero_point=0, dtype=quint2)
    """
    ranges.check_method(method, percentile)
    options = Observer(
        dtype, symmetric=symmetric, axis=axis, block_size=block_size, method=method, percentile=percentile
    )
    return _choose(checks.as_array(x, "x"), options=options)


@compiled
def _choose(x: Array, *, options: Observer) -> QParams:
    dtype, symmetric, named, method = options.dtype, options.symmetric, options.granularity, options.method
    counts, blocks = named.layout(x.shape)
    if method == "minmax" or not x.size:
        return from_grid(ranges.range_grid(*ranges.finite_range(x, counts, blocks), dtype, symmetric, blocks))
    x, kept = ranges.counted(replicated(x) if method == "percentile" else x)  # a sort needs all of it
    left_out = np.float32(np.nan if method == "percentile" else 0)  # zero has no error on any grid
    x = jnp.where(kept, x, left_out)
    values, shared = grouped(x, counts, blocks, left_out)
    per_scale = [1 if i in shared else n for i, n in enumerate(values.shape)]
    low, high = (bound.reshape(per_scale) for bound in ranges.finite_range(x, counts, blocks))

    def quantile(share: float, of_magnitudes: bool) -> Array:
        return jnp.nanquantile(abs(values) if of_magnitudes else values, share, shared, keepdims=True)

    if method == "mse":
        low, high = ranges.least_error_range(values, shared, low, high, dtype, symmetric)
    elif method == "tight":
        low, high = ranges.tight_range(low, high, dtype, symmetric)
    elif shared:
        low, high = ranges.percentile_range(quantile, low, high, options.percentile, symmetric)
    return from_grid(ranges.range_grid(low.reshape(counts), high.reshape(counts), dtype, symmetric, blocks))

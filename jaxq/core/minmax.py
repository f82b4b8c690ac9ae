"""Grids from the lowest and highest value."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks, Granularity, Shape, grouped
from jaxq.core.grid import Grid
from jaxq.core.qtype import QType
from jaxq.core.rounding import divide, widen
from jaxq.core.scales import clamp_scale


def counted(x: Array) -> tuple[Array, Array]:
    """`x` as float32 with no gradient, and where it counts towards a range.

    NaN and infinities do not. Nor does a type's lowest float, which masks use in place of minus infinity.
    """
    mask = np.float32(jnp.finfo(jnp.float16).min if x.dtype == jnp.float16 else -(2.0**127))
    x = widen(lax.stop_gradient(x))
    return x, (x > mask) & (x < np.float32(np.inf))


def finite_range(x: Array, counts: Shape, blocks: Blocks) -> tuple[Array, Array]:
    """The range per scale of the values that count. It includes zero."""
    x, kept = counted(x)
    x, shared = grouped(jnp.where(kept, x, 0), counts, blocks)
    return x.min(shared, initial=0).reshape(counts), x.max(shared, initial=0).reshape(counts)


def range_grid(low: Array, high: Array, dtype: QType, symmetric: bool | None, blocks: Blocks = ()) -> Grid:
    """The grid that covers `low <= 0 <= high`. Signed types are symmetric by default."""
    element = element_of(dtype)
    if dtype.signed if symmetric is None else symmetric:
        scale = clamp_scale(divide(jnp.maximum(-low, high), np.float32(dtype.qmax - element.middle)))
        return Grid(scale, jnp.full((1,) * low.ndim, element.middle, jnp.int32), dtype, blocks)
    scale = clamp_scale(divide(high - low, np.float32(dtype.qmax - dtype.qmin)))
    zero_point = element.encode(divide(-low, scale), jnp.int32(dtype.qmin))
    return Grid(scale, zero_point.astype(jnp.int32), dtype, blocks)


def minmax_grid(x: Array, dtype: QType, symmetric: bool | None, named: Granularity) -> Grid:
    counts, blocks = named.layout(x.shape)
    return range_grid(*finite_range(x, counts, blocks), dtype, symmetric, blocks)

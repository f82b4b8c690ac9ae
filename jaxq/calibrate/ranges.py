"""The range of values that a grid should cover, and the grid for a range."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.devices import may_be_split
from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks, Shape, grouped
from jaxq.core.grid import Grid
from jaxq.core.qtype import QType
from jaxq.core.rounding import divide, widen
from jaxq.core.scales import clamp_scale
from jaxq.core.sizes import is_symbolic

DEFAULT_PERCENTILE = 99.99
_PARTS, _LEAST_SIZE_FOR_PARTS = 8, 2**16
_INFINITY_BITS = 0x7F800000


def is_symmetric(dtype: QType, symmetric: bool | None) -> bool:
    if not dtype.is_integer and symmetric is not None and not symmetric:
        raise ValueError(f"{dtype} has no zero point, so its grid is symmetric. Leave symmetric out.")
    return dtype.signed or not dtype.is_integer if symmetric is None else bool(symmetric)


def counted(x: Array) -> tuple[Array, Array]:
    """Return `x` as float32 with no gradient, and a mask of the values that count towards a range.

    NaN and infinities do not count. Nor does a type's lowest float, which masks use in place of minus infinity.
    """
    mask = np.float32(jnp.finfo(jnp.float16).min if x.dtype == jnp.float16 else -(2.0**127))
    x = widen(lax.stop_gradient(x))
    return x, (x > mask) & (x < np.float32(np.inf))


def finite_range(x: Array, counts: Shape, blocks: Blocks) -> tuple[Array, Array]:
    """Return, for each scale, the range of the values that count. It includes zero."""
    x, kept = counted(x)
    x, shared = grouped(jnp.where(kept, x, 0), counts, blocks)
    return x.min(shared, initial=0).reshape(counts), x.max(shared, initial=0).reshape(counts)


def finite_extent(x: Array, counts: Shape, blocks: Blocks) -> Array:
    """Return, for each scale, the largest magnitude of the values that count."""
    x, kept = counted(x)
    return largest_magnitudes(jnp.where(kept, x, 0), counts, blocks)


def largest_magnitudes(x: Array, counts: Shape, blocks: Blocks) -> Array:
    """Return, for each scale, the largest magnitude of float32 values. NaN counts as infinity.

    XLA's CPU compiler writes a reduction's operand to memory. So parts of it are first compared elementwise, which
    fuses with the work that made them. They are compared by their bits, since a float maximum can skip NaN there.
    """
    x, shared = grouped(x, counts, blocks)
    parts = [lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF]
    if not (is_symbolic(*x.shape) or may_be_split(x) or blocks) and x.size >= _LEAST_SIZE_FOR_PARTS:
        axis = next((axis for axis in shared if x.shape[axis] % _PARTS == 0), None)
        parts = parts if axis is None else jnp.split(parts[0], _PARTS, axis)
    bits = jnp.minimum(functools.reduce(jnp.maximum, parts), _INFINITY_BITS)
    return lax.bitcast_convert_type(bits, jnp.float32).max(shared, initial=0).reshape(counts)


def range_grid(low: Array, high: Array, dtype: QType, symmetric: bool | None, blocks: Blocks = ()) -> Grid:
    """Build the grid that covers `low <= 0 <= high`. Signed and float types are symmetric by default."""
    element = element_of(dtype)
    if is_symmetric(dtype, symmetric):
        scale = clamp_scale(divide(jnp.maximum(-low, high), np.float32(element.largest)))
        return Grid(scale, jnp.full((1,) * low.ndim, element.middle, jnp.int32), dtype, blocks)
    scale = clamp_scale(divide(high - low, np.float32(dtype.qmax - dtype.qmin)))
    return Grid(scale, affine_zero_point(low, scale, dtype), dtype, blocks)


def affine_zero_point(low: Array, scale: Array, dtype: QType) -> Array:
    return element_of(dtype).encode(divide(-low, scale), jnp.int32(dtype.qmin)).astype(jnp.int32)


def scale_around(low: Array, high: Array, zero_point: Array, dtype: QType) -> Array:
    """Return the scale that covers `low <= 0 <= high` with a given zero point. A side with no codes is clipped."""
    above, below = (abs(np.float32(end) - zero_point.astype(jnp.float32)) for end in (dtype.qmax, dtype.qmin))
    sides = (jnp.where(codes > 0, divide(extent, codes), 0) for extent, codes in ((high, above), (-low, below)))
    symmetric = range_grid(low, high, dtype, True)
    return jnp.where(zero_point == symmetric.zero_point, symmetric.scale, clamp_scale(jnp.maximum(*sides)))

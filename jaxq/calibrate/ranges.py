"""The range of values that a grid should cover, by each method, and the grid for a range."""

import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks, Shape, grouped
from jaxq.core.grid import Grid
from jaxq.core.qtype import QType
from jaxq.core.rounding import divide, widen
from jaxq.core.scales import clamp_scale

METHODS = ("minmax", "tight", "percentile", "mse")
DEFAULT_PERCENTILE = 99.99

_OVERHANG = 0.49  # of a step: so far past the last code, a value still rounds to it
# Fractions of the full range in quarter octaves, then factors around the best of them.
_COARSE = np.exp2(np.arange(32) / -4).astype(np.float32)
_FINE = np.exp2(np.linspace(-0.22, 0.22, 16)).astype(np.float32)


def check_method(method: Any, percentile: Any, methods: tuple[str, ...] = METHODS) -> None:
    if not isinstance(method, str) or method not in methods:
        raise ValueError(f"method must be one of {', '.join(map(repr, methods))}, got {method!r}.")
    if not isinstance(percentile, numbers.Real) or not 50 < float(percentile) <= 100:
        raise ValueError(f"percentile must be a number above 50 and up to 100, got {percentile!r}. Try 99.99.")


def is_symmetric(dtype: QType, symmetric: bool | None) -> bool:
    if not dtype.is_integer and symmetric is not None and not symmetric:
        raise ValueError(f"{dtype} has no zero point, so its grid is symmetric. Leave symmetric out.")
    return dtype.signed or not dtype.is_integer if symmetric is None else bool(symmetric)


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
    """The grid that covers `low <= 0 <= high`. Signed and float types are symmetric by default."""
    element = element_of(dtype)
    if is_symmetric(dtype, symmetric):
        scale = clamp_scale(divide(jnp.maximum(-low, high), np.float32(element.largest)))
        return Grid(scale, jnp.full((1,) * low.ndim, element.middle, jnp.int32), dtype, blocks)
    scale = clamp_scale(divide(high - low, np.float32(dtype.qmax - dtype.qmin)))
    return Grid(scale, affine_zero_point(low, scale, dtype), dtype, blocks)


def affine_zero_point(low: Array, scale: Array, dtype: QType) -> Array:
    return element_of(dtype).encode(divide(-low, scale), jnp.int32(dtype.qmin)).astype(jnp.int32)


def scale_around(low: Array, high: Array, zero_point: Array, dtype: QType) -> Array:
    """The scale that covers `low <= 0 <= high` with a given zero point. A side with no codes is clipped."""
    above, below = (abs(np.float32(end) - zero_point.astype(jnp.float32)) for end in (dtype.qmax, dtype.qmin))
    sides = (jnp.where(codes > 0, divide(extent, codes), 0) for extent, codes in ((high, above), (-low, below)))
    symmetric = range_grid(low, high, dtype, True)
    return jnp.where(zero_point == symmetric.zero_point, symmetric.scale, clamp_scale(jnp.maximum(*sides)))


def tight_range(low: Array, high: Array, dtype: QType, symmetric: bool) -> tuple[Array, Array]:
    """The range of the finest symmetric grid that clips nothing. An affine or float one has no code to spare."""
    if not (symmetric and dtype.is_integer):
        return low, high
    middle = element_of(dtype).middle
    above, below = dtype.qmax - middle, middle - dtype.qmin
    extent = jnp.maximum(high * (above / (above + _OVERHANG)), -low * (above / (below + _OVERHANG)))
    return -extent, extent


def percentile_range(
    quantile: Callable[[float, bool], Array], low: Array, high: Array, percentile: float, symmetric: bool
) -> tuple[Array, Array]:
    """Cut the tail of the magnitudes or, if affine, both tails. `quantile(share, of_magnitudes)` reads the data."""
    top = jnp.maximum(quantile(percentile / 100, symmetric), 0)
    bottom = -top if symmetric else jnp.minimum(quantile(1 - percentile / 100, False), 0)
    # Data that is nearly all zeros would be left with no range at all.
    found = top > bottom
    return jnp.where(found, jnp.maximum(bottom, low), low), jnp.where(found, jnp.minimum(top, high), high)


def least_error_range(
    values: Array,
    shared: Shape,
    low: Array,
    high: Array,
    dtype: QType,
    symmetric: bool,
    bins: tuple[Array, Array] | None = None,
    importance: Array | None = None,
) -> tuple[Array, Array]:
    """The part of `low..high` whose grid rounds `values` with the least squared error, summed over `shared`.

    The full range is tried first, so the result is never worse. `bins` holds a histogram's counts and widths.
    """
    full_step = range_grid(low, high, dtype, symmetric).scale

    def error(bottom: Array, top: Array) -> Array:
        grid = range_grid(bottom, top, dtype, symmetric)
        scaled = values / grid.scale
        miss = grid.element.nearest(scaled, grid.zero_point.astype(jnp.float32)) - scaled
        squares = miss * miss if importance is None else miss * miss * importance
        if bins is not None:
            counts, widths = bins
            if dtype.is_integer:  # the values of a wide bin lie anywhere between two codes, not at its centre
                squares = jnp.where((squares <= 0.25) & (2 * widths > grid.scale), 1 / 12, squares)
            squares = counts * squares
        return squares.sum(shared, keepdims=True) * (grid.scale / full_step) ** 2

    def search(best: Any, factors: np.ndarray, propose: Callable[[Array, Array, Array], tuple[Array, Array]]) -> Any:
        def keep_better(so_far: Any, factor: Array) -> tuple[Any, None]:
            bottom, top = propose(best[1], best[2], factor)
            tried = (error(bottom, top), bottom, top)
            return tuple(jnp.where(tried[0] < so_far[0], new, old) for new, old in zip(tried, so_far)), None

        return lax.scan(keep_better, best, jnp.asarray(factors))[0]

    best = search((jnp.full_like(low, np.inf), low, high), _COARSE, lambda a, b, f: (low * f, high * f))
    if not symmetric:
        best = search(best, _COARSE, lambda a, b, f: (low * f, b))
        best = search(best, _COARSE, lambda a, b, f: (a, high * f))
    return search(best, _FINE, lambda a, b, f: (jnp.maximum(a * f, low), jnp.minimum(b * f, high)))[1:]

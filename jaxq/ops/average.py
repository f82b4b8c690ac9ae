"""Weighted means of codes, which pools, means and linear resizing share."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.arguments import MAX_FLOAT
from jaxq.core.description import describe_grid
from jaxq.core.element import element_of
from jaxq.core.granularity import Shape
from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, codes_of, grid_of
from jaxq.core.real import kept_grid, real
from jaxq.core.rounding import divide, rounding_barrier
from jaxq.core.sizes import is_symbolic
from jaxq.core.ste import from_real, from_scaled, to_scaled

Ties: TypeAlias = Literal["even", "away"]


def checked_ties(ties: Any, q: QTensor, out: QParams | None) -> Ties:
    if not isinstance(ties, str) or ties not in ("even", "away"):
        raise ValueError(f"ties must be 'even' or 'away', got {ties!r}. A full-integer plan's pools use 'away'.")
    if ties == "away" and (dtype := (q if out is None else out).dtype).bits > 16:
        raise ValueError(f"ties='away' is for results of up to 16 bits, got {dtype}. Leave it out.")
    return "away" if ties == "away" else "even"


def tie_breaking(grid: Grid) -> Grid:
    """Return a grid whose scale is slightly smaller, so that ties round away from zero.

    A mean of codes is often an exact tie, which a runtime's float sum would otherwise break at random.
    """
    return grid._replace(scale=rounding_barrier(grid.wide_scale * np.float32(1 - 2.0 ** -(grid.dtype.bits + 6))))


def rounded_mean(value: Array, grid: Grid | QParams, ties: Ties) -> QTensor:
    """Quantize a mean that had to be computed in floats."""
    if ties == "even":
        return from_real(value, grid)
    grid = fit(grid, value.shape) if isinstance(grid, QParams) else grid
    return from_scaled(to_scaled(value, tie_breaking(grid)), jnp.where(value == value, value, 0), grid, value)


def shared_grid(q: QTensor, axes: Shape, fix: str) -> Grid:
    """Return the tensor's grid, and raise unless it is constant along `axes`."""
    if any(grid_of(q).counts[axis] != 1 for axis in axes):
        raise ValueError(f"q is {describe_grid(q)}, so it has no one grid to keep across axes {axes}. {fix}.")
    return kept_grid(q).spread(q.shape, axes)


def average(
    q: QTensor,
    out: QParams | None,
    axes: Shape,
    terms: int,
    add_up: Callable[..., Array],
    count: Any,
    ties: Ties,
    drop: Shape = (),
) -> QTensor:
    """Compute `add_up(q) / count`, and remove the axes in `drop`.

    `add_up` sums along `axes`, with integer weights that add up to at most `terms`.
    """
    float_reference = divide(sums := add_up(real(q)), count).squeeze(drop)
    if out is not None and any(grid_of(q).counts[axis] != 1 for axis in axes):
        return rounded_mean(jnp.where(jnp.isnan(sums).squeeze(drop), jnp.nan, float_reference), out, ties)
    # Ties are common here, so add integers, whose sum does not depend on the order of the terms.
    grid = shared_grid(q, axes, "Pass out_scale").spread(q.shape, tuple(range(max(drop, default=0))))
    full = grid.spread(q.shape)
    total = _sum_of_codes(q, full.zero_point, terms, add_up)
    scaled, total = divide(total, count).squeeze(drop), total.squeeze(drop)
    target = grid.map(lambda leaf: leaf.squeeze(drop)) if out is None else fit(out, scaled.shape)
    if out is None and ties == "even":
        return from_scaled(scaled, float_reference, target, total)
    step = (tie_breaking(target) if ties == "away" else target).spread(scaled.shape).step
    ratio = jnp.clip(divide(full.step.squeeze(drop), step), -MAX_FLOAT, MAX_FLOAT)
    return from_scaled(rounding_barrier(scaled * lax.stop_gradient(ratio)), float_reference, target, total)


def _sum_of_codes(q: QTensor, zero_point: Array, terms: int, add_up: Callable[..., Array]) -> Array:
    if not q.dtype.is_integer:  # The barriers keep the order of the float sum independent of the surrounding ops.
        values = element_of(q.dtype).decode(codes_of(q), zero_point)
        return lax.optimization_barrier(add_up(lax.optimization_barrier(values)))
    codes, total = codes_of(q).astype(jnp.int32), jnp.float32(0)
    width = 1 if is_symbolic(terms) else max(1, 30 - terms.bit_length())
    for shift in reversed(range(0, q.dtype.bits, width)):
        mask = -1 if shift + width >= q.dtype.bits else 2**width - 1
        digits = ((codes >> shift) & mask) - ((zero_point >> shift) & mask)
        total = total + add_up(digits).astype(jnp.float32) * 2.0**shift
    return total

"""How an op makes its result: it converts real values to codes, with the straight-through estimator (STE).

An op's kernel gives the codes. Its *float reference* is the same op on real values, and only its gradient is used.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.grad_carrier import expecting_floats
from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, assemble
from jaxq.core.rounding import divide


def ste_surrogate(float_reference: Array, scaled: Array, grid: Grid) -> Array:
    """Return a float whose gradient is the straight-through estimator of rounding `float_reference` onto `grid`.

    `scaled` is `float_reference / scale` as the kernel computed it. The scale's gradient is the rounding error itself,
    not a difference of two large sums, so it stays accurate at 16 bits.
    """
    grid, scaled = grid.spread(scaled.shape), lax.stop_gradient(scaled)
    nearest = grid.element.nearest(scaled, lax.stop_gradient(grid.zero_point).astype(jnp.float32))
    clipped = grid.element.clips(scaled, nearest)
    error = nearest - scaled
    if grid.zero_point.dtype == jnp.float32:  # A learned zero point moves the values of the end codes.
        nearest += lax.stop_gradient(grid.zero_point) - grid.zero_point
    return jnp.where(clipped, 0, float_reference) + jnp.where(clipped, nearest, error) * grid.step


def from_scaled(scaled: Array, float_reference: Array, grid: Grid, source: Array | None = None) -> QTensor:
    """Build an op's result from `scaled`, which is its value in units of the output's scale.

    `scaled` holds no NaN. If the output type can represent NaN, it is copied from `source`.
    """
    zero_point = grid.spread(scaled.shape).zero_point.astype(jnp.int32)
    encoded = jnp.where(source == source, scaled, source) if grid.element.has_nan and source is not None else scaled
    codes = grid.element.encode(lax.stop_gradient(encoded), zero_point)
    return assemble(codes, grid, expecting_floats(ste_surrogate(float_reference, scaled, grid)))


def to_scaled(value: Array, grid: Grid) -> Array:
    return divide(lax.stop_gradient(value), lax.stop_gradient(grid.spread(value.shape).step))


def from_real(value: Array, grid: Grid | QParams) -> QTensor:
    """Build an op's result by quantizing its float reference once."""
    grid = fit(grid, value.shape) if isinstance(grid, QParams) else grid
    return from_scaled(to_scaled(value, grid), jnp.where(value == value, value, np.float32(0)), grid, value)

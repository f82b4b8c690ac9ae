"""How an op makes its result: it converts real values to codes, with the straight-through estimator (STE).

An op's kernel gives the codes. Its *float reference* is the same op on real values, and only its gradient is used.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.grad_carrier import expecting_floats
from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, assemble, codes_of, grad_carrier_of, grid_of
from jaxq.core.qtype import binary
from jaxq.core.rounding import divide


def ste_surrogate(float_reference: Array, scaled: Array, grid: Grid, drawn: Array | None = None) -> Array:
    """Return a float whose gradient is the straight-through estimator of rounding `float_reference` onto `grid`.

    `scaled` is `float_reference / scale` as the kernel computed it. The scale's gradient is the rounding error itself,
    not a difference of two large sums, so it stays accurate at 16 bits. `drawn` is `scaled` after any stochastic
    rounding.
    """
    grid, scaled = grid.spread(scaled.shape), lax.stop_gradient(scaled)
    zero_point = lax.stop_gradient(grid.zero_point).astype(jnp.float32)
    nearest = grid.element.nearest(scaled, zero_point)
    if grid.dtype == binary:
        # A sign does not depend on the scale. Nor is it ever clipped, or a large weight could never change sides.
        return float_reference + (nearest if drawn is None else drawn) * grid.step
    clipped = grid.element.clips(scaled, nearest)
    error = (nearest if drawn is None else grid.element.nearest(drawn, zero_point)) - scaled
    if grid.zero_point.dtype == jnp.float32:  # A learned zero point moves the values of the end codes.
        nearest += lax.stop_gradient(grid.zero_point) - grid.zero_point
    return jnp.where(clipped, 0, float_reference) + jnp.where(clipped, nearest, error) * grid.step


def from_scaled(
    scaled: Array, float_reference: Array, grid: Grid, source: Array | None = None, noise: Array | None = None
) -> QTensor:
    """Build an op's result from `scaled`, which is its value in units of the output's scale.

    `scaled` holds no NaN. If the output type can represent NaN, it is copied from `source`. With `noise`, which is
    uniform in [0, 1), the rounding is stochastic.
    """
    zero_point = grid.spread(scaled.shape).zero_point.astype(jnp.int32)
    drawn = None if noise is None else grid.element.drawn(lax.stop_gradient(scaled), noise)
    encoded = scaled if drawn is None else drawn
    if grid.element.has_nan and source is not None:
        encoded = jnp.where(source == source, encoded, source)
    codes = grid.element.encode(lax.stop_gradient(encoded), zero_point)
    return assemble(codes, grid, expecting_floats(ste_surrogate(float_reference, scaled, grid, drawn)))


def to_scaled(value: Array, grid: Grid) -> Array:
    return divide(lax.stop_gradient(value), lax.stop_gradient(grid.spread(value.shape).step))


def from_real(value: Array, grid: Grid | QParams, noise: Array | None = None) -> QTensor:
    """Build an op's result by quantizing its float reference once."""
    grid = fit(grid, value.shape) if isinstance(grid, QParams) else grid
    return from_scaled(to_scaled(value, grid), jnp.where(value == value, value, np.float32(0)), grid, value, noise)


def from_real_in_range(value: Array, qparams: QParams, in_range: Array) -> QTensor:
    """Quantize on a grid that was made for the values `in_range`. All those keep their gradient, also at the ends."""
    grid = fit(qparams, value.shape)
    codes, spread = codes_of(from_real(lax.stop_gradient(value), lax.stop_gradient(grid))), grid.spread(value.shape)
    # XLA writes out a quotient that two ops read. Up to 8 bits, a product keeps enough digits of the rounding error.
    scaled = to_scaled(value, grid) if grid.dtype.bits > 8 else lax.stop_gradient(value * (1 / spread.step))
    error = grid.element.decode(codes, spread.zero_point.astype(jnp.int32)) - scaled
    surrogate = jnp.where(in_range, value, 0) + jnp.where(in_range, error, 0) * spread.step
    return assemble(codes, grid, expecting_floats(surrogate))


def with_gradient_where_clipped(q: QTensor, value: Array, chosen: Array) -> QTensor:
    """Return `q`, which is `value` quantized, but let the `chosen` values keep their gradient if they were clipped."""
    if (carrier := grad_carrier_of(q)) is None:
        return q
    grid, scaled = grid_of(q).widened().spread(q.shape), to_scaled(value, grid_of(q).widened())
    clipped = grid.element.clips(scaled, grid.element.nearest(scaled, grid.zero_point.astype(jnp.float32)))
    return assemble(codes_of(q), grid_of(q), carrier + jnp.where(chosen & clipped, value, 0))

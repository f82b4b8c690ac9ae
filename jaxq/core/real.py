"""From codes to real values, with their gradient: how an op reads its operands."""

from typing import Any

import numpy as np
from jax import Array

from jaxq.core.arguments import as_qtensor
from jaxq.core.grad_carrier import straight_through
from jaxq.core.grid import Grid
from jaxq.core.qtensor import (
    QTensor,
    as_sorted,
    assemble,
    codes_of,
    grad_carrier_of,
    grid_of,
    order_of,
    packing_of,
    stored_codes,
    with_order,
)
from jaxq.core.rounding import rounding_barrier, saturating_rounding_barrier, widen
from jaxq.core.scales import nonzero_scale


def integer_parts(q: QTensor) -> tuple[Array, Array]:
    """Decoded codes, as float32, and the scales that make them real. The two broadcast."""
    grid = grid_of(q).widened().spread(q.shape)
    return grid.times_multiplier(grid.element.decode(codes_of(q), grid.zero_point)), grid.scale


def kept_grid(q: QTensor) -> Grid:
    """The tensor's grid, for an op that rounds its result onto it."""
    grid = grid_of(q)
    return grid._replace(scale=nonzero_scale(grid.wide_scale))


def real(x: Any) -> Array:
    """An operand's float32 value, with its gradient."""
    if not isinstance(x, QTensor):
        return rounding_barrier(widen(x))
    whole, scale = integer_parts(x)
    # Float8 may hold infinity, and so may a scale that overflowed its type. That must show.
    barrier = saturating_rounding_barrier if x.scale_dtype == np.float32 and x.dtype.is_integer else rounding_barrier
    value, carrier = barrier(whole * scale), grad_carrier_of(x)
    return value if carrier is None else straight_through(value, carrier)


def live(q: QTensor) -> QTensor:
    """Let a frozen tensor share a `scan` carry or a `cond` with a trained one, inside `differentiable`.

    >>> def loss(x):
    ...     start = jaxq.live(jaxq.QTensor(jnp.zeros(2, jnp.int8), 0.5))
    ...     total, _ = jax.lax.scan(lambda q, _: (jaxq.add(q, x, 0.5), None), start, length=3)
    ...     return jaxq.dequantize(total).sum()
    >>> jax.grad(jaxq.differentiable(loss))(jnp.ones(2)).tolist()
    [3.0, 3.0]
    """
    if grad_carrier_of(as_qtensor(q)) is not None:
        return q
    return with_order(assemble(stored_codes(q), grid_of(as_sorted(q)), real(q), packing_of(q)), order_of(q))

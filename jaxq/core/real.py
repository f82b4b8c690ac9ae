"""How an op reads its operands: it converts codes to real values that carry their gradient."""

from typing import Any

import numpy as np
from jax import Array

from jaxq.core.arguments import as_qtensor
from jaxq.core.grad_carrier import straight_through
from jaxq.core.grid import Grid
from jaxq.core.qtensor import (
    QTensor,
    assemble,
    codes_of,
    grad_carrier_of,
    grid_of,
    order_of,
    packing_of,
    stored_codes,
    stored_grid,
    transforms_of,
    with_order,
    with_transforms,
    without_transforms,
)
from jaxq.core.rounding import rounding_barrier, saturating_rounding_barrier, widen
from jaxq.core.scales import nonzero_scale
from jaxq.core.transforms import restored


def integer_parts(q: QTensor) -> tuple[Array, Array]:
    """Return the decoded codes as float32, and the scales that turn them into real values. The two broadcast."""
    grid = grid_of(q).widened().spread(q.shape)
    return grid.times_multiplier(grid.element.decode(codes_of(q), grid.zero_point)), grid.scale


def kept_grid(q: QTensor) -> Grid:
    """Return the tensor's grid with no zero scale, for an op that rounds its result onto it."""
    grid = grid_of(q)
    return grid._replace(scale=nonzero_scale(grid.wide_scale))


def real(x: Any) -> Array:
    """Return an operand's float32 value, with its gradient."""
    if not isinstance(x, QTensor):
        return rounding_barrier(widen(x))
    if any(carried.transform.mixes_inputs for carried, _ in transforms_of(x)):
        return rounding_barrier(restored(real(without_transforms(x)), transforms_of(x)))
    whole, scale = integer_parts(x)
    # Float8 codes may be infinite, and so may a scale that overflowed its type. Saturating would hide that.
    barrier = saturating_rounding_barrier if x.scale_dtype == np.float32 and x.dtype.is_integer else rounding_barrier
    value, carrier = barrier(whole * scale), grad_carrier_of(x)
    return value if carrier is None else straight_through(value, carrier)


def live(q: QTensor) -> QTensor:
    """Let a frozen tensor share a `scan` carry or a `cond` with a trained one, inside `differentiable`.

    JAX needs both to have the same pytree structure, and a tensor that is being differentiated has one more leaf.

    Args:
        q: The frozen tensor.

    Returns:
        A QTensor with the values of `q` and the pytree structure of a trained tensor.

    Examples:
        >>> def loss(x):
        ...     start = jaxq.live(jaxq.QTensor(jnp.zeros(2, jnp.int8), 0.5))
        ...     total, _ = jax.lax.scan(lambda q, _: (jaxq.add(q, x, 0.5), None), start, length=3)
        ...     return jaxq.dequantize(total).sum()
        >>> jax.grad(jaxq.differentiable(loss))(jnp.ones(2)).tolist()
        [3.0, 3.0]
    """
    if grad_carrier_of(as_qtensor(q)) is not None:
        return q
    tensor = assemble(stored_codes(q), stored_grid(q), real(without_transforms(q)), packing_of(q))
    return with_transforms(with_order(tensor, order_of(q)), transforms_of(q))

"""A product with concatenated weights, as in a fused LSTM cell, rewritten as one product for each of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from jaxq.model.views import dtype_of, shape_of
from jaxq.ops.dot_lowering import free_axes


def unfused(eqn: JaxprEqn, makers: dict[Any, JaxprEqn], is_weight: Callable[[Any], bool]) -> JaxprEqn:
    """An equation with the same result. `makers` gives the equation that made each earlier variable."""
    if eqn.primitive.name != "dot_general" or jax.sharding.get_abstract_mesh().explicit_axes:
        return eqn
    for side in 1, 0:
        joined, casts = _concatenation(eqn.invars[side], makers)
        if joined is None or not all(map(is_weight, joined.invars)) or is_weight(eqn.invars[1 - side]):
            continue
        if (axis := _result_axis(eqn, side, joined.params["dimension"])) is not None:
            return _call_per_part(eqn, side, joined.invars, casts, axis)
    return eqn


def _concatenation(var: Any, makers: dict[Any, JaxprEqn]) -> tuple[JaxprEqn | None, list[Any]]:
    """The concatenation that made `var`, if one did, and the types that it has been cast to since."""
    maker = None if isinstance(var, Literal) else makers.get(var)
    if maker is not None and maker.primitive.name == "convert_element_type":
        joined, casts = _concatenation(maker.invars[0], makers)
        return joined, [*casts, dtype_of(var)]
    return (maker if maker is not None and maker.primitive.name == "concatenate" else None), []


def _result_axis(eqn: JaxprEqn, side: int, axis: int) -> int | None:
    """Where an operand's axis lands in the result, unless it is contracted or is a batch axis."""
    contracted, batch = eqn.params["dimension_numbers"]
    free = [free_axes(len(shape_of(eqn.invars[i])), contracted[i], batch[i]) for i in (0, 1)]
    if axis not in free[side]:
        return None
    return len(batch[0]) + (len(free[0]) if side else 0) + free[side].index(axis)


def _call_per_part(eqn: JaxprEqn, side: int, parts: list[Any], casts: list[Any], axis: int) -> JaxprEqn:
    def products(x: Array, *weights: Array) -> Array:
        cast = (functools.reduce(lax.convert_element_type, casts, weight) for weight in weights)
        return lax.concatenate([eqn.primitive.bind(*((x, w) if side else (w, x)), **eqn.params) for w in cast], axis)

    operands = [eqn.invars[1 - side], *parts]
    (call,) = jax.make_jaxpr(jax.jit(products))(
        *(jax.ShapeDtypeStruct(shape_of(v), dtype_of(v)) for v in operands)
    ).eqns
    return call.replace(invars=operands, outvars=eqn.outvars)

"""Proves from its jaxpr that a float function is never negative. Such a result needs no codes for negative values."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxq.core.granularity import Shape


class Bounds(NamedTuple):
    """What is known of all the values of an array. The default is that nothing is."""

    low: float = -math.inf
    high: float = math.inf
    may_be_nan: bool = True


def is_never_negative(fn: Callable[[Array], Array], shape: Shape) -> bool:
    """Whether `fn` is provably never negative, for any float32 input of this shape that holds no NaN."""
    traced = jax.make_jaxpr(lambda x: fn(x))(jax.ShapeDtypeStruct(shape, jnp.float32))
    return all(result.low >= 0 for result in _bounds_of_results(traced.jaxpr, [Bounds(may_be_nan=False)]))


def _bounds_of_results(jaxpr: Any, arguments: Sequence[Bounds]) -> list[Bounds]:
    known = dict(zip(jaxpr.invars, arguments))

    def read(var: Any) -> Bounds:
        if isinstance(var, Literal) and np.ndim(var.val) == 0 and np.isrealobj(var.val) and var.val == var.val:
            return Bounds(float(var.val), float(var.val), may_be_nan=False)
        return Bounds() if isinstance(var, Literal) else known.get(var, Bounds())

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if eqn.primitive.name in _CALLS:
            known.update(zip(eqn.outvars, _bounds_of_results(next(jaxprs_in_params(eqn.params)), operands)))
        elif eqn.primitive.name == "ne" and eqn.invars[0] is eqn.invars[1] and not operands[0].may_be_nan:
            known[eqn.outvars[0]] = Bounds(0, 0)  # softplus has a branch that only NaN takes.
        # Integers can wrap around, so only floats are tracked.
        elif len(eqn.outvars) == 1 and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
            known[eqn.outvars[0]] = _bounds_of(eqn, *operands)
    return [read(var) for var in jaxpr.outvars]


_CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"
_KEEPS_VALUES = "broadcast_in_dim", "convert_element_type", "copy", "reshape", "stop_gradient"
_RANGES = {"logistic": (0, 1), "tanh": (-1, 1), "erf": (-1, 1), "sin": (-1, 1), "cos": (-1, 1), "erfc": (0, 2)}
_NEVER_NEGATIVE = "abs", "exp", "exp2", "sqrt", "square"


def _bounds_of(eqn: JaxprEqn, *operands: Bounds) -> Bounds:
    match eqn.primitive.name, operands:
        case name, (x, *_) if name in _KEEPS_VALUES:
            return x
        case name, _ if name in _RANGES:
            return Bounds(*_RANGES[name])
        case name, _ if name in _NEVER_NEGATIVE or (name == "integer_pow" and eqn.params["y"] % 2 == 0):
            return Bounds(0)
        case "mul", _ if eqn.invars[0] is eqn.invars[1]:
            return Bounds(0)
        case "mul" | "div", (x, y) if x.low >= 0 and y.low >= 0:
            return Bounds(0)
        case "log1p" | "reduce_sum" | "integer_pow" | "pow", (x, *_) if x.low >= 0:
            return Bounds(0)
        case "log", (x,) if x.low >= 1:
            return Bounds(0)
        case "max", (x, y):
            return Bounds(max(x.low, y.low), max(x.high, y.high))
        case "min", (x, y):
            return Bounds(min(x.low, y.low), min(x.high, y.high))
        case "clamp", (low, x, high):
            return Bounds(min(max(x.low, low.low), high.low), high.high)
        case "add", (x, y):
            return _sum(x, y)
        case "sub", (x, y):
            return _sum(x, y._replace(low=-y.high, high=-y.low))
        case "select_n", (which, *cases):
            cases = cases[:1] if which.high == 0 else cases
            return Bounds(min(x.low for x in cases), max(x.high for x in cases))
    return Bounds()


def _sum(x: Bounds, y: Bounds) -> Bounds:
    low, high = x.low + y.low, x.high + y.high
    one_is_finite = math.isfinite(x.high - x.low) or math.isfinite(y.high - y.low)
    if math.isnan(low) or math.isnan(high):  # An infinite constant was added to an infinite bound of the opposite sign.
        return Bounds()
    return Bounds(low, high, x.may_be_nan or y.may_be_nan or not one_is_finite)

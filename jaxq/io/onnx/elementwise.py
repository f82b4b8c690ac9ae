"""Elementwise primitives. Where ONNX's op differs from XLA's, extra nodes reproduce XLA's results."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import Array, lax

from jaxq.core.sizes import is_symbolic
from jaxq.graph.nodes import Node
from jaxq.io.lowering import formulas
from jaxq.io.lowering.tensor import Tensor, scalar
from jaxq.io.onnx.writer import Writer, cast, elementwise, widened

_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log max min mul neg pow sign sin sinh"
)
_ARITHMETIC = {name: name.capitalize() for name in [*_SAME_NAME.split(), "sqrt", "sub", "tan", "tanh"]}
_ARITHMETIC |= {"add_any": "Add"}
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}


def _could_become_gemm(x: Tensor) -> bool:
    """Whether ONNX Runtime would fuse the quantized MatMul that computes `x` with a following Add.

    It would then run the resulting Gemm in float, or round the addend.
    """
    product = x.data.producer() if isinstance(x.data, ir.Value) else None
    if product is None or product.op_type != "MatMul" or (x.ndim > 2 and is_symbolic(*x.shape)):
        return False
    return any(node.op_type == "DequantizeLinear" for node in product.predecessors())


def _unchanged_operand(op: str, xs: Sequence[Tensor]) -> Tensor | None:
    """The other operand if the op only adds or subtracts zero, or multiplies or divides by one. Otherwise None.

    ONNX Runtime removes such an op, and may then fuse its neighbours. Leaving it out here lets the checks for unwanted
    fusions see the same neighbours as the runtime does.
    """
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(op)
    pairs = [] if neutral is None else [xs, xs[::-1]] if op in ("Add", "Mul") else [xs]
    return next((x for x, y in pairs if y.is_constant and y.data.size == 1 and y.data.item() == neutral), None)


def _arithmetic(b: Writer, node: Node, *xs: Tensor) -> Tensor:
    dtype, op = node.outputs[0].dtype, _ARITHMETIC[node.name]
    if (x := _unchanged_operand(op, xs)) is not None and (x.dtype, x.shape) == (dtype, node.outputs[0].shape):
        return x
    op = "Sum" if op == "Add" and any(map(_could_become_gemm, xs)) else op
    return cast(b, elementwise(b, op, *(widened(b, cast(b, x, dtype)) for x in xs)), dtype)


def _compare(b: Writer, node: Node, *xs: Tensor) -> Tensor:
    return elementwise(b, _COMPARISONS[node.name], *(widened(b, x) for x in xs), dtype=np.dtype(bool))


def _logical(b: Writer, node: Node, *xs: Tensor) -> Tensor:
    if xs[0].dtype == bool:
        return elementwise(b, node.name.capitalize(), *xs)
    b.require(18)
    return elementwise(b, f"Bitwise{node.name.capitalize()}", *xs)


def where(b: Writer, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return cast(b, elementwise(b, "Where", condition, widened(b, x), widened(b, y)), x.dtype)


def _select(b: Writer, node: Node, which: Tensor, *cases: Tensor) -> Tensor:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = where(b, which if which.dtype == bool else b.call(lax.ge, which, scalar(i, which.dtype)), case, result)
    return result


def _divide(b: Writer, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if _unchanged_operand("Div", (x, y)) is not None and x.shape == node.outputs[0].shape:
        return x
    # ONNX and XLA both round an integer quotient towards zero.
    if x.dtype.kind == "f" or (y.is_constant and (y.data > 0).all()):
        return cast(b, elementwise(b, "Div", widened(b, x), widened(b, y)), x.dtype)
    # XLA defines results for two cases that would trap on a CPU: dividing by zero, and dividing the lowest integer by
    # minus one.
    all_ones, is_signed = np.array(-1).astype(x.dtype), x.dtype.kind == "i"
    traps = b.call(lambda y: (y == 0) | (y == all_ones) if is_signed else y == 0, y)
    safe = where(b, traps, scalar(1, y.dtype), y)
    quotient = cast(b, elementwise(b, "Div", widened(b, x), widened(b, safe)), x.dtype)
    return where(b, traps, b.call(lambda x, y: jnp.where(y == 0, all_ones, -x), x, y), quotient)


def _remainder(b: Writer, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return elementwise(b, "Mod", x, y, fmod=1)
    return b.call(lambda x, y: x - lax.div(x, y) * y, x, y)


def _round(b: Writer, node: Node, x: Tensor) -> Tensor:
    def away_from_zero(x: Array) -> Array:
        whole = jnp.floor(abs(x))
        return jnp.sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)

    to_even = node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return elementwise(b, "Round", x) if to_even else b.call(away_from_zero, x)


def _logistic(b: Writer, node: Node, x: Tensor) -> Tensor:
    """Prefer a formula to ONNX Runtime's Sigmoid, whose absolute error of about 1e-7 swamps small results."""
    return elementwise(b, "Sigmoid", x) if b.quantizers.keeps_layers else b.call(lambda x: 1 / (1 + jnp.exp(-x)), x)


@functools.cache
def _erfc_coefficients() -> list[Any]:
    """The coefficients of a polynomial in `t = 2 / (2 + x)` that approximates `erfc(x) * exp(x * x) / t`.

    The fit holds up to the `x` at which the result underflows in float32.
    """

    def exact(t: float) -> float:
        return math.erfc(x := 2 / t - 2) * math.exp(x * x) / t

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 9, (2 / 13, 1))
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _erfc(x: Array) -> Array:
    """`1 - erf(x)` would lose every digit of a small result."""
    t = 2 / (2 + abs(x))
    highest, *others = reversed(_erfc_coefficients())
    tail = functools.reduce(lambda total, term: total * t + term, others, highest) * t * jnp.exp(-x * x)
    return jnp.where(x < 0.5, 1 - lax.erf(x), tail)


def _atan2(y: Array, x: Array) -> Array:
    angle = jnp.arctan(jnp.where(y == 0, 0, y / x))
    return jnp.where(_is_negative(x), angle + jnp.where(_is_negative(y), -np.pi, np.pi), angle)


def _is_negative(x: Array) -> Array:
    return (x < 0) | (1 / x < 0)  # The second test catches minus zero.


_FORMULAS: dict[str, Callable[..., Array]] = {
    **formulas.FORMULAS,
    "atan2": _atan2,
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "erfc": _erfc,
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: jnp.log(x) / float(np.log(2)),
    "ne": lambda x, y: ~(x == y),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "square": lambda x: x * x,
}


def _formula(fn: Callable[..., Array], b: Writer, node: Node, *xs: Tensor) -> Tensor:
    return b.call(fn, *xs)


OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(["and", "not", "or", "xor"], _logical),
    **{name: functools.partial(_formula, fn) for name, fn in _FORMULAS.items()},
    "convert_element_type": functools.partial(formulas.convert, cast),
    "div": _divide,
    "integer_pow": formulas.integer_pow,
    "logistic": _logistic,
    "rem": _remainder,
    "round": _round,
    "rsqrt": lambda b, node, x: elementwise(b, "Reciprocal", elementwise(b, "Sqrt", x)),
    "select_n": _select,
}

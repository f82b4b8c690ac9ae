"""What each op of a full-integer model is in jaxq's own ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, assemble, codes_of, grid_of
from jaxq.core.real import real
from jaxq.ops.activations import clamp, hardtanh, leaky_relu, relu
from jaxq.ops.arithmetic import add, add_relu, mul, sub
from jaxq.ops.concatenate import concatenate, stack
from jaxq.ops.elementwise import elementwise, softmax
from jaxq.ops.pad import pad
from jaxq.ops.pooling import avg_pool, max_pool, mean
from jaxq.ops.quantize import quantize
from jaxq.ops.resize import resize
from jaxq.planning.integer.ops import IntegerOp

FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(jax.nn, name) for name in ("elu", "selu", "sigmoid", "silu", "softplus", "mish", "tanh")},
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


def run(op: IntegerOp, operands: list[Any], out: QParams | None) -> Any:
    """Runs any op but a product or a shape op. If `out` is None, the result keeps its operand's grid or is float."""
    if op.kind == "add" and op.clamp == (0, math.inf):
        return add_relu(operands[0], operands[1], out)
    return clamped(op, _KINDS[op.kind](op, out, *operands))


def clamped(op: IntegerOp, result: Any) -> Any:
    if op.clamp is None:
        return result
    if not isinstance(result, QTensor):
        return clamp_function(*op.clamp)(result)
    return relu(result) if op.clamp == (0, math.inf) else hardtanh(result, *op.clamp)


def clamp_function(low: float, high: float) -> Callable[[Array], Array]:
    return (
        jax.nn.relu if (low, high) == (0, math.inf) else jax.tree_util.Partial(clamp, np.float32(low), np.float32(high))
    )


def moved(q: QTensor, move: Callable[[Array], list[Array]]) -> list[QTensor]:
    """Applies a function that only picks and places values to the codes of a per-tensor `q`."""
    grid = grid_of(q)
    return [
        assemble(codes, grid.map(functools.partial(jnp.reshape, shape=(1,) * codes.ndim)), carrier)
        for codes, carrier in zip(move(codes_of(q)), move(real(q)))
    ]


def _masked(q: QTensor, kept: Array, factor: float = 1) -> QTensor:
    """Computes `where(kept, factor * q, 0)` with no rounding, by changing the scale."""
    grid, codes = grid_of(q), codes_of(q)
    codes = jnp.where(kept, codes, grid.zero_point.astype(codes.dtype))
    return assemble(codes, grid._replace(scale=grid.scale * np.float32(factor)), jnp.where(kept, real(q) * factor, 0))


def _softmax(op: IntegerOp, out: QParams | None, q: QTensor, mask: Array | None = None) -> Any:
    if mask is None:
        return softmax(q, op.options["axis"], out)
    scores = jnp.where(mask == op.options["kept"], real(q), np.float32(op.options["filler"]))
    # Between barriers, its sum is taken in the same order whatever surrounds it.
    shares = lax.optimization_barrier(jax.nn.softmax(lax.optimization_barrier(scores), op.options["axis"]))
    return shares if out is None else quantize(shares, out)


def _concatenate(op: IntegerOp, out: QParams | None, *parts: QTensor) -> QTensor:
    return (stack if op.options["stacks"] else concatenate)(parts, op.options["axis"], out or parts[0].qparams)


def _affine(op: IntegerOp, out: QParams | None, q: QTensor) -> Any:
    factor, shift = op.options["factor"], op.options["shift"]
    return add(shift, q, out, alpha=factor) if shift else mul(q, factor, out)


_KINDS: dict[str, Callable[..., Any]] = {
    "add": lambda op, out, a, b: add(a, b, out),
    "sub": lambda op, out, a, b: sub(a, b, out),
    "mul": lambda op, out, a, b: mul(a, b, out),
    "affine": _affine,
    "clamp": lambda op, out, q: q,
    "leaky_relu": lambda op, out, q: leaky_relu(q, op.options["slope"], out),
    "elementwise": lambda op, out, q: elementwise(FUNCTIONS[op.options["function"]], q, out),
    "softmax": _softmax,
    "max_pool": lambda op, out, q: max_pool(q, **op.options),
    "avg_pool": lambda op, out, q: avg_pool(q, **op.options, ties="away"),
    "mean": lambda op, out, q: mean(q, **op.options, out_scale=out),
    "resize": lambda op, out, q: resize(q, op.results[0].shape, "linear", **op.options, ties="away"),
    "pad": lambda op, out, q: pad(q, **op.options),
    "concatenate": _concatenate,
    "join": _concatenate,
    "dropout": lambda op, out, q, mask: _masked(q, mask == op.options["kept"], op.options["factor"]),
}

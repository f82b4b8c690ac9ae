"""The ops of a full-integer model: each is a float op between its operands' grids and its own, which runtimes fuse."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams
from jaxq.core.qtype import QType
from jaxq.export import indexing, layers, products, reductions, shapes
from jaxq.export.builder import Unsupported
from jaxq.export.elementwise import where
from jaxq.export.tensor import (
    FLOAT,
    Tensor,
    Writer,
    arranged,
    elementwise,
    emit,
    permuted,
    regroup,
    reshape,
    scalar,
    untranspose,
    value,
)
from jaxq.model import lowering
from jaxq.model.graph import Node
from jaxq.model.integer_ops import IntegerOp, SharedGrid


class NamedGrid(NamedTuple):
    name: str
    scale: float
    zero_point: int
    dtype: QType

    def of_rank(self, ndim: int) -> Grid:
        ones = (1,) * ndim
        return Grid(np.full(ones, self.scale, np.float32), np.full(ones, self.zero_point, np.int32), self.dtype)  # type: ignore[arg-type]


class Coded(NamedTuple):
    """A value on its shared grid."""

    q: Any  # what the writer's `quantizers` made of it
    grid: NamedGrid

    def moved(self, codes: Tensor) -> "Coded":
        return Coded(self.q._replace(codes=codes), self.grid)


def named_grid(b: Writer, shared: SharedGrid, stored: QParams) -> NamedGrid:
    """Runtimes take signed codes to be symmetric, so an affine grid is written as the unsigned one of equal values."""
    dtype, shift = stored.dtype, 0
    if dtype.signed and not dtype.narrow and not shared.spec.symmetric:
        dtype, shift = QType(dtype.bits, signed=False), -dtype.qmin
    return NamedGrid(
        shared.name + b.layer(shared.layers.counters), float(stored.scale), int(stored.zero_point) + shift, dtype
    )


def grid_holding(number: float, bits: int, name: str = "") -> NamedGrid:
    """One of whose codes is exactly this number."""
    dtype = QType(bits, signed=False)
    return NamedGrid(name, float(abs(np.float32(number))) / 2 ** (bits - 1) or 1, dtype.qmax * (number < 0), dtype)


def quantize(b: Writer, x: Tensor, grid: NamedGrid, breaks_ties: bool = False) -> Coded:
    return Coded(b.quantizers.quantize(b, x, grid.of_rank(x.ndim), grid.name, breaks_ties), grid)


def dequantize(b: Writer, x: Coded, order: Sequence[int] | None = None, fusable: bool = True) -> Tensor:
    """A transpose to `order` is done on the codes, so that nothing stands between the floats and their reader."""
    x = x if order is None else x.moved(arranged(b, x.q.codes, order))
    return b.quantizers.dequantize(b, x.q, fusable)


def finish(b: Writer, op: IntegerOp, y: Tensor, stored: QParams | None) -> Any:
    """An op's float result, clamped and on its grid."""
    if op.grid is None or stored is None:
        return y if op.clamp is None else _clamp(b, y, *op.clamp)
    coded = quantize(b, y, grid := named_grid(b, op.grid, stored))
    if op.clamp is None:
        return coded
    # Clamping after rounding gives the same codes, and leaves a runtime nothing between the op and its grid.
    low, high = (np.rint(bound / grid.scale) + grid.zero_point for bound in op.clamp)
    if low <= grid.dtype.qmin and high >= grid.dtype.qmax and b.quantizers.saturates:
        return coded
    return quantize(b, _clamp(b, dequantize(b, coded), *op.clamp), grid)


def _clamp(b: Writer, x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) == (0, math.inf):
        return elementwise(b, "Relu", x)
    bounds = (value(b, scalar(bound, FLOAT)) if math.isfinite(bound) else None for bound in (low, high))
    return emit(b, "Clip", [value(b, x, x.order), *bounds], FLOAT, x.shape, x.order)


def _integer(b: Writer, node: Node, *inputs: Any) -> Any:
    op: IntegerOp = node.attributes["op"]
    if op.kind == "move":
        return _move(b, node, *inputs)
    if op.kind == "dropout":
        raise Unsupported("it is part of a dropout. Switch the model to inference.")
    stored, inputs = (inputs[-1], inputs[:-1]) if op.grid else (None, inputs)
    if op.kind in ("concatenate", "join"):
        inputs = tuple(x for x in inputs if 0 not in x.q.codes.shape)
    operands = [dequantize(b, x) if isinstance(x, Coded) else x for x in inputs]
    if op.kind == "elementwise":
        y = layers.on_a_grid(b, op.options["function"], operands[0], float(stored.scale) if stored is not None else 0)
    else:
        y = _KINDS[op.kind](b, op, *operands)
    return (
        quantize(b, y, inputs[0].grid, op.kind in ("avg_pool", "resize")) if op.keeps_grid else finish(b, op, y, stored)
    )


def _move(b: Writer, node: Node, x: Coded, *indices: Tensor) -> list[Coded]:
    if node.name == "convert_element_type":
        return [x]
    if all(0 in out.shape for out in node.outputs):
        return [x.moved(shapes.zeros(x.q.codes.dtype, out.shape)) for out in node.outputs]
    if node.name not in shapes.VIEWS:
        return [quantize(b, (indexing.OPS | reductions.OPS)[node.name](b, node, dequantize(b, x), *indices), x.grid)]
    results = shapes.VIEWS[node.name](b, node, x.q.codes)
    return list(map(x.moved, results if isinstance(results, list) else [results]))


def _affine(b: Writer, op: IntegerOp, x: Tensor) -> Tensor:
    """The number is one code on a grid of its own, so that a runtime has an integer kernel for the op."""
    factor, shift = op.options["factor"], op.options["shift"]
    grid = grid_holding(shift or factor, op.grid.spec.dtype.bits if op.grid else 8, f"{b.scope}/number")
    operand = dequantize(b, quantize(b, scalar(shift or factor, FLOAT), grid))
    return (
        elementwise(b, "Mul", x, operand) if not shift else elementwise(b, "Add" if factor > 0 else "Sub", operand, x)
    )


def _softmax(b: Writer, op: IntegerOp, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is not None:
        filler = scalar(op.options["filler"], FLOAT)
        x = where(b, mask, *((x, filler) if op.options["kept"] else (filler, x)))
    axes = op.options["axis"]
    return reductions.softmax(b, x, *axes) if len(axes) == 1 else b.call(lambda x: jax.nn.softmax(x, axes), x)


def _pool(b: Writer, op: IntegerOp, x: Tensor) -> Tensor:
    window = op.nodes[0].regions[0].nodes[0] if op.nodes[0].primitive is None else op.nodes[0]
    if op.kind == "max_pool":
        return reductions.pool(b, "MaxPool", x, window.params)
    return reductions.pool(b, "AveragePool", x, window.params, op.options["count_include_pad"])


def _resize(b: Writer, op: IntegerOp, x: Tensor) -> Tensor:
    shape = op.results[0].shape
    axes = [axis for axis in x.order if shape[axis] != x.shape[axis]]
    if len(axes) > 3:
        raise Unsupported(f"ONNX Runtime resizes three axes at most, got {len(axes)}. Resize in two steps.")
    others = [axis for axis in x.order if axis not in axes]
    image = regroup(b, x, others[:-1], others[-1:], *[[]] * (2 - len(axes)), *([axis] for axis in axes))
    sizes = *image.shape[: image.ndim - len(axes)], *permuted(shape, axes)
    attributes: dict[str, Any] = {"antialias": 1, "exclude_outside": 1} if op.options["antialias"] else {}
    b.require(18 if attributes else 13)
    result = emit(
        b, "Resize", [value(b, image), None, None, b.integers(sizes)], FLOAT, sizes, mode="linear", **attributes
    )
    return untranspose(reshape(b, result, permuted(shape, others + axes)), others + axes)


def _concatenate(b: Writer, op: IntegerOp, *parts: Tensor) -> Tensor:
    return (shapes.stack if op.options["stacks"] else shapes.concatenate)(b, parts, op.options["axis"])


_KINDS: dict[str, Callable[..., Tensor]] = {
    "add": lambda b, op, x, y: elementwise(b, "Add", x, y),
    "sub": lambda b, op, x, y: elementwise(b, "Sub", x, y),
    "mul": lambda b, op, x, y: elementwise(b, "Mul", x, y),
    "max_pool": _pool,
    "avg_pool": _pool,
    "concatenate": _concatenate,
    "join": _concatenate,
    "affine": _affine,
    "clamp": lambda b, op, x: _clamp(b, x, *op.clamp),
    "leaky_relu": lambda b, op, x: elementwise(b, "LeakyRelu", x, alpha=op.options["slope"]),
    "softmax": _softmax,
    "mean": lambda b, op, x: reductions.mean(b, x, op.options["axis"]),
    "resize": _resize,
    "pad": lambda b, op, x: shapes.pad(
        b, x, scalar(0, FLOAT), [(low, high, 0) for low, high in op.options["pad_width"]]
    ),
}


def product_of_activations(b: Writer, node: Node, lhs: Coded, rhs: Coded) -> Tensor:
    contracted, batch = (tuple(pair[1]) for pair in node.params["dimension_numbers"])
    columns = [axis for axis in rhs.q.codes.order if axis not in batch + contracted]
    orders = products.input_order(node, 0, lhs.q.codes), (*batch, *contracted, *columns)
    return products.product(b, node, *(dequantize(b, x, order) for x, order in zip((lhs, rhs), orders)))


def _enter(b: Writer, node: Node, x: Tensor, stored: QParams) -> Coded:
    return quantize(b, x, named_grid(b, node.attributes["grid"], stored))


def _pick(b: Writer, node: Node, stored: Any, *layer: Tensor) -> list[Any]:
    if isinstance(stored, Tensor):  # which branch a layer takes
        return [b.call(lowering.pick, stored, *layer)]
    return [lowering.pick(stored, *(counter.data for counter in layer))]


OPS: dict[str, Callable[..., Any]] = {
    "integer": _integer,
    "pick": _pick,
    "quantize_shared": _enter,
}

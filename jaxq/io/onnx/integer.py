"""The ops of a full-integer model.

Each is written as a float op between its operands' DequantizeLinear and its own QuantizeLinear, which runtimes fuse.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams
from jaxq.core.qtype import QType
from jaxq.graph.nodes import Node
from jaxq.io.lowering import views
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import arranged, regroup, reshape, value
from jaxq.io.lowering.tensor import FLOAT, Tensor, permuted, scalar, untranspose
from jaxq.io.lowering.views import VIEWS, zeros
from jaxq.io.onnx import indexing, layers, products, reductions, shapes
from jaxq.io.onnx.elementwise import where
from jaxq.io.onnx.writer import Writer, elementwise, emit
from jaxq.planning.activation_grids import ActivationGrid
from jaxq.planning.integer.ops import IntegerOp
from jaxq.runtime.quantized_nodes import IntegerNode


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

    q: Any  # The result of the writer's `quantizers.quantize`.
    grid: NamedGrid

    def moved(self, codes: Tensor) -> "Coded":
        return Coded(self.q._replace(codes=codes), self.grid)


def named_grid(b: Writer, shared: ActivationGrid, stored: QParams) -> NamedGrid:
    """The grid to write. Runtimes assume signed codes are symmetric, so an affine grid becomes its unsigned equal."""
    dtype, shift = stored.dtype, 0
    if dtype.signed and not dtype.narrow and not shared.spec.symmetric:
        dtype, shift = QType(dtype.bits, signed=False), -dtype.qmin
    return NamedGrid(
        shared.name + b.layer(shared.layers.counters), float(stored.scale), int(stored.zero_point) + shift, dtype
    )


def grid_holding(number: float, bits: int, name: str = "") -> NamedGrid:
    """A grid on which `number` is exactly representable."""
    dtype = QType(bits, signed=False)
    return NamedGrid(name, float(abs(np.float32(number))) / 2 ** (bits - 1) or 1, dtype.qmax * (number < 0), dtype)


def quantize(b: Writer, x: Tensor, grid: NamedGrid, breaks_ties: bool = False) -> Coded:
    return Coded(b.quantizers.quantize(b, x, grid.of_rank(x.ndim), grid.name, breaks_ties), grid)


def dequantize(b: Writer, x: Coded, order: Sequence[int] | None = None, fusable: bool = True) -> Tensor:
    """Dequantize `x`. Any transpose to `order` is done on the codes, so that the reader follows the floats directly."""
    x = x if order is None else x.moved(arranged(b, x.q.codes, order))
    return b.quantizers.dequantize(b, x.q, fusable)


def finish(b: Writer, op: IntegerOp, y: Tensor, stored: QParams | None) -> Any:
    """Clamp an op's float result and quantize it, if the op has a clamp and a grid."""
    if op.grid is None or stored is None:
        return y if op.clamp is None else _clamp(b, y, *op.clamp)
    coded = quantize(b, y, grid := named_grid(b, op.grid, stored))
    if op.clamp is None:
        return coded
    # Clamping after rounding gives the same codes, and leaves no node between the op and its QuantizeLinear.
    low, high = (np.rint(bound / grid.scale) + grid.zero_point for bound in op.clamp)
    if low <= grid.dtype.qmin and high >= grid.dtype.qmax and b.quantizers.saturates:
        return coded
    return quantize(b, _clamp(b, dequantize(b, coded), *op.clamp), grid)


def _clamp(b: Writer, x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) == (0, math.inf):
        return elementwise(b, "Relu", x)
    bounds = (value(b, scalar(bound, FLOAT)) if math.isfinite(bound) else None for bound in (low, high))
    return emit(b, "Clip", [value(b, x, x.order), *bounds], FLOAT, x.shape, x.order)


def integer_op(b: Writer, node: IntegerNode, *inputs: Any) -> Any:
    op = node.op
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
        return [x.moved(zeros(x.q.codes.dtype, out.shape)) for out in node.outputs]
    if node.name not in VIEWS:
        return [quantize(b, (indexing.OPS | reductions.OPS)[node.name](b, node, dequantize(b, x), *indices), x.grid)]
    results = VIEWS[node.name](b, node, x.q.codes)
    return list(map(x.moved, results if isinstance(results, list) else [results]))


def _affine(b: Writer, op: IntegerOp, x: Tensor) -> Tensor:
    """Apply a constant factor or shift. The constant is quantized too, so that a runtime can use an integer kernel."""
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
    return (views.stack if op.options["stacks"] else views.concatenate)(b, parts, op.options["axis"])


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

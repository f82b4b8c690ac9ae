"""Exporting for Qualcomm's tools: a float ONNX graph, and a grid for each tensor that AIMET would quantize."""

from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QType
from jaxq.io.aimet import writer as aimet_writer
from jaxq.io.atomic import replacing
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import compact_value, value
from jaxq.io.lowering.tensor import FLOAT, Tensor, array_of, scalar, wrap
from jaxq.io.onnx import files
from jaxq.io.onnx.indexing import take
from jaxq.io.onnx.integer import grid_holding
from jaxq.io.onnx.model import to_onnx
from jaxq.io.onnx.qdq import QDQ, Quantized
from jaxq.io.onnx.writer import Writer, cast, emit
from jaxq.ops.quantize import dequantize
from jaxq.plan import Plan

# AIMET puts no quantizer after these ops, nor between the two ops of a pair in `_FUSED`.
_UNQUANTIZED_OPS = (
    *("Expand", "Flatten", "Gather", "GatherElements", "Identity", "MaxPool", "Pad", "ReduceMax", "ReduceMin"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_FUSED = ("Conv", "Relu"), ("Conv", "Clip"), ("ConvTranspose", "Relu"), ("Add", "Relu"), ("Gemm", "Relu")


class Recorder(QDQ):
    saturates = False
    keeps_layers = True

    def __init__(self) -> None:
        self.activations: dict[ir.Value, QParams] = {}
        self.weights: dict[ir.Value, QTensor] = {}
        self._copies: dict[Any, Tensor] = {}

    def quantize(self, b: Writer, x: Tensor, grid: Grid, name: str, breaks_ties: bool = False) -> Any:
        """Record the grid on a copy of `x`, because another reader of `x` may need different values.

        `encodings` later removes the copies that turn out not to be needed.
        """
        if grid.scale.size != 1:
            raise Unsupported("Qualcomm's tools take one scale for an activation. Use granularity='tensor'.")
        if not grid.dtype.is_integer:
            raise Unsupported(f"Qualcomm's tools take integers, got {grid.dtype}. Use jaxq.qint8 or its kin.")
        if b.graph.name != "main":
            raise Unsupported("AIMET has no grids inside a loop or a branch. Unroll it, or leave its sites in float.")
        qparams = QParams(grid.scale.item(), grid.zero_point.item(), grid.dtype)
        x = cast(b, x, FLOAT)
        inputs = compact_value(b, x), value(b, scalar(1, FLOAT))
        key = inputs[0], x.order, x.shape, _grid_key(qparams)
        if key not in self._copies:
            self._copies[key] = emit(b, "Mul", inputs, FLOAT, x.held, x.order, shared=False).replace(shape=x.shape)
            self.activations[self._copies[key].data] = qparams
        return Quantized(self._copies[key], inputs[1], inputs[1], {})

    def quantize_dynamic(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported("an encodings file holds fixed grids. Calibrate the activations, with dynamic=False.")

    quantize_by_own_range = quantize_dynamic

    def dequantize(self, b: Writer, q: Any, fusable: bool = True) -> Tensor:
        return q.codes

    def leave_codes(self, b: Writer, q: Any) -> Tensor:
        return q.codes

    def finish(self, b: Writer) -> None:
        """Do nothing: the graph is in float, and is not meant for ONNX Runtime."""

    def weight(self, b: Writer, q: QTensor, name: str, beside_codes: bool) -> ir.Value:
        """Store the weight dequantized. Its values lie on its grid, so quantizing them again gives the same codes."""
        stored = b.constant(dequantize(q), name, shared=False)
        if q.dtype.bits < 32:  # A 32-bit bias needs no entry, as its scale follows from the input's and the weight's.
            self.weights[stored] = q
        return stored

    def rows(self, b: Writer, table: Tensor, ids: Tensor) -> Tensor:
        return take(b, wrap(self.weight(b, array_of(table), table.name, False), FLOAT, table.shape), ids, 0)

    def encodings(self, graph: ir.Graph) -> tuple[dict[str, Any], list[str]]:
        """The grids by tensor name, and the names of the parameters. This removes needless copies from `graph`."""
        grids: dict[ir.Value, QParams] = {}
        for node in list(graph):
            source, result = node.inputs[0] if node.inputs else None, node.outputs[0]
            if source is not None and result in self.activations:
                grids[_without_copy(graph, node, source, grids, self.activations[result])] = self.activations[result]
            elif source in grids:
                grids |= _of_inner_tensors(node, grids[source].dtype.bits)
        found: dict[str, Any] = {str(x.name): grid for x, grid in grids.items() if _has_quantizer(x)}
        weights = {str(x.name): q for x, q in self.weights.items() if x.uses()}
        return found | weights, list(weights)


def write_pair(folder: Path, plan: Plan, qmodel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write `model.onnx` and `model.encodings`. Neither file is replaced until both are known to be valid."""
    model, recorder = to_onnx(plan, qmodel, args, kwargs, Recorder, dynamic_batch=False)
    assert isinstance(recorder, Recorder)
    encodings, params = recorder.encodings(model.graph)
    RemoveUnusedNodesPass()(model)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path := folder / "model.encodings") as draft:
        try:
            aimet_writer.save(draft, encodings, params=params)
        except ValueError as error:
            cause = str(error).removeprefix(str(draft)).partition(" Use version")[0]
            raise ValueError(f"{path}{cause} Add a rule that gives it another Spec.") from None
        files.write(folder / "model.onnx", model)


def _of_inner_tensors(node: ir.Node, bits: int) -> dict[ir.Value, QParams]:
    """The extra grids that AIMET expects for a Clip's bounds, and for the Sigmoid inside a silu."""
    if (
        node.op_type == "Sigmoid"
        and len(readers := node.outputs[0].consumers()) == 1
        and node.inputs[0] in readers[0].inputs
    ):
        return {node.outputs[0]: QParams(1 / (2**bits - 1), 0, QType(bits, signed=False))}
    bounds = {x: x.const_value for x in node.inputs[1:] if x is not None and node.op_type == "Clip"}
    return {x: QParams(*grid_holding(known.numpy().item(), bits)[1:]) for x, known in bounds.items() if known}


def _grid_key(qparams: QParams) -> tuple[Any, ...]:
    return float(qparams.scale), int(qparams.zero_point), qparams.dtype


def _without_copy(
    graph: ir.Graph, copy: ir.Node, source: ir.Value, grids: dict[ir.Value, QParams], grid: QParams
) -> ir.Value:
    """Remove a copy if that is safe, and return the tensor that carries the grid.

    The grid moves to the copy's source, unless that would round values that another node reads.
    """
    (result,), path = copy.outputs, [source]
    while (producer := path[-1].producer()) is not None and producer.op_type in _UNQUANTIZED_OPS and producer.inputs[0]:
        path.append(producer.inputs[0])
    is_alone = all(len(x.uses()) == 1 and not x.is_graph_output() for x in path)
    if not (_grid_key(grids[path[-1]]) == _grid_key(grid) if path[-1] in grids else is_alone):
        return result
    if result.is_graph_output() and (source.is_graph_output() or source.producer() is None):
        return result
    if result.is_graph_output():
        source.name, result.name = result.name, source.name
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    graph.remove(copy, safe=True)
    grids |= dict.fromkeys(path, grid)
    return source


def _has_quantizer(x: ir.Value) -> bool:
    producer, readers = x.producer(), [reader.op_type for reader in x.consumers()]
    made_by = None if producer is None else producer.op_type
    return made_by not in _UNQUANTIZED_OPS and not (
        len(readers) == 1 and (made_by, *readers) in _FUSED and not x.is_graph_output()
    )

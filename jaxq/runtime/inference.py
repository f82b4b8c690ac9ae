"""Running a converted model. Training converts it and runs these same functions, so it sees the bits that ship."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.graph.evaluate import evaluate
from jaxq.graph.trees import Partitioned, partition
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.prequantized import traced_in_place_of
from jaxq.planning.program import Program
from jaxq.runtime import fitting, validation
from jaxq.runtime.batch_norms import fold_vectors
from jaxq.runtime.conversion import convert
from jaxq.runtime.folding import Folding
from jaxq.runtime.fusion_barrier import in_memory
from jaxq.runtime.insert_conversions import QuantizedGraph, insert_conversions
from jaxq.runtime.late_weights import LateWeight, read_under_checkpoints
from jaxq.runtime.migration import migrated
from jaxq.runtime.nan_results import with_nan
from jaxq.runtime.no_fma import rounded_products
from jaxq.runtime.parts import Parts, as_parts
from jaxq.runtime.quantized_nodes import ReadyToScan
from jaxq.runtime.transform_vectors import vectors_of


def infer(model: PreparedModel, call: Partitioned, qmodel: Any, keep_carriers: bool) -> Partitioned:
    model, parts = fitted_parts(model, qmodel)
    program = trace_converted(model, parts, call)
    return _result(program, _run(program, parts, call), keep_carriers)


def apply(
    model: PreparedModel, call: Partitioned, params: Partitioned, qstate: Any, keep_carriers: bool
) -> Partitioned:
    model = fitting.for_qstate(model, qstate)
    params = validation.checked_params(model, params)
    program = model.trace(params, call)
    folding = Folding(model, fold_vectors(program, params), vectors_of(model, qstate))
    trained, scales = _frozen(program, params, qstate)
    parts = convert(trained, scales, folding)
    given = set(map(id, trained.arrays))
    made, grids, vectors = in_memory(
        ({key: x for key, x in parts.params.items() if id(x) not in given}, parts.activations, parts.vectors)
    )
    parts = Parts(parts.params | made, grids, vectors)

    def late_weight(path: str) -> LateWeight | None:
        if path not in model.weights:
            return None
        floats = folding.weight_map(path).apply(model.arrays(trained)[path])
        entry = folding.entry(path, scales["weights"][path], parts.activations)
        return LateWeight.of(floats, entry, model.weights[path], parts.params[path])

    outputs = _run(program, parts, call, late_weight)
    # What `convert` would refuse gives NaN here, so that a run that diverged shows in its loss.
    outputs = with_nan(program, outputs, params, call, validation.must_be_finite(model, params, qstate, folding.folds))
    # A parameter that fn returns unchanged must come back as the floats that are trained, not as rounded values.
    floats = dict(zip(program.parameters.values(), params.arrays))
    return _result(program, [floats.get(*pair) for pair in zip(program.graph.outputs, outputs)], keep_carriers)


def fitted_parts(model: PreparedModel, qmodel: Any) -> tuple[PreparedModel, Parts]:
    """Migrates and checks `qmodel`, whichever release stored it. Returns the model fitted to it, and its parts."""
    qmodel = migrated(model, qmodel)
    model = fitting.for_qmodel(model, qmodel)
    return model, as_parts(model, qmodel)


def trace_converted(model: PreparedModel, parts: Parts, call: Partitioned) -> Program:
    own = (path for path in model.avals if path not in model.program.separate_layers)
    like = [traced_in_place_of(parts.params[path], model.avals[path]) for path in own]
    return model.trace(Partitioned(like, model.example.params.structure), call)


def _run(
    program: Program, parts: Parts, call: Partitioned, late_weight: Callable[[str], LateWeight | None] | None = None
) -> list[Any]:
    # Hide the parts from XLA. If it knew that a zero point is constant, say, it would fuse and round the float ops
    # differently.
    with carriers_are_leaves(True):
        parts = jax.tree.map(lax.optimization_barrier, parts)
    quantized = insert_conversions(program, parts.params)
    inputs = quantized.inputs(parts) | program.argument_values(call)
    if late_weight is not None:
        inputs |= {quantized.codes[path]: late for path in _only_scanned(quantized) if (late := late_weight(path))}
    return evaluate(quantized.graph, inputs, replacements=rounded_products(quantized.graph))[0]


def _only_scanned(quantized: QuantizedGraph) -> list[str]:
    """The weights whose codes are read only by scans, a layer at a time under a checkpoint."""
    graph, sliced = quantized.graph, read_under_checkpoints(quantized.graph)
    others = (node for node in graph.walk() if not (isinstance(node, ReadyToScan) and node.outputs[0] in sliced))
    read_whole = {value for node in others for value in node.inputs}
    return [path for path, codes in quantized.codes.items() if codes not in read_whole]


def _result(program: Program, outputs: list[Any], keep_carriers: bool) -> Partitioned:
    if keep_carriers:
        return Partitioned(outputs, program.result)
    result = program.result.fill(outputs)
    with carriers_are_leaves(False):  # Otherwise a quantized cache would come back with a float copy.
        return partition(result, "fn's result")


def _frozen(program: Program, params: Partitioned, qstate: Any) -> tuple[Partitioned, Any]:
    """Stops the gradient of the weights whose `stop_gradient` was moved ahead of folding, and that of their scales."""

    def stopped(path: str, tree: Any) -> Any:
        return lax.stop_gradient(tree) if path in program.flow.frozen else tree

    weights = {path: stopped(path, entry) for path, entry in qstate["weights"].items()}
    arrays = list(map(stopped, program.parameters, params.arrays))
    return Partitioned(arrays, params.structure), {**qstate, "weights": weights}

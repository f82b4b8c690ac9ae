"""Converting a model and running it. Training runs these same functions, so it sees the bits that ship."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxq.core import checks
from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor
from jaxq.model import fitting, validation
from jaxq.model.background import compiling
from jaxq.model.evaluate import evaluate
from jaxq.model.folding import Folder, vectors
from jaxq.model.given import traced_in_place_of
from jaxq.model.migration import migrated
from jaxq.model.nan_results import with_nan
from jaxq.model.pipeline import Program
from jaxq.model.prepared import PreparedModel
from jaxq.model.qstate import converted_activation, converted_weight
from jaxq.model.same_bits import rounded_products
from jaxq.model.trees import Partitioned, partition


def convert(model: PreparedModel, params: Partitioned, qstate: Any, folder: Folder) -> dict[str, Any]:
    arrays = model.arrays(params)
    activations = converted_activations(model, qstate)
    entries = {path: folder.entry(path, qstate["weights"][path], activations) for path in model.weights}
    with compiling(converted_weight, {w: (arrays[path], entries[path]) for path, w in model.weights.items()}):
        pass  # the threads are all that runs
    made: dict[Any, tuple[Any, QTensor]] = {}  # so that one array on one grid becomes one tensor
    for path in *model.weights, *model.tied:
        owner = model.tied.get(path, path)
        weight, entry, floats = model.weights[owner], entries[owner], folder.fold(path, arrays[path])
        key = id(floats) if floats is arrays[path] else path, weight
        if key not in made or not _same_grid(made[key][0], entry):
            made[key] = entry, converted_weight(floats, entry, weight=weight)
        arrays[path] = made[key][1]
    return {"params": arrays | folder.stored_vectors(arrays, activations), "activations": activations}


def converted_activations(model: PreparedModel, qstate: Any) -> dict[str, QParams]:
    entries = qstate["activations"]
    return {
        name: converted_activation(entries[name], dtype=a.spec.dtype, of_softmax=a.of_softmax)
        for name, a in model.activations.items()
    }


def _same_grid(a: Any, b: Any) -> bool:
    if a is b or a.keys() != b.keys():
        return a is b
    leaves = ([checks.readable(leaf, wait=True) for leaf in jax.tree.leaves(entry)] for entry in (a, b))
    return all(x is not None and y is not None and np.array_equal(x, y) for x, y in zip(*leaves))


def _run(program: Program, qmodel: Any, call: Partitioned) -> list[Any]:
    # What XLA knew of these, such as a constant zero point, would change how it fuses and rounds the float ops.
    with carriers_are_leaves(True):
        qmodel = jax.tree.map(lax.optimization_barrier, qmodel)
    quantized, stored = program.converted(qmodel)
    graph = quantized.graph
    return evaluate(graph, stored | program.arguments(call), replacements=rounded_products(graph))[0]


def _result(program: Program, outputs: list[Any], keep_carriers: bool) -> Partitioned:
    if keep_carriers:
        return Partitioned(outputs, program.result)
    result = program.result.fill(outputs)
    with carriers_are_leaves(False):  # or a quantized cache would come back with a float copy
        return partition(result, "fn's result")


def apply(
    model: PreparedModel, call: Partitioned, params: Partitioned, qstate: Any, keep_carriers: bool
) -> Partitioned:
    model = fitting.for_qstate(model, qstate)
    params = validation.checked_params(model, params)
    program = model.program(params, call)
    folder = Folder(model, vectors(program, params), qstate)
    outputs = _run(program, convert(model, *_frozen(program, params, qstate), folder), call)
    # What `convert` would refuse gives NaN here, so that a run that diverged shows in its loss.
    outputs = with_nan(program, outputs, params, call, validation.must_be_finite(model, params, qstate, folder.vectors))
    # State that is handed on must keep the floats that train.
    floats = dict(zip(program.parameters.values(), params.arrays))
    return _result(program, [floats.get(*pair) for pair in zip(program.graph.outputs, outputs)], keep_carriers)


def _frozen(program: Program, params: Partitioned, qstate: Any) -> tuple[Partitioned, Any]:
    """With no gradient for the weights whose `stop_gradient` was moved ahead of folding, nor for their scales."""

    def stopped(path: str, tree: Any) -> Any:
        return lax.stop_gradient(tree) if path in program.flow.frozen else tree

    weights = {path: stopped(path, entry) for path, entry in qstate["weights"].items()}
    arrays = list(map(stopped, program.parameters, params.arrays))
    return Partitioned(arrays, params.structure), {**qstate, "weights": weights}


def infer(model: PreparedModel, call: Partitioned, qmodel: Any, keep_carriers: bool) -> Partitioned:
    qmodel = migrated(model, qmodel)
    program = program_of_converted(model, call, qmodel)
    return _result(program, _run(program, qmodel, call), keep_carriers)


def program_of_converted(model: PreparedModel, call: Partitioned, qmodel: Any) -> Program:
    model = fitting.for_qmodel(model, qmodel)
    like = [
        traced_in_place_of(qmodel["params"][path], aval)
        for path, aval in model.avals.items()
        if path not in model.apart
    ]
    return model.program(Partitioned(like, model.structure), call)

"""Give each value that is held as codes its one grid, with a name and a type."""

import collections
from collections.abc import Mapping

from jaxq.calibrate.spec import Spec
from jaxq.graph.nodes import Value
from jaxq.graph.uses import Uses
from jaxq.planning.activation_grids import ActivationGrid, Layers
from jaxq.planning.integer.ops import Dataflow, IntegerOp, input_key
from jaxq.planning.recipe import Recipe


def share_grids(
    flow: Dataflow, uses: Uses, recipe: Recipe, layers: Mapping[Value, Layers], result_keys: Mapping[IntegerOp, str]
) -> None:
    """`result_keys` has the ops that round their result, each with the name of its grid."""
    assert recipe.activations is not None
    for op in flow.ops:
        for i, value in enumerate(op.operands):
            if value not in flow.grids:
                flow.entries.add(value)
                flow.grids[value] = ActivationGrid("", recipe.activations, [value], layers[value])
            if not flow.grids[value].name and op.name and not op.keeps_grid:
                flow.grids[value].name = input_key(op.name, i)
        if op.keeps_grid:
            flow.grids |= dict.fromkeys(op.outputs, flow.grids[op.operands[0]])
        elif op in result_keys:
            flow.grids[op.rounded[0]] = ActivationGrid(
                result_keys[op], recipe.activations, list(op.rounded), op.layers, of_softmax=op.kind == "softmax"
            )
            if op.norm:
                flow.entries.add(op.norm.result)
            else:
                op.grid = flow.grids[op.outputs[0]]
        if op.kind == "concatenate":
            _join(op, flow, uses)

    asked: dict[ActivationGrid, list[Spec]] = collections.defaultdict(list)
    for op in (op for op in flow.ops if op.name):
        ruled = op.rule(recipe)[1]
        if ruled is not recipe and ruled is not None and ruled.activations is not None:
            for value in op.operands + (op.rounded if op in result_keys and not op.keeps_grid else []):
                asked[flow.grids[value]].append(ruled.activations)
    for grid in flow.distinct_grids():
        grid.target = recipe.target
    for grid, specs in asked.items():
        grid.spec = max(specs, key=lambda spec: spec.dtype.bits)


def _join(op: IntegerOp, flow: Dataflow, uses: Uses) -> None:
    """Puts each part that only the concatenation reads on the concatenation's grid, so that it is rounded only once."""
    whole, parts = op.grid, list(dict.fromkeys(flow.grids[value] for value in op.operands))
    assert whole is not None
    for part in parts if len(parts) > 1 else ():
        values = [value for value, grid in flow.grids.items() if grid is part]
        if part.layers == whole.layers and all(len(uses.readers[value]) == 1 for value in values):
            whole.observed += part.observed
            flow.grids |= dict.fromkeys(values, whole)
            for maker in flow.ops:
                maker.grid = whole if maker.grid is part else maker.grid
    if len({flow.grids[value] for value in op.operands}) == 1:
        op.kind, op.grid, flow.grids[op.outputs[0]] = "join", None, flow.grids[op.operands[0]]

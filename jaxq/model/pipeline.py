"""From a function to its graph, pass by pass. docs/architecture.md follows a small network through them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxq.core.qtensor import QTensor
from jaxq.model.graph import Graph, Value
from jaxq.model.moves import View
from jaxq.model.origins import Origin, find_origins
from jaxq.model.passes.assign import assign_quantizers
from jaxq.model.passes.hand_back import hand_back
from jaxq.model.passes.import_jaxpr import import_jaxpr
from jaxq.model.passes.insert import QuantizedGraph, insert_conversions
from jaxq.model.passes.recognise import recognise
from jaxq.model.passes.unfuse import unfuse
from jaxq.model.reasons import InFloat
from jaxq.model.recipe import Recipe, matches
from jaxq.model.sites import Site
from jaxq.model.state import state_paths
from jaxq.model.trace import Traced, trace
from jaxq.model.trees import Partitioned, Structure


class Program(NamedTuple):
    """A model for one signature: its float graph, and what is to be quantized in it."""

    graph: Graph
    parameters: dict[str, Value]  # by path. They are the graph's first inputs
    result: Structure
    sites: list[Site]
    in_float: list[InFloat]
    candidates: list[tuple[str, str]]  # the name and path of all that a rule can match
    state: frozenset[str]  # the paths that are never weights
    lost_updates: list[tuple[int, str]]  # what fn changed and did not return: (0 for params or 1, path)

    def inputs(self, params: list[Any], call: Partitioned) -> dict[Value, Any]:
        return dict(zip(self.graph.inputs, params + call.arrays, strict=True))

    def quantized(self, weights: Mapping[str, QTensor], beside_float: bool = False) -> QuantizedGraph:
        """The last pass, for these stored tensors."""
        return insert_conversions(self.graph, {self.parameters[path]: q for path, q in weights.items()}, beside_float)


def build(
    fn: Callable[..., Any],
    recipe: Recipe,
    params: Partitioned,
    call: Partitioned,
    state: frozenset[str] | None = None,
    known: Mapping[str, bool] | None = None,
) -> Program:
    """After the example given to `prepare`, `state` is what that showed and `known` says which paths it quantized."""
    traced = trace(fn, params, call, frozenset(state_paths(params.structure)) if state is None else state)
    graph = import_jaxpr(traced.jaxpr)
    hand_back(graph, traced.jaxpr)
    paths = dict(zip(graph.inputs, params.structure.paths()))
    recognise(graph, graph.inputs[len(paths) :])
    unfuse(graph, find_origins(graph, paths))
    origins = find_origins(graph, paths)
    updated, lost = _take_updates(graph, traced, origins, paths)
    if state is None:
        # A rule that leaves state in float has already told the two apart, and the plan stays as it was with it.
        ruled = [glob for glob, chosen in recipe.rules if chosen is None]
        found = state_paths(params.structure, updated)
        state = frozenset(path for path in found if not any(matches(glob, path, path) for glob in ruled))
    assigned = assign_quantizers(graph, origins, recipe, state, known or {})
    parameters = {path: value for value, path in paths.items()}
    return Program(
        graph, parameters, traced.result, assigned.sites, assigned.in_float, assigned.candidates, state, lost
    )


def _take_updates(
    graph: Graph, traced: Traced, origins: Mapping[Value, Origin], paths: Mapping[Value, str]
) -> tuple[set[str], list[tuple[int, str]]]:
    """The parameters that `fn` gives new values, and the updates that it does not return. Those leave the outputs."""
    count = len(graph.outputs) - len(traced.written)
    graph.outputs, written = graph.outputs[:count], dict(zip(traced.written, graph.outputs[count:]))
    changed = {
        key: value
        for key, value in written.items()
        if (old := traced.written[key]) is not None
        and value is not graph.inputs[old]
        and not (isinstance(view := origins.get(value), View) and view.path == key[1])
    }
    new = [f"/{name}" for name, value in zip(traced.result.paths(), graph.outputs) if value not in paths]
    updated = {path for path in paths.values() if (0, path) in changed or any(n.endswith(f"/{path}") for n in new)}
    return updated, [key for key, value in changed.items() if value not in graph.outputs]

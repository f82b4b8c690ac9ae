"""From a function to a planned graph, pass by pass. docs/architecture.md follows a small network through them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxq.graph.import_jaxpr import import_jaxpr
from jaxq.graph.model_state import state_paths
from jaxq.graph.moves import View
from jaxq.graph.nodes import Graph, Value
from jaxq.graph.origins import Origin, find_origins
from jaxq.graph.recognise import recognise_layers
from jaxq.graph.trace import Traced, trace
from jaxq.graph.trees import Partitioned
from jaxq.graph.unchanged_results import with_unchanged_results
from jaxq.planning.assign import assign_sites
from jaxq.planning.assign_transforms import assign_transforms
from jaxq.planning.context import Context
from jaxq.planning.group_experts import float_experts, group_experts
from jaxq.planning.integer.ops import Dataflow
from jaxq.planning.integer.pass_codes import pass_codes
from jaxq.planning.program import Program
from jaxq.planning.single_layers import separate_layers
from jaxq.planning.unfuse import unfuse


def plan_call(fn: Callable[..., Any], params: Partitioned, call: Partitioned, context: Context) -> Program:
    """Traces and plans one call. In the place of each prequantized weight, `params` holds the floats that `fn` sees."""
    traced = trace(fn, params, call, frozenset(state_paths(params.structure)) if context.is_example else context.state)
    graph = with_unchanged_results(import_jaxpr(traced.jaxpr), traced.jaxpr)
    paths = dict(zip(graph.inputs, params.structure.paths()))
    arguments = graph.inputs[len(paths) :]
    graph = recognise_layers(graph, arguments, group_biases=not context.recipe.full_integer)
    origins = find_origins(graph, paths)

    graph, updated, lost_updates = _without_updates(graph, traced, origins, paths)
    if context.is_example:
        context = dataclasses.replace(context, state=frozenset(state_paths(params.structure, updated)))
    for rewrite in unfuse, group_experts:
        if (rewritten := rewrite(graph, origins, context)) is not graph:
            graph, origins = rewritten, find_origins(rewritten, paths)

    experts = float_experts(graph, origins, context)
    graph = assign_sites(graph, origins, context, experts)
    if layers := separate_layers(graph):
        paths |= {layer.value: path for path, layer in layers.items()}
        graph = dataclasses.replace(graph, inputs=[*paths, *arguments])
        origins = find_origins(graph, paths)
    graph, flow = assign_transforms(graph, origins, context), Dataflow()

    parameters = {path: value for value, path in paths.items()}
    if context.recipe.full_integer:
        graph, flow = pass_codes(graph, origins, context, arguments + [parameters[path] for path in updated])
    return Program(graph, context, parameters, origins, traced.result, lost_updates, experts, flow)


def _without_updates(
    graph: Graph, traced: Traced, origins: Mapping[Value, Origin], paths: Mapping[Value, str]
) -> tuple[Graph, set[str], list[tuple[int, str]]]:
    """Removes the extra outputs that tracing made for the arrays that `fn` assigns to.

    Beside the graph it returns the parameters that get new values, and the updates that `fn` does not return.
    """
    count = len(graph.outputs) - len(traced.written)
    outputs, written = graph.outputs[:count], dict(zip(traced.written, graph.outputs[count:]))
    changed = {
        key: value
        for key, value in written.items()
        if (old := traced.written[key]) is not None
        and value is not graph.inputs[old]
        and not (isinstance(view := origins.get(value), View) and view.path == key[1])
    }
    new = [f"/{name}" for name, value in zip(traced.result.paths(), outputs) if value not in paths]
    updated = {path for path in paths.values() if (0, path) in changed or any(n.endswith(f"/{path}") for n in new)}
    lost = [key for key, value in changed.items() if value not in outputs]
    return dataclasses.replace(graph, outputs=outputs), updated, lost

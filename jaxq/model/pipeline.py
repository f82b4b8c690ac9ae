"""From a function to its graph, pass by pass. docs/architecture.md follows a small network through them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QType
from jaxq.model.batches import arrays_in_first_argument
from jaxq.model.graph import Graph, Value, depending_on
from jaxq.model.integer_ops import Dataflow
from jaxq.model.mistakes import warn_of_lost_padding
from jaxq.model.moves import View
from jaxq.model.origins import Origin, find_origins
from jaxq.model.passes.assign import Assignment, assign_quantizers
from jaxq.model.passes.full_integer import pass_codes
from jaxq.model.passes.group_experts import group_experts
from jaxq.model.passes.hand_back import hand_back
from jaxq.model.passes.import_jaxpr import import_jaxpr
from jaxq.model.passes.insert import QuantizedGraph, insert_conversions
from jaxq.model.passes.padding import Padding, follow_padding
from jaxq.model.passes.recognise import recognise
from jaxq.model.passes.smooth import only_multiplied, smooth
from jaxq.model.passes.unfuse import unfuse
from jaxq.model.reasons import InFloat
from jaxq.model.recipe import Recipe
from jaxq.model.sites import Activation, Site
from jaxq.model.state import state_paths
from jaxq.model.stored import Stored
from jaxq.model.tables import Lookup, find_lookups
from jaxq.model.trace import Traced, trace
from jaxq.model.trees import Partitioned, Structure
from jaxq.ops.quantize import dequantize


class Program(NamedTuple):
    """A model for one signature: its float graph, and what is to be quantized in it."""

    graph: Graph
    parameters: dict[str, Value]  # by path. The graph's first inputs: those of params, then layers stored apart
    result: Structure
    state: frozenset[str]  # the paths that are never weights
    lost_updates: list[tuple[int, str]]  # what fn changed and did not return: (0 for params or 1, path)
    flow: Dataflow
    lookups: dict[str, Lookup]  # by path
    only_multiplied: set[str]
    assigned: Assignment
    padding: Padding = Padding()

    @property
    def sites(self) -> list[Site]:
        return self.assigned.sites

    @property
    def in_float(self) -> list[InFloat]:
        return self.assigned.in_float

    @property
    def candidates(self) -> list[tuple[str, str]]:
        """The name and path of all that a rule can match."""
        return self.assigned.candidates

    def observed(self, value: Value) -> Value:
        """What to tap for statistics of a site's input, a shared grid's value or an output: it is NaN at padding."""
        has_mask = isinstance(self.padding.masks.get(value), Value) and value.is_float
        return self.padding.copies[value] if has_mask else value

    def inputs_and_grids(self) -> dict[Value, str]:
        """The values that calibration may observe, each with the name of its site or grid."""
        shared = {value: grid.name for grid in self.flow.distinct_grids() for value in grid.observed}
        return shared | {site.input: site.name for site in self.sites}

    def own_activations(self) -> list[Site]:
        """The sites that quantize their activation for themselves."""
        sharing = {op.site for op in self.flow.ops if op.operands}
        return [site for site in self.sites if site.activations and site not in sharing]

    def own_grids(self) -> list[Site]:
        """Those of them whose grid is calibrated."""
        return [site for site in self.own_activations() if site.is_static]

    def activations(self) -> dict[str, Activation]:
        """Every calibrated grid, by its key in `qstate`."""
        own = {site.name: calibrated for site in self.own_grids() if (calibrated := site.calibrated())}
        return own | {
            grid.name: Activation(grid.spec, grid.layers.stack, (), True, grid.of_softmax)
            for grid in self.flow.distinct_grids()
        }

    def inputs(self, params: list[Any], call: Partitioned) -> dict[Value, Any]:
        params = [
            dequantize(x, value.dtype) if isinstance(x, QTensor) else x for x, value in zip(params, self.graph.inputs)
        ]
        arrays = dict(zip(self.parameters, params))
        apart = [view.at(jnp.asarray(arrays[view.path]), layer) for view, layer, _ in self.assigned.apart.values()]
        return dict(zip(self.graph.inputs, params + apart + call.arrays, strict=True))

    def quantized(self, weights: Mapping[str, QTensor]) -> QuantizedGraph:
        """The last pass, for these stored tensors."""
        return insert_conversions(self.graph, self.flow, {self.parameters[path]: q for path, q in weights.items()})

    def converted(self, qmodel: Any, beside_float: bool = False) -> tuple[QuantizedGraph, dict[Value, Any]]:
        """The last pass for a converted model, and the values that its graph takes from `qmodel`."""
        stored = {value: qmodel["params"][path] for path, value in self.parameters.items()}
        weights = {value: q for value, q in stored.items() if isinstance(q, QTensor)}
        quantized = insert_conversions(self.graph, self.flow, weights, beside_float)
        return quantized, stored | quantized.inputs(weights, qmodel)

    def arguments(self, call: Partitioned) -> dict[Value, Any]:
        return dict(zip(self.graph.inputs[len(self.parameters) :], call.arrays, strict=True))


def build(
    fn: Callable[..., Any],
    recipe: Recipe,
    params: Partitioned,
    call: Partitioned,
    given: Mapping[str, QType],
    stored: Stored,
    state: frozenset[str] | None = None,
    known: Mapping[str, bool] | None = None,
    smoothed: set[str] | None = None,
) -> Program:
    """`given` has the weights that are QTensors already, for which `params` holds the floats that `fn` sees.

    After the example given to `prepare`, the last three say what it found: state, quantized and smoothed paths.
    """
    traced = trace(fn, params, call, frozenset(state_paths(params.structure)) if state is None else state)
    graph = import_jaxpr(traced.jaxpr)
    hand_back(graph, traced.jaxpr)
    paths = dict(zip(graph.inputs, params.structure.paths()))
    arguments = graph.inputs[len(paths) :]
    recognise(graph, arguments, will_fold=recipe.full_integer)
    unfuse(graph, find_origins(graph, paths), recipe, stored)
    origins = find_origins(graph, paths)
    updated, lost = _take_updates(graph, traced, origins, paths)
    if state is None:
        state = frozenset(state_paths(params.structure, updated))
    float_experts = group_experts(graph, origins, recipe, state, given, stored)
    origins = find_origins(graph, paths)
    assigned = assign_quantizers(graph, origins, recipe, state, known or {}, given, stored, float_experts)
    parameters = {path: value for value, path in paths.items()}
    parameters |= {path: layer.value for path, layer in assigned.apart.items()}
    graph.inputs = [*parameters.values(), *arguments]
    multiplied = only_multiplied(graph, origins)
    smooth(graph, assigned.sites, multiplied if smoothed is None else multiplied & smoothed)
    flow = Dataflow()
    if recipe.full_integer:
        varying = arguments + [parameters[path] for path in updated]
        flow = pass_codes(graph, varying, origins, recipe, assigned, stored.grid_types())
    lookups = {path: x for path, x in find_lookups(graph, origins).items() if path not in (*state, *float_experts)}
    return Program(graph, parameters, traced.result, state, lost, flow, lookups, multiplied, assigned)


def with_padding(program: Program, call: Partitioned) -> Program:
    """One more pass, for a batch that has padding."""
    arguments, names = program.graph.inputs[len(program.parameters) :], program.inputs_and_grids()
    marked = arguments[: arrays_in_first_argument(call)]
    graph, padding = follow_padding(program.graph, marked, [*names, *program.graph.outputs])
    data = depending_on(program.graph, arguments)
    warn_of_lost_padding({name: padding.masks.get(value) for value, name in names.items() if value in data})
    return program._replace(graph=graph, padding=padding)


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

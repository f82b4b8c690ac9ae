"""A model that has been traced and planned for one call. What is to be quantized is read from its graph."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxq.core.qtensor import QTensor
from jaxq.graph.nodes import Graph, Value
from jaxq.graph.origins import Origin
from jaxq.graph.trees import Partitioned, Structure
from jaxq.ops.quantize import dequantize
from jaxq.planning.activation_grids import ActivationGrid
from jaxq.planning.assign_transforms import only_multiplied
from jaxq.planning.context import Context
from jaxq.planning.float_parameters import float_parameters
from jaxq.planning.integer.ops import Dataflow
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import Recipe
from jaxq.planning.single_layers import LayerChoice, SeparateLayer, separate_layers
from jaxq.planning.sites import Candidate, FloatProduct, Site, SiteProduct, sites_of
from jaxq.planning.tables import TableUse, find_lookups


class Padding(NamedTuple):
    """Where a batch's padding is, as `collect/padding.py` has followed it through the graph."""

    # For each value a boolean mask, the name of the op at which the mask was lost, or None if it has no padding.
    masks: Mapping[Value, Value | str | None] = {}
    # These are copies of values with NaN at padding. Each is computed right after its value.
    copies: Mapping[Value, Value] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A planned graph with its context. Run in float, the graph computes exactly what the user's function does."""

    graph: Graph
    context: Context
    parameters: dict[str, Value]  # The graph's first inputs by path: the arrays of params, then separate layers.
    origins: Mapping[Value, Origin]
    result: Structure
    # The arrays that fn changed and did not return. Each is 0 for params or 1 for the call, and then a path.
    lost_updates: list[tuple[int, str]]
    float_experts: Mapping[str, Reason]
    flow: Dataflow
    padding: Padding = dataclasses.field(default_factory=Padding)

    @functools.cached_property
    def sites(self) -> list[Site]:
        return sites_of(self.graph)

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        products = (node for node in self.graph.walk() if isinstance(node, SiteProduct | FloatProduct))
        return [node.candidate for node in products if node.candidate]

    @functools.cached_property
    def multiplied(self) -> set[str]:
        """The parameters that some product takes as its weight, quantized or not."""
        return {candidate.path for candidate in self.candidates}

    @functools.cached_property
    def only_multiplied(self) -> set[str]:
        return only_multiplied(self.graph, self.origins)

    @functools.cached_property
    def lookups(self) -> dict[str, TableUse]:
        others = self.context.state | self.float_experts.keys()
        return {path: use for path, use in find_lookups(self.graph, self.origins).items() if path not in others}

    @functools.cached_property
    def separate_layers(self) -> dict[str, SeparateLayer]:
        return separate_layers(self.graph)

    @property
    def layer_recipes(self) -> dict[str, Recipe | None]:
        """What the rules for single layers say, by the name of the layer's site."""
        return {name: recipe for node in self.graph.find(LayerChoice) for name, recipe in node.recipes.items()}

    @functools.cached_property
    def in_float(self) -> list[InFloat]:
        """The products, the parameters and the runs of ops that stay in float."""
        on_codes = {node for op in self.flow.ops for node in op.nodes}
        products = [node.in_float for node in self.graph.find(FloatProduct) if node not in on_codes]
        parameters = float_parameters(self.graph, self.origins, self.context, self.float_experts)
        return (
            products + [entry for path, entry in parameters.items() if path not in self.multiplied] + self.flow.in_float
        )

    @functools.cached_property
    def grids(self) -> list[ActivationGrid]:
        """The grids of all the activations, dynamic ones included."""
        reads_codes = {op.site for op in self.flow.ops if op.operands}
        own = [site.grid for site in self.sites if site.grid and site not in reads_codes]
        return own + self.flow.distinct_grids()

    @functools.cached_property
    def calibrated_grids(self) -> dict[str, ActivationGrid]:
        """The grids that are not dynamic, by their keys in `qstate` and `qmodel`."""
        return {grid.name: grid for grid in self.grids if not grid.spec.dynamic}

    def without_padding(self, value: Value) -> Value:
        """Returns the value for a statistic to observe: its copy with NaN at padding, or itself if it has none."""
        return self.padding.copies.get(value, value)

    def float_inputs(self, params: list[Any], call: Partitioned) -> dict[Value, Any]:
        """The values of the graph's inputs, to run it in float."""
        params = [
            dequantize(x, value.dtype) if isinstance(x, QTensor) else x for x, value in zip(params, self.graph.inputs)
        ]
        arrays = dict(zip(self.parameters, params))
        layers = [view.at(jnp.asarray(arrays[view.path]), layer) for view, layer, _ in self.separate_layers.values()]
        return dict(zip(self.graph.inputs, params + layers + call.arrays, strict=True))

    @property
    def arguments(self) -> list[Value]:
        """The graph's inputs that are arrays of the call."""
        return self.graph.inputs[len(self.parameters) :]

    def argument_values(self, call: Partitioned) -> dict[Value, Any]:
        return dict(zip(self.arguments, call.arrays, strict=True))

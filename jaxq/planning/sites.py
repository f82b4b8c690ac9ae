"""A site is one dot, convolution or product of experts with a weight. These are its record and its nodes."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.spec import Spec
from jaxq.core.granularity import Shape
from jaxq.graph.moves import View
from jaxq.graph.nodes import Alias, Graph, Node, Product, Value
from jaxq.graph.origins import Computed, Origin
from jaxq.ops.dot_lowering import result_sources
from jaxq.planning.activation_grids import ActivationGrid, Layers
from jaxq.planning.reasons import InFloat
from jaxq.planning.recipe import Recipe
from jaxq.planning.roles import InputLayout, Roles, Weight, roles


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Site:
    name: str
    position: int  # Its place in the model's order.
    product: Product
    side: int  # Which operand is the weight.
    view: View
    stored: Weight
    recipe: Recipe  # This is the recipe of the rule that matched the site.
    activations: Spec | None  # This is the recipe's Spec, or None if a stored model has the activations in float.
    layers: Layers
    blocked: int  # Which pair of contracted axes the blocks of both operands run along.
    # Sites that read the same values of a parameter in the same way share their transforms and input statistics.
    # This is the name of the first of them, which is their key in `qstate`.
    input_name: str | None = None
    transforms: tuple[str, ...] = ()
    has_frozen_weight: bool = False  # Whether the weight is behind `stop_gradient`.

    @property
    def input(self) -> Value:
        """The activation, as this site alone reads it."""
        return self.product.inputs[1 - self.side]

    @property
    def observed(self) -> list[Value]:
        """What a statistic of this site sees."""
        return [self.input]

    @property
    def routing(self) -> tuple[Value, ...]:
        """For a mixture of experts, the number of input rows that each expert gets. Otherwise it is empty."""
        return tuple(self.product.inputs[2:])

    @property
    def weight(self) -> Roles:
        return roles(self.product, self.side)._replace(blocked=self.blocked)

    @property
    def activation(self) -> Roles:
        return roles(self.product, 1 - self.side)._replace(blocked=self.blocked)

    @functools.cached_property
    def layout(self) -> InputLayout:
        return InputLayout(self.view, self.weight, self.product.params.get("feature_group_count", 1))

    @functools.cached_property
    def grid(self) -> ActivationGrid | None:
        """The grid on which it rounds its input, unless an integer op hands it codes."""
        if self.activations is None:
            return None
        of_site = self.activation, self.input_name, self.transforms
        return ActivationGrid(self.name, self.activations, [self.input], self.layers, *of_site)

    @property
    def is_static(self) -> bool:
        """Whether the activation's grid comes from calibration."""
        return self.activations is not None and not self.activations.dynamic

    @property
    def result_axes(self) -> dict[int, int]:
        """The axes of the result that come from the weight, each with the weight's axis."""
        numbers, weight = self.product.params["dimension_numbers"], self.weight
        if self.product.name != "dot_general":
            return {numbers.out_spec[1]: weight.channels[0]}
        sources = result_sources(numbers, *(len(x.shape) for x in self.product.inputs))
        return {place: axis for place, each in enumerate(sources) for side, axis in each if side == self.side}

    def operands(self, weight: Any, x: Any) -> tuple[Any, Any]:
        return (x, weight) if self.side else (weight, x)

    def input_rows(self, x: Array) -> Array:
        """The activation as [tokens, inputs]."""
        contracted = self.activation.contracted
        return jnp.moveaxis(x, contracted, range(-len(contracted), 0)).reshape(-1, self.layout.inputs)


class Candidate(NamedTuple):
    """A product that has a parameter as an operand, and that rules can therefore match."""

    name: str
    weight: Origin
    other: Origin | None  # The other operand, if that comes from parameters too.
    stack: Shape = ()  # The layers that a rule can name one by one.

    @property
    def path(self) -> str:
        return self.weight.paths[0] if isinstance(self.weight, Computed) else self.weight.path


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OfSite(Node):
    """A node that belongs to a site. Calibration runs all the nodes of a site in one stage."""

    site: Site


class SiteInput(OfSite, Alias):
    """Marks where a site's activation is transformed and quantized. In float it does nothing."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SiteProduct(OfSite, Product):
    candidate: Candidate


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FloatProduct(Product):
    """A product that is not a site."""

    in_float: InFloat
    candidate: Candidate | None  # None if neither operand is a parameter.

    @property
    def remark(self) -> str:
        return f"in float: {self.in_float.skipped().reason}"


def sites_of(graph: Graph) -> list[Site]:
    found = {node.site for node in graph.walk(into_opaque=False) if isinstance(node, OfSite)}
    return sorted(found, key=lambda site: site.position)


def transforms_of_sites(sites: Iterable[Site]) -> list[str]:
    return list(dict.fromkeys(name for site in sites for name in site.transforms))


def with_site(node: Node, site: Site) -> Node:
    """Returns the node with `site` as its site. A node that belongs to no site is returned as it is."""
    return dataclasses.replace(node, site=site) if isinstance(node, OfSite) else node

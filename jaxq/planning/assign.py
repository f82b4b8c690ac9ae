"""Decide which products have a weight, name them, and make them sites. Saved models use the names as keys."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.core.sizes import is_symbolic
from jaxq.graph.moves import View
from jaxq.graph.nodes import Graph, Node, Opaque, Product, Scan, Value, While
from jaxq.graph.origins import Computed, Origin
from jaxq.graph.uses import Uses
from jaxq.planning.activation_grids import Layers, numbered, row_name
from jaxq.planning.context import Context
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import Recipe, for_prequantized, matches, rule_for
from jaxq.planning.roles import roles
from jaxq.planning.single_layers import SeparateLayer, as_multiplied, choice, is_in_stack, layer_globs
from jaxq.planning.sites import Candidate, FloatProduct, Site, SiteInput, SiteProduct

Rule: TypeAlias = tuple[str, Recipe | None]


def assign_sites(
    graph: Graph, origins: Mapping[Value, Origin], context: Context, float_experts: Mapping[str, Reason]
) -> Graph:
    """Turns each product into a `SiteProduct` after a `SiteInput`, or into a `FloatProduct` with its reason."""
    return _Assigner(graph, origins, context, float_experts).region(graph, _Place())


class _Place(NamedTuple):
    """The scans and opaque nodes that enclose a node."""

    counters: tuple[Value, ...] = ()  # These are the counters of the enclosing scans.
    opaque: str | None = None  # This names the enclosing op that cannot be rewritten, if there is one.

    def inside(self, node: Node, region: Graph) -> "_Place":
        if isinstance(node, Scan):
            return self._replace(counters=(*self.counters, node.counter))
        if isinstance(node, While) and region not in node.bodies:
            return self._replace(opaque="the condition of a while loop")
        return self._replace(opaque=node.name) if isinstance(node, Opaque) else self

    def layers(self, view: View) -> Layers:
        return Layers(tuple(self.counters[scan.detail] for scan in view.scans), view.stack)


class _Use(NamedTuple):
    """A product that has a parameter on one `side`."""

    product: Product
    side: int
    candidate: Candidate
    place: _Place
    skipped: frozenset[Shape] = frozenset()  # The layers of its stack that have other rules.


class _Assigner:
    def __init__(
        self, graph: Graph, origins: Mapping[Value, Origin], context: Context, float_experts: Mapping[str, Reason]
    ) -> None:
        self.graph, self.origins, self.context, self.float_experts = graph, origins, context, float_experts
        self.layer_globs = layer_globs(context.recipe, graph, origins)
        self.separate_layers: dict[str, SeparateLayer] = {}
        self.name_counts = collections.Counter[str]()
        self.last_candidate: str | None = None
        self.site_count = 0

    @functools.cached_property
    def uses(self) -> Uses:
        return Uses(self.graph, [])

    def region(self, region: Graph, place: _Place) -> Graph:
        nodes: list[Node] = []
        for node in region.nodes:
            if isinstance(node, Product):
                nodes += self.product(node, place)
            else:
                regions = tuple(self.region(inner, place.inside(node, inner)) for inner in node.regions)
                nodes.append(node if regions == node.regions else dataclasses.replace(node, regions=regions))
        return region if nodes == region.nodes else region.with_nodes(nodes)

    def named(self, base: str) -> str:
        self.name_counts[base] += 1
        return numbered(base, self.name_counts[base])

    def likeness_to_weight(self, product: Node, side: int) -> tuple[int, ...]:
        """Returns a sort key. Of a product's two operands, the one with the larger key is taken as the weight."""
        origin, shape = self.origins.get(product.inputs[side]), product.inputs[side].shape
        path = origin.path if isinstance(origin, View) else None
        is_view = path is not None and path not in self.context.state
        is_kernel = side == 1 and product.name != "dot_general"
        was_weight = path is not None and self.context.was_quantized.get(path, False)
        # Learned queries that are broadcast to an example of one row are an activation, however large they are.
        has_batch_of_one = len(shape) > 2 and shape[0] == 1
        size = 0 if is_symbolic(*shape) else math.prod(shape)
        return is_view, origin is not None, is_kernel, was_weight, not has_batch_of_one, size, side

    def product(self, product: Product, place: _Place) -> list[Node]:
        """Returns the nodes that replace a product."""
        side = max(0, 1, key=lambda side: self.likeness_to_weight(product, side))
        if (origin := self.origins.get(product.inputs[side])) is None:
            shapes = " and ".join(str(list(value.shape)) for value in product.inputs[:2])
            shapes += "" if self.last_candidate is None else f", after {self.last_candidate}"
            in_float = InFloat(self.named(f"({product.name})"), Reason.NO_WEIGHT, (shapes,))
            return [product.recast(FloatProduct, in_float=in_float, candidate=None)]
        name = self.named(origin.path if isinstance(origin, View) else f"{origin.paths[0]} (computed)")
        candidate = Candidate(name, origin, self.origins.get(product.inputs[1 - side]))
        if isinstance(origin, View) and place.opaque is None and not origin.has_traced_index:
            candidate = candidate._replace(stack=origin.stack)
        use, rule = _Use(product, side, candidate, place), rule_for(self.context.recipe, name, candidate.path)
        if isinstance(origin, View) and (rules := self.rules_for_layers(candidate)):
            return self.by_layer(use, origin, {(): self.adapted(rule, origin), **rules})
        return self.site(use, self.adapted(rule, origin))

    def adapted(self, rule: Rule, origin: Origin) -> Rule:
        dtype = self.context.prequantized.get(origin.path) if isinstance(origin, View) else None
        return rule if dtype is None else (rule[0], for_prequantized(dtype, rule[1]))

    def rules_for_layers(self, candidate: Candidate) -> dict[Shape, Rule]:
        """Returns the rules that name single layers of the candidate, up to the first rule for its whole stack."""
        found: dict[Shape, Rule] = {}
        for rule in self.context.recipe.rules:
            glob, layer = self.layer_globs.get(rule[0], (rule[0], ()))
            if matches(glob, candidate.name, candidate.path):
                if not layer:
                    break
                if is_in_stack(layer, candidate.stack):
                    found.setdefault(layer, self.adapted(rule, candidate.weight))
        if found and self.context.recipe.full_integer:
            raise ValueError(
                f"A rule names one layer of {candidate.name!r}, but a full-integer scan runs the same ops in every "
                "layer. Let the rule name the whole stack, or run that layer outside the scan."
            )
        return dict(sorted(found.items()))

    def by_layer(self, use: _Use, view: View, rules: dict[Shape, Rule]) -> list[Node]:
        """Replaces a product with a branch for each rule. `rules` has the whole stack's rule under the index `()`.

        A layer whose rule differs only in activations shares the stack's codes. Any other is stored separately.
        """
        product, regions, recipes = use.product, {}, dict[str, Recipe | None]()
        for layer, rule in rules.items():
            name = row_name(use.candidate.name, layer)
            single = use._replace(
                product=dataclasses.replace(product, outputs=[Value(product.outputs[0].aval)]),
                candidate=use.candidate._replace(name=name),
                skipped=frozenset(np.ndindex(view.stack)) - {layer} if layer else frozenset(filter(None, rules)),
            )
            casts: list[Node] = []
            if len({each and (each.weights, each.transforms) for _, each in (rules[()], rule)}) > 1:
                single, casts = self.stored_separately(single, view, layer)
            regions[layer] = Graph([], casts + self.site(single, rule), single.product.outputs)
            recipes |= {name: rule[1]} if layer else {}
        own = {path: each for path, each in self.separate_layers.items() if each.view == view}
        return choice(product, use.place.layers(view), regions, recipes=recipes, separate_layers=own)

    def stored_separately(self, use: _Use, view: View, layer: Shape) -> tuple[_Use, list[Node]]:
        """Returns the use with a new parameter as its weight, and the casts that lead from that to the product."""
        operand, known = use.product.inputs[use.side], self.separate_layers
        path = next((path for path, each in known.items() if (each.view, each.layer) == (view, layer)), None)
        if path is None:
            (stack,) = (value for value in self.graph.inputs if self.origins.get(value) == View(view.path))
            known[path := use.candidate.name] = SeparateLayer(
                view, layer, Value(operand.aval.update(dtype=stack.dtype))
            )
        casts = as_multiplied(known[path].value, operand, self.uses)
        product = _with_operand(use.product, use.side, casts.outputs[0])
        return _Use(product, use.side, use.candidate._replace(weight=View(path), stack=()), use.place), casts.nodes

    def site(self, use: _Use, rule: Rule) -> list[Node]:
        (product, side, candidate, place, skipped), (glob, recipe) = use, rule
        name, view, self.last_candidate = candidate.name, candidate.weight, candidate.name

        def in_float(reason: Reason, *details: str) -> list[Node]:
            return [product.recast(FloatProduct, in_float=InFloat(name, reason, details), candidate=candidate)]

        if recipe is None:
            return in_float(Reason.RULE, glob)
        if candidate.path in self.context.state:
            return in_float(Reason.STATE)
        if isinstance(view, Computed):
            return in_float(Reason.COMPUTED, view.by)
        if view.path in self.context.stored.left_out:
            return in_float(Reason.NOT_STORED)
        if place.opaque is not None:
            return in_float(Reason.INSIDE_OPAQUE, place.opaque)
        if product.name == "ragged_dot_general" and view.path in self.float_experts:
            return in_float(self.float_experts[view.path])
        if reason := _unsupported(product, side):
            return in_float(reason, product.name)

        x, weight = product.inputs[1 - side], roles(product, side)
        as_site = functools.partial(
            Site,
            name=name,
            position=self.site_count,
            product=_with_operand(product, 1 - side, Value(x.aval)),
            side=side,
            view=view,
            recipe=recipe,
            activations=recipe.activations,
            layers=place.layers(view)._replace(skipped=skipped),
        )
        layouts = {axis: weight._replace(blocked=axis).stored(view, recipe.weights) for axis in weight.block_axes()}
        if not (choices := [as_site(stored=stored, blocked=axis) for axis, stored in layouts.items() if stored]):
            return in_float(Reason.SCATTERED)
        if not self.context.was_quantized.get(view.path, True):
            return in_float(Reason.NOT_PREPARED)
        site = next(filter(self.is_as_stored, choices), choices[0])
        # A full-integer model's grids are not named after one site. `pass_codes` handles its missing grids.
        if site.is_static and not self.context.recipe.full_integer and self.context.stored.lacks_grid(name):
            site = dataclasses.replace(site, activations=None)
        self.site_count += 1
        return [
            SiteInput([x], [site.input], site=site),
            site.product.recast(SiteProduct, site=site, candidate=candidate),
        ]

    def is_as_stored(self, site: Site) -> bool:
        stored, grid = self.context.stored, site.grid if site.is_static else None
        return stored.allows_weight(site.view.path, site.stored) and (grid is None or stored.allows_grid(grid))


def _with_operand(product: Product, side: int, operand: Value) -> Product:
    return dataclasses.replace(product, inputs=[operand if i == side else x for i, x in enumerate(product.inputs)])


def _unsupported(product: Product, side: int) -> Reason | None:
    if product.experts is not None:
        return None
    if product.name == "ragged_dot_general":
        return Reason.UNUSUAL_RAGGED_DOT
    if product.name not in ("dot_general", "conv_general_dilated"):
        return Reason.NO_INTEGER_FORM
    if not all(value.is_float for value in (*product.inputs, *product.outputs)):
        return Reason.NOT_REAL
    weight = roles(product, side)
    if product.name != "dot_general" and (
        side == 0 or product.params["batch_group_count"] != 1 or len(weight.shape) < 3
    ):
        return Reason.UNUSUAL_CONVOLUTION
    return None if weight.contracted and 0 not in weight.shape else Reason.EMPTY_SUM

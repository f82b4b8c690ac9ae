"""Decide which products have a weight, name them, and give their operands quantizers. The names are keys in files."""

import collections
import dataclasses
import math
import operator
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.core.qtype import QType
from jaxq.core.sizes import is_symbolic
from jaxq.model.graph import Graph, Node, Value
from jaxq.model.moves import View
from jaxq.model.origins import Computed, Origin
from jaxq.model.passes.single_layers import Apart, as_multiplied, choice, layer_globs
from jaxq.model.passes.uses import Uses
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import Recipe, for_given, matches, rule_for
from jaxq.model.sites import Site, roles, row_name
from jaxq.model.stored import Stored


@dataclasses.dataclass
class Assignment:
    sites: list[Site] = dataclasses.field(default_factory=list)
    in_float: list[InFloat] = dataclasses.field(default_factory=list)
    candidates: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # name and path of what rules match
    layer_rules: dict[str, tuple[str, Recipe | None]] = dataclasses.field(default_factory=dict)  # by the layer's name
    matched: set[str] = dataclasses.field(default_factory=set)  # the globs that name a layer which there is
    apart: dict[str, Apart] = dataclasses.field(default_factory=dict)  # by the path that each is stored under


def assign_quantizers(
    graph: Graph,
    origins: dict[Value, Origin],
    recipe: Recipe,
    state: Collection[str],
    known: Mapping[str, bool],
    given: Mapping[str, QType],
    stored: Stored,
    float_experts: Mapping[str, Reason],
) -> Assignment:
    """Put a "quantizer" node, which in float does nothing, on the activation of each site.

    `state` has the paths that are never weights. `known` says which paths the example given to `prepare` quantized.
    """
    globs = layer_globs(recipe, graph, origins)
    assigner = _Assigner(
        origins, recipe, state, known, given, stored, float_experts, globs, Uses(graph, []) if globs else None
    )
    assigner.visit(graph, (), None)
    found = assigner.found
    multiplied = {path for _, path in found.candidates}
    found.in_float += [use for path, use in assigner.other_uses.items() if path not in multiplied]
    return found


@dataclasses.dataclass
class _Assigner:
    origins: dict[Value, Origin]
    recipe: Recipe
    state: Collection[str]
    known: Mapping[str, bool]
    given: Mapping[str, QType]
    stored: Stored
    float_experts: Mapping[str, Reason]
    layer_globs: Mapping[str, tuple[str, Shape]]
    graph: Uses | None
    found: Assignment = dataclasses.field(default_factory=Assignment)
    other_uses: dict[str, InFloat] = dataclasses.field(default_factory=dict)  # of parameters, by path
    uses: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def visit(self, region: Graph, counters: tuple[Value, ...], opaque: str | None) -> None:
        """`counters` are those of the scans around `region`. `opaque` names the opaque op that it is in, if any."""
        nodes = []
        for node in region.nodes:
            if node.op == "product":
                nodes += self.product(node, counters, opaque)
                continue
            if node.op == "lookup" and isinstance(table := self.origins.get(node.inputs[0]), View):
                self.note_lookup(table.path)
            if node.op == "opaque":
                self.note_hidden_weights(node)
            for i, inner in enumerate(node.regions):
                around = "the condition of a while loop" if (node.op, i) == ("while", 0) else opaque
                counter = (node.attributes["counter"],) if node.op == "scan" else ()
                self.visit(inner, counters + counter, node.name if node.op == "opaque" else around)
            nodes.append(node)
        region.nodes = nodes

    def note(self, path: str, reason: Reason, *details: str) -> None:
        self.other_uses[path] = InFloat(path, reason, details)

    def note_lookup(self, path: str) -> None:
        glob, recipe = rule_for(self.recipe, path, path)
        if recipe is None:
            self.note(path, Reason.RULE, glob)
        elif path in self.stored.left_out:
            self.note(path, Reason.NOT_STORED)
        else:
            self.note(path, self.float_experts.get(path, Reason.LOOKED_UP))

    def note_hidden_weights(self, node: Node) -> None:
        """The operands of some ops, such as a Pallas kernel, cannot be followed to the products inside."""
        hiding = [region for region in node.regions if any(operand is None for operand, _ in region.bindings)]
        if any(inner.op == "product" for region in hiding for inner in region.walk()):
            for value in node.inputs:
                if isinstance(view := self.origins.get(value), View) and len(value.shape) > 1:
                    self.note(view.path, Reason.INSIDE_OPAQUE, node.name)

    def named(self, base: str) -> str:
        self.uses[base] += 1
        return base if self.uses[base] == 1 else f"{base}#{self.uses[base]}"

    def likeness_to_weight(self, product: Node, side: int) -> tuple[int, ...]:
        origin, shape = self.origins.get(product.inputs[side]), product.inputs[side].shape
        path = origin.path if isinstance(origin, View) else None
        is_view, is_kernel = path is not None and path not in self.state, side == 1 and product.name != "dot_general"
        batch_of_one = len(shape) > 2 and shape[0] == 1  # as learned queries are, when broadcast to the example
        known = path is not None and self.known.get(path, False)
        size = 0 if is_symbolic(*shape) else math.prod(shape)
        return is_view, origin is not None, is_kernel, known, not batch_of_one, size, side

    def product(self, product: Node, counters: tuple[Value, ...], opaque: str | None) -> list[Node]:
        """The nodes that take its place."""
        side, candidates = max(0, 1, key=lambda side: self.likeness_to_weight(product, side)), self.found.candidates
        if (origin := self.origins.get(product.inputs[side])) is None:
            shapes = " and ".join(str(list(value.shape)) for value in product.inputs[:2])
            place = f", after {candidates[-1][0]}" if candidates else ""
            return self.leave(product, self.named(f"({product.name})"), Reason.NO_WEIGHT, shapes + place)
        path, *inputs = origin.paths if isinstance(origin, Computed) else (origin.path,)
        for other in inputs:
            self.note(other, Reason.WEIGHT_INPUT, path)
        if isinstance(activation := self.origins.get(product.inputs[1 - side]), View):
            self.note(activation.path, Reason.OTHER_OPERAND, path)
        name = self.named(path if isinstance(origin, View) else f"{path} (computed)")
        use = _Use(product, side, name, origin, counters)
        if isinstance(origin, View) and opaque is None and (rules := self.rules_for_layers(use, origin)):
            return self.by_layer(use, origin, rules)
        return self.site(use, self.adapted(rule_for(self.recipe, name, path), origin), opaque)

    def adapted(self, rule: tuple[str, Recipe | None], origin: Origin) -> tuple[str, Recipe | None]:
        dtype = self.given.get(origin.path) if isinstance(origin, View) else None
        return rule if dtype is None else (rule[0], for_given(dtype, rule[1]))

    def rules_for_layers(self, use: "_Use", view: View) -> dict[Shape, tuple[str, Recipe | None]]:
        stack, is_shadowed = [scan.before[0] for scan in view.scans], False
        found: dict[Shape, tuple[str, Recipe | None]] = {}
        for glob, recipe in () if view.has_traced_index else self.recipe.rules:
            pattern, layer = self.layer_globs.get(glob, (glob, ()))
            if not matches(pattern, use.name, view.path):
                continue
            is_shadowed |= not layer
            if layer and len(layer) == len(stack) and all(map(operator.lt, layer, stack)):
                self.found.matched.add(glob)
                found |= {} if is_shadowed or layer in found else {layer: self.adapted((glob, recipe), view)}
        if found and self.recipe.full_integer:
            raise ValueError(
                f"A rule names one layer of {use.name!r}, but a full-integer scan runs the same ops in every layer. "
                "Let the rule name the whole stack, or run that layer outside the scan."
            )
        return dict(sorted(found.items()))

    def by_layer(self, use: "_Use", view: View, rules: dict[Shape, tuple[str, Recipe | None]]) -> list[Node]:
        """A layer whose rule differs only in activations shares the stack's codes. Any other is stored apart."""
        product, stack = use.product, tuple(scan.before[0] for scan in view.scans)
        rule, branches = self.adapted(rule_for(self.recipe, use.name, view.path), view), {}
        for layer, own in {(): rule, **rules}.items():
            copy = dataclasses.replace(product, inputs=list(product.inputs), outputs=[Value(product.outputs[0].aval)])
            single, nodes = use._replace(product=copy, name=row_name(use.name, layer)), []
            skipped = frozenset(np.ndindex(stack)) - {layer} if layer else frozenset(rules)
            if len({each and (each.weights, each.smooth) for _, each in (rule, own)}) > 1:
                single, nodes, skipped = *self.stored_apart(single, view, layer), frozenset()
            self.found.layer_rules |= {single.name: own} if layer else {}
            branches[layer] = Graph([], nodes + self.site(single, own, None, skipped), copy.outputs)
        return choice(product, tuple(use.counters[scan.detail] for scan in view.scans), stack, branches)

    def stored_apart(self, use: "_Use", view: View, layer: Shape) -> tuple["_Use", list[Node]]:
        assert self.graph is not None
        operand, apart = use.product.inputs[use.side], self.found.apart
        path = next((path for path, each in apart.items() if each[:2] == (view, layer)), use.name)
        (stack,) = (value for value in self.graph.graph.inputs if self.origins.get(value) == View(view.path))
        stored = apart.setdefault(path, Apart(view, layer, Value(operand.aval.update(dtype=stack.dtype)))).value
        cast = as_multiplied(stored, operand, self.graph)
        self.origins |= dict.fromkeys([stored, *(node.outputs[0] for node in cast.nodes)], View(path))
        use.product.inputs[use.side] = cast.outputs[0]
        return use._replace(origin=View(path)), cast.nodes

    def site(
        self, use: "_Use", rule: tuple[str, Recipe | None], opaque: str | None, skipped: frozenset[Shape] = frozenset()
    ) -> list[Node]:
        (product, side, name, origin, counters), (glob, recipe) = use, rule
        path = origin.paths[0] if isinstance(origin, Computed) else origin.path
        self.found.candidates.append((name, path))
        if recipe is None:
            return self.leave(product, name, Reason.RULE, glob)
        if path in self.state:
            return self.leave(product, name, Reason.STATE)
        if isinstance(origin, View) and path in self.stored.left_out:
            return self.leave(product, name, Reason.NOT_STORED)
        if isinstance(origin, Computed):
            return self.leave(product, name, Reason.COMPUTED, origin.by)
        if opaque is not None:
            return self.leave(product, name, Reason.INSIDE_OPAQUE, opaque)
        if product.name == "ragged_dot_general" and path in self.float_experts:
            return self.leave(product, name, self.float_experts[path])
        if reason := _unsupported(product, side):
            return self.leave(product, name, reason, product.name)
        x, layer = product.inputs[1 - side], tuple(counters[scan.detail] for scan in origin.scans)
        weight, rest = roles(product, side), (recipe.activations, Value(x.aval), layer, recipe.smooth, skipped)
        choices = [
            Site(name, product, side, origin, layout, *rest, blocked)
            for blocked in weight.block_axes()
            if (layout := weight._replace(blocked=blocked).stored(origin, recipe.weights)) is not None
        ]
        if not choices:
            return self.leave(product, name, Reason.SCATTERED)
        if not self.known.get(path, True):
            return self.leave(product, name, Reason.NOT_PREPARED)
        site = next(filter(self.is_as_stored, choices), choices[0])
        # The grids of a full-integer model are not named after one site, and `pass_codes` follows them.
        if site.is_static and not self.recipe.full_integer and self.stored.lacks_grid(name):
            site = dataclasses.replace(site, activations=None)
        product.inputs[1 - side], product.attributes = site.input, {"site": site}
        self.found.sites.append(site)
        return [Node("quantizer", [x], [site.input], {"site": site}), product]

    def is_as_stored(self, site: Site) -> bool:
        grid = site.calibrated()
        return self.stored.allows_weight(site.view.path, site.stored) and (
            grid is None or self.stored.allows_grid(site.name, grid)
        )

    def leave(self, product: Node, name: str, reason: Reason, *details: str) -> list[Node]:
        self.found.in_float.append(InFloat(name, reason, details))
        product.attributes = {"in_float": self.found.in_float[-1]}
        return [product]


class _Use(NamedTuple):
    """A product that has a parameter on one `side`."""

    product: Node
    side: int
    name: str
    origin: Origin
    counters: tuple[Value, ...]


def _unsupported(product: Node, side: int) -> Reason | None:
    if "experts" in product.params:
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

"""Decide which products have a weight, name them, and give their operands quantizers. The names are keys in files."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping

from jaxq.core.sizes import is_symbolic
from jaxq.model.graph import Graph, Node, Value
from jaxq.model.moves import View, stored_layout
from jaxq.model.origins import Computed, Origin
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import Recipe, rule_for
from jaxq.model.sites import Site, Weight, roles


@dataclasses.dataclass
class Assignment:
    sites: list[Site] = dataclasses.field(default_factory=list)
    in_float: list[InFloat] = dataclasses.field(default_factory=list)
    candidates: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # name and path of what rules match


def assign_quantizers(
    graph: Graph, origins: Mapping[Value, Origin], recipe: Recipe, state: Collection[str], known: Mapping[str, bool]
) -> Assignment:
    """Put a "quantizer" node, which in float does nothing, on the activation of each site.

    `state` has the paths that are never weights. `known` says which paths the example given to `prepare` quantized.
    """
    assigner = _Assigner(origins, recipe, state, known)
    assigner.visit(graph, (), None)
    found = assigner.found
    multiplied = {path for _, path in found.candidates}
    found.in_float += [use for path, use in assigner.other_uses.items() if path not in multiplied]
    return found


@dataclasses.dataclass
class _Assigner:
    origins: Mapping[Value, Origin]
    recipe: Recipe
    state: Collection[str]
    known: Mapping[str, bool]
    found: Assignment = dataclasses.field(default_factory=Assignment)
    other_uses: dict[str, InFloat] = dataclasses.field(default_factory=dict)  # of parameters, by path
    uses: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def visit(self, region: Graph, counters: tuple[Value, ...], opaque: str | None) -> None:
        """`counters` are those of the scans around `region`. `opaque` names the opaque op that it is in, if any."""
        nodes = []
        for node in region.nodes:
            if node.op == "product" and (site := self.site(node, counters, opaque)):
                nodes.append(Node("quantizer", [node.inputs[1 - site.side]], [site.input], {"site": site}))
                node.inputs, node.attributes = list(site.operands(node.inputs[site.side], site.input)), {"site": site}
                self.found.sites.append(site)
            elif node.op == "lookup" and isinstance(table := self.origins.get(node.inputs[0]), View):
                self.note(table.path, Reason.LOOKED_UP)
            for i, inner in enumerate(node.regions):
                around = "the condition of a while loop" if (node.op, i) == ("while", 0) else opaque
                counter = (node.attributes["counter"],) if node.op == "scan" else ()
                self.visit(inner, counters + counter, node.name if node.op == "opaque" else around)
            nodes.append(node)
        region.nodes = nodes

    def note(self, path: str, reason: Reason, *details: str) -> None:
        self.other_uses[path] = InFloat(path, reason, details)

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

    def site(self, product: Node, counters: tuple[Value, ...], opaque: str | None) -> Site | None:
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
        candidates.append((name, path))

        glob, recipe = rule_for(self.recipe, name, path)
        if recipe is None:
            return self.leave(product, name, Reason.RULE, glob)
        if path in self.state:
            return self.leave(product, name, Reason.STATE)
        if isinstance(origin, Computed):
            return self.leave(product, name, Reason.COMPUTED, origin.by)
        if opaque is not None:
            return self.leave(product, name, Reason.INSIDE_OPAQUE, opaque)
        if reason := _unsupported(product, side):
            return self.leave(product, name, reason, product.name)
        weight = roles(product, side)
        if (layout := stored_layout(origin, weight.shape, weight.of_weight(recipe.weights))) is None:
            return self.leave(product, name, Reason.SCATTERED)
        if not self.known.get(path, True):
            return self.leave(product, name, Reason.NOT_PREPARED)
        stored, layer = Weight(recipe.weights, *layout, weight.fan_in), tuple(counters[s.detail] for s in origin.scans)
        return Site(
            name, product, side, origin, stored, recipe.activations, Value(product.inputs[1 - side].aval), layer
        )

    def leave(self, product: Node, name: str, reason: Reason, *details: str) -> Site | None:
        self.found.in_float.append(InFloat(name, reason, details))
        product.attributes = {"in_float": self.found.in_float[-1]}
        return None


def _unsupported(product: Node, side: int) -> Reason | None:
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

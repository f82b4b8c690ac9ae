"""Decide which ops pass codes to each other, and name them. The names are keys in files.

A product asks for its operands as codes. Any other op runs on codes if one of its operands already is codes, and
if all that reads its result may read rounded values.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping

from jaxq.core.qtype import QType
from jaxq.model.graph import CONTROL_FLOW, Graph, Node, Value, live_nodes
from jaxq.model.integer_ops import Dataflow, IntegerOp, Layers, output_key
from jaxq.model.origins import Origin
from jaxq.model.passes import file_layout
from jaxq.model.passes.assign import Assignment
from jaxq.model.passes.fold import fold_products, stop_gradients_before_folding
from jaxq.model.passes.forms import form_of, take_in_clamps
from jaxq.model.passes.held_grids import keep_held_grids
from jaxq.model.passes.masks import is_skip_connection, is_switched, mixed_into
from jaxq.model.passes.rounded_readers import name_of_weighted, unrounded_values
from jaxq.model.passes.share_grids import share_grids
from jaxq.model.passes.stay_float import float_runs, normalizations
from jaxq.model.passes.uses import Uses, rearranges
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import Recipe, is_shareable, rule_for
from jaxq.model.sites import Weight

_MADE_OF_SEVERAL = ("mean", "avg_pool", "softmax", "resize")  # primitives, of which the first would be a poor name


def pass_codes(
    graph: Graph,
    varying: list[Value],
    origins: Mapping[Value, Origin],
    recipe: Recipe,
    assigned: Assignment,
    held: Mapping[str, QType] | None,
) -> Dataflow:
    """Make an "integer_group" node of each integer op's nodes, and add what stays in float to `assigned`.

    `held` has the types of a stored model's grids, by name, if they are not those of the plan.
    """
    uses = Uses(graph, varying)
    counters = {counter for site in assigned.sites for counter in site.layer}
    planner = _Planner(uses, recipe, counters, normalizations(uses), file_layout.guards(uses))
    products = fold_products(assigned.sites, uses, origins, planner.guards)
    planner.flow.frozen = stop_gradients_before_folding(products.values(), uses)
    planner.find_ops(graph, Layers(), products)
    planner.spread_codes(held or {})
    share_grids(planner.flow, uses, recipe, planner.layers, set(filter(planner.gives_codes, planner.flow.ops)))
    for op in () if held is None else keep_held_grids(planner.flow, held, assigned):
        op.stays_float = Reason.NO_GRID
    stored = {site.view.path: site.stored for site in reversed(assigned.sites)}
    # Floats cross the edge of a `checkpoint` or a branch, and may get their grid just outside it.
    rounded_outside = {source for value in planner.flow.entries for source in uses.across_regions[value]}
    for op in planner.flow.ops:
        if op.grid or (op.operands and op.outputs[0] in rounded_outside):
            _choose_bias_type(op, planner.flow, stored)

    taken = {node: op for op in planner.flow.ops for node in op.nodes}
    now_integer = [node.attributes["in_float"] for node in taken if "in_float" in node.attributes]
    assigned.in_float = [entry for entry in assigned.in_float if entry not in now_integer] + planner.in_float(taken)
    for region in dict.fromkeys(uses.regions.values()):
        last = (node for node in region.nodes if node not in taken or node is taken[node].nodes[-1])
        region.nodes = [_group(taken[node]) if node in taken else node for node in last]
    return planner.flow


def _group(op: IntegerOp) -> Node:
    """One node that holds the op's nodes as its region, so that in float it computes the very same bits."""
    made = {value for node in op.nodes for value in node.outputs}
    read = dict.fromkeys(value for node in op.nodes for value in node.inputs if value not in made)
    return Node("integer_group", list(read), op.outputs, {"op": op}, (Graph([], op.nodes, op.outputs),))


def _choose_bias_type(op: IntegerOp, flow: Dataflow, stored: Mapping[str, Weight]) -> None:
    """A bias joins the int32 sums if each of them has one scale.

    This is for sums that go on to a grid. The bias of any others may hold a mask or an epsilon, which int32 would lose.
    """
    if op.site is None or op.fold is None or not op.fold.layout.shifts:
        return
    site, grid = op.site, flow.grids[op.operands[0]]
    one_scale = site.stored == stored[site.view.path] and (not site.stored.spec.block_size or site.stored.channels)
    same_layers = site.layer[: len(grid.layers.counters)] == grid.layers.counters
    if one_scale and same_layers and not site.view.has_traced_index:
        op.fold = op.fold._replace(layout=op.fold.layout._replace(input_grid=grid.name))


@dataclasses.dataclass
class _Planner:
    uses: Uses
    recipe: Recipe
    layer_counters: set[Value]
    normalizing: set[Node]
    guards: set[Value]
    flow: Dataflow = dataclasses.field(default_factory=Dataflow)
    found: dict[Node, IntegerOp] = dataclasses.field(default_factory=dict)  # each form, under each of its nodes
    layers: dict[Value, Layers] = dataclasses.field(default_factory=dict)
    # For each value, the last product with a weight that it comes from: its number, and its name.
    after: dict[Value, tuple[int, str]] = dataclasses.field(default_factory=dict)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    running: set[IntegerOp] = dataclasses.field(default_factory=set)
    coded: set[Value] = dataclasses.field(default_factory=set)

    def find_ops(self, region: Graph, layers: Layers, products: Mapping[Node, IntegerOp]) -> None:
        self.layers |= dict.fromkeys(region.inputs, layers)
        for node in region.nodes:
            self.layers |= dict.fromkeys(node.outputs, layers)
            for inner in node.regions[node.op == "while" :] if node.op in CONTROL_FLOW else ():
                self.after |= dict.fromkeys(inner.inputs, self.latest(node.inputs))
                counter, deeper = node.attributes.get("counter"), layers
                if counter in self.layer_counters:
                    deeper = Layers((*layers.counters, counter), (*layers.stack, node.attributes["length"]))
                self.find_ops(inner, deeper, products)
            name = name_of_weighted(node)
            self.after |= dict.fromkeys(
                node.outputs, (len(self.after) + 1, name) if name else self.latest(node.reads())
            )
            if node in self.found or node in self.normalizing:
                continue
            op = products.get(node) or form_of(node, self.uses, self.guards)
            if op is None or any(other in self.found or other in self.normalizing for other in op.nodes):
                continue
            take_in_clamps(op, self.uses, self.guards)
            if op.site and not (is_shareable(op.site.activations) and self.uses.is_activation(op.operands[0])):
                op.operands = []  # it treats its activation as it would in any recipe, and gives floats
            elif op.site is None and op.kind not in ("move", "dropout"):
                op.name = self.named(op.operands, op.kind if op.kind in _MADE_OF_SEVERAL else node.name)
            op.layers = layers
            self.found |= dict.fromkeys(op.nodes, op)

    def latest(self, values: list[Value]) -> tuple[int, str]:
        return max((self.after[value] for value in values if value in self.after), default=(0, "input"))

    def named(self, operands: list[Value], kind: str) -> str:
        base = f"{self.latest(operands)[1]}/{kind}"
        self.counts[base] += 1
        self.flow.names.append(base if self.counts[base] == 1 else f"{base}#{self.counts[base]}")
        return self.flow.names[-1]

    def rule(self, op: IntegerOp) -> tuple[str, Recipe | None]:
        return rule_for(self.recipe, op.name, op.site.view.path if op.site else op.name)

    def is_allowed(self, op: IntegerOp) -> bool:
        recipe = self.rule(op)[1]
        return not op.name or op.site is not None or (recipe is not None and is_shareable(recipe.activations))

    def may_run(self, op: IntegerOp) -> bool:
        """A product with a weight always may, since it can give floats."""
        keeps_results = not op.stays_float and self.flow.unrounded.isdisjoint(op.outputs)
        return self.is_allowed(op) and (op.site is not None or keeps_results)

    def spread_codes(self, held: Collection[str]) -> None:
        """A value that becomes codes for one reader is codes for the earlier ones too, so go round until none does.

        An op whose grid is `held` by a stored model runs on codes, as it did when that was calibrated.
        """
        ops = list(dict.fromkeys(self.found.values()))
        stored = {op for op in ops if output_key(op.name) in held}
        rounded = {value for op in stored for value in op.outputs}
        self.flow.unrounded = unrounded_values(self.uses, rounded)
        waiting, size = list(filter(self.may_run, ops)), -1
        while size != len(self.coded):
            size = len(self.coded)
            for op in (op for op in waiting if op not in self.running):
                floats = [value for value in op.operands if value not in self.coded]
                follows_codes = len(floats) < len(op.operands) and all(self.is_layers_result(x, op) for x in floats)
                if op.kind == "product" or op in stored or follows_codes:
                    self.running.add(op)
                    self.coded.update(floats, map(self.source, floats), op.outputs if self.gives_codes(op) else ())
        self.flow.ops = [op for op in waiting if op in self.running]

    def source(self, value: Value) -> Value:
        """The value that `value` is a reshaped or padded copy of. That is the one to quantize."""
        op = self.found.get(self.uses.makers[value]) if value in self.uses.makers else None
        is_copy = op is not None and (rearranges(op.nodes[0]) or op.kind in ("pad", "dropout")) and self.may_run(op)
        return self.source(op.operands[0]) if op and is_copy else value

    def is_layers_result(self, value: Value, op: IntegerOp) -> bool:
        """Anything else may be a mask of huge numbers, which calibration need not have seen."""

        def is_ordinary(value: Value) -> bool:
            return value in self.coded or self.uses.makers.get(value) in self.normalizing

        def may_be_a_mask(value: Value) -> bool:
            comes_from_no_layer = self.uses.is_activation(value) and not self.latest([value])[0]
            return comes_from_no_layer or is_switched(value, self.uses)

        if not any(map(may_be_a_mask, mixed_into(value, self.uses, is_ordinary))):
            return True
        return is_skip_connection(self.source(value), self.coded & set(op.operands), self.uses)

    def gives_codes(self, op: IntegerOp) -> bool:
        """Floats cross the edge of a loop or a branch. Rounding on both sides of it would be once too often."""
        if not op.operands:
            return False
        readers = self.uses.readers[op.outputs[0]]
        only_crosses = all(reader is not None and reader.op in CONTROL_FLOW for reader in readers)
        return not ((only_crosses or op.outputs[0] in self.flow.unrounded) and op.can_give_floats)

    def in_float(self, taken: Mapping[Node, IntegerOp]) -> list[InFloat]:
        ruled = [op for op in dict.fromkeys(self.found.values()) if not self.is_allowed(op)]
        skipped, live = {*taken, *(node for op in ruled for node in op.nodes)}, live_nodes(self.uses.graph)
        nodes = [
            node
            for node in self.uses.regions
            if node in live and node not in skipped and node.op not in ("product", *CONTROL_FLOW)
            if any(map(self.uses.is_activation, node.inputs))
        ]
        reasons = {node: reason for node in nodes if (reason := self.why_float(node))}
        runs = float_runs(nodes, self.uses, reasons, lambda node: self.named(node.inputs, "float"))
        return [InFloat(op.name, Reason.RULE, self.rule(op)[:1]) for op in ruled] + runs

    def why_float(self, node: Node) -> Reason | None:
        if node.op == "move" or ((op := self.found.get(node)) is not None and op.kind == "move"):
            return None
        if node in self.normalizing:
            return Reason.NORMALIZES
        if op is None:
            is_arithmetic = node.name in ("add", "sub", "mul", "concatenate") and len(set(node.inputs)) > 1
            return Reason.SIDE_OPERAND if is_arithmetic else Reason.NO_OP_ON_CODES
        if op.stays_float or not self.may_run(op):
            return op.stays_float or Reason.READ_UNROUNDED
        return Reason.FLOAT_OPERANDS if self.coded.isdisjoint(op.operands) else Reason.SIDE_OPERAND

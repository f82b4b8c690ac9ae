"""Decide which ops pass codes to each other, and name them. Saved models use the names as keys.

A product asks for its operands as codes. Any other op runs on codes if one of its operands already is codes, and
if all that reads its result may read rounded values.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping

from jax.extend.core import primitives

from jaxq.graph.dependence import live_nodes
from jaxq.graph.nodes import ControlFlow, Graph, Node, Product, Scan, ShapeOp, Value
from jaxq.graph.origins import Origin
from jaxq.graph.uses import Uses, rearranges
from jaxq.planning.activation_grids import Layers, numbered
from jaxq.planning.context import Context
from jaxq.planning.integer import frozen_choices
from jaxq.planning.integer.batch_statistics import updating_norm
from jaxq.planning.integer.find_folds import fold_products, stops_before_folding
from jaxq.planning.integer.forms import form_of, take_in_clamps
from jaxq.planning.integer.held_grids import keep_held_grids
from jaxq.planning.integer.masks import is_skip_connection, is_switched, mixed_into
from jaxq.planning.integer.ops import Dataflow, IntegerGroup, IntegerOp, normalized_key, output_key
from jaxq.planning.integer.rounded_readers import name_of_weighted, unrounded_values
from jaxq.planning.integer.share_grids import share_grids
from jaxq.planning.integer.stay_float import float_runs, normalizations
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import Recipe, is_shareable
from jaxq.planning.roles import Weight
from jaxq.planning.sites import Site, sites_of, with_site

# These ops are made of several primitives, of which the first would be a poor name.
_MADE_OF_SEVERAL = ("mean", "avg_pool", "softmax", "resize")


def pass_codes(
    graph: Graph, origins: Mapping[Value, Origin], context: Context, varying: list[Value]
) -> tuple[Graph, Dataflow]:
    """The graph with an `IntegerGroup` for each integer op, and the grids between those.

    `varying` are the inputs that can change from call to call: the arguments, and the state that is updated.
    """
    uses, sites, held = Uses(graph, varying), sites_of(graph), context.stored.grid_types()
    counters = {counter for site in sites for counter in site.layers.counters}
    planner = _Planner(uses, context.recipe, counters, normalizations(uses), frozen_choices.guards(uses), held or {})
    flow, products = planner.flow, fold_products(sites, uses, origins, planner.guards)
    stops = stops_before_folding(products.values(), uses)
    flow.frozen = set(stops.values())
    for op in products.values():
        # A stored model that has a grid ahead of a batch norm goes on rounding there.
        if output_key(op.name) not in (held or {}) and (norm := updating_norm(op, uses, planner.guards)):
            op.norm, planner.normalizing = norm, planner.normalizing | norm.nodes
    planner.find_ops(graph, Layers(), products)
    planner.spread_codes()
    result_keys = {op: _result_key(op, held or {}) for op in flow.ops if planner.gives_codes(op)}
    share_grids(flow, uses, context.recipe, planner.layers, result_keys)
    for op in () if held is None else keep_held_grids(flow, held):
        op.stays_float = Reason.NO_GRID
    stored = {site.view.path: site.stored for site in reversed(sites)}
    # Floats cross the edge of a `checkpoint` or a branch, and may get their grid just outside it.
    rounded_outside = {source for value in flow.entries for source in uses.across_regions[value]}
    for op in flow.ops:
        if op.grid or (op.operands and op.outputs[0] in rounded_outside):
            _choose_bias_type(op, flow, stored)

    taken = {node: op for op in flow.ops for node in op.nodes}
    flow.in_float = planner.in_float(taken)

    def replaced(node: Node) -> list[Node]:
        if node in stops:
            return [dataclasses.replace(node, primitive=primitives.copy_p)]
        if node in taken:
            return [_group(taken[node])] if node is taken[node].nodes[-1] else []
        return [node]

    return graph.rewritten(replaced), flow


def _result_key(op: IntegerOp, held: Collection[str]) -> str:
    folds_the_norm = op.fold is not None and op.fold.layout.scales and normalized_key(op.name) in held
    return normalized_key(op.name) if op.norm or folds_the_norm else output_key(op.name)


def _group(op: IntegerOp) -> IntegerGroup:
    made = {value for node in op.nodes for value in node.outputs}
    read = dict.fromkeys(value for node in op.nodes for value in node.inputs if value not in made)
    nodes = [with_site(node, op.site) if op.site else node for node in op.nodes]
    return IntegerGroup(list(read), op.outputs, (Graph([], nodes, op.outputs),), op=op)


def _choose_bias_type(op: IntegerOp, flow: Dataflow, stored: Mapping[str, Weight]) -> None:
    """Makes the op's bias int32, to be added to the integer sums, if each of those sums has a single scale.

    It is called only for sums that are then rounded onto a grid. Any other bias may hold a mask or an epsilon, which
    int32 would lose.
    """
    if op.site is None or op.fold is None or not op.fold.layout.shifts:
        return
    site, grid = op.site, flow.grids[op.operands[0]]
    one_scale = site.stored == stored[site.view.path] and (not site.stored.spec.block_size or site.stored.channels)
    same_layers = site.layers.counters[: len(grid.layers.counters)] == grid.layers.counters
    if one_scale and same_layers and not site.view.has_traced_index:
        op.fold = op.fold._replace(layout=op.fold.layout._replace(input_grid=grid.name))


@dataclasses.dataclass
class _Planner:
    uses: Uses
    recipe: Recipe
    layer_counters: set[Value]
    normalizing: set[Node]
    guards: set[Value]
    held: Collection[str]  # These are the names of a stored model's grids.
    flow: Dataflow = dataclasses.field(default_factory=Dataflow)
    # This maps each node to the integer op that it is part of.
    found: dict[Node, IntegerOp] = dataclasses.field(default_factory=dict)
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
            for inner in node.bodies if isinstance(node, ControlFlow) else ():
                self.after |= dict.fromkeys(inner.inputs, self.latest(node.inputs))
                deeper = layers
                if isinstance(node, Scan) and node.counter in self.layer_counters:
                    deeper = Layers((*layers.counters, node.counter), (*layers.stack, node.length))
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
            if op.site and not self.reads_codes(op.site, op.operands[0]):
                op.operands = []  # It treats its activation as it would in any recipe, and gives floats.
            elif op.site is None and op.kind not in ("move", "dropout"):
                op.name = self.named(op.operands, op.kind if op.kind in _MADE_OF_SEVERAL else node.name)
                op.gradients = recipe.gradients if (recipe := op.rule(self.recipe)[1]) else None
            op.layers, op.target = layers, self.recipe.target
            self.found |= dict.fromkeys(op.nodes, op)

    def reads_codes(self, site: Site, x: Value) -> bool:
        """A stored model that has a grid under the site's own name rounds there as any recipe does."""
        return (
            is_shareable(site.activations) and x in self.uses.activations and x.is_float and site.name not in self.held
        )

    def latest(self, values: list[Value]) -> tuple[int, str]:
        return max((self.after[value] for value in values if value in self.after), default=(0, "input"))

    def named(self, operands: list[Value], kind: str) -> str:
        base = f"{self.latest(operands)[1]}/{kind}"
        self.counts[base] += 1
        self.flow.names.append(numbered(base, self.counts[base]))
        return self.flow.names[-1]

    def is_allowed(self, op: IntegerOp) -> bool:
        recipe = op.rule(self.recipe)[1]
        return not op.name or op.site is not None or (recipe is not None and is_shareable(recipe.activations))

    def may_run(self, op: IntegerOp) -> bool:
        """Whether an op may run on codes. A product with a weight always may, since it can give floats."""
        keeps_results = not op.stays_float and self.flow.unrounded.isdisjoint(op.outputs)
        return self.is_allowed(op) and (op.site is not None or keeps_results)

    def spread_codes(self) -> None:
        """Decides which ops run on codes.

        A value that becomes codes for one reader is codes for its earlier readers too, so this repeats until nothing
        changes.

        An op whose grid is held by a stored model runs on codes, as it did when that was calibrated.
        """
        ops = list(dict.fromkeys(self.found.values()))
        stored = {op for op in ops if _result_key(op, self.held) in self.held}
        rounded = {value for op in stored for value in op.rounded}
        self.flow.unrounded = unrounded_values(self.uses, rounded)
        waiting, size = list(filter(self.may_run, ops)), -1
        while size != len(self.coded):
            size = len(self.coded)
            for op in (op for op in waiting if op not in self.running):
                floats = [value for value in op.operands if value not in self.coded]
                follows_codes = len(floats) < len(op.operands) and all(self.is_layers_result(x, op) for x in floats)
                if op.kind == "product" or op in stored or follows_codes:
                    self.running.add(op)
                    self.coded.update(floats, map(self.source, floats), op.rounded if self.gives_codes(op) else ())
        self.flow.ops = [op for op in waiting if op in self.running]

    def source(self, value: Value) -> Value:
        """The value that `value` is a reshaped or padded copy of. That is the one to quantize."""
        op = self.found.get(self.uses.makers[value]) if value in self.uses.makers else None
        is_copy = op is not None and (rearranges(op.nodes[0]) or op.kind in ("pad", "dropout")) and self.may_run(op)
        return self.source(op.operands[0]) if op and is_copy else value

    def is_layers_result(self, value: Value, op: IntegerOp) -> bool:
        """Whether `value` comes from a layer, and so is safe for `op` to quantize.

        Anything else may be a mask of huge numbers, which calibration need not have seen.
        """

        def is_ordinary(value: Value) -> bool:
            return value in self.coded or self.uses.makers.get(value) in self.normalizing

        def may_be_a_mask(value: Value) -> bool:
            comes_from_no_layer = self.uses.is_activation(value) and not self.latest([value])[0]
            return comes_from_no_layer or is_switched(value, self.uses)

        if not any(map(may_be_a_mask, mixed_into(value, self.uses, is_ordinary))):
            return True
        return is_skip_connection(self.source(value), self.coded & set(op.operands), self.uses)

    def gives_codes(self, op: IntegerOp) -> bool:
        """Whether the op rounds its result onto a grid.

        A result that only enters or leaves a loop or a branch stays float if it can. Values cross that edge as floats,
        so it would otherwise be rounded on both sides.
        """
        if not op.operands:
            return False
        readers = self.uses.readers[op.rounded[0]]
        only_crosses = all(isinstance(reader, ControlFlow) for reader in readers)
        return not ((only_crosses or op.rounded[0] in self.flow.unrounded) and op.can_give_floats)

    def in_float(self, taken: Mapping[Node, IntegerOp]) -> list[InFloat]:
        ruled = [op for op in dict.fromkeys(self.found.values()) if not self.is_allowed(op)]
        skipped, live = {*taken, *(node for op in ruled for node in op.nodes)}, live_nodes(self.uses.graph)
        nodes = [
            node
            for node in self.uses.regions
            if node in live and node not in skipped and not isinstance(node, Product | ControlFlow)
            if any(map(self.uses.is_activation, node.inputs))
        ]
        reasons = {node: reason for node in nodes if (reason := self.why_float(node))}
        runs = float_runs(nodes, self.uses, reasons, lambda node: self.named(node.inputs, "float"))
        return [InFloat(op.name, Reason.RULE, op.rule(self.recipe)[:1]) for op in ruled] + runs

    def why_float(self, node: Node) -> Reason | None:
        if isinstance(node, ShapeOp) or ((op := self.found.get(node)) is not None and op.kind == "move"):
            return None
        if node in self.normalizing:
            return Reason.NORMALIZES
        if op is None:
            is_arithmetic = node.name in ("add", "sub", "mul", "concatenate") and len(set(node.inputs)) > 1
            return Reason.SIDE_OPERAND if is_arithmetic else Reason.NO_OP_ON_CODES
        if op.stays_float or not self.may_run(op):
            return op.stays_float or Reason.READ_UNROUNDED
        return Reason.FLOAT_OPERANDS if self.coded.isdisjoint(op.operands) else Reason.SIDE_OPERAND

"""Find what can be folded into each product: its bias, a batch norm with frozen statistics, a factor per channel."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

from jaxq.core.granularity import Shape
from jaxq.model import printing
from jaxq.model.graph import CONTROL_FLOW, Graph, Node, Value, live_nodes, yielded
from jaxq.model.integer_ops import Fold, FoldLayout, IntegerOp, Step
from jaxq.model.moves import View
from jaxq.model.origins import Origin
from jaxq.model.passes.forms import dropout
from jaxq.model.passes.masks import may_be_a_mask
from jaxq.model.passes.uses import CASTS, RESHAPES, Uses, rearranges
from jaxq.model.sites import Site
from jaxq.ops.shape import matching_axes


def fold_products(sites: list[Site], uses: Uses, origins: Mapping[Value, Origin]) -> dict[Node, IntegerOp]:
    """Each site as an op, under its first node. A weight is stored once, so all its readers must want one factor."""
    by_path = collections.defaultdict(list)
    for site in sites:
        by_path[site.view.path].append(_product(site, uses, origins, may_scale=True))
    read_elsewhere, ops = _read_elsewhere(uses.graph, origins), dict[Node, IntegerOp]()
    for path, found in by_path.items():
        if path in read_elsewhere or not all(itertools.starmap(_can_share, itertools.combinations(found, 2))):
            found = [_product(op.site, uses, origins, may_scale=False) for op in found if op.site]
        ops |= {op.nodes[0]: op for op in found}
    return ops


def _product(site: Site, uses: Uses, origins: Mapping[Value, Origin], may_scale: bool) -> IntegerOp:
    quantizer, places = uses.makers[site.input], site.result_axes
    may_scale = may_scale and not site.view.has_traced_index
    channels: Shape | None = tuple(axis for axis in sorted(places) if site.product.outputs[0].shape[axis] != 1)
    nodes, steps, graphs, length = list[Node](), list[Step](), list[Graph](), 0
    for x, node in uses.following(site.product):
        assert channels is not None
        nodes.append(node)
        if rearranges(node):
            if (channels := _moved(channels, node)) is None:
                break
            continue
        step = _step(node, x, channels, uses)
        if not step or (step.scales and not may_scale) or not (graph := uses.computation(step.operand, site.layer)):
            break
        steps, graphs, length = [*steps, step], [*graphs, graph], len(nodes)

    op = IntegerOp("product", [quantizer, site.product, *nodes[:length]], quantizer.inputs, site.product.outputs)
    op.site, op.name, op.moves = site, site.name, list(filter(rearranges, nodes[:length]))
    if steps:
        layout = FoldLayout(
            site.view,
            site.weight.shape,
            tuple(places[axis] for axis in sorted(places)),
            site.stack,
            any(step.scales for step in steps),
            any(step.op not in ("mul", "div") for step in steps),
            tuple((step.op, _formula(graph, origins)) for step, graph in zip(steps, graphs)),
        )
        inputs, made = [v for graph in graphs for v in graph.inputs], [n for graph in graphs for n in graph.nodes]
        op.fold = Fold(tuple(steps), Graph(inputs, made, [step.operand for step in steps]), layout)
    return op


def _moved(channels: Shape, node: Node) -> Shape | None:
    """The axes that hold the channels after a shape op, or None if it mixes them with others."""
    if node.name == "transpose":
        return tuple(map(list(node.params["permutation"]).index, channels))
    if 0 in node.inputs[0].shape:
        return None
    found = {}
    for olds, news in matching_axes(node.inputs[0].shape, node.outputs[0].shape):
        if not set(olds).isdisjoint(channels):
            if olds[0] not in channels or channels[channels.index(olds[0]) :][: len(olds)] != tuple(olds):
                return None
            found[olds[0]] = news
    return tuple(new for old in channels for new in found.get(old, ()))


def _step(node: Node, x: Value, channels: Shape, uses: Uses) -> Step | None:
    if node.name not in ("add", "sub", "mul", "div") or node.outputs[0].shape != x.shape or dropout(node, uses):
        return None
    if node.outputs[0] in uses.unrounded and any(map(uses.number, node.inputs)):  # an epsilon, which a bias would lose
        return None
    is_first = node.inputs[0] is x
    operand = node.inputs[is_first]
    if node.name in ("add", "sub") and uses.number(operand) is None and may_be_a_mask(operand, uses):
        return None
    dims = tuple(range(len(operand.shape)))
    while (maker := uses.makers.get(operand)) is not None and maker.name in ("broadcast_in_dim", "pvary"):
        operand, dims = (
            maker.inputs[0],
            tuple(dims[axis] for axis in maker.params.get("broadcast_dimensions", range(len(dims)))),
        )
    if any(n != 1 and axis not in channels for axis, n in zip(dims, operand.shape)) or (
        node.name == "div" and not is_first
    ):
        return None
    shape = tuple(n if axis in channels else 1 for axis, n in enumerate(x.shape))
    return Step("rsub" if node.name == "sub" and not is_first else node.name, operand, dims, shape, channels)


def _formula(graph: Graph, origins: Mapping[Value, Origin]) -> Any:
    """The graph's output as an expression, without the casts and reshapes that differ from call to call."""
    found: dict[Value, Any] = {v: origin.path for v in graph.inputs if isinstance(origin := origins.get(v), View)}

    def of(value: Value) -> Any:
        return found.get(value) if value.constant is None else printing.digest(value.constant)

    for node in graph.nodes:
        is_plain = node.name in (*CASTS, *RESHAPES)
        for i, value in enumerate(node.outputs):
            found[value] = of(node.inputs[0]) if is_plain else (printing.equation(node), i, *map(of, node.inputs))
    return of(graph.outputs[0])


def _can_share(a: IntegerOp, b: IntegerOp) -> bool:
    """Whether two sites of one parameter scale it alike, or read different parts of it."""
    factors = [op.fold.layout if op.fold and op.fold.layout.scales else None for op in (a, b)]
    if factors[0] == factors[1]:
        return True
    firsts = [op.site.view.moves[0] for op in (a, b) if op.site and op.site.view.moves]
    if [move.kind for move in firsts] != ["slice", "slice"]:
        return False
    return any(set(x).isdisjoint(y) for x, y in zip(firsts[0].detail, firsts[1].detail))


def _read_elsewhere(graph: Graph, origins: Mapping[Value, Origin]) -> set[str]:
    """The parameters that the model needs for anything but a site's weight."""
    read = list(graph.outputs)
    for node, wanted in live_nodes(graph).items():
        if node.op in CONTROL_FLOW:
            for region in node.regions:
                read += yielded(node, region, wanted)
                read += [x for x, inner in zip(node.inputs, region.inputs) if not isinstance(origins.get(inner), View)]
        elif node.op == "product" and "site" in node.attributes:
            read.append(node.inputs[1 - node.attributes["site"].side])
        elif node.op != "move":
            read += node.inputs
    return {origin.path for value in read if isinstance(origin := origins.get(value), View)}

"""Find what can be folded into each product: its bias, a batch norm with frozen statistics, a factor per channel."""

import collections
import hashlib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxq.core.granularity import Shape
from jaxq.graph import fingerprint
from jaxq.graph.dependence import live_nodes, yielded
from jaxq.graph.moves import View
from jaxq.graph.nodes import ControlFlow, Graph, Node, ShapeOp, Value
from jaxq.graph.numpy_probe import ELEMENTWISE
from jaxq.graph.origins import Origin
from jaxq.graph.uses import CASTS, RESHAPES, Uses, rearranges
from jaxq.ops.shape import matching_axes
from jaxq.planning.integer.forms import dropout
from jaxq.planning.integer.frozen_choices import is_left_out_of_bias
from jaxq.planning.integer.ops import Fold, FoldLayout, IntegerOp, Step
from jaxq.planning.sites import Site, SiteProduct


def fold_products(
    sites: list[Site], uses: Uses, origins: Mapping[Value, Origin], guards: Collection[Value]
) -> dict[Node, IntegerOp]:
    """Returns an op for each site, keyed by the op's first node.

    A weight is stored once, so a factor is folded into it only if all its readers need the same one.
    """
    by_path = collections.defaultdict(list)
    for site in sites:
        by_path[site.view.path].append(_product(site, uses, origins, guards, may_scale=True))
    read_elsewhere, ops = _read_elsewhere(uses.graph, origins), dict[Node, IntegerOp]()
    for path, found in by_path.items():
        is_partly_frozen = len({bool(_stop_gradients(op, uses)) for op in found}) > 1
        shares = all(_can_share(a, b, origins) for a, b in itertools.combinations(found, 2))
        if path in read_elsewhere or is_partly_frozen or not shares:
            found = [_product(op.site, uses, origins, guards, may_scale=False) for op in found if op.site]
        ops |= {op.nodes[0]: op for op in found}
    return ops


def stops_before_folding(products: Iterable[IntegerOp], uses: Uses) -> dict[Node, str]:
    """Returns the `stop_gradient`s on the weights that get a factor, with those weights' paths.

    Left in place, they would freeze the factor too. So training has to stop the gradient before it folds.
    """
    stops = [(op, node) for op in products for node in _stop_gradients(op, uses)]
    frozen = {op.fold.layout.view.path for op, _ in stops if op.fold and op.fold.layout.scales}
    return {node: op.site.view.path for op, node in stops if op.site and op.site.view.path in frozen}


def _stop_gradients(op: IntegerOp, uses: Uses) -> list[Node]:
    """Returns the `stop_gradient` nodes between a parameter and the product whose weight it is."""
    assert op.site is not None
    return [node for node in uses.leading_to(op.site.product.inputs[op.site.side]) if node.name == "stop_gradient"]


def _product(
    site: Site, uses: Uses, origins: Mapping[Value, Origin], guards: Collection[Value], may_scale: bool
) -> IntegerOp:
    site_input, product, places = uses.makers[site.input], uses.makers[site.product.outputs[0]], site.result_axes
    may_scale = may_scale and not site.view.has_traced_index
    channels: Shape | None = channels_of(site)
    nodes, steps, graphs, length = list[Node](), list[Step](), list[Graph](), 0
    for x, node in uses.following(product):
        assert channels is not None
        nodes.append(node)
        if rearranges(node):
            if (channels := channels_after(channels, node)) is None:
                break
            continue
        is_guard = node.outputs and node.outputs[0] in guards and any(map(uses.number, node.inputs))
        step = None if is_guard else step_of(node, x, channels, uses)
        if (
            not step
            or (step.scales and not may_scale)
            or not (graph := uses.computation(step.operand, site.layers.counters))
        ):
            break
        steps, graphs, length = [*steps, step], [*graphs, graph], len(nodes)

    op = IntegerOp("product", [site_input, product, *nodes[:length]], site_input.inputs, product.outputs)
    op.site, op.name, op.moves = site, site.name, list(filter(rearranges, nodes[:length]))
    if steps:
        layout = FoldLayout(
            site.view,
            site.weight.shape,
            tuple(places[axis] for axis in sorted(places)),
            site.view.stack,
            any(step.scales for step in steps),
            any(step.op not in ("mul", "div") for step in steps),
            tuple((step.op, *_formula(graph, origins)) for step, graph in zip(steps, graphs)),
        )
        inputs, made = [v for graph in graphs for v in graph.inputs], [n for graph in graphs for n in graph.nodes]
        op.fold = Fold(tuple(steps), Graph(inputs, made, [step.operand for step in steps]), layout)
    return op


def channels_of(site: Site) -> Shape:
    """The axes of a site's result along which its weight varies."""
    return tuple(axis for axis in sorted(site.result_axes) if site.product.outputs[0].shape[axis] != 1)


def channels_after(channels: Shape, node: Node) -> Shape | None:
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


def step_of(node: Node, x: Value, channels: Shape, uses: Uses) -> Step | None:
    """Reads `node` as an op between `x` and one value per channel, if it is one."""
    if node.name not in ("add", "sub", "mul", "div") or node.outputs[0].shape != x.shape or dropout(node, uses):
        return None
    is_first = node.inputs[0] is x
    operand = node.inputs[is_first]
    if node.name in ("add", "sub") and uses.number(operand) is None and is_left_out_of_bias(operand, uses):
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


def _formula(graph: Graph, origins: Mapping[Value, Origin], with_axes: bool = False) -> list[str]:
    """A digest of each output's expression, without the casts and reshapes that differ from call to call.

    `with_axes` adds how each op lines up its operands, which tells `g[:, None] * h` from `g * h[:, None]`.
    """
    found: dict[Value, Any] = {v: origin.path for v in graph.inputs if isinstance(origin := origins.get(v), View)}

    def of(value: Value) -> Any:
        return found.get(value) if value.constant is None else fingerprint.digest(value.constant)

    for node in graph.nodes:
        for i, value in enumerate(node.outputs):
            axes = _lined_up(node, value) if with_axes else []
            expression = fingerprint.equation(node), i, [*map(of, node.inputs)], axes
            if node.name in (*CASTS, *RESHAPES):
                repeats = with_axes and math.prod(value.shape) != math.prod(node.inputs[0].shape)
                found[value] = _digest((of(node.inputs[0]), axes)) if repeats else of(node.inputs[0])
            else:
                found[value] = _digest(expression)
    return list(map(of, graph.outputs))


def _digest(expression: Any) -> str:
    """Hashes an expression. Written out in full, it would double in size with each op that reads a value twice."""
    return hashlib.sha256(repr(expression).encode()).hexdigest()


def _lined_up(node: Node, result: Value) -> list[Any]:
    """Where the values of each operand go in `result`."""
    if node.name == "broadcast_in_dim":
        return _repeats(node.inputs[0].shape, node.params["broadcast_dimensions"], result.shape)
    if node.name in (*ELEMENTWISE, "rsqrt", "integer_pow", "stop_gradient"):
        return [_repeats(x.shape, range(len(x.shape)), result.shape) for x in node.inputs]
    return [x.shape for x in node.inputs]


def _repeats(lengths: Shape, axes: Iterable[int], shape: Shape) -> list[tuple[bool, int]]:
    """Describes the broadcast of an array of `lengths` to `shape`, where its own axes lie at `axes`.

    The result lists runs of axes, each with whether the array varies along it and its size.

    Neighbouring axes of one kind are merged, so that a reshape of both arrays changes nothing.
    """
    own = dict(zip(axes, lengths))
    runs = itertools.groupby(((own.get(axis, 1) != 1, n) for axis, n in enumerate(shape) if n != 1), lambda x: x[0])
    return [(varies, math.prod(n for _, n in run)) for varies, run in runs]


def _factor_key(op: IntegerOp, origins: Mapping[Value, Origin]) -> Any:
    """Returns a key that two sites share only if they multiply each value of their parameter by the same number."""
    if op.fold is None or not op.fold.layout.scales:
        return None
    places = []
    for step in op.fold.steps:
        lengths = dict(zip(step.dims, step.operand.shape))
        in_order = tuple(lengths.get(axis, 1) for axis in step.channels)
        varying = [axis for axis in step.channels if lengths.get(axis, 1) != 1]
        turned = (
            None if varying == sorted(varying) else (in_order, sorted(range(len(varying)), key=varying.__getitem__))
        )
        places.append((turned, _repeats(in_order, range(len(in_order)), tuple(step.shape[a] for a in step.channels))))
    return op.fold.layout, places, _formula(op.fold.operands, origins, with_axes=True)


def _can_share(a: IntegerOp, b: IntegerOp, origins: Mapping[Value, Origin]) -> bool:
    """Whether two sites of one parameter scale it alike, or read different parts of it."""
    if _factor_key(a, origins) == _factor_key(b, origins):
        return True
    firsts = [op.site.view.moves[0] for op in (a, b) if op.site and op.site.view.moves]
    if [move.kind for move in firsts] != ["slice", "slice"]:
        return False
    return any(set(x).isdisjoint(y) for x, y in zip(firsts[0].detail, firsts[1].detail))


def _read_elsewhere(graph: Graph, origins: Mapping[Value, Origin]) -> set[str]:
    """The parameters that the model needs for anything but a site's weight."""
    read = list(graph.outputs)
    for node, wanted in live_nodes(graph).items():
        if isinstance(node, ControlFlow):
            for region in node.regions:
                read += yielded(node, region, wanted)
                read += [x for x, inner in zip(node.inputs, region.inputs) if not isinstance(origins.get(inner), View)]
        elif isinstance(node, SiteProduct):
            read.append(node.site.input)
        elif not isinstance(node, ShapeOp):
            read += node.inputs
    return {origin.path for value in read if isinstance(origin := origins.get(value), View)}

"""Name what jaxq understands: single primitives by their name, and runs of them by `patterns.py`."""

import collections

from jaxq.model.graph import Graph, Node, Value, depending_on
from jaxq.model.moves import moves_of
from jaxq.model.passes.import_jaxpr import PRODUCTS
from jaxq.model.passes.patterns import PATTERNS, Surroundings, per_channel_affine

_LONGEST_PATTERN = 32  # nodes


def recognise(graph: Graph, arguments: list[Value], will_fold: bool = False) -> None:
    """`arguments` are the graph's inputs that are no parameters. What a later pass `will_fold` is left in pieces."""
    for node in graph.walk():
        if node.op != "opaque":
            continue
        if node.name in PRODUCTS:
            node.op, node.regions = "product", ()
        elif node.name == "gather":
            node.op = "lookup"
        elif (moves := moves_of(node)) is not None:
            node.op, node.attributes = "move", {"moves": moves}

    readers = collections.Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads())])
    products = {node.outputs[0] for node in graph.walk() if node.op == "product"}
    around = Surroundings(depending_on(graph, arguments), products)
    patterns = [pattern for pattern in PATTERNS if not (will_fold and pattern is per_channel_affine)]
    for region in list(graph.regions()):
        grouped, start = [], 0
        while start < len(region.nodes):
            run = region.nodes[start : start + _LONGEST_PATTERN]
            matches = [match for pattern in patterns for match in pattern(run, around)]
            length, op = max((match for match in matches if _is_closed(run[: match[0]], readers)), default=(1, None))
            grouped.append(run[0] if op is None else _group(op, run[:length]))
            start += length
        region.nodes = grouped


def _is_closed(nodes: list[Node], readers: collections.Counter[Value]) -> bool:
    """Whether the last node's result is all that the rest of the model reads."""
    inside = collections.Counter(value for node in nodes for value in node.inputs)
    return all(readers[value] == inside[value] for node in nodes[:-1] for value in node.outputs)


def _group(op: str, nodes: list[Node]) -> Node:
    """One node that holds the run as its region, so that in float it computes the very same bits."""
    made = {value for node in nodes for value in node.outputs}
    read = (value for node in nodes for value in node.inputs if value not in made and value.constant is None)
    return Node(
        op,
        list(dict.fromkeys(read)),
        nodes[-1].outputs,
        regions=(Graph([], nodes, nodes[-1].outputs),),
        sources=nodes[0].sources,
    )

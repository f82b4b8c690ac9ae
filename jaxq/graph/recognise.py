"""Grouping runs of primitives into the layers that `patterns.py` knows."""

import collections
import dataclasses

from jaxq.graph.dependence import depending_on
from jaxq.graph.nodes import ControlFlow, Graph, Layer, Node, Product, Value
from jaxq.graph.patterns import PATTERNS, Surroundings, per_channel_affine

_LONGEST_PATTERN = 32  # No pattern spans more nodes than this.


def recognise_layers(graph: Graph, arguments: list[Value], group_biases: bool = True) -> Graph:
    """Replaces each run of nodes that matches a pattern with a `Layer`.

    `arguments` are the graph's inputs that are not parameters.

    Without `group_biases`, biases and batch norms stay in pieces, for a later pass that folds them.
    """
    readers = collections.Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads())])
    around = Surroundings(depending_on(graph, arguments), {node.outputs[0] for node in graph.find(Product)})
    patterns = [pattern for pattern in PATTERNS if group_biases or pattern is not per_channel_affine]

    def grouped(region: Graph) -> Graph:
        nodes, start = list[Node](), 0
        while start < len(region.nodes):
            run = region.nodes[start : start + _LONGEST_PATTERN]
            matches = [match for pattern in patterns for match in pattern(run, around)]
            length, kind = max((match for match in matches if _is_closed(run[: match[0]], readers)), default=(1, ""))
            node = _layer(kind, run[:length]) if kind else run[0]
            if isinstance(node, ControlFlow):
                node = dataclasses.replace(node, regions=tuple(map(grouped, node.regions)))
            nodes.append(node)
            start += length
        return region.with_nodes(nodes)

    return grouped(graph)


def _is_closed(nodes: list[Node], readers: collections.Counter[Value]) -> bool:
    """Whether the last node's result is all that the rest of the model reads."""
    inside = collections.Counter(value for node in nodes for value in node.inputs)
    return all(readers[value] == inside[value] for node in nodes[:-1] for value in node.outputs)


def _layer(kind: str, nodes: list[Node]) -> Layer:
    made, outputs = {value for node in nodes for value in node.outputs}, nodes[-1].outputs
    read = (value for node in nodes for value in node.inputs if value not in made and value.constant is None)
    return Layer(list(dict.fromkeys(read)), outputs, (Graph([], nodes, outputs),), kind=kind, sources=nodes[0].sources)

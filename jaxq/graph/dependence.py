"""What depends on what: forwards from a graph's inputs, and backwards from its outputs."""

import itertools
from collections.abc import Callable

import jax

from jaxq.graph.nodes import ControlFlow, Graph, Node, Passing, Value, While


def depending_on(graph: Graph, sources: list[Value]) -> set[Value]:
    """`sources` and every value that is computed from one of them."""
    found = set(sources)

    def follow(region: Graph) -> None:
        for node in region.nodes:
            for inner in node.regions:
                # A loop can mix anything that it reads into its carry.
                mixed = not found.isdisjoint(node.reads())
                for value, (operand, passing) in zip(inner.inputs, inner.bindings):
                    if operand is None or node.inputs[operand] in found or (mixed and passing is Passing.CARRIED):
                        found.add(value)
                follow(inner)
            if not found.isdisjoint(node.reads()):
                found.update(node.outputs)

    follow(graph)
    return found


def live_nodes(graph: Graph, kept: Callable[[Node], bool] = lambda node: False) -> dict[Node, list[bool]]:
    """Finds the nodes that the outputs, an effect or a `kept` node need, and flags the needed results of each."""
    nodes, values = {}, set(graph.outputs)

    def sweep(region: Graph) -> None:
        for node in reversed(region.nodes):
            has_effect = not node.outputs or reads_reference(node)
            if has_effect or not values.isdisjoint(node.outputs) or kept(node):
                regions, carried = (node.regions, node.carried) if isinstance(node, ControlFlow) else ((), 0)
                nodes[node] = [not regions or i < carried or value in values for i, value in enumerate(node.outputs)]
                values.update(node.inputs)
                for inner in regions:
                    values.update(yielded(node, inner, nodes[node]))
                    sweep(inner)

    sweep(graph)
    return nodes


def reads_reference(node: Node) -> bool:
    return any(isinstance(value.aval, jax.ref.AbstractRef) for value in node.reads())


def yielded(node: Node, region: Graph, wanted: list[bool]) -> list[Value]:
    """The outputs of a region that give the `wanted` results of its node."""
    return region.outputs if isinstance(node, While) else list(itertools.compress(region.outputs, wanted))

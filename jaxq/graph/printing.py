"""A graph as text."""

import itertools
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from jaxq.graph.dependence import live_nodes, yielded
from jaxq.graph.nodes import Alias, ControlFlow, Graph, Product, Scan, Value


def as_text(graph: Graph, names: Mapping[Value, str]) -> str:
    """Writes a line for each node that the outputs need, and for each product. `names` names the inputs."""
    known, numbers = dict(names), itertools.count()
    needed = live_nodes(graph, lambda node: isinstance(node, Product))

    def name(value: Value) -> str:
        if value.constant is not None:
            is_number = not value.shape and not isinstance(value.constant, jax.Array)
            return f"{np.asarray(value.constant)}" if is_number else "constant"
        return known.get(value) or known.setdefault(value, f"%{next(numbers)}")

    def typed(value: Value) -> str:
        if not isinstance(value.aval, jax.core.ShapedArray | jax.ShapeDtypeStruct):
            return f"{name(value)}: {value.aval or value.held_as}"
        element, _, granularity = (value.held_as or str(value.dtype)).partition(" ")
        return f"{name(value)}: {element}{list(value.shape)} {granularity}".rstrip()

    def lines(region: Graph, indent: str, results: list[Value]) -> Iterator[str]:
        for node in (node for node in region.nodes if node in needed):
            if isinstance(node, Alias):
                known[node.outputs[0]] = name(node.inputs[0])
                continue
            inputs = ", ".join(map(name, node.inputs))
            outputs = ", ".join(map(typed, itertools.compress(node.outputs, needed[node])))
            yield f"{indent}{outputs} = {node.label}({inputs})" + (node.remark and f"  # {node.remark}")
            for inner in node.regions if isinstance(node, ControlFlow) else ():
                counter = [node.counter] if isinstance(node, Scan) else []
                yield f"{indent}  with ({', '.join(map(typed, counter + inner.inputs))}):"
                yield from lines(inner, indent + "    ", yielded(node, inner, needed[node]))
        yield f"{indent}{'yield' if indent else 'return'} {', '.join(map(name, results))}"

    body = list(lines(graph, "", graph.outputs))
    read = {value for node in needed for value in node.inputs} | set(graph.outputs)
    return "\n".join([*(typed(value) for value in names if value in read and value.aval is not None), *body])

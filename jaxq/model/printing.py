"""A graph as text, for people, and as a fingerprint, for telling two models apart."""

import collections
import hashlib
import itertools
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxq.model.graph import Graph, Node, Passing, Value

_CONTROL_FLOW = ("scan", "while", "cond", "checkpoint")
_LARGEST_HASHED = 2**26  # values in one constant


def as_text(graph: Graph, names: Mapping[Value, str]) -> str:
    """A line for each node that the outputs need. `names` has those of the inputs."""
    known, numbers, needed = dict(names), iter(range(2**31)), _needed(graph)

    def name(value: Value) -> str:
        if value.constant is not None:
            is_number = not value.shape and not isinstance(value.constant, jax.Array)
            return f"{np.asarray(value.constant)}" if is_number else "constant"
        return known.get(value) or known.setdefault(value, f"%{next(numbers)}")

    def typed(value: Value) -> str:
        if not isinstance(value.aval, jax.core.ShapedArray | jax.ShapeDtypeStruct):
            return f"{name(value)}: {value.aval}"
        element, _, granularity = (value.quantized or str(value.dtype)).partition(" ")
        return f"{name(value)}: {element}{list(value.shape)} {granularity}".rstrip()

    def lines(region: Graph, indent: str, results: list[Value]) -> Iterator[str]:
        for node in (node for node in region.nodes if node in needed):
            if node.op == "quantizer":
                known[node.outputs[0]] = name(node.inputs[0])
                continue
            inputs = ", ".join(map(name, node.inputs))
            outputs = ", ".join(map(typed, _picked(node.outputs, needed[node])))
            yield f"{indent}{outputs} = {_label(node)}({inputs}){_remark(node)}"
            for inner in node.regions if node.op in _CONTROL_FLOW else ():
                counter = [node.attributes["counter"]] if node.op == "scan" else []
                yield f"{indent}  with ({', '.join(map(typed, counter + inner.inputs))}):"
                yield from lines(inner, indent + "    ", _yielded(node, inner, needed[node]))
        yield f"{indent}{'yield' if indent else 'return'} {', '.join(map(name, results))}"

    body = list(lines(graph, "", graph.outputs))
    read = {value for node in needed for value in node.inputs} | set(graph.outputs)
    return "\n".join([*(typed(value) for value in names if value in read and value.aval is not None), *body])


def _label(node: Node) -> str:
    return f"quantized_{node.name}" if node.op == "quantized_product" else node.name


def _remark(node: Node) -> str:
    if node.op == "quantized_product":
        return f"  # site {node.attributes['site'].name}"
    return f"  # in float: {node.attributes['in_float'].skipped().reason}" if "in_float" in node.attributes else ""


def _picked(values: list[Value], wanted: list[bool]) -> list[Value]:
    return list(itertools.compress(values, wanted))


def _yielded(node: Node, region: Graph, wanted: list[bool]) -> list[Value]:
    return region.outputs if node.op == "while" else _picked(region.outputs, wanted)


def _needed(graph: Graph) -> dict[Node, list[bool]]:
    """The nodes to show, and which of their results."""
    nodes, values = {}, set(graph.outputs)

    def sweep(region: Graph) -> None:
        for node in reversed(region.nodes):
            has_effect = not node.outputs or any(isinstance(value.aval, jax.ref.AbstractRef) for value in node.reads())
            if has_effect or not values.isdisjoint(node.outputs) or "in_float" in node.attributes:
                regions = node.regions if node.op in _CONTROL_FLOW else ()
                carried = sum(passing is Passing.CARRIED for inner in regions[-1:] for _, passing in inner.bindings)
                nodes[node] = [not regions or i < carried or value in values for i, value in enumerate(node.outputs)]
                values.update(node.inputs)
                for inner in regions:
                    values.update(_yielded(node, inner, nodes[node]))
                    sweep(inner)

    sweep(graph)
    return nodes


def fingerprint(graph: Graph) -> str:
    """Equal for two graphs only if they compute the same. It may differ though they do."""
    numbers: dict[Value, int] = collections.defaultdict(lambda: len(numbers))

    def of_value(value: Value) -> Any:
        return str(value.aval), numbers[value] if value.constant is None else _digest(value.constant)

    def of_region(region: Graph) -> Any:
        return [*map(of_value, region.inputs)], [*map(of_node, region.nodes)], [*map(of_value, region.outputs)]

    def of_node(node: Node) -> Any:
        # Regions stand for the jaxprs among the parameters, and a derivative's rule is a new function in every trace.
        params = [(key, x) for key, x in node.params.items() if not (node.regions and _is_code(x))]
        return node.name, params, [*map(of_value, node.inputs + node.outputs)], [*map(of_region, node.regions)]

    return hashlib.sha256(repr(of_region(graph)).encode()).hexdigest()


def _is_code(param: Any) -> bool:
    if isinstance(param, tuple):
        return any(map(_is_code, param))
    return callable(param) or hasattr(param, "eqns") or hasattr(param, "call_wrapped")


def _digest(constant: Any) -> str:
    if isinstance(constant, jax.Array):
        unreadable = isinstance(constant, jax.core.Tracer) or not constant.is_fully_addressable
        if unreadable or constant.size > _LARGEST_HASHED:
            return uuid.uuid4().hex
        constant = (
            jax.random.key_data(constant) if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key) else constant
        )
    return hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()

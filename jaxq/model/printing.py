"""A graph as text, for people, and as a fingerprint, for telling two models apart."""

import collections
import hashlib
import itertools
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxq.model.graph import CONTROL_FLOW, Graph, Node, Value, live_nodes, yielded

_LARGEST_HASHED = 2**26  # values in one constant


def as_text(graph: Graph, names: Mapping[Value, str]) -> str:
    """A line for each node that the outputs need. `names` has those of the inputs."""
    known, numbers = dict(names), itertools.count()
    needed = live_nodes(graph, lambda node: "in_float" in node.attributes)

    def name(value: Value) -> str:
        if value.constant is not None:
            is_number = not value.shape and not isinstance(value.constant, jax.Array)
            return f"{np.asarray(value.constant)}" if is_number else "constant"
        return known.get(value) or known.setdefault(value, f"%{next(numbers)}")

    def typed(value: Value) -> str:
        if not isinstance(value.aval, jax.core.ShapedArray | jax.ShapeDtypeStruct):
            return f"{name(value)}: {value.aval or value.quantized}"
        element, _, granularity = (value.quantized or str(value.dtype)).partition(" ")
        return f"{name(value)}: {element}{list(value.shape)} {granularity}".rstrip()

    def lines(region: Graph, indent: str, results: list[Value]) -> Iterator[str]:
        for node in (node for node in region.nodes if node in needed):
            if node.op == "quantizer":
                known[node.outputs[0]] = name(node.inputs[0])
                continue
            inputs = ", ".join(map(name, node.inputs))
            outputs = ", ".join(map(typed, itertools.compress(node.outputs, needed[node])))
            yield f"{indent}{outputs} = {_label(node)}({inputs}){_remark(node)}"
            for inner in node.regions if node.op in CONTROL_FLOW else ():
                counter = [node.attributes["counter"]] if node.op == "scan" else []
                yield f"{indent}  with ({', '.join(map(typed, counter + inner.inputs))}):"
                yield from lines(inner, indent + "    ", yielded(node, inner, needed[node]))
        yield f"{indent}{'yield' if indent else 'return'} {', '.join(map(name, results))}"

    body = list(lines(graph, "", graph.outputs))
    read = {value for node in needed for value in node.inputs} | set(graph.outputs)
    return "\n".join([*(typed(value) for value in names if value in read and value.aval is not None), *body])


def _label(node: Node) -> str:
    op = node.attributes.get("op")
    if op is None or op.kind == "move":
        return f"quantized_{node.name}" if node.op == "quantized_product" else node.name.removesuffix("_shared")
    return f"quantized_{node.name if op.kind == 'product' else op.options.get('function', op.kind)}"


def _remark(node: Node) -> str:
    if (op := node.attributes.get("op")) and op.name:
        return f"  # site {op.name}" + (", clamped to [{:g}, {:g}]".format(*op.clamp) if op.clamp else "")
    if node.op == "quantized_product":
        return f"  # site {node.attributes['site'].name}"
    return f"  # in float: {node.attributes['in_float'].skipped().reason}" if "in_float" in node.attributes else ""


def fingerprint(graph: Graph) -> str:
    """Equal for two graphs only if they compute the same. It may differ though they do."""
    numbers: dict[Value, int] = collections.defaultdict(lambda: len(numbers))

    def of_value(value: Value) -> Any:
        return str(value.aval), numbers[value] if value.constant is None else digest(value.constant)

    def of_region(region: Graph) -> Any:
        return [*map(of_value, region.inputs)], [*map(of_node, region.nodes)], [*map(of_value, region.outputs)]

    def of_node(node: Node) -> Any:
        return equation(node), [*map(of_value, node.inputs + node.outputs)], [*map(of_region, node.regions)]

    return hashlib.sha256(repr(of_region(graph)).encode()).hexdigest()


def equation(node: Node) -> str:
    """Regions stand for the jaxprs among its parameters, and a derivative's rule is a new function in every trace."""
    return repr((node.name, [(key, x) for key, x in node.params.items() if not (node.regions and _is_code(x))]))


def _is_code(param: Any) -> bool:
    if isinstance(param, tuple):
        return any(map(_is_code, param))
    return callable(param) or hasattr(param, "eqns") or hasattr(param, "call_wrapped")


def digest(constant: Any) -> str:
    if isinstance(constant, jax.Array):
        unreadable = isinstance(constant, jax.core.Tracer) or not constant.is_fully_addressable
        if unreadable or constant.size > _LARGEST_HASHED:
            return uuid.uuid4().hex
        constant = (
            jax.random.key_data(constant) if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key) else constant
        )
    return hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()

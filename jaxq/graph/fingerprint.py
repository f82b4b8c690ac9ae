"""Telling two graphs apart."""

import collections
import hashlib
import uuid
from typing import Any

import jax
import numpy as np

from jaxq.graph.nodes import Graph, Node, Value

_LARGEST_HASHED = 2**26  # A constant with more values than this is not read, and never compares equal.


def fingerprint(graph: Graph) -> str:
    """Returns a hash that two graphs share only if they compute the same. Equivalent graphs may still differ in it."""
    numbers: dict[Value, int] = collections.defaultdict(lambda: len(numbers))

    def of_value(value: Value) -> Any:
        return str(value.aval), numbers[value] if value.constant is None else digest(value.constant)

    def of_region(region: Graph) -> Any:
        return [*map(of_value, region.inputs)], [*map(of_node, region.nodes)], [*map(of_value, region.outputs)]

    def of_node(node: Node) -> Any:
        return equation(node), [*map(of_value, node.inputs + node.outputs)], [*map(of_region, node.regions)]

    return hashlib.sha256(repr(of_region(graph)).encode()).hexdigest()


def equation(node: Node) -> str:
    """Describes a node's primitive and parameters as text.

    Jaxprs and functions are left out of a node that has regions. The regions already stand for the jaxprs, and a
    derivative's rule is a new function in every trace.
    """
    return repr((node.name, [(key, x) for key, x in node.params.items() if not (node.regions and _is_code(x))]))


def _is_code(param: Any) -> bool:
    if isinstance(param, tuple):
        return any(map(_is_code, param))
    return callable(param) or hasattr(param, "eqns") or hasattr(param, "call_wrapped")


def digest(constant: Any) -> str:
    """Hashes a constant. One that is unreadable or too large gets a random digest, which matches nothing."""
    if isinstance(constant, jax.Array):
        unreadable = isinstance(constant, jax.core.Tracer) or not constant.is_fully_addressable
        if unreadable or constant.size > _LARGEST_HASHED:
            return uuid.uuid4().hex
        constant = (
            jax.random.key_data(constant) if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key) else constant
        )
    return hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()

"""Keeping `a * b + c` in a model's float ops from becoming an FMA.

Whether it does depends on the rest of the program, and `apply` has more around the model than `infer`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.rounding import exact_rounding_barrier
from jaxq.model.evaluate import Replace, Scope
from jaxq.model.graph import Graph, Value

_PRODUCTS = ("mul", "div", "square", "integer_pow")  # a division by a constant becomes a product


def rounded_products(graph: Graph) -> dict[Value, Replace]:
    products, summed = set[Value](), list[Value]()
    for node in graph.walk(into_opaque=False):
        if node.op not in ("opaque", "move") or not node.inputs:
            continue
        if node.name in ("add", "sub"):
            summed += products.intersection(node.inputs)
        elif node.name in _PRODUCTS or ((node.op == "move" or node.name == "neg") and node.inputs[0] in products):
            products.update(value for value in node.outputs if value.dtype == np.float32)
    return dict.fromkeys(summed, _rounded)


def _rounded(x: Array, scope: Scope) -> Array:
    return exact_rounding_barrier(jnp.asarray(x))

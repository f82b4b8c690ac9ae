"""Keeping `a * b + c` in a model's float ops from becoming a fused multiply-add (FMA).

Whether XLA fuses it depends on the rest of the program. `apply` has more ops around the model than `infer`, so the two
could otherwise round differently.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.rounding import exact_rounding_barrier
from jaxq.graph.evaluate import Replace, Scope
from jaxq.graph.nodes import Graph, Opaque, ShapeOp, Value

_PRODUCTS = ("mul", "div", "square", "integer_pow")  # A division by a constant becomes a product.


def rounded_products(graph: Graph) -> dict[Value, Replace]:
    products, summed = set[Value](), list[Value]()
    for node in graph.walk(into_opaque=False):
        if not isinstance(node, Opaque | ShapeOp) or not node.inputs:
            continue
        if node.name in ("add", "sub"):
            summed += products.intersection(node.inputs)
        elif node.name in _PRODUCTS or (
            (isinstance(node, ShapeOp) or node.name == "neg") and node.inputs[0] in products
        ):
            products.update(value for value in node.outputs if value.dtype == np.float32)
    return dict.fromkeys(summed, _rounded)


def _rounded(x: Array, scope: Scope) -> Array:
    return exact_rounding_barrier(jnp.asarray(x))

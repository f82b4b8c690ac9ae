"""Constant folding: ops whose inputs are all known at export time are computed in JAX."""

import itertools
import math

import jax
import numpy as np

from jaxq.core.sizes import is_symbolic
from jaxq.graph.nodes import Node, ShapeOp
from jaxq.io.lowering.back_end import BackEnd
from jaxq.io.lowering.tensor import Tensor, array_of, broadcast_to, common_shape, computed_as, constant, is_plain_type

CALLS = "custom_jvp_call", "custom_vjp_call"
# A folded result with more values than this is stored only if it replaces inputs that are at least as large.
_SMALL_CONSTANT_SIZE = 2**14


def folded(b: BackEnd, node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
    """The results of a primitive on constants, or None if it is not folded, as when the file would grow much larger."""
    values = [*node.inputs, *node.outputs]
    if not all(x.is_constant for x in inputs) or not all(isinstance(v.aval, jax.core.ShapedArray) for v in values):
        return None
    is_plain = all(is_plain_type(computed_as(value.dtype)) for value in values)
    if node.name in b.free_ops and is_plain:
        return None
    is_elementwise = node.name in b.elementwise_ops and is_plain
    held = common_shape(*(x.held for x in inputs)) if is_elementwise else ()
    operands = [held if is_elementwise and x.ndim else x.shape for x in inputs]
    results = [held] if is_elementwise else [out.shape for out in node.outputs]
    inner = [value.shape for region in node.regions for part in region.walk() for value in part.outputs]
    if is_symbolic(*itertools.chain(*operands, *results, *inner)):
        return None
    grows = sum(map(math.prod, results)) > max(_SMALL_CONSTANT_SIZE, sum(math.prod(x.held) for x in inputs))
    if grows and is_plain and (node.name in b.ops or node.name in CALLS):
        return None
    arrays = [
        np.broadcast_to(np.asarray(array_of(x), value.dtype), shape) if isinstance(x.data, np.ndarray) else x.data
        for x, value, shape in zip(inputs, node.inputs, operands)
    ]
    with node.in_context():
        computed = node.bind(*arrays)
    name = next((x.name for x in reversed(inputs) if x.name), "")
    if name and not isinstance(node, ShapeOp):
        name = f"{name.partition(':')[0]}:{node.name}"
    return [broadcast_to(constant(array, name), out.shape) for array, out in zip(computed, node.outputs)]

"""What LiteRT cannot run. It is refused when a model is prepared, before anyone trains it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

from jaxq.graph.dependence import live_nodes
from jaxq.graph.nodes import CondOnCounters, Layer, Node, Opaque
from jaxq.graph.uses import Uses
from jaxq.planning.integer.ops import Dataflow, IntegerGroup, IntegerOp
from jaxq.planning.program import Program

# The primitives that `io/litert/` writes. A test keeps the two in step.
PRIMITIVES = """
    abs add and argmax argmin broadcast_in_dim ceil clamp concatenate conv_general_dilated convert_element_type copy cos
    cumsum device_put div dot_general dynamic_slice empty empty2 eq exp expm1 floor gather ge gt integer_pow is_finite
    le log log1p logistic lt max min mul name ne neg not optimization_barrier or pad pow pvary reduce_max reduce_min
    reduce_sum reduce_window_max reduce_window_sum reshape reshard rev rsqrt select_n sharding_constraint sin slice
    split sqrt square squeeze stack stage stop_gradient sub tanh tile transpose unstack
"""
# These leave nothing in a file, or belong to training on a mesh and are not in the model that is exported.
_RESOLVED = """
    alias all_gather axis_index checkpoint custom_jvp_call custom_vjp_call iota pick psum psum_invariant remat2 scan
    shard_map
"""
_KNOWN = frozenset((PRIMITIVES + _RESOLVED).split())
LAYERS = "gelu", "gelu_tanh", "softmax"  # These are written whole, so their primitives do not matter.


def check_litert_can_run(program: Program) -> None:
    uses = Uses(program.graph, program.arguments)
    for node in live_nodes(program.graph):
        if any(value in uses.activations and value not in uses.noise for value in node.outputs):
            for part, problem in _problems(node, uses, program.flow):
                line = part.source_line or node.source_line
                raise ValueError(f"LiteRT cannot run {part.name}{line and f', at {line}'}: {problem}")


def _problems(node: Node, uses: Uses, flow: Dataflow) -> Iterator[tuple[Node, str]]:
    if node.name.startswith("random_") or (isinstance(node, Layer) and node.name in LAYERS):
        return
    if isinstance(node, IntegerGroup) and (problem := _of_integer_op(node.op, flow)):
        yield node.op.nodes[0], problem
    elif isinstance(node, IntegerGroup) and node.op.kind == "elementwise" and node.op.grid:
        return  # It is a table.
    elif problem := _of_primitive(node):
        yield node, problem
    elif isinstance(node, Opaque) or not (node.regions or isinstance(node, CondOnCounters)):
        if node.outputs and node.name not in _KNOWN:
            yield node, "jaxq has no translation of it. Write it with other ops, or move it out of fn."
    elif node.name in ("while", "cond") and not isinstance(node, CondOnCounters):
        yield node, "microcontrollers need a fixed list of ops. Write a loop as lax.scan, and a branch as jnp.where."
    for inner in (inner for region in node.regions for inner in region.nodes):
        varies = isinstance(node, Opaque) or any(value in uses.activations for value in inner.outputs)
        if varies and not set(inner.outputs) <= uses.noise:
            yield from _problems(inner, uses, flow)


def _of_primitive(node: Node) -> str | None:
    params, types = node.params, {value.dtype for value in node.outputs if value.aval is not None}
    if np.dtype(np.float64) in types:
        return "it computes in float64. Cast the parameters and the example to float32."
    if node.name == "conv_general_dilated" and (len(node.outputs[0].shape) > 4 or params["batch_group_count"] != 1):
        return "its integer convolutions have one or two spatial axes, and no batch groups. Write it as a sum of such."
    if node.name.startswith("reduce_window") and sum(n > 1 for n in params["window_dimensions"]) > 2:
        return "its pools have one or two spatial axes. Pool in two steps."
    if node.name.startswith("reduce_window") and {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return "its pools have no dilation. Write it as a convolution."
    if node.name == "pad" and len(node.outputs[0].shape) > 5:
        return "it pads arrays of up to five axes. Merge some of the others first."
    if node.name in ("div", "pow") and types & {np.dtype(np.uint32), np.dtype(np.int64)}:
        return "it has this op only for integers that int32 can hold. Cast the operands to int32."
    if node.name in ("and", "or", "not") and types != {np.dtype(bool)}:
        return "it has no bitwise ops on integers. Write it with comparisons."
    return None


def overflow_of(op: IntegerOp, bits: int) -> str | None:
    """LiteRT adds up the codes of a mean in 32 bits. `bits` is the width of the op's widest grid."""
    if op.kind not in ("mean", "avg_pool"):
        return None
    shape, most = op.operands[0].shape, 2**16 if bits > 8 else 2**23
    count = math.prod(op.options["window"] if op.kind == "avg_pool" else [shape[axis] for axis in op.options["axis"]])
    if count <= most:
        return None
    return f"its sum of {count:,} codes of {bits} bits could overflow. Average in steps of {most:,} values or fewer."


def _of_integer_op(op: IntegerOp, flow: Dataflow) -> str | None:
    is_padded = op.kind == "avg_pool" and not op.options["count_include_pad"] and any(map(any, op.options["padding"]))
    if op.kind == "resize" or (is_padded and not is_same_padding(op.operands[0].shape, **op.options)):
        return f"jaxq lacks its arithmetic for this {op.kind}. To leave it in float, add the rule {op.name, None}."
    grids = [grid for value in (*op.operands, *op.outputs) if (grid := flow.grids.get(value))]
    return overflow_of(op, max((grid.spec.dtype.bits for grid in grids), default=8))


def is_same_padding(shape: tuple[int, ...], window: Any, strides: Any, padding: Any, **_: Any) -> bool:
    return list(map(tuple, padding)) == lax.padtype_to_pads(shape, window, strides, "SAME")

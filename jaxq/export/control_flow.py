"""Loops and branches: unrolled where each step has weights of its own, and otherwise ONNX's Loop and If."""

import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from jaxq.core.qtensor import QTensor
from jaxq.core.sizes import is_symbolic
from jaxq.export.builder import ir_shape, ir_type
from jaxq.export.indexing import take
from jaxq.export.shapes import entry, flip, length, stack, zeros
from jaxq.export.tensor import Tensor, computed_as, scalar, value, wrap
from jaxq.export.tensor import cast as cast_tensor
from jaxq.model import control_flow
from jaxq.model.graph import Binding, Graph, Node, Passing, Value, yielded

if TYPE_CHECKING:
    from jaxq.export.translate import Translator


def opened(b: "Translator", node: Node) -> Node | None:
    """Control flow with no product is an opaque node. This is it in the form that other control flow has."""
    equation = types.SimpleNamespace(primitive=node.primitive, params=node.params, invars=node.inputs)
    if (flow := control_flow.read(cast(Any, equation))) is None:
        return None
    regions = []
    for region, (_, taken) in zip(node.regions, flow.bodies):
        inputs = dict(zip(taken, region.inputs, strict=True))
        b.values |= {inner: b[node.inputs[i]] for i, inner in inputs.items() if i not in flow.passed}
        passed = [i for i in inputs if i in flow.passed]
        bindings = [Binding(list(flow.passed).index(i), flow.passed[i]) for i in passed]
        regions.append(Graph([inputs[i] for i in passed], region.nodes, region.outputs, bindings))
    return Node(flow.op, [node.inputs[i] for i in flow.passed], node.outputs, flow.attributes, tuple(regions))


def _with_bodies(b: "Translator", op: str, inputs: Sequence[Any], outputs: list[Value], **bodies: Any) -> list[Tensor]:
    kinds = [(ir_type(computed_as(out.dtype)), ir_shape(out.shape)) for out in outputs]
    results = b.node(op, inputs, kinds, shared=False, **bodies)
    return [wrap(result, out.dtype, out.shape) for result, out in zip(results, outputs)]


def _loop(
    b: "Translator",
    count: ir.Value | None,
    goes_on: Tensor,
    carry: list[Tensor],
    outputs: list[Value],
    step: Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """`step` gets the iteration, the condition and the carry. It gives the condition, the carry and what to stack."""
    inputs = [count, *(value(b, x) for x in (goes_on, *carry))]
    with b.subgraph("body") as body:
        like = [("iteration", scalar(0, np.int64)), ("condition", goes_on), *(("carry", x) for x in carry)]
        iteration, condition, *carried = (wrap(b.input(name, x.dtype, x.shape), x.dtype, x.shape) for name, x in like)
        for result in [value(b, x) for x in step(iteration, condition, carried)]:
            b.output(result)
    return _with_bodies(b, "Loop", inputs, outputs, body=body)


def _is_over_layers(node: Node, stacks: list[Tensor]) -> bool:
    """Whether a scan slices its products' weights, or has a step for each layer of a stack that it indexes."""
    inner, count = list(node.regions[0].walk()), node.attributes["length"]
    if any(isinstance(x.data, QTensor) for x in stacks) or any(node.attributes["counter"] in n.inputs for n in inner):
        return True
    if any(x.is_constant and x.name and x.ndim > 2 for x in stacks) and any("product" in n.op for n in inner):
        return True
    picks = [n for n in inner if (n.op, n.name) == ("move_codes", "dynamic_slice")]
    return not is_symbolic(count) and any(count <= pick.inputs[0].shape[0] for pick in picks)


def _scan(b: "Translator", node: Node, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
    (body,), count, reverse = node.regions, node.attributes["length"], node.attributes["reverse"]
    carried = sum(binding.passing is Passing.CARRIED for binding in body.bindings)
    carry, stacks, outputs = inputs[:carried], inputs[carried:], [v for v, kept in zip(node.outputs, wanted) if kept]

    def run(index: Tensor, carry: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        given = dict(zip(body.inputs, carry + slices, strict=True)) | {node.attributes["counter"]: index}
        return b.run(body.nodes, given, yielded(node, body, wanted))

    if count == 0:
        return carry + [zeros(out.dtype, out.shape) for out in outputs[carried:]]
    if _is_over_layers(node, stacks):
        rows = {}
        for i in reversed(range(count)) if reverse else range(count):
            slices = [entry(b, x, i).replace(name=x.name and f"{x.name}[{i}]") for x in stacks]
            results = run(scalar(i, np.int32), carry, slices)
            carry, rows[i] = results[:carried], results[carried:]
        return carry + [stack(b, column) for column in zip(*(rows[i] for i in range(count)))]

    def step(iteration: Tensor, condition: Tensor, carry: list[Tensor]) -> list[Tensor]:
        index = cast_tensor(b, iteration, np.int32)
        index = b.call(lax.sub, length(b, count - 1, np.int32), index) if reverse else index
        return [condition, *run(index, carry, [take(b, x, index, 0) for x in stacks])]

    stacks = [wrap(value(b, x), x.dtype, x.shape) for x in stacks]  # what is pending is done once, outside the loop
    results = _loop(b, value(b, length(b, count, np.int64)), scalar(True, bool), carry, outputs, step)
    return results[:carried] + [flip(b, x, [0]) if reverse else x for x in results[carried:]]


def _while(b: "Translator", node: Node, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
    def run(region: Graph, carry: list[Tensor]) -> list[Tensor]:
        return b.run(region.nodes, dict(zip(region.inputs, carry)), region.outputs)

    def keep_if_done(active: Any, new: Any, old: Any) -> Any:
        return lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)

    def step(iteration: Tensor, condition: Tensor, carry: list[Tensor]) -> list[Tensor]:
        results = run(body, carry)
        if test.outputs[0].shape:  # under vmap each element has its own condition
            (active,) = run(test, carry)
            results = [b.call(keep_if_done, active, new, old) for new, old in zip(results, carry)]
        return [b.call(jnp.any, *run(test, results)), *results]

    test, body = node.regions
    return _loop(b, None, b.call(jnp.any, *run(test, inputs)), inputs, node.outputs, step)


def _cond(b: "Translator", node: Node, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
    (index,), last = inputs, len(node.regions) - 1

    def branch(i: int) -> list[Tensor]:
        return b.run(node.regions[i].nodes, {}, yielded(node, node.regions[i], wanted))

    def as_graph(write: Callable[[int], list[Tensor]], i: int) -> ir.Graph:
        with b.subgraph("branch") as graph:
            for result in [value(b, x) for x in write(i)]:
                b.output(result)
        return graph

    def from_branch(i: int) -> list[Tensor]:
        if i == last:
            return branch(i)
        chosen = value(b, b.call(lambda index: index == i, index))
        outputs = [out for out, kept in zip(node.outputs, wanted) if kept]
        bodies = {"then_branch": as_graph(branch, i), "else_branch": as_graph(from_branch, i + 1)}
        return _with_bodies(b, "If", [chosen], outputs, **bodies)

    if not any(wanted):  # it only prints
        return []
    return branch(int(index.data) if 0 <= index.data < last else last) if index.is_constant else from_branch(0)


def _checkpoint(b: "Translator", node: Node, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
    return b.run(node.regions[0].nodes, {}, yielded(node, node.regions[0], wanted))


# Each gives the results that are wanted.
OPS = {"scan": _scan, "while": _while, "cond": _cond, "checkpoint": _checkpoint}

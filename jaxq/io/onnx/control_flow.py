"""The loops and branches that are not unrolled, as ONNX's Loop and If."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from jaxq.graph.nodes import ControlFlow, Graph, Scan, Value, While
from jaxq.io.lowering.layout import value
from jaxq.io.lowering.tensor import Tensor, computed_as, scalar, wrap
from jaxq.io.lowering.unrolling import run_branch, run_step
from jaxq.io.lowering.views import flip
from jaxq.io.onnx.builder import ir_shape, ir_type
from jaxq.io.onnx.indexing import take
from jaxq.io.onnx.shapes import length
from jaxq.io.onnx.writer import Writer, cast


def write(b: Writer, node: ControlFlow, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
    if isinstance(node, Scan):
        return _scan(b, node, inputs, wanted)
    return _while(b, node, inputs) if isinstance(node, While) else _cond(b, node, inputs[0], wanted)


def _with_bodies(b: Writer, op: str, inputs: Sequence[Any], outputs: list[Value], **bodies: Any) -> list[Tensor]:
    kinds = [(ir_type(computed_as(out.dtype)), ir_shape(out.shape)) for out in outputs]
    results = b.node(op, inputs, kinds, shared=False, **bodies)
    return [wrap(result, out.dtype, out.shape) for result, out in zip(results, outputs)]


def _loop(
    b: Writer,
    count: ir.Value | None,
    goes_on: Tensor,
    carry: list[Tensor],
    outputs: list[Value],
    step: Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """Write a Loop whose body is `step`.

    `step` takes the iteration, the condition and the carry. It returns the condition, the carry and the values to
    stack.
    """
    inputs = [count, *(value(b, x) for x in (goes_on, *carry))]
    with b.subgraph("body") as body:
        like = [("iteration", scalar(0, np.int64)), ("condition", goes_on), *(("carry", x) for x in carry)]
        iteration, condition, *carried = (wrap(b.input(name, x.dtype, x.shape), x.dtype, x.shape) for name, x in like)
        for result in [value(b, x) for x in step(iteration, condition, carried)]:
            b.output(result)
    return _with_bodies(b, "Loop", inputs, outputs, body=body)


def _scan(b: Writer, node: Scan, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
    count, carried, reverse = node.length, node.carried, node.reverse
    carry, stacks, outputs = inputs[:carried], inputs[carried:], list(itertools.compress(node.outputs, wanted))

    def step(iteration: Tensor, condition: Tensor, carry: list[Tensor]) -> list[Tensor]:
        index = cast(b, iteration, np.int32)
        index = b.call(lax.sub, length(b, count - 1, np.int32), index) if reverse else index
        return [condition, *run_step(b, node, index, carry + [take(b, x, index, 0) for x in stacks], wanted)]

    # Apply pending transposes and broadcasts once, outside the loop.
    stacks = [wrap(value(b, x), x.dtype, x.shape) for x in stacks]
    results = _loop(b, value(b, length(b, count, np.int64)), scalar(True, bool), carry, outputs, step)
    return results[:carried] + [flip(b, x, [0]) if reverse else x for x in results[carried:]]


def _while(b: Writer, node: While, inputs: list[Tensor]) -> list[Tensor]:
    def run(region: Graph, carry: list[Tensor]) -> list[Tensor]:
        return b.run(region.nodes, dict(zip(region.inputs, carry)), region.outputs)

    def keep_if_done(active: Any, new: Any, old: Any) -> Any:
        return lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)

    def step(iteration: Tensor, condition: Tensor, carry: list[Tensor]) -> list[Tensor]:
        results = run(body, carry)
        if test.outputs[0].shape:  # Under vmap each element has its own condition.
            (active,) = run(test, carry)
            results = [b.call(keep_if_done, active, new, old) for new, old in zip(results, carry)]
        return [b.call(jnp.any, *run(test, results)), *results]

    test, body = node.regions
    return _loop(b, None, b.call(jnp.any, *run(test, inputs)), inputs, node.outputs, step)


def _cond(b: Writer, node: ControlFlow, index: Tensor, wanted: list[bool]) -> list[Tensor]:
    def branch(i: int) -> list[Tensor]:
        return run_branch(b, node, i, wanted)

    def as_graph(write: Callable[[int], list[Tensor]], i: int) -> ir.Graph:
        with b.subgraph("branch") as graph:
            for result in [value(b, x) for x in write(i)]:
                b.output(result)
        return graph

    def from_branch(i: int) -> list[Tensor]:
        if i == len(node.regions) - 1:
            return branch(i)
        chosen = value(b, b.call(lambda index: index == i, index))
        outputs = [out for out, kept in zip(node.outputs, wanted) if kept]
        bodies = {"then_branch": as_graph(branch, i), "else_branch": as_graph(from_branch, i + 1)}
        return _with_bodies(b, "If", [chosen], outputs, **bodies)

    return from_branch(0)

"""From a jaxpr to a graph. Calls are inlined, and control flow around a product becomes regions."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, primitives
from jax.sharding import NamedSharding

import jaxq.ops
from jaxq.graph import control_flow
from jaxq.graph.nodes import Binding, Graph, Lookup, Node, Opaque, Passing, Product, ShapeOp, Value
from jaxq.graph.shape_ops import moves_of

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot")
_OPS_FOLDER = Path(jaxq.ops.__file__).parent


def import_jaxpr(closed: Any) -> Graph:
    inputs = [Value(var.aval) for var in bare_jaxpr(closed).invars]
    nodes: list[Node] = []
    return Graph(inputs, nodes, inline(closed, inputs, nodes))


def jaxpr_of(fn: Callable[..., Any], *values: Value) -> Any:
    """Traces `fn` for these values. If they lie inside a `shard_map`, so does the trace, which then has their types."""
    avals, mesh, found = [value.aval for value in values], values[0].aval.sharding.mesh, []
    if not (axes := set(mesh.manual_axes) - set(jax.sharding.get_abstract_mesh().manual_axes)):
        return jax.make_jaxpr(fn)(*avals)
    options: dict[str, Any] = {"axis_names": axes, "check_vma": any(x.manual_axis_type.varying for x in avals)}
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(axes, jax.sharding.AxisType.Auto))):
        inside = jax.shard_map(lambda: found.append(jax.make_jaxpr(fn)(*avals)), in_specs=(), out_specs=None, **options)
        jax.eval_shape(inside)
    return found[0]


def bare_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def inline(
    closed: Any, inputs: Sequence[Value], nodes: list[Node], callers: tuple[Any, ...] = (), in_jaxq_op: bool = False
) -> list[Value]:
    """Append the jaxpr's equations to `nodes`, and return its outputs. `callers` are the lines that called it."""
    jaxpr = bare_jaxpr(closed)
    constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ())))
    values = {var: Value(var.aval, constants.get(var)) for var in jaxpr.constvars}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> list[Value]:
        return [Value(var.aval, var.val) if isinstance(var, Literal) else values[var] for var in variables]

    for eqn in jaxpr.eqns:
        operands, sources = read(eqn.invars), (eqn.source_info, *callers)
        if eqn.primitive is primitives.jit_p:
            body, operands = (
                eqn.params["jaxpr"],
                _with_shardings(operands, eqn.params["in_shardings"], eqn.invars, nodes),
            )
            results = inline(body, operands, nodes, sources, in_jaxq_op or _is_jaxq_op(body))
            results = _with_shardings(results, eqn.params["out_shardings"], eqn.outvars, nodes)
        elif eqn.primitive is primitives.closed_call_p:
            results = inline(eqn.params["call_jaxpr"], operands, nodes, callers, in_jaxq_op)
        else:
            results = [Value(var.aval) for var in eqn.outvars]
            equation: dict[str, Any] = {"primitive": eqn.primitive, "params": eqn.params, "context": eqn.ctx}
            equation |= {"sources": sources, "in_jaxq_op": in_jaxq_op, "has_effects": bool(eqn.effects)}
            nodes.append(_typed(Opaque(operands, results, **equation), eqn))
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_jaxq_op(closed: Any) -> bool:
    """Whether a jitted function is one of jaxq's ops on QTensors. Those in `quantize.py` take floats, so are not."""
    source = Path(bare_jaxpr(closed).debug_info.func_filename or "")
    return source.parent == _OPS_FOLDER and source.name != "quantize.py"


def _with_shardings(
    values: list[Value], shardings: Sequence[Any], variables: Sequence[Any], nodes: list[Node]
) -> list[Value]:
    """Turns the shardings that an inlined `jit` asked for into constraints on `values`."""

    def place(value: Value, sharding: Any, wanted: Any) -> Value:
        if not isinstance(sharding, NamedSharding) or (sharding.mesh.explicit_axes and value.aval == wanted):
            return value
        constrain = jax.sharding.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
        return inline(jax.make_jaxpr(lambda x: constrain(x, sharding))(value.aval), [value], nodes)[0]

    return [place(value, sharding, var.aval) for value, sharding, var in zip(values, shardings, variables)]


def _inner_jaxprs(eqn: JaxprEqn) -> Iterator[Any]:
    params = control_flow.params_of(eqn)
    yield from jaxprs_in_params(params)
    yield from (value.jaxpr for value in params.values() if isinstance(value, jax.stages.Traced))


def _has_product(eqn: JaxprEqn) -> bool:
    inner = (inner for jaxpr in _inner_jaxprs(eqn) for inner in bare_jaxpr(jaxpr).eqns)
    return eqn.primitive.name in _PRODUCTS or any(map(_has_product, inner))


def _typed(node: Opaque, eqn: JaxprEqn) -> Node:
    """Recasts the equation's node as the most specific class that fits it."""
    if node.name in _PRODUCTS:
        return node.recast(Product)
    if node.name == "gather":
        return node.recast(Lookup)
    if (moves := moves_of(node)) is not None:
        return node.recast(ShapeOp, moves=moves)
    flow, operands = control_flow.read(eqn), node.inputs
    if flow is not None and _has_product(eqn):
        regions = tuple(_region(*body, operands, flow.passed) for body in flow.bodies)
        return node.recast(flow.kind, inputs=[operands[i] for i in flow.passed], regions=regions, **flow.options)
    bodies = flow.bodies if flow else [(jaxpr, range(len(operands))) for jaxpr in _inner_jaxprs(eqn)]
    return node.recast(Opaque, regions=tuple(_opaque_region(*body) for body in bodies)) if bodies else node


def _opaque_region(closed: Any, taken: Sequence[int]) -> Graph:
    region = import_jaxpr(closed)
    operands = taken if len(taken) == len(region.inputs) else [None] * len(region.inputs)
    return dataclasses.replace(region, bindings=[Binding(operand, Passing.WHOLE) for operand in operands])


def _region(closed: Any, taken: Sequence[int], operands: list[Value], passed: dict[int, Passing]) -> Graph:
    inputs = {i: Value(var.aval) for i, var in zip(taken, bare_jaxpr(closed).invars) if i in passed}
    nodes: list[Node] = []
    outputs = inline(closed, [inputs.get(i, operands[i]) for i in taken], nodes)
    return Graph(list(inputs.values()), nodes, outputs, [Binding(list(passed).index(i), passed[i]) for i in inputs])

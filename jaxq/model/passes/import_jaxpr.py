"""From a jaxpr to a graph. Calls are inlined, and control flow around a product becomes regions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, primitives
from jax.sharding import NamedSharding

import jaxq.ops
from jaxq.model import control_flow
from jaxq.model.graph import Binding, Graph, Node, Passing, Value

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot")
_OPS_FOLDER = Path(jaxq.ops.__file__).parent


def import_jaxpr(closed: Any) -> Graph:
    inputs = [Value(var.aval) for var in opened(closed).invars]
    nodes: list[Node] = []
    return Graph(inputs, nodes, inline(closed, inputs, nodes))


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def inline(closed: Any, inputs: Sequence[Value], nodes: list[Node]) -> list[Value]:
    """Append the jaxpr's equations to `nodes`, and return its outputs."""
    jaxpr = opened(closed)
    constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ())))
    values = {var: Value(var.aval, constants.get(var)) for var in jaxpr.constvars}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> list[Value]:
        return [Value(var.aval, var.val) if isinstance(var, Literal) else values[var] for var in variables]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        if eqn.primitive is primitives.jit_p:
            operands = _placed(operands, eqn.params["in_shardings"], eqn.invars, nodes)
            first, results = len(nodes), inline(eqn.params["jaxpr"], operands, nodes)
            is_jaxq_op = _is_jaxq_op(eqn.params["jaxpr"])
            for node in nodes[first:]:
                node.sources += (eqn.source_info,)
                node.in_jaxq_op |= is_jaxq_op
            results = _placed(results, eqn.params["out_shardings"], eqn.outvars, nodes)
        elif eqn.primitive is primitives.closed_call_p:
            results = inline(eqn.params["call_jaxpr"], operands, nodes)
        else:
            nodes.append(_node(eqn, operands))
            results = nodes[-1].outputs
            nodes[-1].sources = (eqn.source_info,)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_jaxq_op(closed: Any) -> bool:
    """Whether a jitted function is one of jaxq's ops on QTensors. Those in `quantize.py` are given floats."""
    source = Path(opened(closed).debug_info.func_filename or "")
    return source.parent == _OPS_FOLDER and source.name != "quantize.py"


def _placed(values: list[Value], shardings: Sequence[Any], variables: Sequence[Any], nodes: list[Node]) -> list[Value]:
    """The shardings that an inlined `jit` asked for, as constraints."""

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
    inner = (inner for jaxpr in _inner_jaxprs(eqn) for inner in opened(jaxpr).eqns)
    return eqn.primitive.name in PRODUCTS or any(map(_has_product, inner))


def _node(eqn: JaxprEqn, operands: list[Value]) -> Node:
    outputs, flow = [Value(var.aval) for var in eqn.outvars], control_flow.read(eqn)
    node = Node("opaque", operands, outputs, primitive=eqn.primitive, params=eqn.params, context=eqn.ctx)
    if flow is not None and _has_product(eqn):
        node.op, node.attributes, node.inputs = flow.op, flow.attributes, [operands[i] for i in flow.passed]
        node.regions = tuple(_region(*body, operands, flow.passed) for body in flow.bodies)
        return node
    bodies = flow.bodies if flow else [(jaxpr, range(len(operands))) for jaxpr in _inner_jaxprs(eqn)]
    node.regions = tuple(import_jaxpr(jaxpr) for jaxpr, _ in bodies)
    for region, (_, taken) in zip(node.regions, bodies):
        matching = taken if len(taken) == len(region.inputs) else [None] * len(region.inputs)
        region.bindings = [Binding(operand, Passing.WHOLE) for operand in matching]
    return node


def _region(closed: Any, taken: Sequence[int], operands: list[Value], passed: dict[int, Passing]) -> Graph:
    inputs = {i: Value(var.aval) for i, var in zip(taken, opened(closed).invars) if i in passed}
    nodes: list[Node] = []
    outputs = inline(closed, [inputs.get(i, operands[i]) for i in taken], nodes)
    return Graph(list(inputs.values()), nodes, outputs, [Binding(list(passed).index(i), passed[i]) for i in inputs])

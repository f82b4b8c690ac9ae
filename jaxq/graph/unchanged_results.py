"""Finding the results that are the model's own inputs, however many loops and calls they went through.

NNX's transforms return all of a module's arrays. That must not count as an update, and a weight that is being trained
must come back as it was.
"""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn, Literal, primitives

from jaxq.graph import control_flow
from jaxq.graph.import_jaxpr import bare_jaxpr
from jaxq.graph.nodes import Graph, Passing, Scan, ShardMap, While


def with_unchanged_results(graph: Graph, jaxpr: Any) -> Graph:
    """The graph of `jaxpr`, with each result that is only an input passed along replaced by that input."""
    outputs = [value if i is None else graph.inputs[i] for value, i in zip(graph.outputs, _inputs_of(jaxpr))]
    return dataclasses.replace(graph, outputs=outputs)


def _inputs_of(closed: Any) -> list[int | None]:
    """For each output, which input it is, if any."""
    jaxpr = bare_jaxpr(closed)
    numbers: dict[Any, int | None] = {var: i for i, var in enumerate(jaxpr.invars)}

    def number(var: Any) -> int | None:
        return None if isinstance(var, Literal) else numbers.get(var)

    for eqn in jaxpr.eqns:
        numbers |= {var: number(eqn.invars[i]) for var, i in zip(eqn.outvars, _operands_of(eqn)) if i is not None}
    return list(map(number, jaxpr.outvars))


def _operands_of(eqn: JaxprEqn) -> list[int | None]:
    if eqn.primitive is primitives.jit_p:
        return _inputs_of(eqn.params["jaxpr"])
    if (flow := control_flow.read(eqn)) is None or flow.kind is ShardMap:
        return []
    bodies = flow.bodies[1:] if flow.kind is While else flow.bodies
    by_body = ([None if i is None else taken[i] for i in _inputs_of(jaxpr)] for jaxpr, taken in bodies)
    operands = [found[0] if len(set(found)) == 1 else None for found in zip(*by_body)]
    if flow.kind not in (Scan, While):
        return operands
    carried, sliced = ([i for i in flow.passed if flow.passed[i] is way] for way in (Passing.CARRIED, Passing.SLICED))
    return [i if i in (carried[n : n + 1] or sliced) else None for n, i in enumerate(operands)]

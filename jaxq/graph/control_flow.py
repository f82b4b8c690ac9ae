"""All that jaxq knows about `scan`, `while_loop`, `cond`, `checkpoint` and `shard_map`: how to read and run each."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives

from jaxq.core.qtensor import QTensor
from jaxq.graph.nodes import Checkpoint, Cond, ControlFlow, Graph, Passing, Scan, ShardMap, Value, While
from jaxq.ops.sharding import partition_specs

# This takes a region, its own input values and the taps' states. It returns the region's outputs and the new states.
RunRegion: TypeAlias = Callable[[Graph, dict[Value, Any], Any], tuple[list[Any], Any]]


class ControlFlowParts(NamedTuple):
    """An equation of control flow, taken apart."""

    kind: type[ControlFlow]
    bodies: list[tuple[Any, Sequence[int]]]  # Each jaxpr, with the operands that are its inputs.
    passed: dict[int, Passing]  # The operands that become the node's inputs. Regions read the others from around them.
    options: dict[str, Any]  # The fields that are special to `kind`.


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    """Under `jax_scan3`, `jax_remat3` and their kin, one primitive wraps an object that holds the parameters."""
    return getattr(eqn.params.get("_prim"), "params", eqn.params)


def read(eqn: JaxprEqn) -> ControlFlowParts | None:
    """Takes a control-flow equation apart. It returns None for any other equation."""
    params, operands = params_of(eqn), range(len(eqn.invars))
    wrapped = type(eqn.params.get("_prim")).__name__
    if eqn.primitive is primitives.scan_p or wrapped == "Scan3":
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        counter = Value(jax.ShapeDtypeStruct((), jnp.int32))
        return ControlFlowParts(
            Scan, [(params["jaxpr"], operands)], _scanned(params, operands), options | {"counter": counter}
        )
    if eqn.primitive is primitives.while_p:
        tested, first_carried = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        condition = params["cond_jaxpr"], [*operands[:tested], *operands[first_carried:]]
        carried = dict.fromkeys(operands[first_carried:], Passing.CARRIED)
        return ControlFlowParts(While, [condition, (params["body_jaxpr"], operands[tested:])], carried, {})
    if eqn.primitive is primitives.cond_p and not params.get("branches_platforms"):
        return ControlFlowParts(Cond, [(branch, operands[1:]) for branch in params["branches"]], {0: Passing.WHOLE}, {})
    if eqn.primitive is primitives.remat_p or wrapped == "RematTraced":
        options = {"policy": params["policy"], "prevent_cse": bool(np.any(params["prevent_cse"]))}
        return ControlFlowParts(Checkpoint, [(params["jaxpr"], operands)], {}, options)
    if eqn.primitive.name == "shard_map":
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        options["axes"] = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])
        sharded = dict.fromkeys(operands, Passing.SHARDED)
        return ControlFlowParts(ShardMap, [(params["jaxpr"], operands)], sharded, options)
    return None


def _scanned(params: dict[str, Any], operands: range) -> dict[int, Passing]:
    if "extensives" in params:  # `jax_scan3` keeps the carry in references.
        return {i: Passing.SLICED for i in operands if params["extensives"][i]}
    if "num_consts" in params:
        constants, carried = params["num_consts"], params["num_carry"]
    else:
        constants, carried, _ = map(len, params["ft_in"].unpack())
    return {i: Passing.CARRIED if i < constants + carried else Passing.SLICED for i in operands[constants:]}


@contextlib.contextmanager
def without_scan3() -> Iterator[None]:
    """Turns `jax_scan3` off inside the block.

    Under that flag, JAX 0.12.2's `jit` drops a scan that has only a carry, and returns its starting value.
    """
    with contextlib.ExitStack() as stack:
        if jax.config.values.get("jax_scan3"):
            jax.config.update("jax_scan3", False)
            stack.callback(jax.config.update, "jax_scan3", True)
        yield


def run_control_flow(node: ControlFlow, inputs: list[Any], states: Any, run: RunRegion) -> tuple[list[Any], Any]:
    """Runs the node in JAX, and returns its results and the taps' new states."""
    match node:
        case Scan():
            return _scan(node, inputs, states, run)
        case While():
            return _while(node, inputs, states, run)
        case Checkpoint():
            options: dict[str, Any] = {"policy": node.policy, "prevent_cse": node.prevent_cse}
            return jax.checkpoint(lambda states: run(node.regions[0], {}, states), **options)(states)
    return lax.switch(inputs[0], [lambda branch=branch: run(branch, {}, states) for branch in node.regions])


def run_shard_map(
    node: ShardMap, inputs: list[Any], around: dict[Value, Any], states: Any, run: RunRegion
) -> tuple[list[Any], Any]:
    """Like `run_control_flow`. Every device gets the values `around` the node whole."""
    (body,) = node.regions
    specs = [partition_specs(x, node.mesh, s) if isinstance(x, QTensor) else s for x, s in zip(inputs, node.in_specs)]
    return jax.shard_map(
        lambda inputs, whole, states: run(
            body, dict(zip([*body.inputs, *around], inputs + whole, strict=True)), states
        ),
        mesh=node.mesh,
        in_specs=(specs, jax.P(), jax.P()),
        out_specs=(list(node.out_specs), jax.P()),
        axis_names=set(node.axes),
        check_vma=node.check_vma,
    )(inputs, list(around.values()), states)


def _scan(node: Scan, inputs: list[Any], states: Any, run: RunRegion) -> tuple[list[Any], Any]:
    (body,), carried = node.regions, node.carried

    def step(carry: Any, sliced: Any) -> tuple[Any, list[Any]]:
        given = dict(zip(body.inputs, carry[0] + sliced[1], strict=True)) | {node.counter: sliced[0]}
        results, states = run(body, given, carry[1])
        return (results[:carried], states), results[carried:]

    stacked = jnp.arange(node.length, dtype=jnp.int32), inputs[carried:]
    (end, states), outputs = lax.scan(
        jax.checkpoint(step, prevent_cse=False) if node.recomputes else step,
        (inputs[:carried], states),
        stacked,
        reverse=node.reverse,
        unroll=node.unroll,
    )
    return end + outputs, states


def _while(node: While, inputs: list[Any], states: Any, run: RunRegion) -> tuple[list[Any], Any]:
    condition, body = node.regions

    def goes_on(carry: Any) -> Array:
        return jnp.asarray(run(condition, dict(zip(condition.inputs, carry[0])), {})[0][0])

    def step(carry: Any) -> tuple[list[Any], Any]:
        results, states = run(body, dict(zip(body.inputs, carry[0])), carry[1])
        # Under vmap each element has its own condition, and those that are done keep their values.
        if (active := goes_on(carry)).ndim:
            masks = [lax.broadcast_in_dim(active, new.shape, range(active.ndim)) for new in results]
            results = list(map(lax.select, masks, results, carry[0]))
        return results, states

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, (inputs, states))

"""Running a traced model with something else in the place of each site."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.qtensor import QTensor
from jaxq.model.sites import Site
from jaxq.model.trace import Body, Step, opened, scan_counts
from jaxq.model.views import Move, moves_of, shape_of, typed_as
from jaxq.ops.quantize import dequantize
from jaxq.ops.shape import batched
from jaxq.ops.sharding import shard

# (site, weight, activation, which of its stacked layers, its state) -> (result, new state)
Visit: TypeAlias = Callable[[Site, Any, Array, tuple[Array, ...], Any], tuple[Array, Any]]
States: TypeAlias = dict[str, Any]


class Both(NamedTuple):
    """A weight that stays float, with its quantized form alongside for the sites."""

    floats: Array
    quantized: Any


def run(body: Body, inputs: Sequence[Any], visit: Visit, states: States | None = None) -> tuple[list[Any], States]:
    """The outputs, and the sites' states after their visits. A stacked site's state has the stack's axes first."""
    with carriers_are_leaves(True):
        return _Interpreter(visit, ()).floats(body, inputs, states or {})


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """The equation as it stands, with any custom derivative that it has."""
    results = eqn.primitive.bind(*map(_as_array, inputs, eqn.invars), **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _as_array(value: Any, var: Any) -> Any:
    if isinstance(value, QTensor):
        mesh = var.aval.sharding.mesh  # the equation's own may be the one that the value is about to move to
        with jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
            return typed_as(var, dequantize(value))
    return value.floats if isinstance(value, Both) else value


def _view(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    q, *rest = inputs
    if isinstance(q, Both):
        return list(map(Both, bind(eqn, inputs), _view(eqn, [q.quantized, *rest])))
    if not isinstance(q, QTensor):
        return bind(eqn, inputs)
    if eqn.primitive.name == "stop_gradient":
        return [lax.stop_gradient(q)]
    try:
        return [_moved(_placed(eqn, q), moves, rest) for moves in moves_of(eqn) or ()]
    except ValueError:  # where the scales cannot follow, the same values go on as floats
        return bind(eqn, inputs)


def _placed(eqn: JaxprEqn, q: QTensor) -> QTensor:
    name = eqn.primitive.name
    place = eqn.params.get({"reshard": "dst_sharding", "sharding_constraint": "sharding"}.get(name, ""))
    if not isinstance(place, NamedSharding):
        return q
    if name == "reshard" and not place.mesh.explicit_axes:
        raise ValueError("Only an array can move to a mesh of another kind.")
    return shard(q, cast(Mesh, place.mesh), place.spec)


def _moved(q: QTensor, moves: Sequence[Move], starts: Sequence[Any]) -> QTensor:
    for move in moves:
        dynamic = move.kind == "dynamic_slice"
        q = _dynamic_slice(q.reshape(move.before), starts, move.after) if dynamic else move.apply(q)
    return q


def _dynamic_slice(q: QTensor, starts: Sequence[Any], sizes: Sequence[int]) -> QTensor:
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        if size != q.shape[axis]:
            first = jnp.clip(jnp.asarray(start, jnp.int32), 0, q.shape[axis] - size)
            q = q[(slice(None),) * axis + ((first, None) if size == 1 else (first + np.arange(size, dtype=np.int32),))]
    return q


def _gather(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """An embedding lookup reads its rows' codes, and dequantizes only those."""
    (table, indices), numbers = inputs, eqn.params["dimension_numbers"]
    out: Any = eqn.outvars[0].aval
    shape = shape_of(eqn.invars[0])
    if not (
        isinstance(table, QTensor)
        and table.shape == shape
        and not out.sharding.mesh.explicit_axes  # there only the equation itself knows where its rows go
        and numbers.start_index_map == (0,)
        and tuple(eqn.params["slice_sizes"]) == (1, *shape[1:])
        and numbers.offset_dims == tuple(range(indices.ndim - 1, out.ndim))
    ):
        return bind(eqn, inputs)
    ids = jnp.asarray(indices, jnp.int32).reshape(-1)
    inside = jnp.clip(ids, 0, len(table) - 1)
    rows = dequantize(table[inside], out.dtype)
    if (mode := eqn.params["mode"]) != lax.GatherScatterMode.CLIP:  # a row out of range has no gradient
        filled = mode == lax.GatherScatterMode.FILL_OR_DROP
        fill = jnp.asarray(eqn.params["fill_value"], out.dtype) if filled else lax.stop_gradient(rows)
        rows = jnp.where(jnp.expand_dims(ids == inside, range(1, rows.ndim)), rows, fill)
    return [rows.reshape(out.shape)]


def _stacked(value: Any, var: Any) -> Any:
    """`value` in a form that `scan` can slice."""
    if isinstance(value, Both):
        return Both(value.floats, _stacked(value.quantized, var))
    if isinstance(value, QTensor):
        return batched(value) if value.shape == shape_of(var) else _as_array(value, var)
    return value


class _Interpreter(NamedTuple):
    visit: Visit
    counters: tuple[Array, ...]  # of the enclosing scans

    def body(self, body: Body, inputs: Sequence[Any], states: States) -> tuple[list[Any], States]:
        jaxpr, constants = opened(body.jaxpr)
        values = dict(zip(jaxpr.constvars, constants)) | dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [var.val if isinstance(var, Literal) else values[var] for var in variables]

        for step in body.steps:
            with step.eqn.ctx.manager:
                results, states = self.step(step, read(step.eqn.invars), states)
            values.update(zip(step.eqn.outvars, results, strict=True))
        return read(jaxpr.outvars), states

    def floats(self, body: Body, inputs: Sequence[Any], states: States) -> tuple[list[Any], States]:
        results, states = self.body(body, inputs, states)
        return list(map(_as_array, results, opened(body.jaxpr)[0].outvars)), states

    def step(self, step: Step, inputs: list[Any], states: States) -> tuple[list[Any], States]:
        if step.site is not None:
            return self.site(step.site, inputs, states)
        if not step.bodies or not step.kind:
            return {"view": _view, "gather": _gather}.get(step.kind, bind)(step.eqn, inputs), states
        rebuild = {"call": self.call, "checkpoint": self.checkpoint, "scan": self.scan, "cond": self.cond}
        own = {site.name: states[site.name] for body in step.bodies for site in body.sites() if site.name in states}
        results, own = rebuild.get(step.kind, self.while_loop)(step, inputs, own)
        return results, states | own

    def site(self, site: Site, inputs: list[Any], states: States) -> tuple[list[Any], States]:
        layer = tuple(self.counters[scan.detail] for scan in site.view.scans)
        x, state = _as_array(inputs[1 - site.side], site.eqn.invars[1 - site.side]), states.get(site.name)
        result, new = self.visit(site, inputs[site.side], x, layer, jax.tree.map(lambda leaf: leaf[layer], state))
        if state is None:
            return [result], states
        return [result], states | {
            site.name: jax.tree.map(lambda a, b: a.at[layer].set(b), state, new) if layer else new
        }

    def call(self, step: Step, inputs: list[Any], states: States) -> tuple[list[Any], States]:
        results, states = self.body(step.bodies[0], inputs, states)
        for i, sharding in enumerate(step.eqn.params.get("out_shardings", ())):
            if (
                isinstance(sharding, NamedSharding)
                and isinstance(results[i], Array)
                and not sharding.mesh.explicit_axes
            ):
                results[i] = lax.with_sharding_constraint(results[i], sharding)
        return results, states

    def checkpoint(self, step: Step, inputs: list[Any], states: States) -> tuple[list[Any], States]:
        policy, prevent_cse = step.eqn.params["policy"], bool(np.any(step.eqn.params["prevent_cse"]))
        saved = jax.checkpoint(
            lambda *given: self.floats(step.bodies[0], *given), policy=policy, prevent_cse=prevent_cse
        )
        return saved(inputs, states)

    def scan(self, step: Step, inputs: list[Any], states: States) -> tuple[list[Any], States]:
        params, (constants, carried) = step.eqn.params, scan_counts(step.eqn)
        first_stacked = constants + carried

        def layer(carry: Any, sliced: Any) -> tuple[Any, list[Any]]:
            inner = self._replace(counters=(*self.counters, sliced[0]))
            results, states = inner.floats(step.bodies[0], inputs[:constants] + carry[0] + sliced[1], carry[1])
            return (results[:carried], states), results[carried:]

        start = list(map(_as_array, inputs[constants:first_stacked], step.eqn.invars[constants:]))
        stacked = list(map(_stacked, inputs[first_stacked:], step.eqn.invars[first_stacked:]))
        counter = jnp.arange(params["length"], dtype=jnp.int32)
        (end, states), outputs = lax.scan(
            layer, (start, states), (counter, stacked), reverse=params["reverse"], unroll=params["unroll"]
        )
        return end + outputs, states

    def cond(self, step: Step, inputs: list[Any], states: States) -> tuple[list[Any], States]:
        branches = [lambda body=body: self.floats(body, inputs[1:], states) for body in step.bodies]
        return lax.switch(inputs[0], branches)

    def while_loop(self, step: Step, inputs: list[Any], states: States) -> tuple[list[Any], States]:
        params = step.eqn.params
        tested, used = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        constants = list(map(_as_array, inputs[:tested], step.eqn.invars))
        start = list(map(_as_array, inputs[used:], step.eqn.invars[used:]))

        def goes_on(carry: Any) -> Array:
            return jaxpr_as_fun(params["cond_jaxpr"])(*constants, *carry[0])[0]

        def once(carry: Any) -> tuple[list[Any], States]:
            results, states = self.floats(step.bodies[0], inputs[tested:used] + carry[0], carry[1])
            # Under vmap each element has its own condition, and those that are done keep their values.
            if (active := goes_on(carry)).ndim:
                masks = [lax.broadcast_in_dim(active, new.shape, range(active.ndim)) for new in results]
                results = list(map(lax.select, masks, results, carry[0]))
            return results, states

        return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), once, (start, states))

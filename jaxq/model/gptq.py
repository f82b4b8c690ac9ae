"""GPTQ for a whole model: the Hessians of its sites, and its weights as matrices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import reshard

from jaxq.calibrate.gptq import gptq
from jaxq.core.jit import compiled
from jaxq.core.qparams import fit
from jaxq.core.rounding import widen
from jaxq.core.warn import warn
from jaxq.kernels.devices import replicated
from jaxq.model.evaluate import Scope, States, Tap, evaluate
from jaxq.model.moves import Move
from jaxq.model.prepared import PreparedModel
from jaxq.model.progress import progress
from jaxq.model.qstate import Entry, weight_qparams
from jaxq.model.sites import Site, Weight
from jaxq.model.trees import Partitioned
from jaxq.ops.quantize import fake_quantize

_HESSIAN_BYTES_PER_PASS = 2**30


class _Matrix(NamedTuple):
    """A weight, and the sites that read it in the same way. Their Hessians add up."""

    site: Site
    names: tuple[str, ...]
    hessian_shape: tuple[int, ...]


def round_weights(
    model: PreparedModel,
    params: Partitioned,
    qstate: Any,
    batches: Sequence[Partitioned],
    accumulate: Callable[..., States],
) -> Partitioned:
    """`accumulate` is `accumulate_hessians`, compiled for this model."""
    arrays = dict(zip(model.avals, params.arrays))
    for matrices in _passes(_matrices(model, params, batches[0])):
        current = Partitioned(list(arrays.values()), params.structure)
        hessians = {name: jnp.zeros(matrix.hessian_shape, jnp.float32) for matrix in matrices for name in matrix.names}
        for call in progress(batches, "GPTQ: reading batches"):
            hessians = jax.block_until_ready(accumulate(call, current, hessians))
        for site, names, _ in progress(matrices, "GPTQ: rounding weights"):
            path, hessian = site.view.path, functools.reduce(jnp.add, map(hessians.pop, names))
            weight, places = model.weights[path], _places(site, arrays[path].shape)
            arrays[path] = _round(arrays[path], qstate["weights"][path], hessian, places, weight=weight)
            jax.block_until_ready(arrays[path])
    for path, weight in model.weights.items():  # whatever no site covered
        arrays[path] = _nearest(arrays[path], qstate["weights"][path], weight=weight)
    given = dict(zip(model.avals, params.arrays))
    arrays |= {path: arrays[owner] for path, owner in model.tied.items() if given[path] is given[owner]}
    return Partitioned(list(arrays.values()), params.structure)


def _matrices(model: PreparedModel, params: Partitioned, call: Partitioned) -> list[_Matrix]:
    found: dict[Any, _Matrix] = {}
    for site in model.program(params, call).sites:
        if any(move.kind == "dynamic_slice" for move in site.view.moves):
            warn(f"{site.name} is picked with a traced index, so GPTQ rounds it to nearest. Scan over the stack.")
            continue
        groups, inputs, _ = jax.eval_shape(
            site.weight_matrices, jax.ShapeDtypeStruct(site.weight.shape, jnp.int32)
        ).shape
        key = site.view, site.weight, site.stack, groups
        matrix = found.get(key, _Matrix(site, (), (*site.stack, groups, inputs, inputs)))
        found[key] = matrix._replace(names=(*matrix.names, site.name))
    return list(found.values())


def _passes(matrices: list[_Matrix]) -> list[list[_Matrix]]:
    """Runs of matrices whose Hessians fit in memory together. A later pass sees the earlier ones rounded."""
    passes: list[list[_Matrix]] = []
    room = 0
    for matrix in matrices:
        size = 4 * math.prod(matrix.hessian_shape) * len(matrix.names)
        if size > room:
            passes.append([])
            room = _HESSIAN_BYTES_PER_PASS
        passes[-1].append(matrix)
        room -= size
    return passes


def accumulate_hessians(model: PreparedModel, call: Partitioned, params: Partitioned, hessians: States) -> States:
    program = model.program(params, call)
    taps = {site.input: Tap(site.name, site.layer, functools.partial(_add_batch, site)) for site in program.sites}
    return evaluate(program.graph, program.inputs(params.arrays, call), taps, hessians)[1]


def _add_batch(site: Site, x: Array, hessian: Array, scope: Scope) -> tuple[Array, Array]:
    inputs = site.input_matrices(replicated(jnp.where(jnp.isfinite(x), widen(x), 0)))
    return x, hessian + jnp.einsum("gkt,gjt->gkj", inputs, inputs, precision="highest")


def _places(site: Site, shape: tuple[int, ...]) -> Array:
    """Where in the flattened parameter each entry of the site's [*stack, G, K, N] matrices lies."""

    def follow(places: Array, moves: tuple[Move, ...]) -> Array:
        if not moves:
            return site.weight_matrices(places)
        if moves[0].kind == "scan":
            return jax.vmap(lambda layer: follow(layer, moves[1:]))(places)
        return follow(moves[0].apply(places), moves[1:])

    return follow(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape), site.view.moves)


@compiled
def _round(floats: Array, entry: Entry, hessian: Array, places: Array, *, weight: Weight) -> Array:
    sharding = jax.typeof(floats).sharding
    floats, entry = jax.tree.map(replicated, (floats, entry))
    grid = fit(weight_qparams(entry, weight), weight.shape).spread(weight.shape)
    leaves = widen(floats).reshape(weight.shape), grid.scale, grid.zero_point.astype(jnp.float32)
    flat = [jnp.broadcast_to(leaf, weight.shape).reshape(-1) for leaf in leaves]

    def one(problem: tuple[Array, Array]) -> Array:
        values, scale, zero_point = (leaf[problem[0]] for leaf in flat)
        return gptq(values, scale, zero_point, problem[1], weight.spec.dtype)

    places, hessian = (x.reshape(-1, *x.shape[-2:]) for x in (places, hessian))
    rounded = lax.map(one, (places, hessian))
    floats = floats.reshape(-1).at[places].set(rounded.astype(floats.dtype)).reshape(floats.shape)
    return reshard(floats, sharding) if sharding.mesh.explicit_axes else floats


@compiled
def _nearest(floats: Array, entry: Entry, *, weight: Weight) -> Array:
    return fake_quantize(floats.reshape(weight.shape), weight_qparams(entry, weight)).reshape(floats.shape)

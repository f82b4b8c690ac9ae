"""GPTQ for a whole model: the Hessians of its sites, and its weights as matrices."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import reshard

from jaxq.calibrate.gptq import gptq
from jaxq.core.jit import compiled
from jaxq.core.qparams import fit
from jaxq.core.rounding import widen
from jaxq.kernels.devices import replicated
from jaxq.model import grids
from jaxq.model.blueprint import Blueprint
from jaxq.model.interpret import States, bind, run
from jaxq.model.progress import progress
from jaxq.model.sites import Site
from jaxq.model.trees import Split
from jaxq.model.views import Move
from jaxq.ops.quantize import fake_quantize

_HESSIAN_BYTES_PER_PASS = 2**30


class _Matrix(NamedTuple):
    """A weight, and the sites that read it in the same way. Their Hessians add up."""

    site: Site
    names: tuple[str, ...]
    hessian_shape: tuple[int, ...]


def compensate(blueprint: Blueprint, params: Split, qstate: Any, batches: Sequence[Split]) -> Split:
    arrays = dict(zip(blueprint.paths, params.arrays))
    for matrices in _passes(_matrices(blueprint, params, batches[0])):
        current = Split(list(arrays.values()), params.structure)
        hessians = {name: jnp.zeros(matrix.hessian_shape, jnp.float32) for matrix in matrices for name in matrix.names}
        for call in progress(batches, "GPTQ: reading batches"):
            hessians = jax.block_until_ready(_accumulate(current, call, hessians, blueprint=blueprint))
        for site, names, _ in progress(matrices, "GPTQ: rounding weights"):
            path, hessian = site.view.path, functools.reduce(jnp.add, map(hessians.pop, names))
            weight, places = blueprint.weights[path], _places(site, arrays[path].shape)
            arrays[path] = _round(arrays[path], qstate["weights"][path], hessian, places, weight=weight)
            jax.block_until_ready(arrays[path])
    for path, weight in blueprint.weights.items():  # whatever no site covered
        arrays[path] = _nearest(arrays[path], qstate["weights"][path], weight=weight)
    return Split(list(arrays.values()), params.structure)


def _matrices(blueprint: Blueprint, params: Split, call: Split) -> list[_Matrix]:
    found: dict[Any, _Matrix] = {}
    for site in blueprint.program(params, call).body.sites():
        if any(move.kind == "dynamic_slice" for move in site.view.moves):
            warnings.warn(
                f"{site.name} is picked with a traced index, so GPTQ rounds it to nearest. Scan over the stack.",
                stacklevel=4,
            )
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


@compiled
def _accumulate(params: Split, call: Split, hessians: States, *, blueprint: Blueprint) -> States:
    def visit(site: Site, weight: Array, x: Array, layer: Any, hessian: Any) -> tuple[Array, Any]:
        if hessian is not None:
            inputs = site.input_matrices(replicated(jnp.where(jnp.isfinite(x), widen(x), 0)))
            hessian += jnp.einsum("gkt,gjt->gkj", inputs, inputs, precision="highest")
        return bind(site.eqn, site.operands(weight, x))[0], hessian

    return run(blueprint.program(params, call).body, params.arrays + call.arrays, visit, hessians)[1]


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
def _round(floats: Array, entry: grids.Entry, hessian: Array, places: Array, *, weight: grids.Weight) -> Array:
    sharding = jax.typeof(floats).sharding
    floats, entry = jax.tree.map(replicated, (floats, entry))
    grid = fit(grids.weight_qparams(entry, weight), weight.shape).spread(weight.shape)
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
def _nearest(floats: Array, entry: grids.Entry, *, weight: grids.Weight) -> Array:
    return fake_quantize(floats.reshape(weight.shape), grids.weight_qparams(entry, weight)).reshape(floats.shape)

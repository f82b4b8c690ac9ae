"""The numbers of a report. One compiled model runs once per site, with that site alone quantized."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.noise import decibels, sqnr
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor
from jaxq.core.real import real
from jaxq.core.rounding import widen
from jaxq.core.ste import to_scaled
from jaxq.kernels.devices import replicated
from jaxq.model import grids
from jaxq.model.blueprint import Blueprint
from jaxq.model.interpret import Both, States, bind, run
from jaxq.model.progress import progress
from jaxq.model.recipe import Spec
from jaxq.model.report import Report, Row
from jaxq.model.sites import Site
from jaxq.model.trees import Split
from jaxq.ops.quantize import quantize

_NO_SITE = -1


def measure(blueprint: Blueprint, params: Split, qmodel: dict[str, Any], call: Split, quantized: list[Any]) -> Report:
    """`quantized` holds the outputs of the converted model."""
    program = blueprint.program(params, call)
    sites = list(program.body.sites())
    layers = [(i, site, layer) for i, site in enumerate(sites) for layer in np.ndindex(site.stack)]

    def with_only(number: int, layer: tuple[int, ...]) -> tuple[Array, States]:
        index = np.ravel_multi_index(layer, sites[number].stack) if layer else 0
        outputs, sums = _run_with_only(params, qmodel, call, np.array([number, index], np.int32), blueprint=blueprint)
        return _joined(outputs), sums

    reference, _ = with_only(_NO_SITE, ())

    def output_sqnr(found: Array) -> float:
        if not reference.size:
            return math.nan
        ratio = float(sqnr(reference, found))
        return -math.inf if math.isnan(ratio) else ratio  # a number that became NaN is the worst harm

    rows = []
    for number, site, layer in progress(layers, "Measuring each site"):
        outputs, sums = with_only(number, layer)
        signal, noise, weights_clipped, activations_clipped, visits = np.asarray(sums[site.name])[layer]
        stored, reached = qmodel["params"][site.view.path], float(visits) or math.nan
        rows.append(
            Row(
                site.name + (str(list(layer)) if layer else ""),
                _describe(site.weights, "channel"),
                _describe(site.activations, "tensor"),
                stored.nbytes * math.prod(site.weight.shape) // stored.size,
                float(weights_clipped) / reached,
                float(activations_clipped) / reached,
                float(decibels(signal, noise)) if visits else math.nan,
                output_sqnr(outputs) if visits else math.nan,
            )
        )
    sizes = (sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) for tree in (qmodel, params))
    return Report(tuple(rows), tuple(program.skipped), output_sqnr(_joined(quantized)), *sizes)


def _describe(spec: Spec | None, default: str) -> str:
    if spec is None:
        return "float"
    blocks = f", blocks of {spec.block_size}" if spec.block_size else ""
    return f"{spec.dtype} per {spec.granularity or default}{blocks}{', dynamic' * spec.dynamic}"


@compiled
def _joined(outputs: list[Array]) -> Array:
    """A model's float outputs as one vector. Masks made of the lowest float would drown the rest."""
    floats = [widen(replicated(x)).ravel() for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]
    joined = jnp.concatenate([jnp.zeros(0, jnp.float32), *floats])
    return jnp.where(joined < -(2.0**127), -np.inf, joined)


def _clipped_share(x: Array, qparams: QParams) -> Array:
    grid = fit(qparams, x.shape)
    codes = jnp.round(to_scaled(widen(x), grid)) + grid.spread(x.shape).zero_point.astype(jnp.float32)
    return ((codes < grid.dtype.qmin) | (codes > grid.dtype.qmax)).sum(dtype=jnp.float32) / float(max(x.size, 1))


@compiled
def _run_with_only(
    params: Split, qmodel: dict[str, Any], call: Split, chosen: Any, *, blueprint: Blueprint
) -> tuple[list[Any], States]:
    body = blueprint.program(params, call).body
    numbers = {site.name: number for number, site in enumerate(body.sites())}

    def visit(site: Site, weight: Both, x: Array, layer: tuple[Array, ...], sums: Array) -> tuple[Array, Array]:
        (exact,) = bind(site.eqn, site.operands(weight, x))

        def quantized() -> tuple[Array, Array]:
            q, grid = weight.quantized, grids.activation_qparams(site, x, qmodel["activations"], layer)
            result = site.product(q, x if grid is None else quantize(x, grid))
            signal, noise = (jnp.where(jnp.isfinite(exact), v, 0) for v in (real(exact), real(exact) - real(result)))
            found = [
                jnp.square(signal).sum(),
                jnp.square(noise).sum(),
                _clipped_share(weight.floats, q.qparams) if isinstance(q, QTensor) else np.nan,
                0 if grid is None else _clipped_share(x, grid),
                1,
            ]
            return result, sums + jnp.array(found, jnp.float32)

        index = jnp.ravel_multi_index(layer, site.stack, mode="clip") if layer else 0
        return lax.cond((chosen[0] == numbers[site.name]) & (chosen[1] == index), quantized, lambda: (exact, sums))

    pairs = zip(blueprint.paths, params.arrays)
    inputs = [Both(x, qmodel["params"][path]) if path in blueprint.weights else x for path, x in pairs]
    sums = {site.name: jnp.zeros((*site.stack, 5), jnp.float32) for site in body.sites()}
    return run(body, inputs + call.arrays, visit, sums)

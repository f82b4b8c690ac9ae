"""The numbers of a report. One compiled model runs once per site, with that site alone quantized."""

import functools
import math
from collections.abc import Callable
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
from jaxq.model.evaluate import Scope, States, Tap, evaluate
from jaxq.model.graph import Graph, Node, Value
from jaxq.model.inference import weights_of
from jaxq.model.prepared import PreparedModel, in_float_of
from jaxq.model.progress import progress
from jaxq.model.recipe import describe
from jaxq.model.report import Report, Row
from jaxq.model.trees import Partitioned

_NO_SITE = -1


def measure(
    model: PreparedModel,
    params: Partitioned,
    qmodel: Any,
    call: Partitioned,
    quantized: list[Any],
    run: Callable[..., Any],
) -> Report:
    """`quantized` holds the outputs of the converted model. `run` is `run_with_one_site`, compiled for this model."""
    program = model.program(params, call)
    sites = program.sites
    layers = [(i, site, layer) for i, site in enumerate(sites) for layer in np.ndindex(site.stack)]

    def with_only(number: int, layer: tuple[int, ...]) -> tuple[Array, States]:
        index = np.ravel_multi_index(layer, sites[number].stack) if layer else 0
        outputs, sums = run(call, params, qmodel, np.array([number, index], np.int32))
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
                describe(site.stored.spec, "channel"),
                describe(site.activations, "tensor"),
                stored.nbytes * math.prod(site.weight.shape) // stored.size,
                float(weights_clipped) / reached,
                float(activations_clipped) / reached,
                float(decibels(signal, noise)) if visits else math.nan,
                output_sqnr(outputs) if visits else math.nan,
            )
        )
    sizes = (sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(tree)}.values()) for tree in (qmodel, params))
    in_float = in_float_of(program, program.quantized(weights_of(qmodel)).in_float, model.tied)
    return Report(tuple(rows), tuple(entry.skipped() for entry in in_float), output_sqnr(_joined(quantized)), *sizes)


@compiled
def _joined(outputs: list[Array]) -> Array:
    """A model's float outputs as one vector. Masks made of the lowest float would drown the rest."""
    floats = [widen(replicated(x)).ravel() for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]
    joined = jnp.concatenate([jnp.zeros(0, jnp.float32), *floats])
    return jnp.where(joined < -(2.0**127), -np.inf, joined)


def _clipped_share(x: Array, qparams: QParams) -> Array:
    grid = fit(qparams, x.shape)
    scaled = to_scaled(widen(x), grid)
    nearest = grid.element.nearest(scaled, grid.spread(x.shape).zero_point.astype(jnp.float32))
    return grid.element.clips(scaled, nearest).sum(dtype=jnp.float32) / float(max(x.size, 1))


def run_with_one_site(
    model: PreparedModel, call: Partitioned, params: Partitioned, qmodel: Any, chosen: Array
) -> tuple[list[Any], States]:
    """The float model, but for one site and layer. Both are traced, so that it is compiled once."""
    program, weights = model.program(params, call), weights_of(qmodel)
    both = program.quantized(weights, beside_float=True)
    products = [node for node in both.graph.walk() if node.op == "product" and node.regions]
    taps = {}
    for number, product in enumerate(products):
        site = product.attributes["site"]
        taps[product.outputs[0]] = Tap(site.name, site.layer, functools.partial(_swap_in, product, number, chosen))
    inputs = program.inputs(params.arrays, call)
    inputs |= both.inputs({program.parameters[path]: q for path, q in weights.items()}, qmodel["activations"])
    sums = {site.name: jnp.zeros((*site.stack, 5), jnp.float32) for site in program.sites}
    return evaluate(both.graph, inputs, taps, sums)


def _swap_in(product: Node, number: int, chosen: Array, exact: Array, sums: Array, scope: Scope) -> tuple[Array, Array]:
    """If this is the chosen site, its quantized result in place of the exact one, with its errors added to `sums`."""
    site, nodes = product.attributes["site"], product.regions[0].nodes

    def quantized() -> tuple[Array, Array]:
        wanted: list[Value] = [*nodes[-1].outputs, *nodes[-1].inputs]
        (result, *operands), _ = scope.run(Graph([], nodes, wanted), {}, {})
        weight_share, activation_share = (
            _clipped_share(scope[product.inputs[side]], q.qparams)
            if isinstance(q := operands[side], QTensor)
            else unknown
            for side, unknown in ((site.side, np.nan), (1 - site.side, 0))
        )
        signal, noise = (jnp.where(jnp.isfinite(exact), v, 0) for v in (real(exact), real(exact) - real(result)))
        found = [jnp.square(signal).sum(), jnp.square(noise).sum(), weight_share, activation_share, 1]
        return result, sums + jnp.array(found, jnp.float32)

    layer = tuple(scope[counter] for counter in site.layer)
    index = jnp.ravel_multi_index(layer, site.stack, mode="clip") if layer else 0
    return lax.cond((chosen[0] == number) & (chosen[1] == index), quantized, lambda: (exact, sums))

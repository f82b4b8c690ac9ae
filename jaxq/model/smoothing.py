"""Smoothing: dividing each input channel of a site by a factor, and multiplying its weights by the same.

SmoothQuant (Xiao et al., 2023) moves the activations' outliers into the weights. AWQ (Lin et al., 2024) gives finer
steps to the weights of large inputs. Here the factors of both are candidates, and each layer takes the best.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate import ranges
from jaxq.calibrate.choose import choose_qparams
from jaxq.core.granularity import Granularity
from jaxq.core.jit import compiled
from jaxq.core.rounding import widen
from jaxq.kernels.devices import replicated
from jaxq.model.evaluate import Scope, Tap
from jaxq.model.pipeline import Program
from jaxq.model.qstate import as_options
from jaxq.model.recipe import Spec
from jaxq.model.sites import InputLayout, Site
from jaxq.ops.quantize import fake_quantize

# Powers of an input's root mean square, of its largest value, and of its largest weight. The first is no smoothing.
_AWQ = [(alpha, 0, 0) for alpha in (0, 0.125, 0.25, 0.375, 0.5, 0.75)]
_SMOOTHQUANT = [(0, alpha, alpha - 1) for alpha in (0.35, 0.5, 0.65, 0.8, 0.95)]


class Moments(NamedTuple):
    """Of each input channel, over all tokens."""

    energy: Array
    largest: Array


class Candidates(NamedTuple):
    """Each starts with the stack's axes. Errors are in the product's result, with the inputs taken as independent."""

    log_scale: Array  # [candidates, inputs]
    weight_error: Array  # [candidates]
    gain: Array  # of each input: the energy of its weights
    largest: Array  # as in `Moments`


def no_moments(layout: InputLayout) -> Moments:
    return Moments(*(jnp.zeros((*layout.stack, layout.inputs), jnp.float32) for _ in Moments._fields))


def moment_taps(program: Program, _: None) -> list[tuple[Site, Tap]]:
    def update(site: Site, x: Array, so_far: Moments, scope: Scope) -> tuple[Array, Moments]:
        rows = site.input_rows(_counted(x))
        return x, Moments(
            so_far.energy + (rows * rows).sum(0), jnp.maximum(so_far.largest, abs(rows).max(0, initial=0))
        )

    return [
        (site, Tap(site.smoothing or site.name, site.layer, functools.partial(update, site))) for site in program.sites
    ]


def error_taps(program: Program, candidates: dict[str, Candidates]) -> list[tuple[Site, Tap]]:
    """They add up, for each candidate, the error from rounding the smoothed activation."""

    def update(site: Site, spec: Spec, x: Array, so_far: Array, scope: Scope) -> tuple[Array, Array]:
        layer, counted = tuple(scope[counter] for counter in site.layer), _counted(x)
        own = Candidates(*(leaf[layer] for leaf in candidates[str(site.smoothing)]))

        def error(scale: Array) -> Array:
            smoothed = counted * site.on_input(1 / scale)
            extremes = smoothed if spec.dynamic else jnp.broadcast_to(site.on_input(own.largest / scale), x.shape)
            noise = smoothed - _rounded(smoothed, extremes, spec, site.activation.of_activation(spec))
            return (site.input_rows(noise * noise).sum(0) * scale * scale * own.gain).sum()

        return x, so_far + lax.map(error, jnp.exp(own.log_scale))

    return [
        (site, Tap(site.smoothing, site.layer, functools.partial(update, site, site.activations)))
        for site in program.sites
        if site.smoothing and site.activations
    ]


@compiled
def candidates(floats: Array, moments: Moments, *, layout: InputLayout, spec: Spec, strength: float) -> Candidates:
    """`strength` is the recipe's `smooth`: SmoothQuant's alpha, or true to search."""
    powers = np.array(_AWQ + _SMOOTHQUANT if strength is True else [(0, strength, strength - 1)], np.float32)
    floats, moments = jax.tree.map(replicated, (floats, moments))

    def of_layer(moments: Moments, *layer: Array) -> Candidates:
        weight = _counted(layout.view.at(floats, layer))
        rows = layout.input_rows(weight)
        logs = [_centred_log(x) for x in (jnp.sqrt(moments.energy), moments.largest, abs(rows).max(0))]
        log_scale = jnp.matmul(powers, jnp.stack(logs), precision="highest") * moments.largest.any()

        def error(scale: Array) -> Array:
            smoothed = weight * layout.spread(scale)
            noise = smoothed - _rounded(smoothed, smoothed, spec, layout.roles.of_weight(spec))
            return (layout.input_rows(noise * noise).sum(0) / (scale * scale) * moments.energy).sum()

        return Candidates(log_scale, lax.map(error, jnp.exp(log_scale)), (rows * rows).sum(0), moments.largest)

    return _over_layers(of_layer, moments, len(layout.stack))


@compiled
def best(candidates: Candidates, activation_error: Array) -> Array:
    index = jnp.nan_to_num(candidates.weight_error + activation_error, nan=np.inf).argmin(-1)
    return jnp.take_along_axis(candidates.log_scale, index[..., None, None], -2).squeeze(-2)


def _over_layers(fn: Callable[..., Any], tree: Any, depth: int, *layer: Array) -> Any:
    """One layer at a time, so that no copy of a whole stack is made."""
    if not depth:
        return fn(tree, *layer)
    indices = jnp.arange(len(jax.tree.leaves(tree)[0]))
    return lax.map(lambda each: _over_layers(fn, each[0], depth - 1, *layer, each[1]), (tree, indices))


def _counted(x: Array) -> Array:
    x, kept = ranges.counted(replicated(x))
    return jnp.where(kept, x, 0)


def _centred_log(x: Array) -> Array:
    """A channel that is all but dead in the calibration data must not be blown up when it wakes."""
    alive = (x > 0) & jnp.isfinite(x)
    logs = jnp.log(jnp.where(alive, x, 1))
    logs -= logs.sum() / jnp.maximum(alive.sum(dtype=jnp.float32), 1)
    return jnp.where(alive, jnp.maximum(logs, -np.log(np.float32(30))), 0)


def _rounded(x: Array, extremes: Array, spec: Spec, granularity: Granularity) -> Array:
    """On a grid that clips nothing: searching for a range too would cost fifty times as much."""
    method = "minmax" if spec.method == "minmax" else "tight"
    symmetric = spec.symmetric if extremes is x else True
    grid = choose_qparams(extremes, spec.dtype, symmetric=symmetric, method=method, **as_options(granularity))
    return widen(fake_quantize(x, grid))

"""Smoothing: dividing each input channel of a site by a factor, and multiplying its weights by the same.

SmoothQuant (Xiao et al., 2023) moves the activations' outliers into the weights. AWQ (Lin et al., 2024) gives finer
steps to the weights of large inputs. Here the factors of both are candidates, and each layer takes the best.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.choose import choose_qparams
from jaxq.calibrate.spec import Spec
from jaxq.collect.statistic import Request, Statistic
from jaxq.core.devices import replicated
from jaxq.core.granularity import Granularity
from jaxq.core.jit import compiled
from jaxq.core.progress import progress
from jaxq.core.rounding import widen
from jaxq.graph.evaluate import Scope
from jaxq.methods.input_moments import InputMoments, Moments, counted_or_zero
from jaxq.methods.transform_method import Calibration, TransformMethod
from jaxq.ops.quantize import fake_quantize
from jaxq.planning.program import Program
from jaxq.planning.roles import InputLayout
from jaxq.planning.sites import Site
from jaxq.runtime.meshes import gathered_layer
from jaxq.runtime.qstate import Entry, as_options
from jaxq.runtime.reproducible_exp import exp

# Each candidate factor is a product of powers of an input's root mean square, of its largest value, and of its largest
# weight. These are the exponents. The first candidate does no smoothing.
_AWQ = [(alpha, 0, 0) for alpha in (0, 0.125, 0.25, 0.375, 0.5, 0.75)]
_SMOOTHQUANT = [(0, alpha, alpha - 1) for alpha in (0.35, 0.5, 0.65, 0.8, 0.95)]


class Smoothing(TransformMethod):
    """The smoothing transform. Its entry of `qstate` holds the `log_scale` of each input channel."""

    name = "smoothing"

    def vectors(self, entry: Mapping[str, Array]) -> tuple[Array, Array]:
        return exp(-entry["log_scale"]), exp(entry["log_scale"])

    def on_input(self, x: Array, vector: Array, axis: int | None) -> Array:
        return x * vector

    def on_weight(self, w: Array, vector: Array, axis: int | None) -> Array:
        return w * vector

    def fit(self, sites: list[Site], calibration: Calibration) -> dict[str, Entry]:
        weights, driver = calibration.weights, calibration.driver
        (moments,) = driver.collect(
            "Measuring the inputs", Request(InputMoments(frozenset(site.name for site in sites)))
        )
        candidates = {}
        for site in progress(sites, "Smoothing the weights"):
            options = {"layout": site.layout.unnamed(), "spec": site.stored.spec, "strength": self.setting(site)}
            found = _candidates(weights.read(site.view.path), moments[site.name], **options)
            candidates[site.name] = jax.block_until_ready(found)
        searched = frozenset(site.name for site in sites if self.setting(site) is True)
        (errors,) = driver.collect("Smoothing the activations", Request(_ActivationErrors(searched), candidates))
        return {name: {"log_scale": _best(each, errors.get(name, 0))} for name, each in candidates.items()}


class _Candidates(NamedTuple):
    """The candidate factors of one site. Each array starts with the stack's axes.

    Errors are those of the product's result, with the inputs taken as independent.
    """

    log_scale: Array  # [candidates, inputs]
    weight_error: Array  # [candidates]
    gain: Array  # For each input, the energy of its weights.
    largest: Array  # For each input, its largest magnitude.


@dataclasses.dataclass(frozen=True)
class _ActivationErrors(Statistic[Site]):
    """For each candidate, the error that comes from rounding the smoothed activation."""

    input_names: frozenset[str]

    def subjects(self, program: Program) -> Iterable[tuple[str, Site]]:
        return [(str(s.input_name), s) for s in program.sites if s.input_name in self.input_names and s.activations]

    def shapes(self, subject: Site) -> Any:
        return jax.ShapeDtypeStruct((len(_AWQ + _SMOOTHQUANT),), jnp.float32)

    def update(self, subject: Site, state: Array, x: Array, given: _Candidates, scope: Scope) -> Array:
        grid, on_input, counted = subject.grid, subject.activation.on_contracted, counted_or_zero(x)
        assert grid is not None

        def error(scale: Array) -> Array:
            smoothed = counted * on_input(1 / scale)
            extremes = smoothed if grid.spec.dynamic else jnp.broadcast_to(on_input(given.largest / scale), x.shape)
            noise = smoothed - _rounded(smoothed, extremes, grid.spec, grid.granularity)
            return (subject.input_rows(noise * noise).sum(0) * scale * scale * given.gain).sum()

        return state + lax.map(error, jnp.exp(given.log_scale))


@compiled
def _candidates(floats: Array, moments: Moments, *, layout: InputLayout, spec: Spec, strength: float) -> _Candidates:
    """Returns a site's candidates with the error of rounding the weight under each.

    `strength` is the recipe's `smooth`, which is SmoothQuant's alpha, or True to search.
    """
    powers = np.array(_AWQ + _SMOOTHQUANT if strength is True else [(0, strength, strength - 1)], np.float32)

    def of_layer(moments: Moments, *layer: Array) -> _Candidates:
        weight = counted_or_zero(gathered_layer(layout.view, floats, layer))
        rows = layout.input_rows(weight)
        logs = [_centred_log(x) for x in (jnp.sqrt(moments.energy), moments.largest, abs(rows).max(0))]
        log_scale = jnp.matmul(powers, jnp.stack(logs), precision="highest") * moments.largest.any()

        def error(scale: Array) -> Array:
            smoothed = weight * layout.spread(scale)
            noise = smoothed - _rounded(smoothed, smoothed, spec, layout.roles.of_weight(spec))
            return (layout.input_rows(noise * noise).sum(0) / (scale * scale) * moments.energy).sum()

        return _Candidates(log_scale, lax.map(error, jnp.exp(log_scale)), (rows * rows).sum(0), moments.largest)

    return _over_layers(of_layer, jax.tree.map(replicated, moments), len(layout.stack))


@compiled
def _best(candidates: _Candidates, activation_error: Array) -> Array:
    index = jnp.nan_to_num(candidates.weight_error + activation_error, nan=np.inf).argmin(-1)
    return jnp.take_along_axis(candidates.log_scale, index[..., None, None], -2).squeeze(-2)


def _over_layers(fn: Callable[..., Any], tree: Any, depth: int, *layer: Array) -> Any:
    """Maps `fn` over a stack one layer at a time, so that no copy of the whole stack is made."""
    if not depth:
        return fn(tree, *layer)
    indices = jnp.arange(len(jax.tree.leaves(tree)[0]))
    return lax.map(lambda each: _over_layers(fn, each[0], depth - 1, *layer, each[1]), (tree, indices))


def _centred_log(x: Array) -> Array:
    """Returns the logarithm of `x` minus its mean, with a lower limit.

    Without the limit, a channel that is nearly zero in the calibration data would be blown up on other data.
    """
    alive = (x > 0) & jnp.isfinite(x)
    logs = jnp.log(jnp.where(alive, x, 1))
    logs -= logs.sum() / jnp.maximum(alive.sum(dtype=jnp.float32), 1)
    return jnp.where(alive, jnp.maximum(logs, -np.log(np.float32(30))), 0)


def _rounded(x: Array, extremes: Array, spec: Spec, granularity: Granularity) -> Array:
    """Rounds `x` on a grid that clips nothing. Searching for a range as well would cost fifty times as much."""
    method = "minmax" if spec.method == "minmax" else "tight"
    symmetric = spec.symmetric if extremes is x else True
    grid = choose_qparams(extremes, spec.dtype, symmetric=symmetric, method=method, **as_options(granularity))
    return widen(fake_quantize(x, grid))

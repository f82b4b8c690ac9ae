"""Rounding a float parameter to the values that `convert` will give it, as it is or by GPTQ."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import reshard

from jaxq.calibrate import gptq
from jaxq.core.element import element_of
from jaxq.core.granularity import Shape
from jaxq.core.jit import compiled
from jaxq.core.qparams import fit
from jaxq.core.rounding import widen
from jaxq.kernels.devices import replicated
from jaxq.model.factors import Factors
from jaxq.model.meshes import mesh_of
from jaxq.model.moves import View
from jaxq.model.qstate import Entry, as_stored, weight_qparams
from jaxq.model.sites import Weight
from jaxq.ops.quantize import fake_quantize

_SWEEPS = 2
_SHRINKAGE = 0.03  # of each input's own energy. Refining fits the calibration data closely, and needs more damping


class WeightGrid(NamedTuple):
    entry: Entry
    factors: Factors  # the grid is that of the parameter times these


class Options(NamedTuple):
    weight: Weight
    smoothed: bool
    refined: bool
    keep_zeros: bool


@compiled
def nearest(floats: Array, grid: WeightGrid, *, weight: Weight) -> Array:
    folded = grid.factors.fold(floats)
    values = fake_quantize(as_stored(folded, weight), weight_qparams(grid.entry, weight)).reshape(floats.shape)
    if (sharding := jax.typeof(floats).sharding).mesh.explicit_axes:
        values = reshard(values, sharding)
    return _unfolded(values, grid.factors.whole(floats.shape), floats) if grid.factors.layouts else values


@functools.partial(jax.jit, donate_argnums=0, static_argnames=("view", "options"))
def solve(
    rounded: Array,
    floats: Array,
    grid: WeightGrid,
    layer: Array,
    hessian: Array,
    drift: Array | None,
    *,
    view: View,
    options: Options,
) -> Array:
    """`rounded`, with one layer's `view` of it solved for. The view and `drift` are [G, K, N]."""
    weight, sharding = options.weight, jax.typeof(rounded).sharding
    rounded, floats, grid = jax.tree.map(replicated, (rounded, floats, grid))
    spread = fit(weight_qparams(grid.entry, weight), weight.shape).spread(weight.shape)
    leaves = [jnp.broadcast_to(x, weight.shape).reshape(floats.shape) for x in (spread.step, spread.zero_point)]
    matrices = [view.at(x, tuple(layer)) for x in (floats, grid.factors.whole(floats.shape), *leaves)]
    with mesh_of(floats, hessian):
        solved = lax.map(functools.partial(_solved, options=options), (*matrices, hessian, drift))
        rounded = view.updated(rounded, tuple(layer), solved)
    return reshard(rounded, sharding) if sharding.mesh.explicit_axes else rounded


def with_layer(stack: Array, values: Array, view: View, layer: Shape) -> Array:
    return view.updated(jnp.asarray(stack), layer, values)


def _solved(problem: tuple[Any, ...], options: Options) -> Array:
    floats, factor, scale, zero_point, hessian, drift = problem
    element, bits = element_of(options.weight.spec.dtype), jnp.finfo(floats.dtype).nmant

    def shipped(target: Array, step: Array, zero: Array, factor: Array, kept: Array) -> Array:
        """A narrow float cannot hold every value of the grid, so `convert` may find another code in it."""
        value = element.nearest(jnp.nan_to_num(target / step), zero) * step
        if bits < 23:
            value = (
                element.nearest(jnp.nan_to_num(lax.reduce_precision(value / factor, 8, bits) * factor / step), zero)
                * step
            )
        return value * kept

    kept = (factor != 0) & (floats != 0 if options.keep_zeros else True)
    grid = scale, zero_point.astype(jnp.float32), factor, kept.astype(jnp.float32)
    target = (widen(floats) if drift is None else gptq.corrected(widen(floats), hessian, drift)) * factor
    if options.smoothed:
        hessian /= jnp.outer(factor[:, 0], factor[:, 0])
    if options.refined:
        hessian += np.float32(_SHRINKAGE) * jnp.diag(jnp.diagonal(hessian))
    values = gptq.gptq(target, hessian, shipped, grid)
    if options.refined:
        values = lax.fori_loop(
            0, _SWEEPS, lambda _, values: gptq.refine(target, values, hessian, shipped, grid), values
        )
    return _unfolded(values, factor, floats)


def _unfolded(values: Array, factor: Array, floats: Array) -> Array:
    """The weight that folds to `values`. Where its factor is zero any does, and it stays `floats`."""
    unfolded = (values / factor).astype(floats.dtype)
    return jnp.where(jnp.isfinite(unfolded), unfolded, floats)

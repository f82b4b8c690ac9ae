"""Grids in a form that an optimizer can train, and the tensors that they make.

An entry of `qstate` is a dict of float32 arrays: `log_scale` and, unless the grid is symmetric, either a learned
`zero_point` or a `one_sided` of plus or minus one. Only its sign is read, so weight decay cannot change it.
The name of the type that it was calibrated for is one more key, with the value None, which optimizers pass over.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.choose import choose_qparams
from jaxq.calibrate.observers import Observer, ObserverState, observed_range
from jaxq.calibrate.ranges import is_symmetric, range_grid
from jaxq.core.checks import MIN_SCALE
from jaxq.core.granularity import Granularity, Shape
from jaxq.core.grid import Grid
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, QParamsStatic, fit, unflatten_qparams
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QType
from jaxq.core.rounding import rounding_barrier
from jaxq.model.recipe import Spec
from jaxq.model.sites import Site
from jaxq.model.views import Groups, as_granularity
from jaxq.ops.packing import pack
from jaxq.ops.quantize import quantize

Entry = dict[str, Any]


class Weight(NamedTuple):
    """How one parameter is stored."""

    spec: Spec
    shape: Shape
    groups: Groups
    fan_in: int

    @property
    def counts(self) -> Shape:
        return as_granularity(self.groups).layout(self.shape)[0]


class Activation(NamedTuple):
    """The calibrated grid of one site. `counts` are its scales along the contracted axes."""

    spec: Spec
    stack: Shape
    counts: Shape


def activation_of(site: Site, spec: Spec) -> Activation:
    counts, _ = as_granularity(site.activation_groups(spec)).layout(site.activation.shape)
    return Activation(spec, site.stack, tuple(n for n in counts if n != 1))


@jax.custom_jvp
def exp(x: Array) -> Array:
    """The same bits however it is compiled: `jnp.exp` of a constant is not `jnp.exp` of an argument."""
    x = jnp.clip(x, -50, 50)
    octaves = jnp.round(x * np.float32(1 / math.log(2)))
    rest = (
        x - rounding_barrier(octaves * np.float32(0.693359375)) + rounding_barrier(octaves * np.float32(2.12194440e-4))
    )
    square = rounding_barrier(rest * rest)
    even, odd = 120 + rounding_barrier(12 * square), rounding_barrier(rest * (60 + square))  # Padé's approximant
    power = lax.bitcast_convert_type((octaves.astype(jnp.int32) + 127) << 23, jnp.float32)
    return rounding_barrier((even + odd) * power) / (even - odd)


exp.defjvp(lambda primals, tangents: (exp(*primals), exp(*primals) * tangents[0]))


def _entry(scale: Array, zero_point: Array, spec: Spec, typical: float) -> Entry:
    """Where there were only zeros, make room for values of a `typical` size: on the smallest scale none could grow."""
    blank, half = scale <= MIN_SCALE, 2 ** (spec.dtype.bits - 1)
    scale = jnp.where(blank, np.float32(typical / math.sqrt(half - 1)), scale)
    entry = {"log_scale": jnp.log(scale), str(spec.dtype): None}
    if not is_symmetric(spec.dtype, spec.symmetric):
        entry["zero_point"] = jnp.where(blank, _middle(spec.dtype), zero_point).astype(jnp.float32)
    return entry


def describe_entry(entry: Entry) -> tuple[str, Shape]:
    """The name of its type, and the shape of its scales."""
    return "".join(entry.keys() - {"log_scale", "zero_point", "one_sided"}), np.shape(entry["log_scale"])


def _middle(dtype: QType) -> int:
    return 0 if dtype.signed else 2 ** (dtype.bits - 1)


def _named(groups: Groups) -> dict[str, Any]:
    axes, blocks = as_granularity(groups)
    return {"axis": axes, "block_size": dict(blocks)}


def chosen(x: Array, spec: Spec, groups: Groups) -> QParams:
    """The grid that `spec` picks for these very values."""
    return choose_qparams(
        x, spec.dtype, symmetric=spec.symmetric, method=spec.method, percentile=spec.percentile, **_named(groups)
    )


@compiled
def weight_entry(floats: Array, *, weight: Weight) -> Entry:
    found = chosen(floats.reshape(weight.shape), weight.spec, weight.groups)
    scale, zero_point = (jnp.broadcast_to(leaf, weight.counts) for leaf in (found.scale, found.zero_point))
    return _entry(scale, zero_point, weight.spec, weight.fan_in**-0.5)


def observer_for(spec: Spec, groups: Groups = (), symmetric: bool | None = None) -> Observer:
    return Observer(spec.dtype, symmetric=symmetric, method=spec.method, percentile=spec.percentile, **_named(groups))


@compiled
def activation_entry(state: ObserverState, *, spec: Spec) -> Entry:
    def grid(symmetric: bool | None) -> Grid:
        return range_grid(*observed_range(observer_for(spec, (), symmetric), state), spec.dtype, symmetric)

    found = grid(spec.symmetric)
    if spec.symmetric is not None or not spec.dtype.signed:
        return _entry(found.scale, found.zero_point, spec, 1)
    one_sided = (state.low == 0) & (found.scale > MIN_SCALE)
    entry = _entry(jnp.where(one_sided, grid(False).scale, found.scale), found.zero_point, spec, 1)
    return entry | {"one_sided": jnp.where(one_sided, np.float32(1), np.float32(-1))}


def _qparams(scale: Array, zero_point: Array, dtype: QType, named: Granularity) -> QParams:
    return unflatten_qparams(QParamsStatic(dtype, named), (scale, zero_point))


def _leaves(entry: Entry, dtype: QType) -> tuple[Array, Array]:
    scale = exp(jnp.asarray(entry["log_scale"], jnp.float32))
    if "one_sided" in entry:
        return scale, jnp.where(entry["one_sided"] > 0, np.int32(dtype.qmin), np.int32(0))
    return scale, entry.get("zero_point", jnp.int32(_middle(dtype)))


def weight_qparams(entry: Entry, weight: Weight) -> QParams:
    return _qparams(*_leaves(entry, weight.spec.dtype), weight.spec.dtype, as_granularity(weight.groups))


@compiled
def converted_weight(floats: Array, entry: Entry, *, weight: Weight) -> QTensor:
    return pack(quantize(floats.reshape(weight.shape), weight_qparams(entry, weight)))


@compiled
def converted_activation(entry: Entry, *, dtype: QType) -> QParams:
    """Scales and zero points of the entry's shape, in range and rounded."""
    scale, zero_point = _leaves(entry, dtype)
    named = Granularity(tuple(range(scale.ndim)))
    grid = fit(_qparams(scale, jnp.broadcast_to(zero_point, scale.shape), dtype, named), scale.shape)
    return _qparams(grid.scale, grid.zero_point, dtype, named)


def activation_qparams(site: Site, x: Array, grids: dict[str, QParams], layer: tuple[Array, ...]) -> QParams | None:
    """The grid for a site's activation in this call, or None if it stays in float."""
    if (spec := site.activations) is None:
        return None
    groups = site.activation_groups(spec)
    if spec.dynamic:
        return chosen(x, spec, groups)
    named, stored = as_granularity(groups), grids[site.name]
    scale, zero_point = (
        jnp.asarray(leaf)[layer].reshape(named.layout(x.shape)[0]) for leaf in (stored.scale, stored.zero_point)
    )
    return _qparams(scale, zero_point, spec.dtype, named)

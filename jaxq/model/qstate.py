"""`qstate`: scales and zero points in a form that an optimizer can train, and the tensors that they make.

An entry of `qstate` is a dict of float32 arrays: `log_scale` and, unless the grid is symmetric, either a learned
`zero_point` or a `one_sided` of plus or minus one. Only its sign is read, so weight decay cannot change it.
The name of the type that it was calibrated for is one more key, with the value None, which optimizers pass over.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate.choose import choose_qparams
from jaxq.calibrate.observers import Observer, ObserverState, observed_range
from jaxq.calibrate.ranges import is_symmetric, range_grid
from jaxq.core.checks import MIN_SCALE
from jaxq.core.element import element_of
from jaxq.core.granularity import Granularity, Shape
from jaxq.core.grid import Grid
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, QParamsStatic, fit, unflatten_qparams
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QType
from jaxq.model.recipe import Spec
from jaxq.model.reproducible_exp import exp
from jaxq.model.sites import Site, Weight
from jaxq.ops.packing import pack
from jaxq.ops.quantize import quantize

Entry = dict[str, Any]
_PER_TENSOR = Granularity()


def _entry(scale: Array, zero_point: Array, spec: Spec, typical: float) -> Entry:
    """Where there were only zeros, make room for values of a `typical` size: on the smallest scale none could grow."""
    blank, half = scale <= MIN_SCALE, 2 ** (spec.dtype.bits - 1)
    scale = jnp.where(blank, np.float32(typical / math.sqrt(half - 1)), scale)
    entry = {"log_scale": jnp.log(scale), str(spec.dtype): None}
    if not is_symmetric(spec.dtype, spec.symmetric):
        entry["zero_point"] = jnp.where(blank, element_of(spec.dtype).middle, zero_point).astype(jnp.float32)
    return entry


def describe_entry(entry: Entry) -> tuple[str, Shape]:
    """The name of its type, and the shape of its scales."""
    return "".join(entry.keys() - {"log_scale", "zero_point", "one_sided"}), np.shape(entry["log_scale"])


def is_affine(entry: Entry) -> bool:
    """Whether it can give a zero point other than the middle code."""
    return "zero_point" in entry or "one_sided" in entry


def _as_options(granularity: Granularity) -> dict[str, Any]:
    return {"axis": granularity.axes, "block_size": dict(granularity.blocks)}


def chosen(x: Array, spec: Spec, granularity: Granularity) -> QParams:
    """The grid that `spec` picks for these very values."""
    return choose_qparams(
        x,
        spec.dtype,
        symmetric=spec.symmetric,
        method=spec.method,
        percentile=spec.percentile,
        **_as_options(granularity),
    )


@compiled
def weight_entry(floats: Array, *, weight: Weight) -> Entry:
    found = chosen(floats.reshape(weight.shape), weight.spec, weight.granularity)
    scale, zero_point = (jnp.broadcast_to(leaf, weight.counts) for leaf in (found.scale, found.zero_point))
    return _entry(scale, zero_point, weight.spec, weight.fan_in**-0.5)


def observer_for(spec: Spec, granularity: Granularity = _PER_TENSOR, symmetric: bool | None = None) -> Observer:
    return Observer(
        spec.dtype, symmetric=symmetric, method=spec.method, percentile=spec.percentile, **_as_options(granularity)
    )


@compiled
def activation_entry(state: ObserverState, *, spec: Spec) -> Entry:
    def grid(symmetric: bool | None) -> Grid:
        return range_grid(*observed_range(observer_for(spec, symmetric=symmetric), state), spec.dtype, symmetric)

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
    return scale, entry.get("zero_point", jnp.int32(element_of(dtype).middle))


def weight_qparams(entry: Entry, weight: Weight) -> QParams:
    return _qparams(*_leaves(entry, weight.spec.dtype), weight.spec.dtype, weight.granularity)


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


def activation_qparams(site: Site, x: Array, stored: QParams | None, layer: tuple[Array, ...]) -> QParams:
    """The grid for a site's activation in this call: its layer's part of `stored` or, if dynamic, that of `x`."""
    assert site.activations is not None
    granularity = site.activation.of_activation(site.activations)
    if stored is None:
        return chosen(x, site.activations, granularity)
    counts, _ = granularity.layout(site.input.shape)
    scale, zero_point = (jnp.asarray(leaf)[layer].reshape(counts) for leaf in (stored.scale, stored.zero_point))
    return _qparams(scale, zero_point, site.activations.dtype, granularity)

"""`qstate`: scales and zero points in a form that an optimizer can train, and the tensors that they make.

An entry of `qstate` is a dict of float32 arrays: `log_scale` and, unless the grid is symmetric, either a learned
`zero_point` or a `one_sided` of plus or minus one. Only its sign is read, so weight decay cannot change it.
A full-integer model's activations have both: the zero point of a value that was never negative stays the lowest code.
The name of the type that it was calibrated for is one more key, with the value None, which optimizers pass over.
A recipe that smooths adds a group, "smoothing", whose entries hold only the `log_scale` of each input channel.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.choose import choose, choose_qparams
from jaxq.calibrate.observers import Observer, ObserverState, observed_range
from jaxq.calibrate.ranges import is_symmetric, range_grid
from jaxq.core.checks import MIN_SCALE
from jaxq.core.element import element_of
from jaxq.core.grad_carrier import straight_through
from jaxq.core.granularity import Granularity, Shape
from jaxq.core.grid import Grid
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, QParamsStatic, fit, unflatten_qparams
from jaxq.core.qtensor import QTensor, assemble, codes_of, grad_carrier_of
from jaxq.core.qtype import QType
from jaxq.core.rounding import divide, rounding_barrier
from jaxq.core.scales import ScaleDtype
from jaxq.core.two_level import IntegerMultipliers, byte_multipliers
from jaxq.model.factors import Factors
from jaxq.model.meshes import in_whole_blocks
from jaxq.model.recipe import Spec
from jaxq.model.reproducible_exp import exp
from jaxq.model.sites import Site, Weight
from jaxq.ops.packing import pack
from jaxq.ops.quantize import quantize

Entry = dict[str, Any]
_PER_TENSOR = Granularity()


def _entry(scale: Array, zero_point: Array, spec: Spec, typical: float, affine: bool = False) -> Entry:
    """Where there were only zeros, make room for values of a `typical` size: on the smallest scale none could grow."""
    blank, top = scale <= MIN_SCALE, 2 ** (spec.dtype.bits - 1) - 1
    top = top if spec.dtype.is_integer else element_of(spec.dtype).largest
    scale = jnp.where(blank, np.float32(typical / math.sqrt(top)), scale)
    entry: Entry = {"log_scale": jnp.log(scale), str(spec.dtype): None}
    if affine or not is_symmetric(spec.dtype, spec.symmetric):
        # A rounded zero point can leave the range's end half a step past the last code. If the rounding of the
        # logarithm then shrank the scale, that value would count as clipped and get no gradient.
        entry["log_scale"] += 2.0**-22 * abs(entry["log_scale"])
        entry["zero_point"] = jnp.where(blank, element_of(spec.dtype).middle, zero_point).astype(jnp.float32)
    return entry


def describe_entry(entry: Entry) -> tuple[str, Shape]:
    """The name of its type, and the shape of its scales."""
    return "".join(entry.keys() - {"log_scale", "zero_point", "one_sided"}), np.shape(entry["log_scale"])


def is_affine(entry: Entry) -> bool:
    """Whether it can give a zero point other than the middle code."""
    return "zero_point" in entry or "one_sided" in entry


def as_options(granularity: Granularity) -> dict[str, Any]:
    return {"axis": granularity.axes, "block_size": dict(granularity.blocks)}


def chosen(x: Array, spec: Spec, granularity: Granularity) -> QParams:
    """The grid that `spec` picks for these very values."""
    return choose_qparams(
        in_whole_blocks(x, granularity),
        spec.dtype,
        symmetric=spec.symmetric,
        method=spec.method,
        percentile=spec.percentile,
        scale_dtype=spec.scale_dtype,
        **as_options(granularity),
    )


def as_stored(floats: Array, weight: Weight) -> Array:
    """A parameter with the shape of its codes, and a sharding that they can have."""
    return in_whole_blocks(floats.reshape(weight.shape), weight.granularity, 8 // min(weight.spec.dtype.bits, 8))


@compiled
def weight_entry(floats: Array, importance: Factors | None = None, *, weight: Weight) -> Entry:
    """`importance` has the energy of the input that each value meets, for `method="weighted"`."""
    spec, values = weight.spec, as_stored(floats, weight)
    if spec.method == "weighted":
        energy = None if importance is None else importance.whole(floats.shape).reshape(weight.shape)
        options = Observer(spec.dtype, symmetric=spec.symmetric, method="mse", **as_options(weight.granularity))
        found = choose(values, energy, options=options, scale_dtype=spec.scale_dtype)
    else:
        found = chosen(values, spec, weight.granularity)
    # The leaves, where a scale that its type cannot hold still shows.
    leaves = (found.scale, found.zero_point) if byte_multipliers(spec.scale_dtype) else found._leaves
    scale, zero_point = (jnp.broadcast_to(leaf, weight.counts) for leaf in leaves)
    return _entry(scale, zero_point, weight.spec, weight.fan_in**-0.5)


def observer_for(spec: Spec, granularity: Granularity = _PER_TENSOR, symmetric: bool | None = None) -> Observer:
    return Observer(
        spec.dtype, symmetric=symmetric, method=spec.method, percentile=spec.percentile, **as_options(granularity)
    )


@compiled
def activation_entry(state: ObserverState, *, spec: Spec, shared: bool = False) -> Entry:
    def grid(symmetric: bool | None) -> Grid:
        return range_grid(*observed_range(observer_for(spec, symmetric=symmetric), state), spec.dtype, symmetric)

    affine = shared and not spec.symmetric
    found = grid(False if affine else spec.symmetric)
    if not affine and (spec.symmetric is not None or not spec.dtype.signed):
        return _entry(found.scale, found.zero_point, spec, 1)
    one_sided = (state.low == 0) & (found.scale > MIN_SCALE)
    entry = _entry(jnp.where(one_sided, grid(False).scale, found.scale), found.zero_point, spec, 1, affine)
    return entry | {"one_sided": jnp.where(one_sided, np.float32(1), np.float32(-1))}


def _qparams(
    scale: Array, zero_point: Array, dtype: QType, named: Granularity, scale_dtype: ScaleDtype = None
) -> QParams:
    return unflatten_qparams(QParamsStatic(dtype, named, scale_dtype=scale_dtype), (scale, zero_point))


def _leaves(entry: Entry, dtype: QType) -> tuple[Array, Array]:
    scale = exp(jnp.asarray(entry["log_scale"], jnp.float32))
    zero_point = entry.get("zero_point", jnp.int32(element_of(dtype).middle))
    return scale, jnp.where(entry["one_sided"] > 0, dtype.qmin, zero_point) if "one_sided" in entry else zero_point


def _two_levels(scale: Array, entry: Entry, weight: Weight) -> Grid:
    """The blockwise expansion that comes nearest to these scales per block."""
    assert weight.channels is not None and weight.spec.multiplier_bits is not None
    levels, (counts, _) = IntegerMultipliers(weight.spec.multiplier_bits), weight.channels.layout(weight.shape)
    largest = scale.max([axis for axis, count in enumerate(counts) if count == 1], keepdims=True)
    channel = lax.stop_gradient(jnp.maximum(levels.channel_scale(largest), entry.get("least_scale", 0)))
    multiplier, (_, blocks) = levels.multiplier(scale, channel), weight.granularity.layout(weight.shape)
    return Grid(channel, jnp.zeros((1,) * scale.ndim, jnp.int32), weight.spec.dtype, blocks, multiplier, levels.bits)


def weight_qparams(entry: Entry, weight: Weight) -> QParams:
    """The grid as it is stored. Folding may add a `least_scale` to the entry, below which a bias would not fit."""
    scale, zero_point = _leaves(entry, weight.spec.dtype)
    if weight.channels is not None:  # each block learns its scale, and is given the nearest that can be held
        scale = straight_through(rounding_barrier(_two_levels(scale, entry, weight).step), scale)
    elif "least_scale" in entry:
        scale = jnp.maximum(scale, entry["least_scale"])
    return _qparams(scale, zero_point, weight.spec.dtype, weight.granularity, weight.spec.scale_dtype)


@compiled
def converted_weight(floats: Array, entry: Entry, *, weight: Weight) -> QTensor:
    q = quantize(as_stored(floats, weight), weight_qparams(entry, weight))
    if weight.channels is not None:
        q = assemble(codes_of(q), _two_levels(_leaves(entry, q.dtype)[0], entry, weight), grad_carrier_of(q))
    return pack(q)


@compiled
def converted_activation(entry: Entry, *, dtype: QType, of_softmax: bool = False) -> QParams:
    """Scales and zero points of the entry's shape, in range and rounded."""
    scale, zero_point = _leaves(entry, dtype)
    if of_softmax:  # ONNX Runtime's kernel rounds the number of codes in 1 down, so let it be just over a whole number
        whole = jnp.maximum(jnp.floor(divide(jnp.ones_like(scale), scale)), 1)
        scale = straight_through(rounding_barrier(divide(jnp.full_like(scale, 1 - 2**-22), whole)), scale)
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

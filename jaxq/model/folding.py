"""Folding, in numbers: a batch norm becomes a factor on the weight before it, and a bias on the scale of the sums."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.checks import MIN_SCALE
from jaxq.core.granularity import Shape, grouped
from jaxq.core.grid import Grid
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.qtype import qint32
from jaxq.core.rounding import divide, rounding_barrier, widen
from jaxq.core.scales import clamp_scale
from jaxq.core.ste import from_real
from jaxq.model import lowering
from jaxq.model.factors import Factors, on_parameter
from jaxq.model.graph import Value
from jaxq.model.integer_ops import Fold, FoldLayout, bias_key, smoothing_key
from jaxq.model.pipeline import Program
from jaxq.model.prepared import PreparedModel
from jaxq.model.qstate import Entry
from jaxq.model.reproducible_exp import exp
from jaxq.model.sites import Weight
from jaxq.model.trees import Partitioned

Vectors: TypeAlias = dict[str, tuple[Array, Array]]  # by site, its factor and its bias, each [*stack, channels]

_LARGEST_BIAS = 2.0**30  # in codes. The other half of int32 is left for the sum that a runtime adds it to


def vectors_of_example(model: PreparedModel, params: Partitioned) -> Vectors:
    return vectors(model.program(params, model.example), params)


def vectors(program: Program, params: Partitioned) -> Vectors:
    """Batch statistics are frozen: they get no gradient."""
    folds = {op.name: (op.fold, op.site.layer) for op in program.flow.ops if op.fold and op.site}
    read = {value for fold, _ in folds.values() for value in fold.operands.inputs}
    arrays = {
        value: lax.optimization_barrier(lax.stop_gradient(x) if path in program.state else x)
        for (path, value), x in zip(program.parameters.items(), params.arrays)
        if value in read
    }

    def of_layers(fold: Fold, counters: tuple[Value, ...], known: dict[Value, Any]) -> tuple[Array, Array]:
        if not counters:
            return factor_and_bias(fold, _operands(fold, known))
        layers = jnp.arange(fold.layout.stack[-len(counters)], dtype=jnp.int32)
        return jax.vmap(lambda i: of_layers(fold, counters[1:], known | {counters[0]: i}))(layers)

    return {name: of_layers(fold, counters, arrays) for name, (fold, counters) in folds.items()}


def _operands(fold: Fold, known: Mapping[Value, Any]) -> list[Any]:
    """Each op is rounded by itself, so that `apply` and `convert` get the same bits however XLA fuses them."""
    values = dict(known)

    def read(value: Value) -> Any:
        return values[value] if value.constant is None else value.constant

    for node in fold.operands.nodes:
        inputs = list(map(read, node.inputs))
        if node.name == "rsqrt":  # which a CPU only approximates
            results = [divide(jnp.ones_like(inputs[0]), rounding_barrier(jnp.sqrt(widen(inputs[0]))))]
        else:
            with node.in_context():
                results = lowering.OPS[node.op](node, *inputs)
        for value, x in zip(node.outputs, results):
            values[value] = rounding_barrier(widen(x)).astype(value.dtype) if value.is_float else x
    return list(map(read, fold.operands.outputs))


def factor_and_bias(fold: Fold, operands: list[Any]) -> tuple[Array, Array]:
    """What the fold's steps make of `x` is `factor * x + bias`."""
    channels = math.prod(fold.layout.shape[axis] for axis in fold.layout.channels)
    factor, bias = jnp.ones(channels, jnp.float32), jnp.zeros(channels, jnp.float32)
    for step, operand in zip(fold.steps, operands):
        c = lax.broadcast_in_dim(widen(operand), step.shape, step.dims)
        c = jnp.moveaxis(c, step.channels, range(len(step.channels))).ravel()
        if step.op in ("mul", "div"):
            c = c if step.op == "mul" else rounding_barrier(1 / c)
            factor, bias = rounding_barrier(factor * c), rounding_barrier(bias * c)
        elif step.op == "rsub":
            factor, bias = -factor, c - bias
        else:
            bias = rounding_barrier(bias + c if step.op == "add" else bias - c)
    return factor, bias


@dataclasses.dataclass
class Folder:
    """The folded and smoothed weights, and the biases, for one `params`. In a model with neither it changes nothing."""

    model: PreparedModel
    vectors: Vectors
    qstate: Mapping[str, Any]  # only its smoothing is read

    @functools.cached_property
    def _smoothing(self) -> dict[str, tuple[Array, Array]]:
        return {name: _both_ways(self.qstate["smoothing"][name]["log_scale"]) for name in self.model.smoothing}

    @property
    def multipliers(self) -> dict[str, Array]:
        """What the smoothed sites' inputs are multiplied by."""
        return {name: multiplier for name, (_, multiplier) in self._smoothing.items()}

    def _sites(self, path: str) -> dict[str, FoldLayout]:
        return {name: layout for name, layout in self.model.folds.items() if layout.view.path == path}

    def factors(self, path: str) -> Factors:
        folded = [(layout, self.vectors[name][0]) for name, layout in self._sites(path).items() if layout.scales]
        smoothed = [(self.model.inputs[name], factor) for name, (factor, _) in self._smoothing.items()]
        return Factors.of([*folded, *(pair for pair in smoothed if pair[0].view.path == path)])

    def fold(self, path: str, floats: Array) -> Array:
        return self.factors(path).fold(floats)

    def entry(self, path: str, entry: Entry, activations: Mapping[str, QParams]) -> Entry:
        """A weight's entry of `qstate`, with the least scale on which its sites' biases fit in int32."""
        sites = {name: layout for name, layout in self._sites(path).items() if layout.input_grid}
        if not sites:
            return entry
        needs = [(self.vectors[name][1], activations[str(layout.input_grid)].scale) for name, layout in sites.items()]
        layouts, shape = tuple(layout.unnamed() for layout in sites.values()), self.model.avals[path].shape
        return {
            **entry,
            "least_scale": _least_scale(needs, layouts=layouts, shape=shape, weight=self.model.weights[path]),
        }

    def stored_vectors(self, weights: Mapping[str, Any], activations: Mapping[str, QParams]) -> dict[str, Any]:
        """The biases and multipliers, by their keys in `qmodel`."""
        found: dict[str, Any] = {smoothing_key(name): x for name, x in self.multipliers.items()}
        for name, layout in self.model.folds.items():
            bias, path = self.vectors[name][1], layout.view.path
            if layout.input_grid:
                scale, shape = activations[layout.input_grid].scale, self.model.avals[path].shape
                found[bias_key(name)] = _integer_bias(bias, scale, weights[path], layout=layout.unnamed(), shape=shape)
            elif layout.shifts:
                found[bias_key(name)] = bias
        return found


@compiled
def _both_ways(log_scale: Array) -> tuple[Array, Array]:
    log_scale = jnp.asarray(log_scale, jnp.float32)
    return exp(log_scale), exp(-log_scale)


def _per_layer(scale: Array, layout: FoldLayout) -> Array:
    """An input's scales, which may be those of the outer scans alone, against `[*stack, channels]`."""
    return jnp.expand_dims(scale, range(scale.ndim, len(layout.stack) + 1))


@compiled
def _least_scale(
    needs: list[tuple[Array, Array]], *, layouts: tuple[FoldLayout, ...], shape: Shape, weight: Weight
) -> Array:
    def of_site(bias: Array, input_scale: Array, layout: FoldLayout) -> Array:
        of_sums = jnp.maximum(abs(bias) * np.float32(1 / _LARGEST_BIAS), np.float32(2 * MIN_SCALE))
        return on_parameter(divide(of_sums, _per_layer(input_scale, layout)), layout, shape)

    least = functools.reduce(jnp.maximum, (of_site(*lax.stop_gradient(pair), x) for pair, x in zip(needs, layouts)))
    counts, blocks = (weight.channels or weight.granularity).layout(weight.shape)
    least, shared = grouped(least.reshape(weight.shape), counts, blocks)
    return least.max(shared).reshape(counts)


@compiled
def _integer_bias(bias: Array, input_scale: Array, weight: QTensor, *, layout: FoldLayout, shape: Shape) -> QTensor:
    scale = jnp.broadcast_to(grid_of(weight).spread(weight.shape).wide_scale, weight.shape).reshape(shape)
    places = [len(layout.stack) + axis for axis in layout.channels]
    scale = jnp.moveaxis(layout.view.apply(scale), places, range(len(layout.stack), len(layout.stack) + len(places)))
    scale = scale[..., *(0,) * (len(layout.shape) - len(places))].reshape(bias.shape)
    scale = lax.stop_gradient(clamp_scale(scale * _per_layer(input_scale, layout)))
    return from_real(bias, Grid(scale, jnp.zeros((1,) * bias.ndim, jnp.int32), qint32))

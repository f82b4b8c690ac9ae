"""The arithmetic of folding: a batch norm becomes a factor on the weight before it, and a bias on the sums' scale."""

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
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.qtype import qint32
from jaxq.core.rounding import divide, rounding_barrier, widen
from jaxq.core.scales import clamp_scale
from jaxq.core.ste import from_real
from jaxq.graph.nodes import Value
from jaxq.graph.trees import Partitioned
from jaxq.planning.integer.ops import Fold, FoldLayout
from jaxq.planning.program import Program
from jaxq.planning.roles import Weight
from jaxq.runtime.weight_maps import on_parameter

# This maps a site's name to its factor and its bias. Each has the shape `[*stack, channels]`.
FoldVectors: TypeAlias = dict[str, tuple[Array, Array]]

# This is the largest code of a bias. The other half of int32 is left for the sum that a runtime adds it to.
_LARGEST_BIAS = 2.0**30


def fold_vectors(program: Program, params: Partitioned) -> FoldVectors:
    """Computes each site's factor and bias. Batch statistics are frozen, so they get no gradient."""
    folds = {op.name: (op.fold, op.site.layers.counters) for op in program.flow.ops if op.fold and op.site}
    read = {value for fold, _ in folds.values() for value in fold.operands.inputs}
    arrays = {
        value: lax.optimization_barrier(lax.stop_gradient(x) if path in program.context.state else x)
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
    """Computes the operands of a fold's steps.

    Each op is rounded by itself, so that `apply` and `convert` get the same bits however XLA fuses them.
    """
    values = dict(known)

    def read(value: Value) -> Any:
        return values[value] if value.constant is None else value.constant

    for node in fold.operands.nodes:
        inputs = list(map(read, node.inputs))
        if node.name == "rsqrt":  # A CPU only approximates this op.
            results = [divide(jnp.ones_like(inputs[0]), rounding_barrier(jnp.sqrt(widen(inputs[0]))))]
        else:
            with node.in_context():
                results = node.compute(*inputs)
        for value, x in zip(node.outputs, results):
            values[value] = rounding_barrier(widen(x)).astype(value.dtype) if value.is_float else x
    return list(map(read, fold.operands.outputs))


def factor_and_bias(fold: Fold, operands: list[Any]) -> tuple[Array, Array]:
    """Reduces the fold's steps to the two vectors of `factor * x + bias`."""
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


def _per_layer(scale: Array, layout: FoldLayout) -> Array:
    """Adds axes to an input's scales, which may cover only outer scans, to broadcast against `[*stack, channels]`."""
    return jnp.expand_dims(scale, range(scale.ndim, len(layout.stack) + 1))


@compiled
def scale_for_biases(
    needs: list[tuple[Array, Array]], *, layouts: tuple[FoldLayout, ...], shape: Shape, weight: Weight
) -> Array:
    """Returns the weight's least scales on which its sites' biases fit in int32.

    `needs` has each site's bias and the scale of its input.
    """

    def of_site(bias: Array, input_scale: Array, layout: FoldLayout) -> Array:
        of_sums = jnp.maximum(abs(bias) * np.float32(1 / _LARGEST_BIAS), np.float32(2 * MIN_SCALE))
        return on_parameter(divide(of_sums, _per_layer(input_scale, layout)), layout, shape)

    least = functools.reduce(jnp.maximum, (of_site(*lax.stop_gradient(pair), x) for pair, x in zip(needs, layouts)))
    counts, blocks = (weight.channels or weight.granularity).layout(weight.shape)
    least, shared = grouped(least.reshape(weight.shape), counts, blocks)
    return least.max(shared).reshape(counts)


@compiled
def integer_bias(bias: Array, input_scale: Array, weight: QTensor, *, layout: FoldLayout, shape: Shape) -> QTensor:
    scale = jnp.broadcast_to(grid_of(weight).spread(weight.shape).wide_scale, weight.shape).reshape(shape)
    places = [len(layout.stack) + axis for axis in layout.channels]
    scale = jnp.moveaxis(layout.view.apply(scale), places, range(len(layout.stack), len(layout.stack) + len(places)))
    scale = scale[..., *(0,) * (len(layout.shape) - len(places))].reshape(bias.shape)
    scale = lax.stop_gradient(clamp_scale(scale * _per_layer(input_scale, layout)))
    return from_real(bias, Grid(scale, jnp.zeros((1,) * bias.ndim, jnp.int32), qint32))

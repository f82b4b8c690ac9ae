"""The numbers of a report. One compiled model runs once per site, with that site alone quantized."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate.noise import decibels, sqnr
from jaxq.core.description import describe_grid
from jaxq.core.devices import replicated
from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.jit import compiled
from jaxq.core.progress import progress
from jaxq.core.qtensor import QTensor
from jaxq.core.rounding import widen
from jaxq.graph.trees import Partitioned
from jaxq.methods.report.one_site import NO_SITE, Choice, measured, run_with_one_site
from jaxq.methods.report.table import Report, Row
from jaxq.planning.activation_grids import row_name
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.recipe import describe
from jaxq.runtime import inference
from jaxq.runtime.conversion import convert
from jaxq.runtime.folding import Folding
from jaxq.runtime.insert_conversions import insert_conversions
from jaxq.runtime.parts import as_qmodel

Metric: TypeAlias = Callable[[Any, Any], Any]  # This scores a result, given the float model's result first.


def make_report(
    model: PreparedModel, params: Partitioned, qstate: Any, call: Partitioned, metric: Metric | None
) -> Report:
    folding, program = Folding.of(model, params, qstate), model.trace(params, call)
    parts = convert(params, qstate, folding)
    qmodel, run = as_qmodel(model, parts), functools.partial(model.bound(run_with_one_site), call, params, parts)
    with carriers_are_leaves(True):
        quantized = model.bound(_quantized_outputs)(call, params, qstate)
    layers = [
        (i, each, layer) for i, each in enumerate(measured(program, model.tables)) for layer in each.layers.indices()
    ]
    exact, _ = run(folding.transforms, Choice(np.int32(NO_SITE), np.int32(0)))
    count = len(program.graph.outputs)
    exact, reference = exact[:count], _flat_outputs(exact[len(exact) - count :])

    def output_sqnr(outputs: list[Array]) -> float:
        if not reference.size:
            return math.nan
        ratio = float(sqnr(reference, _flat_outputs(outputs)))
        return -math.inf if math.isnan(ratio) else ratio  # A number that became NaN is the worst harm.

    def score(outputs: list[Array]) -> float | None:
        if metric is None:
            return None
        if np.size(found := metric(program.result.fill(exact), program.result.fill(outputs))) != 1:
            raise ValueError(f"metric must return one number, got shape {np.shape(found)}. Take its mean.")
        return float(np.asarray(found).item())

    rows, scores, float_score = [], {}, score(exact)
    for number, (name, (_, stack, _), site, activations), layer in progress(layers, "Measuring each site"):
        index = np.ravel_multi_index(layer, stack) if layer else 0
        outputs, sums = run(folding.transforms, Choice(np.int32(number), np.int32(index)))
        outputs = outputs[:count]
        signal, noise, weights_clipped, activations_clipped, visits = np.asarray(sums[name])[layer]
        path, reached = site.view.path if site else name if name in model.tables else None, float(visits) or math.nan
        size = 0 if path is None else (stored := parts.params[path]).nbytes
        rows.append(
            Row(
                row_name(name, layer),
                "" if path is None else _describe_weight(model, path, stored),
                activations,
                size * math.prod(site.weight.shape) // stored.size if site else size,
                float(weights_clipped) / reached,
                float(activations_clipped) / reached,
                float(decibels(signal, noise)) if visits else math.nan,
                output_sqnr(outputs) if visits else math.nan,
            )
        )
        if (found := score(outputs)) is not None:
            scores[rows[-1].site] = found
    in_float = model.in_float_of(program) + insert_conversions(program, parts.params).in_float
    skipped = tuple(entry.skipped() for entry in in_float)
    sizes = size_of(qmodel), size_of(params)
    return Report(tuple(rows), skipped, output_sqnr(quantized), *sizes, score(quantized), float_score, scores)


def _quantized_outputs(model: PreparedModel, call: Partitioned, params: Partitioned, qstate: Any) -> list[Any]:
    return inference.apply(model, call, params, qstate, keep_carriers=True).arrays


def _describe_weight(model: PreparedModel, path: str, q: QTensor) -> str:
    return (
        f"{q.dtype} {describe_grid(q)}" if path in model.prequantized else describe(model.weights[path].spec, "channel")
    )


def size_of(tree: Any) -> int:
    """Returns the size in bytes, with tied arrays counted once."""
    return sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(tree)}.values())


@compiled
def _flat_outputs(outputs: list[Array]) -> Array:
    """Joins a model's float outputs into one vector.

    Masks made of the lowest float become minus infinity, as they would otherwise drown the other values.
    """
    floats = [widen(replicated(x)).ravel() for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]
    joined = jnp.concatenate([jnp.zeros(0, jnp.float32), *floats])
    return jnp.where(joined < -(2.0**127), -np.inf, joined)

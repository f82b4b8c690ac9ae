"""The numbers of a report. One compiled model runs once per site, with that site alone quantized."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.noise import decibels, sqnr
from jaxq.core.jit import compiled
from jaxq.core.progress import progress
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, describe_grid
from jaxq.core.real import real
from jaxq.core.rounding import widen
from jaxq.core.ste import to_scaled
from jaxq.kernels.devices import replicated
from jaxq.model.evaluate import Scope, States, Tap, evaluate
from jaxq.model.folding import factor_and_bias
from jaxq.model.graph import Graph, Node, Value
from jaxq.model.integer_ops import Layers
from jaxq.model.passes.padding import Padding
from jaxq.model.pipeline import Program
from jaxq.model.prepared import PreparedModel, in_float_of
from jaxq.model.recipe import describe
from jaxq.model.report import Report, Row
from jaxq.model.sites import Site, row_name
from jaxq.model.trees import Partitioned

Metric: TypeAlias = Callable[[Any, Any], Any]  # from the float model's result and another, to a score

_NO_SITE = -1


class Measured(NamedTuple):
    """What gets a row: a product with a weight, a table that is looked up, or another op of a full-integer model."""

    name: str
    layers: Layers
    site: Site | None
    activations: str


def measured(program: Program, tables: tuple[str, ...]) -> list[Measured]:
    def of_site(site: Site, activations: str | None = None) -> Measured:
        return Measured(
            site.name, Layers(site.layer, site.stack), site, activations or describe(site.activations, "tensor")
        )

    found = []
    for op in (op for op in program.flow.ops if op.name):
        kinds = " and ".join(dict.fromkeys(describe(program.flow.grids[x].spec, "tensor") for x in op.operands))
        found.append(of_site(op.site, kinds) if op.site else Measured(op.name, op.layers, None, kinds))
    return [Measured(path, Layers(), None, "float") for path in tables] + (found or list(map(of_site, program.sites)))


def measure(
    model: PreparedModel,
    params: Partitioned,
    qmodel: Any,
    call: Partitioned,
    quantized: list[Any],
    run: Callable[..., Any],
    metric: Metric | None,
) -> Report:
    """`quantized` holds the outputs of the converted model. `run` is `run_with_one_site`, compiled for this model."""
    program = model.program(params, call)
    layers = [
        (i, each, layer)
        for i, each in enumerate(measured(program, model.tables))
        for layer in (each.site.layers() if each.site else np.ndindex(each.layers.stack))
    ]
    exact, _ = run(call, params, qmodel, np.array([_NO_SITE, 0], np.int32))
    count = len(program.graph.outputs)
    exact, reference = exact[:count], _joined(exact[len(exact) - count :])

    def output_sqnr(outputs: list[Array]) -> float:
        if not reference.size:
            return math.nan
        ratio = float(sqnr(reference, _joined(outputs)))
        return -math.inf if math.isnan(ratio) else ratio  # a number that became NaN is the worst harm

    def score(outputs: list[Array]) -> float | None:
        if metric is None:
            return None
        if np.size(found := metric(program.result.fill(exact), program.result.fill(outputs))) != 1:
            raise ValueError(f"metric must return one number, got shape {np.shape(found)}. Take its mean.")
        return float(np.asarray(found).item())

    rows, scores, float_score = [], {}, score(exact)
    for number, (name, (_, stack), site, activations), layer in progress(layers, "Measuring each site"):
        index = np.ravel_multi_index(layer, stack) if layer else 0
        outputs, sums = run(call, params, qmodel, np.array([number, index], np.int32))
        outputs = outputs[:count]
        signal, noise, weights_clipped, activations_clipped, visits = np.asarray(sums[name])[layer]
        path, reached = site.view.path if site else name if name in model.tables else None, float(visits) or math.nan
        size = 0 if path is None else (stored := qmodel["params"][path]).nbytes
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
    in_float = in_float_of(program, program.converted(qmodel)[0].in_float, model.tied, model.tables, model.in_float)
    skipped = tuple(entry.skipped() for entry in in_float)
    sizes = size_of(qmodel), size_of(params)
    return Report(tuple(rows), skipped, output_sqnr(quantized), *sizes, score(quantized), float_score, scores)


def _describe_weight(model: PreparedModel, path: str, q: QTensor) -> str:
    return f"{q.dtype} {describe_grid(q)}" if path in model.given else describe(model.weights[path].spec, "channel")


def size_of(tree: Any) -> int:
    """In bytes, with tied arrays counted once."""
    return sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(tree)}.values())


@compiled
def _joined(outputs: list[Array]) -> Array:
    """A model's float outputs as one vector. Masks made of the lowest float would drown the rest."""
    floats = [widen(replicated(x)).ravel() for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]
    joined = jnp.concatenate([jnp.zeros(0, jnp.float32), *floats])
    return jnp.where(joined < -(2.0**127), -np.inf, joined)


def _clipped_share(x: Array, qparams: QParams, padding: Any = False) -> Array:
    grid = fit(qparams, x.shape)
    scaled = to_scaled(widen(x), grid)
    nearest = grid.element.nearest(scaled, grid.spread(x.shape).zero_point.astype(jnp.float32))
    kept = ~jnp.asarray(padding)
    count = kept.sum(dtype=jnp.float32) * float(x.size // max(kept.size, 1))
    return (grid.element.clips(scaled, nearest) & kept).sum(dtype=jnp.float32) / jnp.maximum(count, 1)


def run_with_one_site(
    model: PreparedModel, call: Partitioned, params: Partitioned, qmodel: Any, chosen: Array
) -> tuple[list[Any], States]:
    """The float model, but for one site and layer. Both are traced, so that it is compiled once.

    If the batch has padding, the outputs are followed by their copies with NaN there.
    """
    program = model.program(params, call)
    both, stored = program.converted(qmodel, beside_float=True)
    nodes = {node.attributes["op"].name: node for node in both.graph.walk() if node.op == "integer_group"}
    nodes = nodes or {n.attributes["site"].name: n for n in both.graph.walk() if n.op == "product" and n.regions}
    taps, sums = {}, {}
    for number, each in enumerate(measured(program, model.tables)):
        if each.name in model.tables:
            value = program.parameters[each.name]
            swap_in = functools.partial(_swap_table, qmodel["params"][each.name], chosen[0] == number)
        else:
            value = nodes[each.name].outputs[0]
            swap_in = functools.partial(_swap_in, program.padding, nodes[each.name], each, number, chosen)
        taps[value] = Tap(each.name, each.layers.counters, swap_in)
        sums[each.name] = jnp.zeros((*each.layers.stack, 5), jnp.float32)
    both.graph.outputs += map(program.observed, program.graph.outputs if call.structure.padding else ())
    return evaluate(both.graph, stored | program.inputs(params.arrays, call), taps, sums)


def _swap_in(
    padding: Padding, node: Node, each: Measured, number: int, chosen: Array, exact: Array, sums: Array, scope: Scope
) -> tuple[Array, Array]:
    """If this is the chosen site, its quantized result in place of the exact one, with its errors added to `sums`."""
    nodes, site = node.regions[-1].nodes, each.site
    quantizers = [inner for inner in nodes if inner.op in ("quantize", "quantize_shared")]
    weights = [inner.inputs[site.side] for inner in nodes if inner.op == "quantized_product"] if site else []
    smoothing = [inner.inputs[1] for inner in nodes if inner.op == "smooth"]

    def padded(value: Value) -> Any:
        return scope[mask] if isinstance(mask := padding.masks.get(value), Value) else False

    def quantized() -> tuple[Array, Array]:
        wanted = [value for inner in nodes for value in inner.outputs]
        made = collections.ChainMap(dict(zip(wanted, scope.run(Graph([], nodes, wanted), {}, {})[0])), scope.values)
        result, shares = made[node.outputs[0]], []
        weight_share: Any = np.nan if site else 0
        for (x, *_), (codes,) in ((inner.inputs, inner.outputs) for inner in quantizers):
            shares.append(_clipped_share(made[x], made[codes].qparams, padded(site.input if site and smoothing else x)))
        if site and isinstance(q := made[weights[0]], QTensor):
            floats = _float_weight(node, site, scope) / (site.layout.spread(made[smoothing[0]]) if smoothing else 1)
            weight_share = _clipped_share(floats, q.qparams)
        kept = jnp.isfinite(exact) & jnp.logical_not(padded(node.outputs[0]))
        signal, noise = (jnp.where(kept, v, 0) for v in (real(exact), real(exact) - real(result)))
        found = [jnp.square(signal).sum(), jnp.square(noise).sum(), weight_share, sum(shares) / max(len(shares), 1), 1]
        return result, sums + jnp.array(found, jnp.float32)

    layer = tuple(scope[counter] for counter in each.layers.counters)
    index = jnp.ravel_multi_index(layer, each.layers.stack, mode="clip") if layer else 0
    return lax.cond((chosen[0] == number) & (chosen[1] == index), quantized, lambda: (exact, sums))


def _swap_table(q: QTensor, is_chosen: Array, exact: Array, sums: Array, scope: Scope) -> tuple[Array, Array]:
    """A table has no product, so its errors are those of its own values."""

    def quantized() -> tuple[Array, Array]:
        floats, values = real(exact).reshape(q.shape), real(q)
        found = [jnp.square(floats).sum(), jnp.square(floats - values).sum(), _clipped_share(floats, q.qparams), 0, 1]
        return values.reshape(exact.shape).astype(exact.dtype), sums + jnp.array(found, jnp.float32)

    return lax.cond(is_chosen, quantized, lambda: (exact, sums))


def _float_weight(node: Node, site: Site, scope: Scope) -> Array:
    weight, fold = scope[site.product.inputs[site.side]], getattr(node.attributes.get("op"), "fold", None)
    if fold is None:
        return weight
    factor, _ = factor_and_bias(fold, [scope[step.operand] for step in fold.steps])
    return widen(weight) * fold.layout.spread(factor)

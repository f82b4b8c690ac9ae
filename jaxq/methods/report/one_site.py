"""The float model with one site quantized. The choice of site is traced, so the model is compiled once."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.collect.padding import with_padding
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor
from jaxq.core.real import real
from jaxq.core.rounding import widen
from jaxq.core.ste import to_scaled
from jaxq.core.transforms import TRANSFORMS
from jaxq.graph.evaluate import Scope, Tap, evaluate
from jaxq.graph.nodes import Graph, Node, Value
from jaxq.graph.trees import Partitioned
from jaxq.planning.activation_grids import Layers
from jaxq.planning.integer.ops import IntegerGroup
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.program import Padding, Program
from jaxq.planning.recipe import describe
from jaxq.planning.sites import Site, SiteProduct
from jaxq.runtime.batch_norms import factor_and_bias
from jaxq.runtime.insert_conversions import insert_conversions
from jaxq.runtime.parts import Parts
from jaxq.runtime.qstate import of_layer
from jaxq.runtime.quantized_nodes import Quantize, QuantizedProduct
from jaxq.runtime.transform_vectors import SiteVectors, mixed_axis

NO_SITE = -1


class Measured(NamedTuple):
    """What gets a row: a product with a weight, a table that is looked up, or another op of a full-integer model."""

    name: str
    layers: Layers
    site: Site | None
    activations: str


class Errors(NamedTuple):
    """Sums over the times that a site ran quantized."""

    signal: Any
    noise: Any
    weights_clipped: Any  # This and the next are shares of the values.
    activations_clipped: Any
    visits: Any


class Choice(NamedTuple):
    number: Any  # This is an index into the result of `measured`, or `NO_SITE`.
    layer: Any  # An index into the flattened stack.


def measured(program: Program, tables: tuple[str, ...]) -> list[Measured]:
    def of_site(site: Site, activations: str | None = None) -> Measured:
        return Measured(site.name, site.layers, site, activations or describe(site.activations, "tensor"))

    found = []
    for op in (op for op in program.flow.ops if op.name):
        kinds = " and ".join(dict.fromkeys(describe(program.flow.grids[x].spec, "tensor") for x in op.operands))
        found.append(of_site(op.site, kinds) if op.site else Measured(op.name, op.layers, None, kinds))
    return [Measured(path, Layers(), None, "float") for path in tables] + (found or list(map(of_site, program.sites)))


def run_with_one_site(
    model: PreparedModel,
    call: Partitioned,
    params: Partitioned,
    parts: Parts,
    vectors: Mapping[str, SiteVectors],
    chosen: Choice,
) -> tuple[list[Any], dict[str, Array]]:
    """Runs the model with the `chosen` site alone quantized.

    It returns the outputs, and each site's `Errors` along the last axis of an array.

    If the batch has padding, the outputs are followed by their copies with NaN there.
    """
    program = with_padding(model.trace(params, call), call)
    both = insert_conversions(program, parts.params, beside_float=True)
    nodes: dict[str, Node] = {node.op.name: node for node in both.graph.find(IntegerGroup)}
    nodes = nodes or {node.site.name: node for node in both.graph.find(SiteProduct)}
    taps, sums, given = {}, {}, Value(None)
    for number, each in enumerate(measured(program, model.tables)):
        if each.name in model.tables:
            value = program.parameters[each.name]
            swap = functools.partial(_swap_table, parts.params[each.name], chosen.number == number)
        else:
            value = nodes[each.name].outputs[0]
            swap = functools.partial(_Swap(program.padding, nodes[each.name], each, given), number)
        taps[value] = Tap(each.name, each.layers.counters, swap)
        sums[each.name] = jnp.zeros((*each.layers.stack, len(Errors._fields)), jnp.float32)
    copies = [program.without_padding(value) for value in program.graph.outputs if call.structure.padding]
    graph = dataclasses.replace(both.graph, outputs=both.graph.outputs + copies)
    inputs = both.inputs(parts) | program.float_inputs(params.arrays, call) | {given: (chosen, vectors)}
    return evaluate(graph, inputs, taps, sums)


@dataclasses.dataclass
class _Swap:
    """A tap that, if its site is the chosen one, puts the quantized result in the place of the exact one."""

    padding: Padding
    node: Node  # Its last region is its quantized form.
    measured: Measured
    given: Value  # This holds the `Choice`, and the vectors of the transforms.

    def __call__(self, number: int, exact: Array, sums: Array, scope: Scope) -> tuple[Array, Array]:
        layers, (chosen, _) = self.measured.layers, scope[self.given]
        index = jnp.ravel_multi_index(scope.layer(layers.counters), layers.stack, mode="clip") if layers.stack else 0
        is_chosen = (chosen.number == number) & (chosen.layer == index)
        return lax.cond(is_chosen, lambda: self._quantized(exact, sums, scope), lambda: (exact, sums))

    def _quantized(self, exact: Array, sums: Array, scope: Scope) -> tuple[Array, Array]:
        form, site = self.node.regions[-1], self.measured.site
        wanted = [value for node in form.nodes for value in node.outputs]
        made = collections.ChainMap(
            dict(zip(wanted, scope.run(Graph([], form.nodes, wanted), {}, {})[0])), scope.values
        )

        def padded(value: Value) -> Any:
            return scope[mask] if isinstance(mask := self.padding.masks.get(value), Value) else False

        shares = []
        for node in form.find(Quantize):
            x, mask = made[node.inputs[0]], padded(site.input if site and site.transforms else node.inputs[0])
            shares.append(_clipped_share(x, made[node.outputs[0]].qparams, mask))
        weight_share: Any = np.nan if site else 0
        if site and isinstance(q := made[form.find(QuantizedProduct)[0].inputs[site.side]], QTensor):
            weight_share = _clipped_share(self._unrounded_weight(site, scope), q.qparams)
        result, kept = made[self.node.outputs[0]], jnp.isfinite(exact) & jnp.logical_not(padded(self.node.outputs[0]))
        signal, noise = (jnp.square(jnp.where(kept, x, 0)).sum() for x in (real(exact), real(exact) - real(result)))
        return result, sums + jnp.array(
            Errors(signal, noise, weight_share, sum(shares) / max(len(shares), 1), 1), jnp.float32
        )

    def _unrounded_weight(self, site: Site, scope: Scope) -> Array:
        weight, (_, vectors) = scope[site.product.inputs[site.side]], scope[self.given]
        if isinstance(self.node, IntegerGroup) and (fold := self.node.op.fold):
            factor, _ = factor_and_bias(fold, [scope[step.operand] for step in fold.steps])
            weight = widen(weight) * fold.layout.spread(factor)
        for name in site.transforms:
            vector = of_layer(vectors[str(site.input_name)][name].for_weight, scope.layer(site.layers.counters))
            weight = TRANSFORMS[name].on_weight(
                widen(weight), site.layout.spread(vector), mixed_axis(name, site.weight)
            )
        return weight


def _swap_table(q: QTensor, is_chosen: Array, exact: Array, sums: Array, scope: Scope) -> tuple[Array, Array]:
    """Does for a table what `_Swap` does for a site. It has no product, so its errors are those of its own values."""

    def quantized() -> tuple[Array, Array]:
        floats, values = real(exact).reshape(q.shape), real(q)
        found = Errors(
            jnp.square(floats).sum(), jnp.square(floats - values).sum(), _clipped_share(floats, q.qparams), 0, 1
        )
        return values.reshape(exact.shape).astype(exact.dtype), sums + jnp.array(found, jnp.float32)

    return lax.cond(is_chosen, quantized, lambda: (exact, sums))


def _clipped_share(x: Array, qparams: QParams, padding: Any = False) -> Array:
    grid = fit(qparams, x.shape)
    scaled = to_scaled(widen(x), grid)
    nearest = grid.element.nearest(scaled, grid.spread(x.shape).zero_point.astype(jnp.float32))
    kept = ~jnp.asarray(padding)
    count = kept.sum(dtype=jnp.float32) * float(x.size // max(kept.size, 1))
    return (grid.element.clips(scaled, nearest) & kept).sum(dtype=jnp.float32) / jnp.maximum(count, 1)

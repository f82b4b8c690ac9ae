"""What sequential GPTQ adds: a quantized model beside the float one, and how far a site's result has drifted in it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.gptq import finite
from jaxq.core.qparams import QParams
from jaxq.core.rounding import widen
from jaxq.kernels.devices import replicated
from jaxq.model import lowering
from jaxq.model.evaluate import Replace, Scope, Tap
from jaxq.model.graph import Node, Value
from jaxq.model.integer_ops import SharedGrid
from jaxq.model.layerwise import Run
from jaxq.model.passes.uses import Uses, rearranges
from jaxq.model.pipeline import Program
from jaxq.model.qstate import activation_qparams
from jaxq.model.sites import Site
from jaxq.ops.quantize import fake_quantize


def fake_quantizers(
    program: Program, stored: tuple[Mapping[str, QParams], Mapping[str, Array]]
) -> dict[Value, Replace]:
    """The rounding of the activations, for a float graph."""
    grids, multipliers = stored

    def of_site(site: Site, x: Array, scope: Scope) -> Array:
        layer = tuple(scope[counter] for counter in site.layer)
        multiplier = multipliers[site.smoothing][layer] if site.smoothing else None
        x = x if multiplier is None else site.smoothed(x, multiplier)
        x = fake_quantize(x, activation_qparams(site, x, grids.get(site.name), layer))
        return x if multiplier is None else site.smoothed(x, 1 / multiplier)

    def of_value(grid: SharedGrid, x: Array, scope: Scope) -> Array:
        return fake_quantize(x, lowering.pick(grids[grid.name], *(scope[counter] for counter in grid.layers.counters)))

    own = {site.input: functools.partial(of_site, site) for site in program.own_activations()}
    return own | {x: functools.partial(of_value, grid) for grid in program.flow.distinct_grids() for x in grid.observed}


def link_skip_connections(program: Program) -> None:
    """Where a site's result is only added to an earlier value, it can make up for that value's error as well.

    The value is read by a node just ahead of the product, which puts it in the site's stage.
    """
    uses = Uses(program.graph, program.graph.inputs[len(program.parameters) :])
    order = {node: i for i, node in enumerate(uses.regions)}
    for product in (node for node in order if node.op == "product" and "site" in node.attributes):
        # A layer with a rule of its own is a branch, whose result is that of the `cond` around it.
        (reader, *_), last = uses.readers[product.outputs[0]] or [None], product
        last = reader if reader and "layers" in reader.attributes else product
        skip = _added_to(last, uses)
        if skip and (skip not in uses.makers or order[uses.makers[skip]] < order[last]):
            nodes, product.attributes["skip"] = uses.regions[product].nodes, Value(skip.aval)
            link = Node("alias", [skip], [product.attributes["skip"]], {"site": product.attributes["site"]})
            nodes.insert(nodes.index(product), link)


def _added_to(node: Node, uses: Uses) -> Value | None:
    for value, reader in uses.following(node):
        others = [x for x in reader.inputs if x is not value and uses.is_activation(x)]
        if reader.name == "add" and others:
            return others[0] if others[0].shape == value.shape == reader.outputs[0].shape else None
        is_bias = reader.name in ("add", "bias") and len(set(reader.inputs)) > 1
        if reader.outputs[0].shape != value.shape if is_bias else reader.name == "transpose" or not rearranges(reader):
            return None
    return None


def drift(exact: Run, quantized: Run) -> Array:
    """`x.T @ (what the float model has here - what the float weight makes of x)`, for the quantized model's `x`."""
    (site,) = exact.stage.sites
    (wanted, weight, wanted_skip), (x, _, skip) = (_operands(run, site) for run in (exact, quantized))
    # A row that is further from its float twin than from zero is another token's, as after sorting by expert.
    far = [jnp.square(each).sum(site.activation.contracted, keepdims=True) for each in (wanted - x, wanted)]
    options = {"preferred_element_type": jnp.dtype(jnp.float32), "out_sharding": None}
    product = dataclasses.replace(site.product, params=site.product.params | options)

    def multiplied(weight: Array, x: Array) -> Array:
        return lowering.OPS["product"](product, *site.operands(weight, x))[0]

    missing = multiplied(weight, jnp.where(far[0] > far[1], 0, wanted - x))
    missing += (wanted_skip - skip).reshape(missing.shape) if "skip" in product.attributes else 0
    _, pull_back = jax.vjp(lambda weight: multiplied(weight, x), weight)
    return site.weight_matrices(pull_back(missing)[0])


def _operands(run: Run, site: Site) -> tuple[Array, Array, Array]:
    """The site's input, its weight, and what its result is added to."""

    def read(x: Array, _: Any, scope: Scope) -> tuple[Array, Any]:
        return x, x

    values = run.program.observed(site.input), site.product.inputs[site.side], site.product.attributes.get("skip")
    _, found = run({x: Tap(str(i), (), read) for i, x in enumerate(values) if x}, dict.fromkeys("012", jnp.zeros(())))
    x, weight, skip = (finite(widen(replicated(found[key]))) for key in "012")
    return x, weight, skip

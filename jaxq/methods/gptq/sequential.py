"""What sequential GPTQ adds: a quantized model beside the float one, and how far a site's result has drifted in it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.collect.statistic import Run
from jaxq.core.devices import replicated
from jaxq.core.qparams import QParams
from jaxq.core.rounding import widen
from jaxq.graph.evaluate import Replace, Scope, States, Tap
from jaxq.graph.nodes import Alias, CondOnCounters, Node, Value
from jaxq.graph.uses import Uses, rearranges
from jaxq.methods.gptq.hessians import Hessians
from jaxq.methods.gptq.matrices import matrix_view, weight_matrices
from jaxq.methods.gptq.solver import finite
from jaxq.ops.quantize import fake_quantize
from jaxq.planning.activation_grids import ActivationGrid
from jaxq.planning.program import Program
from jaxq.planning.sites import OfSite, Site, SiteProduct
from jaxq.runtime.qstate import activation_qparams, of_layer
from jaxq.runtime.transform_vectors import SiteVectors, after_transforms, before_transforms


class Rounding(NamedTuple):
    """What `fake_quantizers` needs of a converted model."""

    grids: Mapping[str, QParams]
    vectors: Mapping[str, SiteVectors]


def fake_quantizers(program: Program, stored: Rounding) -> dict[Value, Replace]:
    """Returns the replacements that round each activation of a float graph onto its grid."""

    def rounded(grid: ActivationGrid, x: Array, scope: Scope) -> Array:
        layer = scope.layer(grid.layers.counters)
        own = None if grid.spec.dynamic else of_layer(stored.grids[grid.name], layer)
        if not (grid.transforms and grid.roles):
            return fake_quantize(x, activation_qparams(grid, x, own))
        vectors = jax.tree.map(lambda leaf: of_layer(leaf, layer), stored.vectors[str(grid.input_name)])
        x = after_transforms(grid.transforms, grid.roles, x, vectors)
        return before_transforms(
            grid.transforms, grid.roles, fake_quantize(x, activation_qparams(grid, x, own)), vectors
        )

    return {value: functools.partial(rounded, grid) for grid in program.grids for value in grid.observed}


class SkipConnection(OfSite, Alias):
    """Reads the value to which a site's result is added. It belongs to the site, so it runs in the site's stage."""


def link_skip_connections(program: Program) -> Program:
    """Adds a `SkipConnection` to each site whose result is only added to an earlier value.

    Such a site can make up for that value's error as well.
    """
    uses = Uses(program.graph, program.arguments)
    order = {node: i for i, node in enumerate(uses.regions)}

    def linked(node: Node) -> list[Node]:
        if not isinstance(node, SiteProduct) or node not in order:
            return [node]
        # A layer with a rule of its own is a branch, whose result is that of the `cond` around it.
        reader = next(iter(uses.readers[node.outputs[0]]), None)
        last = reader if isinstance(reader, CondOnCounters) else node
        skip = _added_to(last, uses)
        if skip is None or (skip in uses.makers and order[uses.makers[skip]] >= order[last]):
            return [node]
        return [SkipConnection([skip], [Value(skip.aval)], site=node.site), node]

    return dataclasses.replace(program, graph=program.graph.rewritten(linked))


def _added_to(node: Node, uses: Uses) -> Value | None:
    for value, reader in uses.following(node):
        others = [x for x in reader.inputs if x is not value and uses.is_activation(x)]
        if reader.name == "add" and others:
            return others[0] if others[0].shape == value.shape == reader.outputs[0].shape else None
        is_bias = reader.name in ("add", "bias") and len(set(reader.inputs)) > 1
        if reader.outputs[0].shape != value.shape if is_bias else reader.name == "transpose" or not rearranges(reader):
            return None
    return None


@dataclasses.dataclass(frozen=True)
class HessianAndDrift(Hessians):
    """Sums the Hessian and the drift of a stage that has one product.

    The drift is `x.T @ (the float model's result - x @ the float weight)`, where `x` is the quantized model's input.
    """

    def shapes(self, subject: Site) -> Any:
        return super().shapes(subject)._replace(drift=jax.ShapeDtypeStruct(matrix_view(subject).shape, jnp.float32))

    def compare(self, runs: list[Run], states: States) -> States:
        return {key: sums._replace(drift=sums.drift + _drift(*runs)) for key, sums in states.items()}


class _Operands(NamedTuple):
    x: Array
    weight: Array
    skip: Array  # This is what the result is added to, or a scalar zero.


def _drift(exact: Run, quantized: Run) -> Array:
    (site,) = exact.stage.sites
    wanted, found = _operands(exact, site), _operands(quantized, site)
    # Skip the rows that expert routing has reordered. They are further from the float model's row than zero is.
    distance, size = (
        jnp.square(each).sum(site.activation.contracted, keepdims=True) for each in (wanted.x - found.x, wanted.x)
    )
    options = {"preferred_element_type": jnp.dtype(jnp.float32), "out_sharding": None}
    product = dataclasses.replace(site.product, params={**site.product.params, **options})

    def multiplied(weight: Array, x: Array) -> Array:
        return product.compute(*site.operands(weight, x))[0]

    missing = multiplied(wanted.weight, jnp.where(distance > size, 0, wanted.x - found.x))
    missing += (wanted.skip - found.skip).reshape(missing.shape) if wanted.skip.ndim else 0
    _, pull_back = jax.vjp(lambda weight: multiplied(weight, found.x), wanted.weight)
    return weight_matrices(site, pull_back(missing)[0])


def _operands(run: Run, site: Site) -> _Operands:
    def read(x: Array, _: Any, scope: Scope) -> tuple[Array, Any]:
        return x, x

    values = {"x": run.program.without_padding(site.input), "weight": site.product.inputs[site.side]}
    if links := run.stage.graph.find(SkipConnection):
        values["skip"] = links[0].outputs[0]
    _, found = run(
        {x: Tap(name, (), read) for name, x in values.items()}, dict.fromkeys(_Operands._fields, jnp.zeros(()))
    )
    return _Operands(**{name: finite(widen(replicated(x))) for name, x in found.items()})

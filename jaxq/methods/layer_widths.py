"""Rules that give int8 to some weights, or to some layers of a stack, for a size in bytes.

Unlike the search, this tries no recipe. It weighs each weight's rounding error by its squared gradient on one batch.
"""

import dataclasses
import functools
import glob
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate.spec import Spec
from jaxq.core.qtype import qint8
from jaxq.graph.trees import Partitioned, partition
from jaxq.methods.report.measure import size_of
from jaxq.methods.widths import Width, spend
from jaxq.ops.quantize import dequantize
from jaxq.planning.activation_grids import row_name
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.recipe import Recipe
from jaxq.planning.sites import Site
from jaxq.runtime.conversion import convert
from jaxq.runtime.folding import Folding
from jaxq.runtime.parts import as_qmodel


def rules_for_size(
    model: PreparedModel, params: Partitioned, qstate: Any, call: Partitioned, max_bytes: float, splits_stacks: bool
) -> list[tuple[str, Recipe]]:
    qmodel = as_qmodel(model, convert(params, qstate, Folding.of(model, params, qstate)))
    if (size := size_of(qmodel)) > max_bytes:
        raise ValueError(
            f"This recipe takes {size:,} bytes, more than max_bytes={max_bytes:,.0f}. Pass one with fewer bits."
        )
    readers = [site.view.path for site in model.program.sites]
    sites = [
        site
        for site in model.program.sites
        if readers.count(path := site.view.path) == 1
        and path in model.weights
        and path in model.program.only_multiplied
        if site.stored.spec.dtype.bits < 8 and not (site.layers.skipped or site.view.has_traced_index)
        if path not in (*model.program.separate_layers, *model.tied.values())
    ]
    floats, paths = model.arrays(params), tuple(site.view.path for site in sites)
    slopes, options, names = _slopes(model, paths, params, call), {}, {}
    for site, slope in zip(sites, slopes):
        q, own = qmodel["params"][site.view.path], floats[site.view.path]
        harm = np.nan_to_num(np.square(np.float64(slope * (dequantize(q).reshape(own.shape) - own))))
        options[site], names[site] = _options(site, harm, q.nbytes, splits_stacks)
    chosen = spend(max_bytes - size, options)
    return [
        (name, dataclasses.replace(site.recipe, weights=Spec(qint8), rules=()))
        for site, index in chosen.items()
        for name in names[site][index]
    ]


def _options(site: Site, harm: np.ndarray, own_bytes: int, splits_stacks: bool) -> tuple[list[Width], list[list[str]]]:
    """The ways to store a weight, and the globs of each. A layer with its own rule is stored beside its stack."""
    inputs, layers = site.weight.fan_in, site.layers.indices() if site.layers.stack else []

    def as_int8(count: int, stack: int) -> int:
        return count + 4 * (count // inputs + len(site.transforms) * inputs * stack) + 16

    whole = Width(as_int8(harm.size, len(layers) or 1), 0)
    by_layer = sorted(((site.view.at(harm, layer).sum(), layer) for layer in layers if splits_stacks), reverse=True)
    widths, names = [Width(own_bytes, harm.sum())], [list[str]()]
    for gain, layer in by_layer:
        if (size := widths[-1].bytes + as_int8(math.prod(site.weight.shape), 1)) < whole.bytes:
            widths.append(Width(size, widths[-1].harm - gain))
            names.append([*names[-1], row_name(site.name, layer)])
    return [*widths, whole], [*names, [glob.escape(site.view.path)]]


@functools.partial(jax.jit, static_argnames=("model", "paths"))
def _slopes(model: PreparedModel, paths: tuple[str, ...], params: Partitioned, call: Partitioned) -> list[Array]:
    """The gradient of a random mixture of the model's results, whose square is on average each weight's effect."""
    floats = dict(zip(params.structure.paths(), params.arrays))

    def mixture(chosen: list[Array]) -> Array:
        args, kwargs = call.combine()
        own = params.structure.fill((floats | dict(zip(paths, chosen))).values())
        results = partition(model.example.fn(own, *args, **kwargs), "fn's result").arrays
        results = [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
        noise = (jax.random.normal(jax.random.key(i), y.shape, jnp.float32) for i, y in enumerate(results))
        return sum(((y * each).sum() for y, each in zip(results, noise)), jnp.float32(0))

    return [slope.astype(jnp.float32) for slope in jax.grad(mixture)([floats[path] for path in paths])]

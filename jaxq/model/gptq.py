"""GPTQ for a whole model: each site's Hessian from the batches, and its weight rounded, a layer at a time."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.granularity import Shape
from jaxq.core.progress import progress
from jaxq.core.warn import warn
from jaxq.model import rounding
from jaxq.model.drift import drift, fake_quantizers, link_skip_connections
from jaxq.model.evaluate import Scope, States, Tap
from jaxq.model.experts import warn_of_idle_experts
from jaxq.model.folding import Folder
from jaxq.model.graph import Value
from jaxq.model.inference import converted_activations
from jaxq.model.layerwise import Layerwise, Run, Stream
from jaxq.model.moves import View
from jaxq.model.pipeline import Program
from jaxq.model.prepared import PreparedModel
from jaxq.model.sites import Site, row_name
from jaxq.model.trees import Partitioned
from jaxq.ops.quantize import dequantize

_HESSIAN_BYTES_AT_ONCE = 2**26  # up to this the model is compiled whole, which is quicker than stage by stage


def round_weights(
    model: PreparedModel,
    params: Partitioned,
    qstate: Any,
    batches: Sequence[Partitioned],
    folder: Folder,
    sequential: bool,
    keep_zeros: bool,
) -> Partitioned:
    floats, grids = model.arrays(params), converted_activations(model, qstate)
    given = {path: floats[path] for path in model.given}
    floats |= {path: dequantize(q, model.avals[path].dtype) for path, q in given.items()}
    calls = list(zip(_programs(model, params, batches), batches))
    programs = list({id(program): program for program, _ in calls}.values())
    for name in dict.fromkeys(site.name for each in programs for site in each.sites if site.view.has_traced_index):
        warn(f"{name} is picked with a traced index, so GPTQ rounds it to nearest. Scan over the stack.")

    def grid(path: str) -> rounding.WeightGrid:
        return rounding.WeightGrid(folder.entry(path, qstate["weights"][path], grids), folder.factors(path))

    rounded = floats | {path: rounding.nearest(floats[path], grid(path), weight=w) for path, w in model.weights.items()}
    streams = [Stream(floats)] + [Stream(rounded, (grids, folder.multipliers), fake_quantizers)] * sequential
    for program in programs if sequential else ():
        link_skip_connections(program)
    size = sum(4 * math.prod(site.stack + _hessian_shape(site)) for site in programs[0].sites)
    layerwise = Layerwise(calls, streams, cut=sequential or size > _HESSIAN_BYTES_AT_ONCE)
    correctable = set.intersection(*(program.only_multiplied for program in programs)) - set(model.tied.values())
    first_readers: dict[str, list[View]] = collections.defaultdict(list)

    def is_solved(site: Site) -> bool:
        """Values that are read in two ways are rounded for the first."""
        view, earlier = site.matrices, first_readers[site.view.path]
        earlier += [] if view.path in given or view.has_traced_index or any(map(view.overlaps, earlier)) else [view]
        return view in earlier

    for stages, counters in progress(layerwise, "GPTQ"):
        readers: dict[View, list[Site]] = collections.defaultdict(list)
        for site in filter(is_solved, (site for stage in stages for site in stage.sites)):
            readers[site.matrices].append(site)
        if not readers:
            continue
        first = stages[0].sites[0]
        corrects = sequential and all(stage.runs_once for stage in stages) and first.view.path in correctable
        add_batch = _add_hessian_and_drift if corrects and not first.routing else _add_hessians
        sums = {}
        for view, (site, *_) in readers.items():
            free = [n for n, counter in zip(site.stack, site.layer) if counter not in counters]
            sums[repr(view)] = jnp.zeros((*free, *_hessian_shape(site)), jnp.float32)
        sums |= {} if add_batch is _add_hessians else {"drift": jnp.zeros(first.matrices.shape, jnp.float32)}
        sums = layerwise.collect(add_batch, sums)

        for view, sites in readers.items():
            site, path, hessians = sites[0], view.path, sums.pop(repr(view))
            options = rounding.Options(model.weights[path], bool(site.smoothing), sequential, keep_zeros)
            idle: dict[str, Array] = {}
            for layer, place in _layers(sites, counters):
                hessian = hessians[place] if place else hessians
                idle |= {row_name(site.name, layer): jnp.trace(hessian, axis1=1, axis2=2)} if site.routing else {}
                problem = floats[path], grid(path), np.array(layer, np.int32), hessian, sums.get("drift")
                rounded[path] = rounding.solve(rounded[path], *problem, view=view._replace(path=""), options=options)
            warn_of_idle_experts(idle)

    for path, (view, layer) in model.apart.items():
        rounded[view.path] = rounding.with_layer(rounded[view.path], rounded.pop(path), view, layer)
    rounded |= {path: rounded[owner] for path, owner in model.tied.items() if floats[path] is floats[owner]}
    return Partitioned(list((rounded | given).values()), params.structure)


def _programs(model: PreparedModel, params: Partitioned, batches: Sequence[Partitioned]) -> list[Program]:
    """The model is traced once for each signature."""
    found: dict[Any, Program] = {}
    keys = [(call.structure, *map(jax.typeof, call.arrays)) for call in batches]
    return [
        found[key] if key in found else found.setdefault(key, model.program(params, call))
        for key, call in zip(keys, batches)
    ]


def _hessian_shape(site: Site) -> Shape:
    groups, inputs, _ = site.matrices.shape
    return groups, inputs, inputs


def _layers(sites: list[Site], counters: dict[Value, int]) -> list[tuple[Shape, Shape]]:
    """The layers of a stack that a stage reads, each with its index among the stage's Hessians."""
    fixed = [counters.get(counter) for counter in sites[0].layer]
    return [
        (layer, tuple(i for i, at in zip(layer, fixed) if at is None))
        for layer in sorted({layer for site in sites for layer in site.layers()})
        if all(at in (None, i) for i, at in zip(layer, fixed))
    ]


def _add_hessians(runs: list[Run], sums: States) -> States:
    def add(site: Site, x: Array, hessian: Array, scope: Scope) -> tuple[Array, Array]:
        return x, hessian + site.gram(x, *(scope[value] for value in site.routing))

    run, taps = runs[-1], {}
    for site in run.stage.sites:
        free = tuple(counter for counter in site.layer if counter not in run.inputs)
        taps[run.program.observed(site.input)] = Tap(repr(site.matrices), free, functools.partial(add, site))
    return run(taps, sums)[1]


def _add_hessian_and_drift(runs: list[Run], sums: States) -> States:
    return _add_hessians(runs, sums) | {"drift": sums["drift"] + drift(*runs)}

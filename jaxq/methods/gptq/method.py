"""GPTQ for a whole model: each site's Hessian from the batches, and its weight rounded, a layer at a time."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.collect.driver import Driver, Stop, Version
from jaxq.collect.statistic import Request
from jaxq.collect.weight_sources import WeightSource
from jaxq.core import checks
from jaxq.core.granularity import Shape
from jaxq.core.progress import progress
from jaxq.core.warn import warn
from jaxq.graph.moves import View
from jaxq.graph.nodes import Value
from jaxq.graph.trees import Partitioned
from jaxq.methods.gptq.hessians import Hessians, Sums, hessian_key, warn_of_idle_experts
from jaxq.methods.gptq.matrices import matrix_view
from jaxq.methods.gptq.round_layer import Options, WeightGrid, nearest, solve
from jaxq.methods.gptq.sequential import HessianAndDrift, Rounding, fake_quantizers, link_skip_connections
from jaxq.methods.gptq.solver import Damping
from jaxq.planning.activation_grids import row_name
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.program import Program
from jaxq.planning.roles import Weight
from jaxq.planning.sites import Site
from jaxq.runtime.conversion import converted_activations
from jaxq.runtime.folding import Folding
from jaxq.runtime.qstate import has_outgrown

_HESSIAN_BYTES_AT_ONCE = 2**26  # Up to this size the model is compiled whole, which is quicker than stage by stage.


def round_weights(
    model: PreparedModel,
    params: Partitioned,
    qstate: Any,
    calls: Sequence[Partitioned],
    sequential: bool = False,
    keep_zeros: bool = False,
    damping: Damping | None = None,
) -> Partitioned:
    """Returns `params` with each weight rounded by GPTQ onto the grid that `qstate` gives it."""
    floats, grids, folding = (
        model.arrays(params),
        converted_activations(model, qstate),
        Folding.of(model, params, qstate),
    )

    @functools.cache
    def grid(path: str) -> WeightGrid:
        return WeightGrid(folding.entry(path, qstate["weights"][path], grids), folding.weight_map(path))

    for path, weight in model.weights.items():
        _check_range(path, floats[path], grid(path), weight)
    rounded = floats | {
        path: nearest(floats[path], grid(path), weight=weight) for path, weight in model.weights.items()
    }
    versions = [Version(WeightSource(floats))]
    versions += [Version(WeightSource(rounded), fake_quantizers, Rounding(grids, folding.transforms))] * sequential
    by_layer = sequential or _hessian_bytes(model.program) > _HESSIAN_BYTES_AT_ONCE
    driver = Driver(model, params, calls, versions, by_layer, link_skip_connections if sequential else None)
    choices = _SiteSelector(model, driver.programs())

    for stop in progress(driver.stops(), "GPTQ"):
        readers: dict[str, list[Site]] = collections.defaultdict(list)
        for site in filter(choices.is_solved, (site for stage in stop.stages for site in stage.sites)):
            readers[hessian_key(site)].append(site)
        names = frozenset(site.name for sites in readers.values() for site in sites)
        statistic = HessianAndDrift if sequential and choices.can_correct(stop) else Hessians
        found = stop.collect(Request(statistic(names)))
        for key, sites in readers.items():
            site, path, sums, energies = sites[0], sites[0].view.path, found.pop(key), dict[str, Array]()
            options = Options(model.weights[path], sequential, keep_zeros, damping or Damping())
            for layer, place in _layers(sites, stop.counters):
                own = Sums(sums.hessian[place]) if place else sums
                energies |= (
                    {row_name(site.name, layer): jnp.trace(own.hessian, axis1=1, axis2=2)} if site.routing else {}
                )
                problem = floats[path], grid(path), np.array(layer, np.int32), own
                rounded[path] = solve(rounded[path], *problem, view=matrix_view(site).unnamed(), options=options)
            warn_of_idle_experts(energies)

    for path, (view, layer, _) in model.program.separate_layers.items():
        rounded[view.path] = view.updated(jnp.asarray(rounded[view.path]), layer, rounded.pop(path))
    rounded |= {path: rounded[owner] for path, owner in model.tied.items() if floats[path] is floats[owner]}
    return Partitioned(list(rounded.values()), params.structure)


def _check_range(path: str, floats: Array, grid: WeightGrid, weight: Weight) -> None:
    """A range that follows its weight would move again with GPTQ's result, which `convert` would then round anew."""
    if checks.readable(has_outgrown(grid.weight_map.apply(floats), grid.entry, weight=weight), wait=True):
        raise ValueError(
            f"{path!r} has grown past its range in qstate, so GPTQ has no fixed grid to round it onto. "
            "Calibrate these params first."
        )


class _SiteSelector:
    """Which sites are solved for, and which of those also make up for the errors of earlier layers."""

    def __init__(self, model: PreparedModel, programs: list[Program]) -> None:
        self._prequantized = model.prequantized.keys()
        self._correctable = set.intersection(*(each.only_multiplied for each in programs)) - set(model.tied.values())
        self._first_readers: dict[str, list[View]] = collections.defaultdict(list)
        for name in dict.fromkeys(site.name for each in programs for site in each.sites if site.view.has_traced_index):
            warn(
                f"{name} is picked with a traced index or split by shard_map, so GPTQ rounds it to nearest. "
                "Scan over the stack, or run GPTQ on the model without its shard_map."
            )

    def is_solved(self, site: Site) -> bool:
        """Whether GPTQ rounds the weight for this site. Values that are read in two ways are rounded for the first."""
        view, earlier = matrix_view(site), self._first_readers[site.view.path]
        if not (view.path in self._prequantized or view.has_traced_index or any(map(view.overlaps, earlier))):
            earlier.append(view)
        return view in earlier

    def can_correct(self, stop: Stop) -> bool:
        """Whether the stop's one weight may be corrected for the errors of earlier layers.

        A correction moves a weight away from its float values, which would harm any other reader.
        """
        if not all(stage.runs_once for stage in stop.stages):
            return False
        (site,) = stop.stages[0].sites
        return site.view.path in self._correctable and not site.routing


def _hessian_bytes(program: Program) -> int:
    shapes = ((*site.layers.stack, *matrix_view(site).shape[:2], site.weight.fan_in) for site in program.sites)
    return 4 * sum(map(math.prod, shapes))


def _layers(sites: list[Site], counters: dict[Value, int]) -> list[tuple[Shape, Shape]]:
    """The layers of a stack that a stage reads, each with its index among the stage's Hessians."""
    fixed = [counters.get(counter) for counter in sites[0].layers.counters]
    return [
        (layer, tuple(i for i, at in zip(layer, fixed) if at is None))
        for layer in sorted({layer for site in sites for layer in site.layers.indices()})
        if all(at in (None, i) for i, at in zip(layer, fixed))
    ]

"""Post-training calibration: a model's first `qstate`, from its float weights and the activations that they give."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq.calibrate.range_methods.interface import range_method
from jaxq.collect.driver import Driver, Version
from jaxq.collect.statistic import Request
from jaxq.collect.weight_sources import WeightSource
from jaxq.core import checks
from jaxq.core.progress import progress
from jaxq.core.transforms import TRANSFORMS
from jaxq.core.warn import warn
from jaxq.graph.trees import Partitioned
from jaxq.methods.calibration.activations import ActivationRanges, activation_entries, check_observed
from jaxq.methods.calibration.coarse_grids import BATCHES, ValueExtremes
from jaxq.methods.input_moments import InputMoments
from jaxq.methods.transform_method import Calibration, fit_transforms
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.sites import Site, transforms_of_sites
from jaxq.runtime.folding import Folding
from jaxq.runtime.following import marked
from jaxq.runtime.parallel_compile import compiling
from jaxq.runtime.qstate import UNFOLDED, Entry, weight_entry
from jaxq.runtime.weight_maps import ChannelVectors


class Calibrated(NamedTuple):
    qstate: dict[str, Any]
    outliers: dict[str, float]  # These are the ranges that are mostly one outlier, from `find_outliers`.


def calibrate(model: PreparedModel, params: Partitioned, calls: Iterable[Partitioned]) -> Calibrated:
    """Fits the transforms, observes the activations, and chooses every grid."""
    weights = WeightSource(model.arrays(params))
    weighted = _weighted_inputs(model)
    methods = [TRANSFORMS[name] for name in transforms_of_sites(list(model.inputs.values()))]
    if (weighted or any(getattr(method, "needs_batches", True) for method in methods)) and not (calls := list(calls)):
        raise ValueError(
            "batches is empty, but smoothing and the methods 'weighted' and 'signed' need the activations. "
            "Pass at least one tuple of arguments (a generator is read only once)."
        )
    driver = Driver(model, params, calls, [Version(weights)])
    transforms = fit_transforms(Calibration(model, weights, driver))
    folding = Folding.of(model, params, transforms)

    vectors = {name: folding.transforms.get(grid.input_name or "") for name, grid in model.grids.items()}
    requests = (
        Request(ActivationRanges(), vectors),
        Request(
            InputMoments(frozenset(site.name for sites in weighted.values() for site in sites)), folding.transforms
        ),
        Request(ValueExtremes()),
    )
    unweighted = {w: (weights.read(p),) for p, w in model.weights.items() if p not in weighted}
    with compiling(weight_entry, unweighted):
        observed, moments, extremes = driver.collect("Calibrating", *requests)
    check_observed(model.grids, observed)
    _check_tied(model, weights)
    unfolded = model.program.flow.normalized_weights()

    def entry(path: str) -> Entry:
        energies = [(site.layout, moments[site.name].energy) for site in weighted.get(path, ())]
        importance = [ChannelVectors.of(energies)] if energies else []
        floats = weights.read(path) if path in unfolded else folding.weight_map(path).apply(weights.read(path))
        found = jax.block_until_ready(weight_entry(floats, *importance, weight=model.weights[path]))
        return marked(found, model.weights[path].spec) | ({UNFOLDED: None} if path in unfolded else {})

    entries = {path: entry(path) for path in progress(model.weights, "Choosing the weights' ranges")}
    activations, outliers = activation_entries(model.grids, observed, extremes.get(BATCHES, []))
    return Calibrated({"weights": entries, "activations": activations, **transforms}, outliers)


def _weighted_inputs(model: PreparedModel) -> dict[str, list[Site]]:
    """For each weight whose range method needs the energy of its inputs, the sites that read it."""
    found = collections.defaultdict(list)
    for site in model.inputs.values():
        if (weight := model.weights.get(site.view.path)) and range_method(weight.spec.method).needs_input_energy:
            found[site.view.path].append(site)
    return found


def _check_tied(model: PreparedModel, weights: WeightSource) -> None:
    for path, owner in model.tied.items():
        arrays = weights.read(path), weights.read(owner)
        a, b = (None if arrays[0] is arrays[1] else checks.readable(x, wait=True) for x in arrays)
        if a is not None and b is not None and not np.array_equal(a, b):
            warn(
                f"{path} was the same array as {owner} at prepare, so it gets that weight's scales, but now they "
                "differ. Prepare a plan with these params."
            )

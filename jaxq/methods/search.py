"""Mixed precision: spend a size budget on the weights that hurt most for their size."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxq.calibrate.spec import Spec
from jaxq.graph.trees import Partitioned
from jaxq.methods.calibration.method import calibrate
from jaxq.methods.report.measure import Metric, make_report, size_of
from jaxq.methods.report.table import Report
from jaxq.planning.activation_grids import row_name
from jaxq.planning.prepared import PreparedModel, prepare_model
from jaxq.planning.program import Program
from jaxq.planning.recipe import Recipe
from jaxq.planning.sites import Site
from jaxq.runtime import fitting
from jaxq.runtime.conversion import convert
from jaxq.runtime.folding import Folding
from jaxq.runtime.parts import as_qmodel


class Trial(NamedTuple):
    """One way to store a weight, measured with that weight's sites alone quantized."""

    spec: Spec
    bytes: int
    loss: float  # How much the user's metric falls.
    noise: float  # This is a share of the output's power.


def search(
    model: PreparedModel,
    params: Partitioned,
    calls: Sequence[Partitioned],
    max_bytes: float,
    wider: Sequence[Spec],
    metric: Metric | None,
) -> Recipe:
    def converted(model: PreparedModel) -> tuple[PreparedModel, Any, dict[str, Any]]:
        qstate = calibrate(model, params, calls).qstate
        model = fitting.for_qstate(model, qstate)
        return model, qstate, as_qmodel(model, convert(params, qstate, Folding.of(model, params, qstate)))

    def tried(model: PreparedModel, qstate: Any, qmodel: dict[str, Any]) -> dict[str, Trial]:
        reports = [make_report(model, params, qstate, call, metric) for call in calls]
        sizes = {path: qmodel["params"][path].nbytes for path in model.weights}
        return _trials(
            [site for site in model.trace(params, calls[0]).sites if site.view.path in sizes], sizes, reports
        )

    program, own = model.trace(params, calls[0]), converted(model)
    if (size := size_of(own[-1])) > max_bytes:
        raise ValueError(
            f"This plan's own recipe takes {size:,} bytes, more than max_bytes={max_bytes:,}. "
            "Search from a plan with fewer bits: weights are only raised."
        )
    start = tried(*own)
    recipes = [_with_weights(model.recipe, program, dict.fromkeys(start, spec)) for spec in wider]
    options = [tried(*converted(prepare_model(model.example.fn, recipe, params, calls[0]))) for recipe in recipes]
    return _with_weights(model.recipe, program, _spend(max_bytes - size, start, options))


def _trials(sites: Sequence[Site], sizes: Mapping[str, int], reports: Sequence[Report]) -> dict[str, Trial]:
    """Returns a trial for each path. Small errors add up, so a weight's harm is the sum over its sites and layers."""
    harms: dict[str, list[tuple[float, float]]] = {site.view.path: [] for site in sites}
    for report in reports:
        rows = {row.site: row for row in report.rows}
        for site in sites:
            for row in (rows[row_name(site.name, layer)] for layer in site.layers.indices()):
                loss = 0 if report.float_metric is None else report.float_metric - report.metrics[row.site]
                ratio = row.sqnr if np.isnan(row.output_sqnr) else row.output_sqnr
                harms[site.view.path].append((np.nan_to_num(loss, nan=np.inf), np.nan_to_num(10 ** (-ratio / 10))))
    specs = {site.view.path: site.stored.spec for site in sites}
    return {path: Trial(specs[path], sizes[path], *np.clip(found, -1e30, 1e30).sum(0)) for path, found in harms.items()}


def _spend(room: float, start: Mapping[str, Trial], wider: Sequence[Mapping[str, Trial]]) -> dict[str, Spec]:
    """Chooses the weights to raise, given `room` more bytes. Each step takes the most gain per byte that still fits.

    Gain is measured by the metric. The noise breaks ties, which are common with a metric such as a count of right
    answers.
    """
    chosen = dict(start)
    while True:
        steps = [
            (((now.loss - new.loss) / cost, (now.noise - new.noise) / cost), path, new)
            for options in wider
            for path, new in options.items()
            if path in chosen and 0 < (cost := new.bytes - (now := chosen[path]).bytes) <= room
            if new.loss < now.loss or new.noise < now.noise
        ]
        if not steps:
            return {path: trial.spec for path, trial in chosen.items() if trial is not start[path]}
        _, path, new = max(steps, key=lambda step: step[0])
        room, chosen[path] = room - new.bytes + chosen[path].bytes, new


def _with_weights(recipe: Recipe, program: Program, specs: Mapping[str, Spec]) -> Recipe:
    """Returns `recipe` with rules ahead of its own that give these paths other weights and change nothing else."""
    sites = program.sites
    first = {site.view.path: site for site in reversed(sites)}
    # A path matches all its uses and layers, so the rules for those that differ have to come before its own.
    rules = program.layer_recipes if specs else {}
    for site in sorted((site for site in sites if site.view.path in specs), key=lambda x: x is first[x.view.path]):
        owner = first[site.view.path]
        differs = len({(x.activations, x.recipe.transforms, x.recipe.gradients) for x in (site, owner)}) > 1
        if site is owner or site.name in rules or differs:
            experts = True if site.routing and recipe.experts is False else None
            kept: dict[str, Any] = {name: getattr(site.recipe, name) for name in ("smooth", "rotate", "gradients")}
            raised = Recipe(specs[site.view.path], site.activations, experts=experts, **kept)
            rules[site.view.path if site is owner else site.name] = raised
    return dataclasses.replace(recipe, rules=(*rules.items(), *(rule for rule in recipe.rules if rule[0] not in rules)))

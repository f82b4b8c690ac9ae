"""Mixed precision: spend a size budget on the weights that hurt most for their size."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxq.model.pipeline import Program
from jaxq.model.recipe import Recipe, Spec
from jaxq.model.report import Report
from jaxq.model.sites import Site, row_name


class Trial(NamedTuple):
    """One way to store a weight, measured with that weight's sites alone quantized."""

    spec: Spec
    bytes: int
    loss: float  # of the user's metric
    noise: float  # the share of the output's power


def trials(sites: Sequence[Site], sizes: Mapping[str, int], reports: Sequence[Report]) -> dict[str, Trial]:
    """By path. Small errors add up, so a weight's harm is the sum of that of its sites and layers."""
    harms: dict[str, list[tuple[float, float]]] = {site.view.path: [] for site in sites}
    for report in reports:
        rows = {row.site: row for row in report.rows}
        for site in sites:
            for row in (rows[row_name(site.name, layer)] for layer in site.layers()):
                loss = 0 if report.float_metric is None else report.float_metric - report.metrics[row.site]
                ratio = row.sqnr if np.isnan(row.output_sqnr) else row.output_sqnr
                harms[site.view.path].append((np.nan_to_num(loss, nan=np.inf), np.nan_to_num(10 ** (-ratio / 10))))
    specs = {site.view.path: site.stored.spec for site in sites}
    return {path: Trial(specs[path], sizes[path], *np.clip(found, -1e30, 1e30).sum(0)) for path, found in harms.items()}


def spend(room: int, start: Mapping[str, Trial], wider: Sequence[Mapping[str, Trial]]) -> dict[str, Spec]:
    """The weights to raise, with `room` more bytes. Each step takes the most gain per byte that still fits.

    The metric decides. Where it sees no difference, as a count of right answers often does not, the noise does.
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


def with_weights(recipe: Recipe, program: Program, specs: Mapping[str, Spec]) -> Recipe:
    """`recipe`, with rules ahead of its own that give these paths other weights and change nothing else."""
    sites, of_layers = program.sites, program.assigned.layer_rules
    first = {site.view.path: site for site in reversed(sites)}
    # A path matches all its uses and layers, so the rules for those that differ have to come before its own.
    rules = {name: own for name, (_, own) in of_layers.items()} if specs else {}
    for site in sorted((site for site in sites if site.view.path in specs), key=lambda x: x is first[x.view.path]):
        owner = first[site.view.path]
        if site is owner or site.name in rules or (site.activations, site.smooth) != (owner.activations, owner.smooth):
            experts = True if site.routing and recipe.experts is False else None
            raised = Recipe(specs[site.view.path], site.activations, experts=experts, smooth=site.smooth)
            rules[site.view.path if site is owner else site.name] = raised
    return dataclasses.replace(recipe, rules=(*rules.items(), *(rule for rule in recipe.rules if rule[0] not in rules)))

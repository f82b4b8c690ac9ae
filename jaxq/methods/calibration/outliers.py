"""Telling when a calibrated range is mostly one outlier, which leaves the other values a few codes."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate import ranges
from jaxq.core import checks
from jaxq.core.element import element_of
from jaxq.core.warn import listed, warn
from jaxq.planning.activation_grids import ActivationGrid, row_name
from jaxq.runtime.qstate import Entry

_LEAST_RATIO = 128  # With few bits any range has few codes, so a smaller ratio than this is never blamed on an outlier.


class Bulk(NamedTuple):
    """Sums for the typical size of the values that are not zero. A mean of square roots hardly sees an outlier."""

    roots: Array
    seen: Array


def add_to_bulk(bulk: Bulk, x: Array) -> Bulk:
    x, kept = ranges.counted(x)
    roots = jnp.sqrt(abs(jnp.where(kept, x, 0)))
    return Bulk(bulk.roots + roots.sum(), bulk.seen + (roots > 0).sum(dtype=jnp.float32))


def find_outliers(
    activations: Mapping[str, ActivationGrid], entries: Mapping[str, Entry], bulks: Mapping[str, Bulk], steps: int = 1
) -> dict[str, float]:
    """Finds the grids on which a typical value gets fewer than `steps` steps.

    The result maps each one's name in the report to the ratio of its range to a typical value, worst first.
    """
    found = {}
    for name, activation in activations.items():
        leaves = [checks.readable(leaf, wait=True) for leaf in (entries[name]["log_scale"], *bulks[name])]
        log_scale, roots, count = leaves
        if log_scale is None or roots is None or count is None or activation.layer_shape or activation.of_softmax:
            continue
        dtype, element = activation.spec.dtype, element_of(activation.spec.dtype)
        top = 2 ** (dtype.bits - 1) if dtype.is_integer else element.largest
        for layer in (layer for layer in activation.layers.indices() if roots[layer]):
            ratio = top * float(np.exp(log_scale[layer])) / float(roots[layer] / count[layer]) ** 2
            if ratio * steps > max(top / element.finest, _LEAST_RATIO):
                found[row_name(name, layer)] = ratio
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def warn_of_outliers(outliers: Mapping[str, float], can_smooth: bool = True) -> None:
    if outliers:
        advice = "Pass smooth=True to the Recipe, or add" if can_smooth else "Add"
        sites = listed([f"{name} ({ratio:,.0f} times)" for name, ratio in outliers.items()])
        warn(
            f"The calibrated range is mostly one outlier, so that typical values round to a code or two, at {sites}. "
            f"{advice} rules that make these activations dynamic or leave them in float."
        )

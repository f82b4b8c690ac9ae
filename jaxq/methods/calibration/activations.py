"""The ranges of the activations: an observer on each grid, and its entry of `qstate`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.observers import ObserverState
from jaxq.calibrate.spec import Spec
from jaxq.collect.statistic import Statistic
from jaxq.core import checks
from jaxq.core.warn import listed, warn
from jaxq.graph.evaluate import Scope
from jaxq.methods.calibration.coarse_grids import Extremes, mended_specs
from jaxq.methods.calibration.outliers import Bulk, add_to_bulk, find_outliers
from jaxq.planning.activation_grids import ActivationGrid, row_name
from jaxq.planning.integer.ops import widest
from jaxq.planning.program import Program
from jaxq.runtime.meshes import in_whole_blocks
from jaxq.runtime.qstate import Entry, activation_entry, observer_for
from jaxq.runtime.transform_vectors import SiteVectors, after_transforms

# At 8 bits, normally distributed values get about 16 steps. A shared grid that gives fewer than this is widened.
_STEPS_FOR_A_TYPICAL_VALUE = 4


class Observed(NamedTuple):
    observer: ObserverState
    bulk: Bulk


@dataclasses.dataclass(frozen=True)
class ActivationRanges(Statistic[ActivationGrid]):
    """Runs an observer on each calibrated grid. Its `given` has the vectors of the transforms before the grid."""

    def subjects(self, program: Program) -> Iterable[tuple[str, ActivationGrid]]:
        return program.calibrated_grids.items()

    def shapes(self, subject: ActivationGrid) -> Any:
        def for_each_scale(leaf: Any) -> Any:
            return jax.ShapeDtypeStruct(subject.layer_shape + leaf.shape, leaf.dtype)

        number: Any = jax.ShapeDtypeStruct((), jnp.float32)
        return Observed(jax.tree.map(for_each_scale, _shapes_for_one_scale(subject.spec)), Bulk(number, number))

    def update(
        self, subject: ActivationGrid, state: Observed, x: Array, given: SiteVectors | None, scope: Scope
    ) -> Any:
        if given and subject.roles:
            x = after_transforms(subject.transforms, subject.roles, x, given)
        observer, x = observer_for(subject.spec, subject.granularity), in_whole_blocks(x, subject.granularity)
        # The state is held without the axes that share a scale, so that batches of any rank can add to it.
        laid_out = _reshaped_like(state.observer, jax.eval_shape(lambda: observer.init(x.shape)))
        return Observed(_reshaped_like(observer.update(laid_out, x), state.observer), add_to_bulk(state.bulk, x))


@functools.lru_cache(maxsize=64)
def _shapes_for_one_scale(spec: Spec) -> ObserverState:
    return jax.eval_shape(observer_for(spec).init)


def _reshaped_like(state: ObserverState, like: ObserverState) -> ObserverState:
    return jax.tree.map(lambda leaf, other: leaf.reshape(other.shape), state, like)


def activation_entries(
    planned: Mapping[str, ActivationGrid], observed: Mapping[str, Observed], extremes: list[Extremes]
) -> tuple[dict[str, Entry], dict[str, float]]:
    """Returns the activations' entries of `qstate`, and their outliers.

    A shared grid with too few codes for its values gets 16 bits, or is left out.
    """

    def entry(grid: ActivationGrid) -> Entry:
        return activation_entry(observed[grid.name].observer, spec=grid.spec, shared=grid.is_shared)

    grids, bulks = dict(planned), {name: each.bulk for name, each in observed.items()}
    entries = {name: entry(grid) for name, grid in grids.items()}
    shared = {name: grid for name, grid in grids.items() if grid.is_shared}
    widened = {
        name: widest(grid.spec)
        for name, grid in shared.items()
        if find_outliers({name: grid}, entries, bulks, _STEPS_FOR_A_TYPICAL_VALUE)
    }
    for name, spec in (widened | mended_specs({name: grid.spec for name, grid in shared.items()}, extremes)).items():
        if spec is None:
            del grids[name], entries[name]
        else:
            grids[name] = dataclasses.replace(grids[name], spec=spec)
            entries[name] = entry(grids[name])
    return entries, find_outliers(grids, entries, bulks)


def check_observed(grids: Mapping[str, ActivationGrid], observed: Mapping[str, Observed]) -> None:
    unseen, idle = [], []
    for name, (state, _) in observed.items():
        seen, low, high = (checks.readable(leaf, wait=True) for leaf in (state.seen, state.low, state.high))
        if seen is None or low is None or high is None:
            continue
        layers = grids[name].layers.indices()
        unseen += [] if all(seen[layer].all() for layer in layers) else [name]
        for layer in layers:
            if (zeros := (low[layer] == 0) & (high[layer] == 0)).any():
                share = "" if zeros.all() else f" ({zeros.sum()} of {zeros.size} scales)"
                idle.append(row_name(name, layer) + share)
    if unseen:
        raise ValueError(
            f"batches gave no finite value to the activations of {', '.join(unseen)}. Pass at least one batch that "
            "reaches each site (a generator can be read only once), or make these activations dynamic."
        )
    if idle:
        warn(
            f"These sites saw only zeros, so their range is a guess: {listed(idle)}. Unless they are to be trained, "
            "calibrate with batches that reach them, or add a rule that makes their activations dynamic."
        )

"""The energy and the largest magnitude of each input channel, which smoothing and weighted ranges start from."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.calibrate import ranges
from jaxq.collect.statistic import Statistic
from jaxq.core.devices import replicated
from jaxq.graph.evaluate import Scope
from jaxq.planning.program import Program
from jaxq.planning.sites import Site
from jaxq.runtime.transform_vectors import SiteVectors, after_transforms


class Moments(NamedTuple):
    """Each input channel's sum of squares and largest magnitude, over all tokens."""

    energy: Array
    largest: Array


@dataclasses.dataclass(frozen=True)
class InputMoments(Statistic[Site]):
    """Collects `Moments` under each `input_name`. Given a site's vectors, it measures the transformed input."""

    input_names: frozenset[str]

    def subjects(self, program: Program) -> Iterable[tuple[str, Site]]:
        return [(str(site.input_name), site) for site in program.sites if site.input_name in self.input_names]

    def shapes(self, subject: Site) -> Any:
        return Moments(*[jax.ShapeDtypeStruct((subject.layout.inputs,), jnp.float32)] * 2)  # type: ignore[arg-type]

    def update(self, subject: Site, state: Moments, x: Array, given: SiteVectors | None, scope: Scope) -> Moments:
        x = counted_or_zero(x)
        rows = subject.input_rows(
            x if given is None else after_transforms(subject.transforms, subject.activation, x, given)
        )
        return Moments(state.energy + (rows * rows).sum(0), jnp.maximum(state.largest, abs(rows).max(0, initial=0)))


def counted_or_zero(x: Array) -> Array:
    """Returns `x` as float32 on every device, with zero for each value that ranges ignore, such as NaN."""
    x, kept = ranges.counted(replicated(x))
    return jnp.where(kept, x, 0)

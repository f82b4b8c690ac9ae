"""GPTQ's statistic: `x.T @ x` of each site's input. An expert's comes from the rows that were routed to it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.collect.statistic import Statistic
from jaxq.core import checks
from jaxq.core.devices import replicated
from jaxq.core.rounding import widen
from jaxq.core.warn import listed, warn
from jaxq.graph.evaluate import Scope
from jaxq.kernels.tiles import over_tiles
from jaxq.methods.gptq.matrices import input_matrices, matrix_view
from jaxq.methods.gptq.solver import finite
from jaxq.planning.program import Program
from jaxq.planning.sites import Site

_TILE = 128  # An expert's sum is updated with this many rows at a time.


class Sums(NamedTuple):
    hessian: Array  # The shape is [G, K, K], with the letters of `matrices.py`.
    drift: Array | None = None  # The shape is [G, K, N]. Only sequential GPTQ has it.


@dataclasses.dataclass(frozen=True)
class Hessians(Statistic[Site]):
    """Sums `x.T @ x` at the named sites. Sites that read the same weight values in the same way share a state."""

    site_names: frozenset[str]

    def subjects(self, program: Program) -> Iterable[tuple[str, Site]]:
        return [(hessian_key(site), site) for site in program.sites if site.name in self.site_names]

    def shapes(self, subject: Site) -> Any:
        groups, inputs, _ = matrix_view(subject).shape
        return Sums(jax.ShapeDtypeStruct((groups, inputs, inputs), jnp.float32))  # type: ignore[arg-type]

    def update(self, subject: Site, state: Sums, x: Array, given: None, scope: Scope) -> Sums:
        x = finite(widen(replicated(x)))
        if subject.routing:
            gram = _gram_per_expert(subject.input_rows(x), scope[subject.routing[0]])
        else:
            inputs = input_matrices(subject, x)
            gram = jnp.einsum("gkt,gjt->gkj", inputs, inputs, precision="highest")
        return state._replace(hessian=state.hessian + gram)


def hessian_key(site: Site) -> str:
    return repr(matrix_view(site))


def _gram_per_expert(x: Array, group_sizes: Array) -> Array:
    """Returns `x.T @ x` of each expert's rows as [E, K, K], from [M, K] rows that are sorted by expert."""
    (rows, inputs), size = x.shape, min(len(x), _TILE)

    def step(sums: Array, expert: Array, first: Array, end: Array) -> Array:
        index = first + jnp.arange(size, dtype=jnp.int32)
        tile = jnp.where((index < end)[:, None], x[jnp.minimum(index, rows - 1)], 0)
        return sums.at[expert].add(jnp.matmul(tile.T, tile, precision="highest"))

    sums = jnp.zeros((len(group_sizes), inputs, inputs), jnp.float32)
    return over_tiles(step, sums, group_sizes, rows, size) if rows else sums


def warn_of_idle_experts(energies: Mapping[str, Array]) -> None:
    """Warns of the experts whose Hessian is zero, which GPTQ rounds to nearest.

    `energies` maps a site's name in the report to the trace of each expert's Hessian.
    """
    known = {name: checks.readable(energy, wait=True) for name, energy in energies.items()}
    if idle := [f"expert {i} of {name}" for name, x in known.items() if x is not None for i in np.flatnonzero(x == 0)]:
        warn(
            f"No token reached {listed(idle)}, so GPTQ rounds {'it' if len(idle) == 1 else 'them'} to nearest. "
            "Calibrate with more batches, or more varied ones."
        )

"""The calibration statistics of a mixture of experts: each expert's come from the rows that were routed to it."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core import checks
from jaxq.core.warn import warn
from jaxq.kernels.tiles import over_tiles
from jaxq.model.mistakes import listed

_TILE = 128  # rows for each update of an expert's sum


def gram_per_expert(x: Array, group_sizes: Array) -> Array:
    """From [M, K] rows that are sorted by expert, `x.T @ x` of each expert's rows: [E, K, K]."""
    (rows, inputs), size = x.shape, min(len(x), _TILE)

    def step(sums: Array, expert: Array, first: Array, end: Array) -> Array:
        index = first + jnp.arange(size, dtype=jnp.int32)
        tile = jnp.where((index < end)[:, None], x[jnp.minimum(index, rows - 1)], 0)
        return sums.at[expert].add(jnp.matmul(tile.T, tile, precision="highest"))

    sums = jnp.zeros((len(group_sizes), inputs, inputs), jnp.float32)
    return over_tiles(step, sums, group_sizes, rows, size) if rows else sums


def warn_of_idle_experts(energies: Mapping[str, Array]) -> None:
    """By the report's name, the trace of each expert's Hessian. GPTQ rounds to nearest where it is zero."""
    known = {name: checks.readable(energy, wait=True) for name, energy in energies.items()}
    if idle := [f"expert {i} of {name}" for name, x in known.items() if x is not None for i in np.flatnonzero(x == 0)]:
        warn(
            f"No token reached {listed(idle)}, so GPTQ rounds {'it' if len(idle) == 1 else 'them'} to nearest. "
            "Calibrate with more batches, or more varied ones."
        )

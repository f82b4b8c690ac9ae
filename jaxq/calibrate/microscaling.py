"""Grids with a one-byte scale per block, as in MX and NVFP4. An `extent` is a block's largest magnitude."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks, Shape
from jaxq.core.grid import Grid
from jaxq.core.qtype import QType
from jaxq.core.rounding import divide
from jaxq.core.scales import ScaleDtype
from jaxq.core.two_level import BYTE_MULTIPLIERS, byte_multipliers


def check_symmetric(scale_dtype: ScaleDtype, symmetric: bool) -> None:
    if byte_multipliers(scale_dtype) and not symmetric:
        raise ValueError(f"scale_dtype={scale_dtype} is for symmetric grids. Use a signed or float type, as it is.")


def covering_grid(extent: Array, dtype: QType, blocks: Blocks, kind: str) -> Grid:
    """Build the grid by the format's own rule, which may clip a block's largest values."""
    levels, element = BYTE_MULTIPLIERS[kind], element_of(dtype)
    scale = levels.tensor_scale(jnp.max(extent, keepdims=True, initial=0), element.largest)
    zero_point = jnp.full((1,) * extent.ndim, element.middle, jnp.int32)
    return Grid(scale, zero_point, dtype, blocks, levels.covering(extent, element.largest, scale), kind)


def without_clipping(grid: Grid, extent: Array) -> Grid:
    scaled = divide(extent, grid.step)
    clips = grid.element.clips(scaled, grid.element.nearest(scaled, float(grid.element.middle)))
    return _shifted(grid, clips.astype(jnp.int32))


def enclosing_grid(extent: Array, dtype: QType, blocks: Blocks, kind: str) -> Grid:
    """Build the grid with each scale rounded up, so that no value lies beyond the last code."""
    grid = covering_grid(extent, dtype, blocks, kind)
    return _shifted(grid, (extent > grid.step * grid.element.largest).astype(jnp.int32))


def with_least_error(grid: Grid, values: Array, shared: Shape, importance: Array | None) -> Grid:
    """Give each block the best of the scales near its own. Its own is tried first, so the result is never worse."""

    def keep_better(best: tuple[Array, Array], offset: Array) -> tuple[Any, None]:
        step = _shifted(grid, offset).step
        scaled = values / step
        squares = jnp.square(grid.element.nearest(scaled, float(grid.element.middle)) - scaled)
        error = (squares if importance is None else squares * importance).sum(shared, keepdims=True)
        error *= jnp.square(step / grid.step)
        return (jnp.minimum(error, best[0]), jnp.where(error < best[0], offset, best[1])), None

    start = jnp.full_like(grid.step, np.inf), jnp.zeros_like(grid.step, jnp.int32)
    offsets = jnp.array(BYTE_MULTIPLIERS[grid.multiplier_type].search_offsets, jnp.int32)
    return _shifted(grid, lax.scan(keep_better, start, offsets)[0][1])


def _shifted(grid: Grid, offset: Array) -> Grid:
    moved = jnp.clip(grid.leaves[2].astype(jnp.int32) + offset, *BYTE_MULTIPLIERS[grid.multiplier_type].chosen_bytes)
    return grid._replace(multiplier=moved.astype(jnp.uint8))

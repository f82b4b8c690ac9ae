"""The quantized backward pass of a mixture of experts. Each tile of rows has that of an ordinary dot."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxq.calibrate.spec import Spec
from jaxq.core.noise import mixed
from jaxq.kernels.tiles import over_tiles, tile_size
from jaxq.ops.backward.dot import DotBackward
from jaxq.ops.expert_axes import ExpertAxes


@dataclasses.dataclass(frozen=True)
class ExpertsBackward:
    spec: Spec
    axes: ExpertAxes

    def keep(self, x: Any, table: Any, group_sizes: Array) -> tuple[Any, ...]:
        return x, table, group_sizes

    def cotangents(self, gradient: Array, seed: Array, x: Any, table: Any, group_sizes: Array) -> tuple[Array, Array]:
        axes, rows = self.axes, x.shape[0]
        size, dot = tile_size(rows, len(group_sizes)), DotBackward(self.spec, *axes.dot_of_one_expert())
        gradient = gradient.transpose(0, *(1 + axes.free.index(axis) for axis in sorted(axes.free)))

        def for_tile(expert: Array, first: Array, end: Array) -> tuple[Array, Array]:
            # The last row of the expert stands in for those past it, with no gradient, so that another expert's values
            # reach neither the scales nor the sums.
            places = first + jnp.arange(size, dtype=jnp.int32)
            taken, is_own = jnp.minimum(places, end - 1), jnp.expand_dims(places < end, range(1, gradient.ndim))
            own = jnp.where(is_own, gradient[taken], 0)
            return dot.cotangents(own, mixed(seed + jnp.uint32(first)), x[taken], table[axes.index_of(expert, table)])

        def to_rows(total: Array, *tile: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(total, for_tile(*tile)[0], tile[1], 0)

        def to_table(total: Array, *tile: Array) -> Array:
            return total.at[axes.index_of(tile[0], table)].add(for_tile(*tile)[1])

        def over_all_tiles(step: Any, shape: tuple[int, ...]) -> Array:
            return over_tiles(step, jnp.zeros_like(gradient, shape=shape), group_sizes, rows, size)

        # With a loop for each, XLA can drop the one whose operand is frozen.
        return over_all_tiles(to_rows, (rows + size, *x.shape[1:]))[:rows], over_all_tiles(to_table, table.shape)

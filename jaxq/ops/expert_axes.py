"""The layout of a table of experts."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.granularity import Shape
from jaxq.ops.dot_lowering import Dimensions


class ExpertAxes(NamedTuple):
    """The role of each axis in a table of experts. Inputs are `[rows, *contracted]`, and results `[rows, *free]`."""

    experts: Shape
    contracted: Shape
    free: Shape

    def matrices(self, table: Array) -> Array:
        """Reshape the table to `[E, K, N]`."""
        return table.transpose(sum(self, ())).reshape([math.prod(table.shape[i] for i in part) for part in self])

    def float_product(self, x: Array, table: Array, group_sizes: Array, **options: Any) -> Array:
        matrices = self.matrices(table)
        result = lax.ragged_dot(x.reshape(x.shape[0], matrices.shape[1]), matrices, group_sizes, **options)
        return result.reshape(x.shape[0], *(table.shape[axis] for axis in self.free))

    def index_of(self, expert: Array, table: Any) -> tuple[Any, ...]:
        """The index that picks one expert's matrix from the table."""
        picked = dict(zip(self.experts, jnp.unravel_index(expert, [table.shape[axis] for axis in self.experts])))
        return tuple(picked.get(axis, slice(None)) for axis in range(table.ndim))

    def dot_of_one_expert(self) -> tuple[Dimensions, tuple[int, int]]:
        """The dimension numbers of rows times one expert's matrix, and the ranks of the two."""
        kept, rank = sorted(self.contracted + self.free), 1 + len(self.contracted)
        return ((tuple(range(1, rank)), tuple(map(kept.index, self.contracted))), ((), ())), (rank, len(kept))

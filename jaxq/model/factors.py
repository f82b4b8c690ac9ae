"""Vectors that multiply a stored parameter along its sites' channels: batch norm's factors, or smoothing's."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.core.granularity import Shape
from jaxq.core.rounding import rounding_barrier, widen
from jaxq.model.integer_ops import FoldLayout
from jaxq.model.sites import InputLayout

Layout: TypeAlias = FoldLayout | InputLayout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    vectors: list[Array]  # each [*stack, channels]
    layouts: tuple[Layout, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, pairs: Iterable[tuple[Any, Array]]) -> "Factors":
        unnamed = {layout.unnamed(): vector for layout, vector in pairs}
        return cls(list(unnamed.values()), tuple(unnamed))

    def whole(self, shape: Shape) -> Array:
        """For each value of the parameter, its factor. That is one where no site reads it."""
        whole = jnp.ones(shape, jnp.float32)
        for vector, layout in zip(self.vectors, self.layouts):
            is_read = on_parameter(jnp.ones_like(vector), layout, shape) > 0
            whole = jnp.where(is_read, on_parameter(vector, layout, shape), whole)
        return whole

    def fold(self, floats: Array) -> Array:
        return _fold(floats, self) if self.layouts else floats


def on_parameter(vector: Array, layout: Layout, shape: Shape) -> Array:
    """For each value of the stored parameter, its channel's entry; zero where the site does not read it."""
    return jax.linear_transpose(layout.view.apply, jax.ShapeDtypeStruct(shape, jnp.float32))(layout.spread(vector))[0]


@jax.jit
def _fold(floats: Array, factors: Factors) -> Array:
    return rounding_barrier(widen(floats) * factors.whole(floats.shape))

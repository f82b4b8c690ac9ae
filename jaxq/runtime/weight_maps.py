"""What is done to a float parameter before it is rounded: a batch norm's factors, and transforms such as smoothing."""

import dataclasses
from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.core.granularity import Shape
from jaxq.core.rounding import rounding_barrier, widen
from jaxq.core.transforms import TRANSFORMS
from jaxq.planning.integer.ops import FoldLayout
from jaxq.planning.roles import InputLayout

Layout: TypeAlias = FoldLayout | InputLayout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChannelVectors:
    """For each site that reads a parameter, a vector with an entry for each of its input or output channels."""

    vectors: list[Array]  # Each has the shape `[*stack, channels]`.
    layouts: tuple[Layout, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, pairs: Iterable[tuple[Layout, Array]]) -> "ChannelVectors":
        unnamed = {layout.unnamed(): vector for layout, vector in pairs}
        return cls(list(unnamed.values()), tuple(unnamed))

    def whole(self, shape: Shape) -> Array:
        """Gives each value of the parameter its channel's entry, or 1 where no site reads the value."""
        whole = jnp.ones(shape, jnp.float32)
        for vector, layout in zip(self.vectors, self.layouts):
            is_read = on_parameter(jnp.ones_like(vector), layout, shape) > 0
            whole = jnp.where(is_read, on_parameter(vector, layout, shape), whole)
        return whole


def on_parameter(vector: Array, layout: Layout, shape: Shape) -> Array:
    """Gives each value of the stored parameter its channel's entry, or 0 where the site does not read the value."""
    return jax.linear_transpose(layout.view.apply, jax.ShapeDtypeStruct(shape, jnp.float32))(layout.spread(vector))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightTransform:
    """One transform of one parameter."""

    for_input: ChannelVectors
    for_weight: ChannelVectors
    name: str = dataclasses.field(metadata={"static": True})
    # This is the parameter's axis of inputs if the transform mixes them, and otherwise None.
    axis: int | None = dataclasses.field(metadata={"static": True})

    def apply(self, values: Array) -> Array:
        return TRANSFORMS[self.name].on_weight(values, self.for_weight.whole(values.shape), self.axis)

    def restore(self, values: Array) -> Array:
        return TRANSFORMS[self.name].restore(values, self.for_input.whole(values.shape), self.axis)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightMap:
    """Maps a parameter to the values that its codes stand for. It multiplies by `factor`, and then applies `mixing`."""

    folded: ChannelVectors
    transforms: list[WeightTransform]

    @property
    def is_identity(self) -> bool:
        return not self.folded.layouts and not self.transforms

    @property
    def mixing(self) -> list[WeightTransform]:
        return [each for each in self.transforms if each.axis is not None]

    def factor(self, shape: Shape) -> Array:
        factor = self.folded.whole(shape)
        for each in self.transforms:
            factor = each.apply(factor) if each.axis is None else factor
        return factor

    def apply(self, floats: Array) -> Array:
        return floats if self.is_identity else _apply(floats, self)


@jax.jit
def _apply(floats: Array, weight_map: WeightMap) -> Array:
    values = rounding_barrier(widen(floats) * weight_map.factor(floats.shape))
    for each in weight_map.mixing:
        values = rounding_barrier(each.apply(values))
    return values

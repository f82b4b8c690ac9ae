"""Changes of basis that a product's input and its weight undergo together, so that the float result stays the same.

A transform has one number for each input channel. A tensor whose codes are those of a transformed weight carries
those numbers as one more leaf, and so still stands for the model's own weight.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
from jax import Array

from jaxq.core import granularity
from jaxq.core.granularity import Blocks

TRANSFORMS: dict[str, "Transform"] = {}


class Transform(abc.ABC):
    """A pair of linear maps with `on_input(x) @ on_weight(w) == x @ w`. A subclass registers itself by its name.

    Both maps get float32 values and a vector that broadcasts against them. `axis` is that of the input channels. It
    is None unless the transform `mixes_inputs`, because a product may sum over several axes.
    """

    name: ClassVar[str]  # The name is a key of `qstate` and is saved in files, so it must never change.
    mixes_inputs: ClassVar[bool] = False  # False if it only multiplies each channel by a factor.

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TRANSFORMS[cls.name] = cls()

    @abc.abstractmethod
    def vectors(self, entry: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the vectors for `on_input` and for `on_weight`, given an entry of `qstate`."""

    @abc.abstractmethod
    def on_input(self, x: Array, vector: Array, axis: int | None) -> Array: ...

    @abc.abstractmethod
    def on_weight(self, w: Array, vector: Array, axis: int | None) -> Array: ...

    def restore(self, w: Array, vector: Array, axis: int | None) -> Array:
        """Undo `on_weight`, given the input's vector. This is the transpose of `on_input`."""
        if not self.mixes_inputs:
            return self.on_input(w, vector, axis)
        return jax.linear_transpose(lambda x: self.on_input(x, vector, axis), w)(w)[0]

    def restore_input(self, x: Array, vector: Array, axis: int | None) -> Array:
        """Undo `on_input`, given the weight's vector."""
        return jax.linear_transpose(lambda w: self.on_weight(w, vector, axis), x)(x)[0]


class Carried(NamedTuple):
    """The static description of one of a tensor's transforms. The leaf that goes with it is the input's vector."""

    name: str
    axis: int | None = None  # It is counted from the end.
    blocks: Blocks = ()  # The vector is laid out as a grid's scales are.

    @property
    def transform(self) -> Transform:
        return TRANSFORMS[self.name]


def restored(values: Array, transforms: Sequence[tuple[Carried, Array]]) -> Array:
    """Convert the values of a transformed weight back to those of the model's own weight."""
    for carried, vector in reversed(transforms):
        values = carried.transform.restore(
            values, granularity.spread(vector, carried.blocks, values.shape), carried.axis
        )
    return values

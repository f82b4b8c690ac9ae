"""A grid laid out for data of one shape: what ops compute with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core import granularity
from jaxq.core.element import IntegerElement, element_of
from jaxq.core.granularity import Blocks, Shape
from jaxq.core.qtype import QType


class Grid(NamedTuple):
    """Leaves of the data's rank, as `granularity` describes, and the static facts about them."""

    scale: Array  # with a multiplier: the float scale per channel
    zero_point: Array
    dtype: QType
    blocks: Blocks = ()
    multiplier: Array | None = None  # blockwise expansion: a small integer per block
    multiplier_bits: int = 0

    @property
    def element(self) -> IntegerElement:
        return element_of(self.dtype)

    @property
    def leaves(self) -> tuple[Array, ...]:
        return (self.scale, self.zero_point) + (() if self.multiplier is None else (self.multiplier,))

    @property
    def counts(self) -> Shape:
        """How many grids there are along each axis."""
        return jnp.broadcast_shapes(*(leaf.shape for leaf in self.leaves))

    @property
    def step(self) -> Array:
        """The real distance between two neighbouring codes."""
        return self.scale if self.multiplier is None else self.multiplier.astype(jnp.float32) * self.scale

    def map(self, fn: Callable[[Array], Array], **changes: Any) -> "Grid":
        multiplier = None if self.multiplier is None else fn(self.multiplier)
        return self._replace(scale=fn(self.scale), zero_point=fn(self.zero_point), multiplier=multiplier, **changes)

    def spread(self, shape: Shape, axes: Shape | None = None) -> "Grid":
        """The same grid with one entry per index in place of blocks, on `axes` or on all."""
        chosen = tuple(b for b in self.blocks if axes is None or b[0] + len(shape) in axes)
        kept = tuple(b for b in self.blocks if b not in chosen)
        return self.map(lambda leaf: granularity.spread(leaf, chosen, shape), blocks=kept) if chosen else self

    def describe(self) -> str:
        sizes = granularity.block_sizes(self.blocks, self.scale.ndim)
        axes = [str(i) for i, (n, size) in enumerate(zip(self.counts, sizes)) if n != 1 and size == 1]
        parts = [f"per channel on axis {', '.join(axes)}"] if axes else []
        parts += [f"blocks of {size} on axis {i}" for i, size in enumerate(sizes) if size > 1]
        parts += [f"{self.multiplier_bits}-bit multipliers"] if self.multiplier_bits else []
        return ", ".join(parts) or "per tensor"


def multiplier_dtype(bits: int) -> np.dtype:
    """The storage of multipliers, which run from 1 to `2**bits`."""
    return np.dtype(np.uint8 if bits < 8 else np.uint16)

"""A grid laid out for data of one shape: what ops compute with."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.core import granularity
from jaxq.core.element import Element, element_of
from jaxq.core.granularity import Blocks, Shape
from jaxq.core.qtype import QType
from jaxq.core.rounding import widen
from jaxq.core.scales import ScaleDtype
from jaxq.core.two_level import BYTE_MULTIPLIERS, ByteMultipliers, MultiplierType

LEAF_NAMES = "scale", "zero_point", "multiplier"  # pytree keys, which saved checkpoints hold


class Grid(NamedTuple):
    """Leaves of the data's rank, as `granularity` describes, and the static facts about them."""

    scale: Array  # with a multiplier: the float scale that blocks share
    zero_point: Array
    dtype: QType
    blocks: Blocks = ()
    multiplier: Array | None = None  # per block, as `two_level` stores it. While it is learned, its float32 value
    multiplier_type: MultiplierType = 0
    scale_dtype: ScaleDtype = None  # how a tensor stores `scale`, which has that type or float32 values that fit it

    @classmethod
    def from_leaves(
        cls,
        leaves: Iterable[Any],
        dtype: QType,
        blocks: Blocks = (),
        multiplier_type: MultiplierType = 0,
        scale_dtype: ScaleDtype = None,
    ) -> "Grid":
        """The reverse of `leaves`."""
        scale, zero_point, *rest = leaves
        return cls(scale, zero_point, dtype, blocks, next(iter(rest), None), multiplier_type, scale_dtype)

    @property
    def element(self) -> Element:
        return element_of(self.dtype)

    @property
    def leaves(self) -> tuple[Array, ...]:
        return (self.scale, self.zero_point) + (() if self.multiplier is None else (self.multiplier,))

    @property
    def byte_multipliers(self) -> ByteMultipliers | None:
        """Their format, for MX and NVFP4."""
        return BYTE_MULTIPLIERS.get(self.multiplier_type)

    @property
    def is_expansion(self) -> bool:
        return self.multiplier is not None and self.byte_multipliers is None

    @property
    def counts(self) -> Shape:
        """How many grids there are along each axis."""
        return jnp.broadcast_shapes(*(leaf.shape for leaf in self.leaves))

    @property
    def has_own_zero_points(self) -> bool:
        """Whether each scale has one that may change with it."""
        return self.zero_point.shape == self.counts and self.multiplier is None and self.dtype.is_integer

    @property
    def wide_scale(self) -> Array:
        """`scale` to compute with: float32, whatever a tensor stores or a `tree.map` has cast it to."""
        dtype = getattr(self.scale, "dtype", None)
        return widen(self.scale) if dtype in (jnp.bfloat16, jnp.float16, jnp.float64) else self.scale

    def widened(self) -> "Grid":
        """The same values, stored with float32 scales. A blockwise expansion stays one."""
        if self.byte_multipliers:
            return Grid(self.step, self.zero_point, self.dtype, self.blocks)
        return self._replace(scale=self.wide_scale, scale_dtype=None)

    @property
    def step(self) -> Array:
        """What a decoded code is multiplied by. For integers, the real distance between two neighbours."""
        return self.times_multiplier(self.wide_scale)

    def times_multiplier(self, x: Array) -> Array:
        if self.multiplier is None:
            return x
        if (levels := self.byte_multipliers) and self.multiplier.dtype != jnp.float32:
            return levels.decode(self.multiplier) * x
        return self.multiplier.astype(jnp.float32) * x

    def map(self, fn: Callable[[Array], Array], **changes: Any) -> "Grid":
        return jax.tree.map(fn, self)._replace(**changes)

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
        parts += [f"{self.multiplier_type}-bit multipliers"] if self.is_expansion else []
        stored_as = self.multiplier_type if self.byte_multipliers else self.scale_dtype
        return (", ".join(parts) or "per tensor") + ("" if stored_as is None else f", {stored_as} scales")


jax.tree_util.register_pytree_node(
    Grid,
    lambda grid: (grid.leaves, (grid.dtype, grid.blocks, grid.multiplier_type, grid.scale_dtype)),
    lambda static, leaves: Grid.from_leaves(leaves, *static),
)

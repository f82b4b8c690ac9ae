"""A grid laid out for data of one shape, which is the form that ops compute with."""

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

LEAF_NAMES = "scale", "zero_point", "multiplier"  # These pytree keys are stored in saved checkpoints.


class Grid(NamedTuple):
    """A grid's leaves and its static description. The leaves have the data's rank, as `granularity` explains."""

    scale: Array  # If there is a multiplier, this is the float scale that the blocks share.
    zero_point: Array
    dtype: QType
    blocks: Blocks = ()
    # There is one multiplier per block, stored as `two_level` describes. While it is learned, it is a float32 value.
    multiplier: Array | None = None
    multiplier_type: MultiplierType = 0
    # A tensor stores `scale` in this type. Here `scale` has that type, or is float32 with values that fit it.
    scale_dtype: ScaleDtype = None

    @classmethod
    def from_leaves(
        cls,
        leaves: Iterable[Any],
        dtype: QType,
        blocks: Blocks = (),
        multiplier_type: MultiplierType = 0,
        scale_dtype: ScaleDtype = None,
    ) -> "Grid":
        """Build a grid from the arrays that `leaves` returns."""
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
        """The format of the multipliers for MX and NVFP4, and None for other grids."""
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
        """Whether each scale has its own zero point, which can then change together with it."""
        return self.zero_point.shape == self.counts and self.multiplier is None and self.dtype.is_integer

    @property
    def wide_scale(self) -> Array:
        """`scale` as float32, whichever type a tensor stores it in or a `tree.map` has cast it to."""
        dtype = getattr(self.scale, "dtype", None)
        return widen(self.scale) if dtype in (jnp.bfloat16, jnp.float16, jnp.float64) else self.scale

    def widened(self) -> "Grid":
        """Return the same grid with float32 scales. A blockwise expansion keeps its multipliers."""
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
        """Return the same grid with one entry per index in place of blocks, on `axes` or by default on all axes."""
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

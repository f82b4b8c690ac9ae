"""The form in which kernels take a quantized operand."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.granularity import spread
from jaxq.core.packing import Packing, codes_per_byte, unpack_codes
from jaxq.core.qtype import QType
from jaxq.core.rounding import subtract_zero_point

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A stack of code matrices, `[stack, rows, depth]` or `[stack, depth, rows]`. Depth is contracted.

    Both orders are kept because transposing weights costs more than a small product. Scales that are
    constant along the depth are the caller's to apply to the result.
    """

    codes: Array
    zero_point: Array
    scale: Array | None  # per block of the depth, or None
    dtype: QType = dataclasses.field(metadata=_STATIC)
    depth_axis: int = dataclasses.field(default=-1, metadata=_STATIC)
    block: int = dataclasses.field(default=1, metadata=_STATIC)
    packed: bool = dataclasses.field(default=False, metadata=_STATIC)  # along the depth

    @property
    def row_axis(self) -> int:
        return -3 - self.depth_axis

    @property
    def rows(self) -> int:
        return self.codes.shape[self.row_axis]

    @property
    def per_byte(self) -> int:
        return codes_per_byte(self.dtype) if self.packed else 1

    @property
    def depth(self) -> int:
        return self.codes.shape[self.depth_axis] * self.per_byte

    def map(self, fn: Callable[[Array], Array]) -> "Matrix":
        return jax.tree.map(fn, self)

    def unpacked(self) -> "Matrix":
        if not self.packed:
            return self
        codes = unpack_codes(self.codes, self.dtype, Packing(self.depth_axis))
        return dataclasses.replace(self, codes=codes, packed=False)

    def depth_last(self) -> "Matrix":
        return self if self.depth_axis == -1 else dataclasses.replace(self.map(lambda x: x.mT), depth_axis=-1)

    def depth_slice(self, start: int, stop: int) -> "Matrix":
        """`start` lies on a block's and a byte's edge."""

        def cut(leaf: Array, unit: int) -> Array:
            return lax.slice_in_dim(leaf, start // unit, -(-stop // unit), axis=leaf.ndim + self.depth_axis)

        grid = self.map(lambda x: x if x is self.codes or x.shape[self.depth_axis] == 1 else cut(x, self.block))
        return dataclasses.replace(grid, codes=cut(self.codes, self.per_byte))

    def per_code(self, leaf: Array) -> Array:
        """A zero point or scale, repeated to broadcast against the unpacked codes."""
        return spread(leaf, ((self.depth_axis, self.block),), (self.depth,) * 3)

    def values(self) -> Array:
        """`codes - zero_point`, times the block scales, as float32."""
        whole = subtract_zero_point(self.unpacked().codes, self.per_code(self.zero_point))
        return whole if self.scale is None else whole * self.per_code(self.scale)


def stacked_dot(x: Array, w: Array, depth_axis: int, dtype: Any = jnp.float32) -> Array:
    """`[..., m, depth]` times `w`, giving `[..., m, rows]`, with no precision given up."""
    stack = tuple(range(x.ndim - 2))
    dimensions = ((x.ndim - 1,), (w.ndim + depth_axis,)), (stack, stack)
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return lax.dot_general(x, w, dimensions, precision, dtype)

"""Reading and writing some places of a tensor's arrays, at a cost that follows their number."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks, Shape, block_sizes, grouped
from jaxq.core.packing import Packing, field, pack_codes, unpack_codes
from jaxq.core.qtype import QType
from jaxq.core.sizes import at_most


class Points(NamedTuple):
    """Places on some axes, each with the whole of the other axes.

    Their values have a leading axis of points, and then the tensor's axes, with length 1 where those are indexed.
    """

    indices: dict[int, Array]  # by axis, in order, and all in range
    written: Array  # False for a point to skip. The others are distinct

    @property
    def size(self) -> int:
        return self.written.shape[0]

    def window(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.indices else n for axis, n in enumerate(shape))

    def read(self, x: Array) -> Array:
        if not self.indices:
            return x[None]
        numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), tuple(self.indices))
        return lax.gather(x, jnp.stack(list(self.indices.values()), 1), numbers, self.window(x.shape), mode="clip")

    def write(self, x: Array, values: Array, add: bool = False) -> Array:
        values = jnp.broadcast_to(values.astype(x.dtype), (self.size, *self.window(x.shape)))
        if not self.indices:
            return values[0]
        outside = -1 - jnp.arange(self.size, dtype=jnp.int32)
        indices = jnp.stack([jnp.where(self.written, index, outside) for index in self.indices.values()], 1)
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim + 1)), (), tuple(self.indices))
        return (lax.scatter_add if add else lax.scatter)(
            x, indices, values, numbers, unique_indices=not add, mode="drop"
        )


def first_alike(keys: list[Array]) -> Array:
    """For each position, the first that has the same keys."""
    positions = jnp.arange(keys[0].shape[0], dtype=jnp.int32)
    *ordered, order = lax.sort([*keys, positions], num_keys=len(keys) + 1)
    starts_a_run = jnp.stack([key != jnp.roll(key, 1) for key in ordered]).any(0)
    return jnp.zeros_like(order).at[order].set(order[lax.cummax(jnp.where(starts_a_run, positions, 0))])


class Groups(NamedTuple):
    """The points as one leaf of a grid sees them. A group is the values that share an entry of the leaf."""

    entries: Points  # in the leaf. One point of each covered group is written
    may_be_covered: bool  # whether there are enough points to overwrite all of a group
    is_one_to_one: bool  # whether each point is a whole group
    first: Array | None  # for each point, the first one in its group. None if no two are in the same
    leads: Array  # whether a point is written, and is the first in its group
    counts: Shape
    blocks: Blocks
    blank: Array | None = None  # of shape `counts`: at each lead, the groups that get their first values but zeros

    @staticmethod
    def spans(points: Points, leaf: Array, blocks: Blocks, shape: Shape) -> dict[int, int]:
        """How many neighbours share an entry, along each axis that is indexed."""
        sizes = block_sizes(blocks, len(shape))
        return {axis: shape[axis] if leaf.shape[axis] == 1 else sizes[axis] for axis in points.indices}

    @classmethod
    def of(cls, points: Points, leaf: Array, blocks: Blocks, shape: Shape) -> "Groups":
        spans = cls.spans(points, leaf, blocks, shape)
        indices = {axis: index // spans[axis] for axis, index in points.indices.items()}
        layout = (points.size, *points.window(leaf.shape)), blocks
        if all(span == 1 for span in spans.values()):
            return cls(Points(indices, points.written), True, True, None, points.written, *layout)
        first = None if points.size == 1 else first_alike([points.written, *indices.values()])
        leads = points.written & (True if first is None else first == jnp.arange(points.size, dtype=jnp.int32))
        # The last block may be short.
        smallest = math.prod(span if shape[a] % span == 0 else 1 for a, span in spans.items())
        if at_most(points.size + 1, smallest):
            return cls(Points(indices, jnp.zeros_like(leads)), False, False, first, leads, *layout)
        found = points.written.astype(jnp.int32)
        found = found if first is None else jax.ops.segment_sum(found, first, points.size)[first]
        covered = found == math.prod(jnp.minimum(n, shape[a] - indices[a] * n) for a, n in spans.items())
        return cls(Points(indices, covered & leads), True, False, first, leads, *layout)

    @property
    def may_be_renewed(self) -> bool:
        return self.may_be_covered or self.blank is not None

    def per_point(self, x: Array) -> Array:
        """A vector with one value for each point, to broadcast against their entries."""
        return x.reshape(-1, *(1,) * (len(self.counts) - 1))

    def max(self, values: Array) -> Array:
        """The highest of `values` in each point's group."""
        lowest = -jnp.inf if values.dtype == jnp.float32 else -(2**31)
        values, shared = grouped(values, self.counts, self.blocks, lowest)
        highest = values.max(shared).reshape(self.counts)
        return highest if self.first is None else jax.ops.segment_max(highest, self.first, self.counts[0])[self.first]

    def replace(self, leaf: Array, new: Array) -> Array:
        """The leaf with `new` entries for the groups that are covered or blank."""
        if self.blank is None:
            return self.entries.write(leaf, new) if self.may_be_covered else leaf
        renewed = self.blank | self.per_point(self.entries.written)
        new = jnp.where(renewed, new.astype(leaf.dtype), self.entries.read(leaf))
        return self.entries._replace(written=self.leads).write(leaf, new)


def read_codes(stored: Array, points: Points, dtype: QType, packing: Packing | None) -> Array:
    if packing is None:
        return points.read(stored)
    if stored.ndim + packing.axis not in points.indices:
        return unpack_codes(points.read(stored), dtype, packing)
    in_bytes, place = _in_bytes(stored, points, dtype, packing)
    codes = field(in_bytes.read(stored).astype(jnp.int32), dtype, place).astype(element_of(dtype).storage)
    return codes.reshape(*codes.shape, *(1,) * (len(packing.flattened or (0,)) - 1))


def write_codes(stored: Array, codes: Array, points: Points, dtype: QType, packing: Packing | None) -> Array:
    """Where bytes run over flattened axes, `points` indexes all of those or none."""
    if packing is None:
        return points.write(stored, codes)
    if stored.ndim + packing.axis not in points.indices:
        return points.write(stored, pack_codes(codes, dtype, packing))
    # Two points may share a byte, so each adds the change in its own bits.
    in_bytes, place = _in_bytes(stored, points, dtype, packing)
    old, width = in_bytes.read(stored), element_of(dtype).packed_bits
    shift = (place * width).astype(jnp.uint8)
    mask = jnp.uint8(2**width - 1) << shift
    return in_bytes.write(stored, ((codes.astype(jnp.uint8).reshape(old.shape) << shift) & mask) - (old & mask), True)


def _in_bytes(stored: Array, points: Points, dtype: QType, packing: Packing) -> tuple[Points, Array]:
    """For points that index the packed axis: their bytes, and which code of its byte each one is."""
    first, lengths = stored.ndim + packing.axis, packing.flattened or (0,)
    position = sum(points.indices[first + i] * math.prod(lengths[i + 1 :]) for i in range(len(lengths)))
    kept = {axis: i for axis, i in points.indices.items() if axis < first or (axis > first and not packing.flattened)}
    byte, place = jnp.divmod(position, element_of(dtype).codes_per_byte)
    return Points(dict(sorted((kept | {first: byte}).items())), points.written), place.reshape(-1, *(1,) * stored.ndim)

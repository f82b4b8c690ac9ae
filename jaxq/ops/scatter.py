"""Reading and writing selected places of a tensor's arrays, at a cost that is proportional to their number."""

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
    """Positions along some axes, each of which selects the whole of the other axes.

    Their values have a leading axis of points, followed by the tensor's axes, of which the indexed ones have length 1.
    """

    indices: dict[int, Array]  # The keys are axes in increasing order, and all indices are in range.
    written: Array  # This is False for a point to skip. The remaining points are distinct.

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
    """For each position, find the first position that has the same keys."""
    positions = jnp.arange(keys[0].shape[0], dtype=jnp.int32)
    *ordered, order = lax.sort([*keys, positions], num_keys=len(keys) + 1)
    starts_a_run = jnp.stack([key != jnp.roll(key, 1) for key in ordered]).any(0)
    return jnp.zeros_like(order).at[order].set(order[lax.cummax(jnp.where(starts_a_run, positions, 0))])


class Groups(NamedTuple):
    """The points, grouped by their entry in one leaf of a grid. A group is the values that share such an entry."""

    entries: Points  # These are positions in the leaf. One point of each fully overwritten group is marked as written.
    may_be_covered: bool  # Whether there are enough points to overwrite a whole group.
    is_one_to_one: bool  # Whether each point is a whole group.
    # For each point, this is the first point in its group. It is None if no two points share a group.
    first: Array | None
    leads: Array  # Whether each point is written and is the first in its group.
    counts: Shape
    blocks: Blocks
    # This has shape `counts`. At each leading point, it marks the groups that get their first nonzero values.
    blank: Array | None = None

    @staticmethod
    def spans(points: Points, leaf: Array, blocks: Blocks, shape: Shape) -> dict[int, int]:
        """Return how many neighbours share an entry along each indexed axis."""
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
        """Reshape a vector with one value per point, so that it broadcasts against the points' entries."""
        return x.reshape(-1, *(1,) * (len(self.counts) - 1))

    def max(self, values: Array) -> Array:
        """Return the highest of `values` in each point's group."""
        lowest = -jnp.inf if values.dtype == jnp.float32 else -(2**31)
        values, shared = grouped(values, self.counts, self.blocks, lowest)
        highest = values.max(shared).reshape(self.counts)
        return highest if self.first is None else jax.ops.segment_max(highest, self.first, self.counts[0])[self.first]

    def replace(self, leaf: Array, new: Array) -> Array:
        """Return the leaf with `new` entries for the groups that are fully overwritten or blank."""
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
    """Write codes at `points`. If several axes were flattened for packing, `points` must index all of them or none."""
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
    """Convert points that index the packed axis to their bytes and their positions within those bytes."""
    first, lengths = stored.ndim + packing.axis, packing.flattened or (0,)
    position = sum(points.indices[first + i] * math.prod(lengths[i + 1 :]) for i in range(len(lengths)))
    kept = {axis: i for axis, i in points.indices.items() if axis < first or (axis > first and not packing.flattened)}
    byte, place = jnp.divmod(position, element_of(dtype).codes_per_byte)
    return Points(dict(sorted((kept | {first: byte}).items())), points.written), place.reshape(-1, *(1,) * stored.ndim)

"""Detects when `vmap` or `shard_map` has taken blocks or packed bytes apart.

JAX slices and stacks leaves without consulting the tensor. Blocked and packed axes are counted from the end, so adding
or removing an axis among them, or cutting through a block, leaves arrays whose shapes still fit each other but which
stand for different values.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks, Shape, block_count
from jaxq.core.grid import Grid
from jaxq.core.packing import Packing, unpacked_shape
from jaxq.core.qtype import QType
from jaxq.core.sizes import is_symbolic


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The layout that a tensor was made with. All instances are equal, so it never affects a pytree's structure."""

    shape: Shape | None = dataclasses.field(compare=False, repr=False)  # None if it is not known
    blocks: Blocks = dataclasses.field(compare=False, repr=False)  # These are the blocks that must not be cut.
    in_shard: bool = dataclasses.field(compare=False, repr=False)
    # These are the shapes of the codes and then of the grid's leaves.
    arrays: tuple[Shape, ...] = dataclasses.field(default=(), compare=False, repr=False)
    # This is the axis that was given to `jaxq.batched`.
    batched_axis: int | None = dataclasses.field(default=None, compare=False, repr=False)


def _in_shard() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def record(stored: Shape, grid: Grid, packing: Packing | None) -> Provenance | None:
    if not grid.blocks and packing is None:
        return None
    shape = stored if packing is None else unpacked_shape(stored, grid.dtype, packing)
    blocks = tuple((axis, size) for axis, size in grid.blocks if grid.counts[axis] != 1 or _in_shard())
    return Provenance(shape, blocks, _in_shard(), (stored, *(leaf.shape for leaf in grid.leaves)))


def checked_shape(
    stored: Shape, leaves: Sequence[Any], dtype: QType, packing: Packing | None, made: Provenance
) -> Shape:
    """Return the shape of the values in codes of shape `stored`. Raise if the tensor was taken apart."""
    shape = stored if packing is None or not stored else unpacked_shape(stored, dtype, packing)
    if not _is_intact(shape, packing, made) or (
        packing is not None
        and packing.flattened is not None
        and stored[-1:] != (block_count(math.prod(packing.flattened), element_of(dtype).codes_per_byte),)
    ):
        raise ValueError(
            f"A QTensor of shape {made.shape} was mapped or split across its blocks or packed bytes. To map an axis, "
            "pass jaxq.batched(q, axis), and stack results with out_axes=0. To shard, use jaxq.partition_specs."
        )
    if made.arrays and len(stored) != len(made.arrays[0]) and _may_be_mapped_across(stored, leaves, packing, made):
        raise ValueError(
            f"A QTensor of shape {made.shape} may have been mapped across its blocks or packed bytes: its axes are so "
            "alike that the lengths do not show which one was. To map an axis, pass jaxq.batched(q, axis). To stack "
            "results, use out_axes=0, and pack them afterwards."
        )
    return shape


def _may_be_mapped_across(stored: Shape, leaves: Sequence[Any], packing: Packing | None, made: Provenance) -> bool:
    """Whether the arrays' shapes could come from adding or removing an axis among the blocked or packed ones."""
    now = (stored, *(getattr(leaf, "shape", ()) for leaf in leaves))[: len(made.arrays)]
    longer, shorter = (now, made.arrays) if len(stored) > len(made.arrays[0]) else (made.arrays, now)
    rank, count = len(longer[0]), abs(len(stored) - len(made.arrays[0]))

    def explains(axes: Shape) -> bool:
        return all(
            [long[axis : axis + 1] for axis in axes] == [(longer[0][axis],) for axis in axes]
            and tuple(n for axis, n in enumerate(long) if axis not in axes) == short
            for long, short in zip(longer, shorter)
        )

    if made.batched_axis is not None and longer is made.arrays and count == 1 and explains((made.batched_axis,)):
        return False
    # Blocks and packing are counted from the end, so only the axes before them can be added or removed safely.
    depth = max([-axis for axis, _ in made.blocks] + ([-packing.axis] if packing else []), default=0)
    return any(axes[-1] >= rank - depth and explains(axes) for axes in itertools.combinations(range(rank), count))


def _is_intact(shape: Shape, packing: Packing | None, made: Provenance) -> bool:
    # A tensor made with symbolic lengths has concrete ones once an exported function returns it.
    if made.shape is None or is_symbolic(*shape, *made.shape):
        return True
    axes = [axis for axis, _ in made.blocks] + ([packing.axis] if packing and packing.flattened is None else [])
    first = min(axes, default=0)
    if len(shape) < -first:
        return False
    # A shard's lengths legitimately differ from the whole tensor's, so they cannot show which axis was mapped.
    if axes and len(shape) != len(made.shape) and not (made.in_shard or _in_shard()):
        return shape[first:] == made.shape[first:]
    lengths = ((shape[axis], made.shape[axis], size) for axis, size in made.blocks)
    return all(now == then or now % size == then % size == 0 for now, then, size in lengths)

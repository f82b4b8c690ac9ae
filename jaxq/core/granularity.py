"""Which values share a scale.

A grid's leaves have the data's rank. Along each axis a leaf has size 1 (shared), the data's size (one
per index) or, on a blocked axis, one entry per block. Blocked axes are counted from the end, so what
`vmap` or `scan` stacks is still valid.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxq.core.checks import as_axes, as_int, as_ints

Shape: TypeAlias = tuple[int, ...]
Axis: TypeAlias = int | tuple[int, ...] | None
BlockSize: TypeAlias = Mapping[int, int] | None
Blocks: TypeAlias = tuple[tuple[int, int], ...]  # (axis, size) pairs


class Granularity(NamedTuple):
    """A hashable form of the caller's `axis` and `block_size` arguments."""

    axes: tuple[int, ...] = ()
    blocks: Blocks = ()

    @classmethod
    def of_sizes(cls, sizes: Mapping[int, int]) -> "Granularity":
        """`sizes` says, for each axis along which scales vary, how many neighbours share one."""
        pairs = sorted(sizes.items())
        return cls(tuple(axis for axis, size in pairs if size == 1), tuple(pair for pair in pairs if pair[1] > 1))

    def layout(self, shape: Shape) -> tuple[Shape, Blocks]:
        """Return the shape of the scales for data of `shape`, and the blocks with axes counted from the end."""
        ndim = len(shape)
        named = self.axes + tuple(axis for axis, _ in self.blocks)
        axes = as_axes(named, ndim, "axis or block_size" if self.blocks else "axis")
        sizes = dict(zip(axes, [1] * len(self.axes) + [size for _, size in self.blocks]))
        counts = tuple(block_count(n, sizes[i]) if i in sizes else 1 for i, n in enumerate(shape))
        return counts, blocks_from_end(sizes, ndim)


def as_granularity(axis: Any, block_size: Any) -> Granularity:
    axes = () if axis is None else as_ints(axis, "axis")
    if block_size is None:
        return Granularity(axes)
    if not isinstance(block_size, Mapping):
        raise TypeError(
            f"block_size must map an axis to a size, got {block_size!r}. "
            "A [K, N] kernel in groups of 32 is axis=1, block_size={0: 32}."
        )
    blocks = sorted((as_int(a, "block_size"), as_int(size, "block_size")) for a, size in block_size.items())
    if any(size < 1 for _, size in blocks):
        raise ValueError(f"block_size must be at least 1, got {dict(block_size)}. Pass a positive size.")
    return Granularity(axes, tuple(blocks))


def block_count(length: int, size: int) -> int:
    return -(-length // size)


def blocks_from_end(sizes: Mapping[int, int], ndim: int) -> Blocks:
    """Return blocks as a tensor stores them, with axes counted from the end and blocks of size 1 dropped."""
    return tuple(sorted((axis % ndim - ndim, size) for axis, size in sizes.items() if size > 1))


def block_sizes(blocks: Blocks, ndim: int) -> Shape:
    """Return the block size on every axis, which is 1 on an axis without blocks."""
    return tuple(dict(blocks).get(axis - ndim, 1) for axis in range(ndim))


def fits(leaf_shape: Shape, blocks: Blocks, shape: Shape) -> bool:
    return (
        len(leaf_shape) == len(shape)
        and all(-axis <= len(shape) for axis, _ in blocks)
        and all(
            count in (1, block_count(length, size))
            for count, length, size in zip(leaf_shape, shape, block_sizes(blocks, len(shape)))
        )
    )


def on_axes(x: Array, axes: Shape, rank: int) -> Array:
    """Give `x` this rank, with its own axes at `axes` and a length of 1 along the others."""
    return jnp.moveaxis(x.reshape(x.shape + (1,) * (rank - x.ndim)), range(x.ndim), axes)


def spread(leaf: Array, blocks: Blocks, shape: Shape) -> Array:
    """Repeat each block's entry, so that `leaf` broadcasts against data of `shape`."""
    for axis, size in blocks:
        if leaf.shape[axis] != 1:
            at = axis % leaf.ndim
            before, count, after = leaf.shape[:at], leaf.shape[at], leaf.shape[at + 1 :]
            leaf = jnp.broadcast_to(jnp.expand_dims(leaf, at + 1), (*before, count, size, *after))
            leaf = leaf.reshape(*before, count * size, *after)[(slice(None),) * at + (slice(shape[axis]),)]
    return leaf


def split_axis(x: Array, axis: int, size: int, fill: Any = 0) -> Array:
    """Split `axis` into two axes, (blocks, size). A short last block is padded with `fill`."""
    axis %= x.ndim
    count = block_count(x.shape[axis], size)
    if short := count * size - x.shape[axis]:
        x = jnp.pad(x, [(0, short * (i == axis)) for i in range(x.ndim)], constant_values=fill)
    return x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])


def grouped(x: Array, counts: Shape, blocks: Blocks, fill: Any = 0) -> tuple[Array, Shape]:
    """Split the blocked axes of `x`, and return it with the axes along which values share a scale.

    Reducing those axes and reshaping to `counts` gives one result per scale.
    """
    shared: list[int] = []
    at = 0
    for count, size in zip(counts, block_sizes(blocks, x.ndim)):
        if count != 1 and size > 1:
            x = split_axis(x, at, size, fill)
            at += 1
        if count == 1 or size > 1:
            shared.append(at)
        at += 1
    return x, tuple(shared)

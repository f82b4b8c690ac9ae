"""NumPy indexing of codes and their scales. A gather reads only the rows that it returns."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core import checks
from jaxq.core.element import saturate
from jaxq.core.granularity import Shape, block_count, block_sizes, blocks_from_end
from jaxq.core.jit import compiled
from jaxq.core.packing import Packing
from jaxq.core.qtensor import QTensor, grid_of, packing_of
from jaxq.ops.shape import moved
from jaxq.ops.sharding import with_result_axes

# In a static index, which holds a range for each slice, this stands for the next index array.
_ARRAY = "array"


def getitem(q: QTensor, index: Any) -> QTensor:
    entries = _entries(index, q.shape)
    static: list[Any] = []
    arrays, lengths = [], iter(q.shape)
    for entry in entries:
        if entry is None or entry is ...:
            static.append(entry)
            continue
        length = next(lengths)
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            static.append(range(length)[slice(*(b if b is None else checks.as_int(b, "slice") for b in bounds))])
            continue
        if not isinstance(entry, jax.Array) and entry.size and not -length <= entry.min() <= entry.max() < length:
            raise IndexError(f"index {entry} is out of range for an axis of {length}. Use {-length} to {length - 1}.")
        static.append(_ARRAY)
        arrays.append(entry)
    return _getitem(q, tuple(arrays), static=tuple(static))


def _entries(index: Any, shape: Shape) -> list[Any]:
    """A slice or an integer array for every axis, between any `None` and an `...` that stands for no axis."""
    given: list[Any] = [
        e if e is None or e is ... or isinstance(e, slice) else checks.as_array(e, "index", range_checked=True)
        for e in (index if isinstance(index, tuple) else (index,))
    ]
    arrays = [entry for entry in given if hasattr(entry, "dtype")]
    used = sum(isinstance(e, slice) for e in given) + sum(a.ndim if a.dtype == bool else 1 for a in arrays)
    ellipses = sum(entry is ... for entry in given)
    if used > len(shape) or ellipses > 1:
        raise IndexError(f"Too many indices for a QTensor of shape {shape}: {index}. Give one per axis.")
    entries: list[Any] = []
    for entry in given if ellipses else [*given, ...]:
        if entry is ...:
            entries += [slice(None)] * (len(shape) - used) or [...]
        elif not hasattr(entry, "dtype") or jnp.issubdtype(entry.dtype, jnp.integer):
            entries.append(entry)
        elif not entry.size and entry.dtype != bool:  # q[[]]
            entries.append(entry.astype(np.int32))
        else:
            axis = sum(e is not None and e is not ... for e in entries)
            mask_fits = entry.ndim and entry.shape == shape[axis : axis + entry.ndim]
            if entry.dtype != bool or checks.is_tracer(entry) or not mask_fits:
                raise IndexError(
                    f"Cannot index shape {shape} with {entry.dtype}{list(entry.shape)}. "
                    "Use integers, slices, or a concrete boolean mask of the axes' shape."
                )
            entries += np.nonzero(np.asarray(entry))
    return entries


def _as_slice(kept: range) -> slice:
    return slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step) if kept else slice(0)


def _result_axes(static: tuple[Any, ...], array_rank: int) -> list[Any]:
    """For each axis of the result, the sliced axis that it was, or `_ARRAY`, or None for a new one."""
    axes = itertools.count()
    placed = [entry if entry is None or entry is ... else next(axes) for entry in static]
    spots = [i for i, entry in enumerate(static) if entry == _ARRAY]
    # As in NumPy, adjacent index arrays put their axes in place, and others put them first.
    at = spots[0] if spots and spots[-1] - spots[0] < len(spots) else 0
    others = [(i < at, axis) for i, axis in enumerate(placed) if i not in spots and axis is not ...]
    return [a for before, a in others if before] + [_ARRAY] * array_rank + [a for before, a in others if not before]


def _take(x: Array, per_axis: dict[int, Any], static: tuple[Any, ...], result_axes: list[Any]) -> Array:
    """`x` indexed as `static` says, with a slice or an array from `per_axis` for each axis."""
    arrays = {axis: entry for axis, entry in per_axis.items() if not isinstance(entry, slice)}

    def take(x: Array, *picks: Array) -> Array:
        entries, axes = per_axis | dict(zip(arrays, picks)), itertools.count()
        return x[tuple(entry if entry is None or entry is ... else entries[next(axes)] for entry in static)]

    # An axis that stays whole keeps its sharding, and the index arrays bring theirs.
    sources: list[list[tuple[int, int]]] = []
    for i, axis in enumerate(result_axes):
        if axis == _ARRAY:
            left = result_axes[i:].count(_ARRAY)
            sources.append([(k, a.ndim - left) for k, a in enumerate(arrays.values(), 1) if a.ndim >= left])
        else:
            whole = axis is not None and len(range(x.shape[axis])[per_axis[axis]]) == x.shape[axis]
            sources.append([(0, axis)] if whole else [])
    return with_result_axes(take, (x, *arrays.values()), sources)


@compiled
def _getitem(q: QTensor, arrays: tuple[Array, ...], *, static: tuple[Any, ...]) -> QTensor:
    entries = [entry for entry in static if entry is not None and entry is not ...]
    ranges = {axis: entry for axis, entry in enumerate(entries) if entry != _ARRAY}
    # As in JAX, an index on the device is clamped. Doing it here keeps codes and scales together.
    picks = {}
    for axis, array in zip((axis for axis in range(q.ndim) if axis not in ranges), arrays):
        array = saturate(array, -q.shape[axis], max(q.shape[axis] - 1, 0))
        picks[axis] = jnp.where(array < 0, array + q.shape[axis], array)
    result_axes = _result_axes(static, max((array.ndim for array in arrays), default=0))
    landing = {axis: result_axes.index(axis) - len(result_axes) for axis in ranges}

    # A slice that starts inside a block or skips values gets one scale per index.
    sizes = block_sizes(grid_of(q).blocks, q.ndim)
    cut = tuple(axis for axis, kept in ranges.items() if kept.step != 1 or kept.start % sizes[axis])
    grid = grid_of(q).spread(q.shape, cut)
    sizes = block_sizes(grid.blocks, q.ndim)

    def move_leaf(leaf: Array) -> Array:
        per_axis: dict[int, Any] = {}
        for axis, pick in picks.items():
            per_axis[axis] = np.zeros((1,) * pick.ndim, np.int32) if leaf.shape[axis] == 1 else pick // sizes[axis]
        for axis, kept in ranges.items():
            if sizes[axis] > 1:
                first = kept.start // sizes[axis]
                kept = range(first, first + block_count(len(kept), sizes[axis]))
            per_axis[axis] = slice(None) if leaf.shape[axis] == 1 else _as_slice(kept)
        return _take(leaf, per_axis, static, result_axes)

    blocks = blocks_from_end({landing[axis]: sizes[axis] for axis in ranges}, len(result_axes))
    per_axis: dict[int, Any] = picks | {axis: _as_slice(kept) for axis, kept in ranges.items()}
    packing = packing_of(q)
    if packing is not None:
        axis = packing.axis + q.ndim
        untouched = packing.flattened is None and ranges.get(axis) == range(q.shape[axis])
        packing = Packing(landing[axis]) if untouched else None
        per_axis |= {axis: slice(None)} if untouched else {}
    return moved(q, lambda x: _take(x, per_axis, static, result_axes), grid.map(move_leaf, blocks=blocks), packing)

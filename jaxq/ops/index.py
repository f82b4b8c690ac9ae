"""Parsing a NumPy index."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim

from jaxq.core import checks
from jaxq.core.granularity import Shape, block_count
from jaxq.core.sizes import is_symbolic

# The static part of an index holds a Span for each slice, and this marker for each index array.
ARRAY = "array"


class Span(NamedTuple):
    """A slice of one axis. Unlike a `range`, it can hold symbolic lengths."""

    start: int
    step: int
    length: int
    is_whole: bool
    bounds: tuple[Any, Any, Any]  # These are the start, stop and step to build the `slice` from.

    @classmethod
    def of(cls, given: slice, length: int) -> "Span":
        start, stop, step = (
            b if b is None else checks.as_int(b, "slice") for b in (given.start, given.stop, given.step)
        )
        if not is_symbolic(start, stop, length):
            kept = range(length)[start:stop:step]
            bounds = (kept.start, kept.stop if kept.stop >= 0 else None, kept.step) if kept else (0, 0, 1)
            return cls(kept.start, kept.step, len(kept), kept == range(length), bounds)
        low, high = (0, length) if (step or 1) > 0 else (-1, length - 1)
        first, end = (
            default if bound is None else min_dim(max_dim(bound + length if bound < 0 else bound, low), high)
            for bound, default in zip((start, stop), (low, high) if (step or 1) > 0 else (high, low))
        )
        count = max_dim(block_count((end - first) * int(np.sign(step or 1)), abs(step or 1)), 0)
        return cls(first, step or 1, count, (first, step or 1, count) == (0, 1, length), (start, stop, step))


def parse_index(index: Any, shape: Shape) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Split an index into its static part and its arrays."""
    static: list[Any] = []
    arrays, lengths = [], iter(shape)
    for entry in _entries(index, shape):
        if entry is None or entry is ...:
            static.append(entry)
        elif isinstance(entry, slice):
            static.append(Span.of(entry, next(lengths)))
        else:
            length = next(lengths)
            is_known = not isinstance(entry, jax.Array) and entry.size and not is_symbolic(length)
            if is_known and not -length <= entry.min() <= entry.max() < length:
                raise IndexError(
                    f"index {entry} is out of range for an axis of {length}. Use {-length} to {length - 1}."
                )
            static.append(ARRAY)
            arrays.append(entry)
    return tuple(static), tuple(arrays)


def _entries(index: Any, shape: Shape) -> list[Any]:
    """Normalize an index to a slice or an integer array for every axis.

    Any `None` is kept in place, and so is an `...` that stands for no axis.
    """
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
        elif not entry.size and entry.dtype != bool:  # An empty list, as in q[[]], converts to a float array.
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


def result_axes(static: tuple[Any, ...], array_rank: int) -> list[Any]:
    """List where each axis of the result comes from: a sliced axis, `ARRAY` for index arrays, or None if it is new."""
    axes = itertools.count()
    placed = [entry if entry is None or entry is ... else next(axes) for entry in static]
    spots = [i for i, entry in enumerate(static) if entry == ARRAY]
    # As in NumPy, the axes of adjacent index arrays stay in place, and those of separated ones come first.
    at = spots[0] if spots and spots[-1] - spots[0] < len(spots) else 0
    others = [(i < at, axis) for i, axis in enumerate(placed) if i not in spots and axis is not ...]
    return [a for before, a in others if before] + [ARRAY] * array_rank + [a for before, a in others if not before]

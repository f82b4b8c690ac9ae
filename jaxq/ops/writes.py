"""Writing into a tensor, as into a KV cache."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.arguments import Operand, as_qtensor
from jaxq.core.element import saturate
from jaxq.core.grid import Grid
from jaxq.core.jit import compiled
from jaxq.core.qtensor import (
    QTensor,
    as_plain,
    assemble,
    codes_of,
    grad_carrier_of,
    grid_of,
    packing_of,
    stored_codes,
)
from jaxq.core.real import real
from jaxq.core.scales import least_scale, nonzero_scale
from jaxq.core.sizes import at_most, is_symbolic
from jaxq.core.ste import from_real
from jaxq.core.warn import warn
from jaxq.ops.blank_groups import Layout, with_blank_groups, with_zeros_kept
from jaxq.ops.index import ARRAY, Span, parse_index, result_axes
from jaxq.ops.regrid import regridded
from jaxq.ops.scatter import Groups, Points, first_alike, write_codes
from jaxq.ops.sharding import keeping_sharding


@dataclasses.dataclass(frozen=True, eq=False)
class At:
    """The object behind `q.at` and, once it has been indexed, `q.at[index]`."""

    q: QTensor
    indices: tuple[Any, ...] = ()

    def __getitem__(self, index: Any) -> "At":
        return At(self.q, (*self.indices, index))

    def set(self, values: Operand) -> QTensor:
        if len(self.indices) != 1:
            raise TypeError(f"q.at takes one index, got {len(self.indices)}. Write q.at[i, j].set(values).")
        static, arrays = parse_index(self.indices[0], self.q.shape)
        values = _as_values(values, "values")
        return _warn_if_lost(*_set(self.q, values, arrays, static=static))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"q.at[index] has set, and no {name}. Read with q[index], and set what you make of that.")


def dynamic_update_slice(q: QTensor, update: Operand, start_indices: Sequence[ArrayLike] | ArrayLike) -> QTensor:
    """Write values into a slice of a tensor, as `lax.dynamic_update_slice` does.

    A group of values that share a scale gets the grid of the new values if all of it is overwritten, or if it was
    quantized from zeros alone. Elsewhere the new values are quantized onto the existing grid. `q.at[index].set(values)`
    does the same for any index.

    Args:
        q: The tensor to write into.
        update: The new values, as floats or a QTensor. It has the rank of `q`, and no longer axis.
        start_indices: One integer per axis. They are clamped so that `update` fits.

    Returns:
        A new QTensor with the shape and type of `q`.

    Examples:
        >>> cache = jaxq.quantize(jnp.zeros((3, 2)), axis=0)  # a scale for each token
        >>> cache = jaxq.dynamic_update_slice(cache, jnp.array([[127.0, -3.0]]), (1, 0))
        >>> jaxq.dequantize(cache).tolist()
        [[0.0, 0.0], [127.0, -3.0], [0.0, 0.0]]
    """
    values, shape = _as_values(update, "update"), as_qtensor(q).shape
    if values.ndim != q.ndim or not all(map(at_most, values.shape, shape)):
        raise ValueError(
            f"update of shape {values.shape} does not fit inside shape {shape}. Give it as many axes, and none longer."
            + " Constrain symbolic lengths to show that." * is_symbolic(*shape, *values.shape)
        )
    given: Any = start_indices
    given = given if isinstance(given, tuple | list) or np.ndim(given) else [given]
    starts = tuple(checks.as_array(start, "start_indices", range_checked=True) for start in given)
    if len(starts) != q.ndim or any(s.ndim or not jnp.issubdtype(s.dtype, jnp.integer) for s in starts):
        raise TypeError(f"start_indices must be {q.ndim} integers, one for each axis, got {start_indices}.")
    starts = tuple(s if isinstance(s, jax.Array) else np.int32(s.clip(-(2**31), 2**31 - 1)) for s in starts)
    return _warn_if_lost(*_update_slice(q, values, starts))


def _as_values(values: Any, name: str) -> Any:
    return values if isinstance(values, QTensor) else checks.as_array(values, name)


def _warn_if_lost(result: QTensor, lost: Array) -> QTensor:
    if checks.readable(lost, wait=True):
        warn(
            "Some of these values are lost: their grid shares a zero point that leaves their sign no codes, or its "
            "scale is far too small for them and other values depend on it. Give each write a grid of its own, as "
            "jaxq.quantize(zeros, axis=0) does for rows, or start from a calibrated one."
        )
    return result


def _lost_values(floats: Array, codes: Array, grid: Grid, is_new: bool) -> Array:
    """Mark the values that a write mostly loses.

    That happens on the smallest scale, on a new grid that has no codes of their sign, and on a one-byte block scale
    that cannot grow enough.
    """
    scale = jnp.minimum(abs(grid.wide_scale), abs(grid.step))
    on_blank_grid = (scale <= least_scale(grid.scale_dtype)) & (abs(floats) > 2.0**-40)
    clipped_to_zero = (grid.element.decode(codes, grid.zero_point) == 0) & (abs(floats) > abs(grid.step))
    lost = on_blank_grid | (clipped_to_zero & is_new)
    if (levels := grid.byte_multipliers) is not None:  # A block at the highest byte cannot get a larger scale.
        lost |= (grid.multiplier == levels.chosen_bytes[1]) & (abs(floats) > 1.5 * grid.element.largest * grid.step)
    return lost & jnp.isfinite(floats)


def _indexed_axes(q: QTensor, partly_written: set[int]) -> list[int]:
    packing = packing_of(q)
    flattened = set(range(q.ndim - len(packing.flattened), q.ndim)) if packing and packing.flattened else set()
    return sorted(partly_written | flattened if partly_written & flattened else partly_written)


def _steps(start: Any, step: int, count: int) -> Array:
    return start + step * jnp.arange(count, dtype=jnp.int32)


@compiled
def _update_slice(q: QTensor, update: Any, starts: tuple[Array, ...]) -> tuple[QTensor, Array]:
    q = as_plain(q)
    axes = _indexed_axes(q, {axis for axis in range(q.ndim) if update.shape[axis] != q.shape[axis]})
    along = []
    for axis in axes:
        start, length = saturate(starts[axis], -(2**31), 2**31 - 1), q.shape[axis]
        start = jnp.clip(jnp.where(start < 0, start + length, start), 0, length - update.shape[axis])
        along.append(_steps(start, 1, update.shape[axis]))
    indices = [index.ravel() for index in jnp.meshgrid(*along, indexing="ij")]
    points = Points(dict(zip(axes, indices)), jnp.ones(math.prod(update.shape[axis] for axis in axes), bool))
    return _write(q, update, points, lambda x: jnp.moveaxis(x, axes, range(len(axes))))


@compiled
def _set(q: QTensor, values: Any, arrays: tuple[Array, ...], *, static: tuple[Any, ...]) -> tuple[QTensor, Array]:
    q = as_plain(q)
    entries = [entry for entry in static if entry is not None and entry is not ...]
    spans = {axis: entry for axis, entry in enumerate(entries) if isinstance(entry, Span)}
    picked = jnp.broadcast_shapes(*(array.shape for array in arrays))
    placed = result_axes(static, len(picked))
    lengths = iter(picked)
    shape = tuple(next(lengths) if axis == ARRAY else 1 if axis is None else spans[axis].length for axis in placed)
    extra = max(values.ndim - len(shape), 0)
    if not checks.broadcasts_to(values.shape, (1,) * extra + shape):
        raise ValueError(f"values of shape {values.shape} do not broadcast to the shape {shape} that the index picks.")

    axes = _indexed_axes(q, {axis for axis in range(q.ndim) if axis not in spans or not spans[axis].is_whole})
    sliced = [axis for axis in axes if axis in spans]
    steps = [_steps(spans[axis].start, spans[axis].step, spans[axis].length) for axis in sliced]
    which, *along = (x.ravel() for x in jnp.meshgrid(_steps(0, 1, math.prod(picked)), *steps, indexing="ij"))
    indices, written = dict(zip(sliced, along)), jnp.ones(which.shape, bool)
    for axis, array in zip((axis for axis in axes if axis not in spans), arrays):
        index, length = saturate(jnp.broadcast_to(array, picked).ravel(), -(2**31), 2**31 - 1)[which], q.shape[axis]
        index = jnp.where(index < 0, index + length, index)
        indices[axis] = jnp.clip(index, 0, length - 1)
        written &= indices[axis] == index  # As in JAX, a write that is out of range is dropped.
    if math.prod(picked) != 1 and 0 not in shape:  # As in NumPy, the last write to a place wins.
        written &= (first_alike([key[::-1] for key in (written, *indices.values())]) == _steps(0, 1, which.size))[::-1]

    first = [i for i, axis in enumerate(placed) if axis == ARRAY] + [placed.index(axis) for axis in sliced]

    def points_first(x: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(x.reshape(x.shape[extra:]), shape), first, range(len(first)))

    return _write(q, values, Points(dict(sorted(indices.items())), written), points_first)


def _write(q: QTensor, values: Any, points: Points, points_first: Callable[[Array], Array]) -> tuple[QTensor, Array]:
    """Return the updated tensor, and whether any value was lost.

    `points_first` puts the axes of `values` in the order that `points` uses.
    """
    if q.size == 0 or points.size == 0:
        return q, jnp.bool(False)
    parts = [real(values)]
    if isinstance(values, QTensor) and values.dtype == q.dtype:
        grid = grid_of(values).spread(values.shape)
        parts += [jnp.broadcast_to(x, values.shape) for x in (codes_of(values), grid.step, grid.zero_point)]
    carrier = real(q) if grad_carrier_of(q) is None else grad_carrier_of(q)
    shape, packing = q.shape, packing_of(q)

    def write(arrays: Any, points: Points, parts: list[Array]) -> Any:
        stored, grid, carrier, _ = arrays
        floats, *given = (points_first(x).reshape(points.size, *points.window(shape)) for x in parts)
        groups = [Groups.of(points, leaf, grid.blocks, shape) for leaf in grid.leaves]
        groups = with_blank_groups(groups, grid, stored, Layout(shape, packing), floats)
        grid = regridded(grid, groups, floats, lax.stop_gradient(given[1:]))
        stored = with_zeros_kept(stored, Layout(shape, packing), groups[0], grid)
        leaves = (group.entries.read(leaf) for group, leaf in zip(groups, grid.leaves))
        at_points = Grid.from_leaves(leaves, grid.dtype, grid.blocks, grid.multiplier_type, grid.scale_dtype)
        new = from_real(floats, at_points._replace(scale=nonzero_scale(at_points.wide_scale)))
        codes, new_carrier, full = codes_of(new), grad_carrier_of(new), at_points.spread(floats.shape)
        if given:  # Copy the codes where the grids match, because float32 cannot hold every 32-bit code.
            codes = jnp.where((full.step == given[1]) & (full.zero_point == given[2]), given[0], codes)
        stored = write_codes(stored, codes, points, grid.dtype, packing)
        lost = _lost_values(floats, codes, full, groups[0].is_one_to_one)
        lost = (lost.reshape(points.size, -1).any(1) & points.written).any()
        return stored, grid, points.write(carrier, real(new) if new_carrier is None else new_carrier), lost

    arrays = stored_codes(q), grid_of(q), carrier, jnp.bool(False)
    stored, grid, carrier, lost = keeping_sharding(write, arrays, points, parts)
    return assemble(stored, grid, carrier, packing), lost

"""Reading and writing at computed indices. ONNX refuses an index out of range, where XLA clamps, fills or drops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.element import saturate
from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor
from jaxq.core.sizes import is_symbolic
from jaxq.graph.nodes import Node
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import broadcast_in_dim, regroup, reshape, value
from jaxq.io.lowering.tensor import Tensor, permuted, scalar, transpose, untranspose
from jaxq.io.lowering.views import sliced, stack, with_length
from jaxq.io.onnx.elementwise import where
from jaxq.io.onnx.shapes import pad
from jaxq.io.onnx.writer import Writer, cast, emit, widened

# The values are the first opset that has each reduction.
_SCATTER_REDUCTIONS = {"add": 16, "mul": 16, "max": 18, "min": 18}


def take(b: Writer, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`jnp.take` at indices that are in range."""
    shape = with_length(x.shape, axis, *indices.shape)
    if isinstance(x.data, QTensor) and axis == 0 and x.held == x.shape:
        return reshape(b, b.quantizers.rows(b, x, regroup(b, indices, range(indices.ndim))), shape)
    return emit(b, "Gather", [value(b, x), value(b, indices)], x.dtype, shape, axis=axis)


def _as_int32(indices: Array) -> Array:
    return indices if indices.dtype == np.int32 else saturate(indices, -(2**31), 2**31 - 1)


def _clamped(start: Array, length: Any, size: Any) -> Array:
    return jnp.clip(_as_int32(start), 0, jnp.asarray(length - size, np.int32))


def _flat_positions(shape: Shape, starts: dict[int, Array], windows: Mapping[int, Any], batch: Shape) -> Array:
    """The flat indices of slices, once the axes in `starts` are merged into one.

    The result has the batch axes, followed by the window axes.
    """
    full, terms, stride = (*batch, *windows.values()), [], 1
    for axis, start in reversed(starts.items()):
        term = lax.broadcast_in_dim(start, full, range(start.ndim))
        if windows.get(axis, 1) != 1:
            term += lax.broadcasted_iota(np.int32, full, len(batch) + list(windows).index(axis))
        terms.append(term if stride == 1 else term * jnp.asarray(stride, np.int32))
        stride *= shape[axis]
    return sum(terms[1:], terms[0])


def _located(
    b: Writer,
    indices: Tensor,
    shape: Shape,
    sizes: Sequence[Any],
    mapped: Sequence[int],
    batching: Mapping[int, int],
    indexed: Sequence[int],
    windows: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """For a gather or scatter: the clamped positions along the `indexed` axes, and which slices were in range."""

    def locate(indices: Array) -> tuple[Array, Array]:
        batch, starts, inside = indices.shape[:-1], dict.fromkeys(indexed, jnp.int32(0)), []
        for i, axis in enumerate(mapped):
            start = _as_int32(lax.index_in_dim(indices, i, indices.ndim - 1, keepdims=False))
            clamped = _clamped(start, shape[axis], sizes[axis])
            starts |= {axis: clamped} if axis in starts else {}
            inside.append(clamped == start)
        starts |= {axis: lax.broadcasted_iota(np.int32, batch, at) for axis, at in batching.items()}
        all_inside = inside[0] if inside else jnp.ones(batch, bool)
        for each in inside[1:]:
            all_inside &= each
        return _flat_positions(shape, starts, {axis: sizes[axis] for axis in windows}, batch), all_inside

    return b.call(locate, indices)


def _is_always(mask: Tensor) -> bool:
    return mask.is_constant and bool(mask.data.all())


def gather(b: Writer, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    (out,), numbers, sizes = node.outputs, node.params["dimension_numbers"], node.params["slice_sizes"]
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    kept = [axis for axis in range(x.ndim) if axis not in (*numbers.collapsed_slice_dims, *batching)]
    landing = dict(zip(kept, numbers.offset_dims))
    batch = [axis for axis in range(len(out.shape)) if axis not in numbers.offset_dims]
    indexed = [axis for axis in x.order if axis not in kept or sizes[axis] != x.shape[axis]] or list(x.order[:1])
    windows = [axis for axis in indexed if axis in kept]
    positions, inside = _located(b, indices, x.shape, sizes, numbers.start_index_map, batching, indexed, windows)
    if not batch:  # JAX writes a slice as such a gather once any length is symbolic.
        given = dict(zip(numbers.start_index_map, b.call(list, indices)))
        starts = [given.get(axis, scalar(0, np.int32)) for axis in range(x.ndim)]
        result = reshape(b, dynamic_slice(b, x, starts, sizes), out.shape)
    else:
        at = x.order.index(indexed[0])
        before, after = x.order[:at], [axis for axis in x.order[at:] if axis not in indexed]
        merged = regroup(b, x, *([axis] for axis in before), indexed, *([axis] for axis in after))
        places = [*permuted(landing, before), *batch, *permuted(landing, windows + after)]
        result = untranspose(take(b, merged, positions, at), places)
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or _is_always(inside):
        return result
    return where(b, broadcast_in_dim(b, inside, out.shape, batch), result, scalar(node.params["fill_value"], x.dtype))


def dynamic_slice(b: Writer, x: Tensor, starts: Sequence[Tensor], sizes: Sequence[Any]) -> Tensor:
    cut = {axis: size for axis, size in enumerate(sizes) if size != x.shape[axis]}
    bounds = {}
    for axis, size in cut.items():
        start, length = starts[axis], x.shape[axis]
        if start.is_constant and (start.data <= 0 or not is_symbolic(length - size)):
            first = 0 if start.data <= 0 else min(int(start.data), length - size)
            bounds[axis] = first, first + size, 1
    x, axes = sliced(b, x, bounds), [axis for axis in cut if axis not in bounds]
    if not axes:
        return x

    def ends(*starts: Array) -> tuple[list[Array], list[Array]]:
        firsts = [_clamped(start, x.shape[axis], sizes[axis]) for start, axis in zip(starts, axes)]
        return firsts, [first + jnp.asarray(sizes[axis], np.int32) for first, axis in zip(firsts, axes)]

    firsts, stops = b.call(ends, *permuted(starts, axes))
    if isinstance(x.data, QTensor) and axes == [0]:
        return take(b, x, b.call(lambda first: first + lax.iota(np.int32, sizes[0]), *firsts), 0)
    vectors = [value(b, cast(b, stack(b, scalars), np.int64)) for scalars in (firsts, stops)]
    inputs = value(b, x, x.order), *vectors, b.integers([x.order.index(axis) for axis in axes])
    return emit(b, "Slice", inputs, x.dtype, sizes, x.order)


def _scatter_rows(b: Writer, rows: Tensor, positions: Tensor, updates: Tensor, reduction: str | None = None) -> Tensor:
    """`rows.at[positions].set(updates)`, or `.add` and so on."""
    positions = regroup(b, positions, range(positions.ndim))
    updates = reshape(b, updates, (*positions.shape, *rows.shape[1:]))
    if reduction is None:
        places = cast(b, reshape(b, positions, (*positions.shape, 1)), np.int64)
        return emit(b, "ScatterND", [value(b, x) for x in (rows, places, updates)], rows.dtype, rows.shape)
    # ONNX Runtime's ScatterND splits the updates among threads, and may lose updates that go to the same index.
    b.require(_SCATTER_REDUCTIONS[reduction])
    operands = widened(b, rows), broadcast_in_dim(b, positions, updates.shape, [0]), widened(b, updates)
    inputs = [value(b, x) for x in operands]
    return cast(b, emit(b, "ScatterElements", inputs, operands[0].dtype, rows.shape, reduction=reduction), rows.dtype)


def _dynamic_update_slice(b: Writer, node: Node, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    if update.shape == x.shape or 0 in update.shape:
        return x if 0 in update.shape else update
    # Merge all axes up to the last one that is partly updated, so that a cache needs no transpose.
    count = 1 + max(axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis])

    def locate(*starts: Array) -> Array:
        firsts = {axis: _clamped(start, x.shape[axis], update.shape[axis]) for axis, start in enumerate(starts)}
        return _flat_positions(x.shape, firsts, dict(enumerate(update.shape[:count])), ())

    rows = regroup(b, x, range(count), *([axis] for axis in range(count, x.ndim)))
    return reshape(b, _scatter_rows(b, rows, b.call(locate, *starts[:count]), update), x.shape)


def _scatter(b: Writer, node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    numbers, reduction = node.params["dimension_numbers"], node.name.partition("-")[2] or None
    if reduction is None and node.params["update_jaxpr"] is not None:
        raise Unsupported("ONNX cannot apply a function at indices. Read the values, and set the results.")
    if 0 in updates.shape:
        return x
    if reduction == "sub":
        reduction, updates = "add", b.call(lax.neg, updates)
    batching = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    kept = [axis for axis in range(x.ndim) if axis not in (*numbers.inserted_window_dims, *batching)]
    source = dict(zip(kept, numbers.update_window_dims))
    sizes = [updates.shape[source[axis]] if axis in kept else 1 for axis in range(x.ndim)]
    indexed = [axis for axis in range(x.ndim) if axis not in kept or sizes[axis] != x.shape[axis]] or kept[:1]
    windows, rest = [axis for axis in kept if axis in indexed], [axis for axis in kept if axis not in indexed]
    mapped = numbers.scatter_dims_to_operand_dims
    positions, inside = _located(b, indices, x.shape, sizes, mapped, batching, indexed, windows)
    batch = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    updates = transpose(updates, [*batch, *permuted(source, windows + rest)])
    rows = regroup(b, x, indexed, *([axis] for axis in rest))
    count = rows.shape[0]
    # Updates that are out of range go to a spare row, which is dropped afterwards.
    if node.params["mode"] != lax.GatherScatterMode.CLIP and not _is_always(inside):
        rows = pad(b, rows, scalar(0, x.dtype), [(0, 1, 0)] + [(0, 0, 0)] * len(rest))
        inside = broadcast_in_dim(b, inside, positions.shape, range(inside.ndim))
        positions = b.call(lambda inside, at: jnp.where(inside, at, jnp.asarray(count, np.int32)), inside, positions)
    rows = sliced(b, _scatter_rows(b, rows, positions, updates, reduction), {0: (0, count, 1)})
    return untranspose(reshape(b, rows, permuted(x.shape, indexed + rest)), indexed + rest)


OPS: dict[str, Callable[..., Any]] = {
    **{f"scatter-{kind}": _scatter for kind in (*_SCATTER_REDUCTIONS, "sub")},
    "scatter": _scatter,
    "dynamic_slice": lambda b, node, x, *starts: dynamic_slice(b, x, starts, node.outputs[0].shape),
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": gather,
}

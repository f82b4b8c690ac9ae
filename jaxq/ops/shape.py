"""Ops that move codes and take the scales along."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.combinator import Operand, Scale, as_operand, compiled, from_real, output_qparams, real
from jaxq.core.granularity import Shape, block_count, block_sizes, blocks_from_end
from jaxq.core.grid import Grid, multiplier_dtype
from jaxq.core.packing import Packing, choose_packing, pack_codes
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import (
    QTensor,
    as_qtensor,
    assemble,
    codes_of,
    grid_of,
    packing_of,
    route_of,
    stored_codes,
)
from jaxq.core.qtype import QTypeLike


def moved(q: QTensor, move: Callable[[Array], Array], grid: Grid, packing: Packing | None = None) -> QTensor:
    """`move` applied to the codes and the route. Given the result's `packing`, it moves packed bytes."""
    route = route_of(q)
    codes = codes_of(q) if packing is None else stored_codes(q)
    return assemble(move(codes), grid, None if route is None else move(route), packing)


def _with_length(leaf: Array, axis: int, length: int) -> Array:
    return jnp.broadcast_to(leaf, (*leaf.shape[:axis], length, *leaf.shape[axis + 1 :]))


def transpose(q: QTensor, axes: Shape) -> QTensor:
    order = checks.as_axes(axes, q.ndim, "axes")
    if len(order) != q.ndim:
        raise ValueError(f"axes must list all {q.ndim} axes in their new order, got {axes}, as in NumPy.")
    result = _transpose(q, order=order)
    if checks.is_tracer(stored_codes(result)):
        result._transpose_of = q, order
    return result


def untransposed(x: Any, labels: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """`x` and its axes' labels as they were before a traced transpose, so that `a @ w.T` reads `w` in place."""
    while hasattr(x, "_transpose_of"):
        x, order = x._transpose_of
        labels = tuple(labels[order.index(axis)] for axis in range(x.ndim))
    return x, labels


@compiled
def _transpose(q: QTensor, *, order: Shape) -> QTensor:
    grid, packing = grid_of(q), packing_of(q)
    blocks = blocks_from_end({order.index(axis + q.ndim): size for axis, size in grid.blocks}, q.ndim)
    if packing is not None:
        packing = Packing(order.index(packing.axis + q.ndim) - q.ndim) if packing.flattened is None else None
    move = functools.partial(jnp.transpose, axes=order)
    return moved(q, move, grid.map(move, blocks=blocks), packing)


def reshape(q: QTensor, shape: Shape) -> QTensor:
    known = math.prod(n for n in shape if n != -1)
    full = tuple(q.size // known if n == -1 and known else n for n in shape)
    if shape.count(-1) > 1 or min(full, default=0) < 0 or math.prod(full) != q.size:
        raise ValueError(f"Cannot reshape a QTensor of shape {q.shape} to {shape}. Keep its {q.size} values.")
    return q if full == q.shape else _reshape(q, shape=full)


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same values. Axes of length 1 are left out."""
    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    while left:
        olds, news = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(old[i] for i in olds) - math.prod(new[i] for i in news):
            (news if excess > 0 else olds).append((right if excess > 0 else left).pop(0))
        yield olds, news


@compiled
def _reshape(q: QTensor, *, shape: Shape) -> QTensor:
    grid = grid_of(q)
    if not q.size:  # no value is left to describe, so one scale will do
        ones = (1,) * len(shape)
        grid = grid.map(
            lambda leaf: leaf.ravel()[0].reshape(ones) if leaf.size else jnp.ones(ones, leaf.dtype), blocks=()
        )
        return moved(q, lambda x: x.reshape(shape), grid)
    sizes, counts, new_sizes, new_counts = block_sizes(grid.blocks, q.ndim), list(grid.counts), {}, {}
    refusal = ValueError(
        f"Cannot reshape a QTensor of shape {q.shape} ({grid.describe()}) to {shape}: values that share a "
        "scale would no longer lie together. Requantize it per tensor, or reshape before quantizing."
    )
    runs = list(_matching_axes(q.shape, shape))
    for olds, news in runs:
        if not (varying := [axis for axis in olds if counts[axis] != 1]):
            continue
        last = varying[-1]
        if last != olds[0] and q.shape[last] % sizes[last]:
            raise refusal
        # Flattened, these axes have one scale per `run` values.
        run = sizes[last] * math.prod(q.shape[axis] for axis in olds if axis > last)
        grid = grid.spread(q.shape, tuple(axis for axis in olds if axis < last))
        counts[olds[0] : last] = q.shape[olds[0] : last]
        for axis in reversed(news):
            if run % shape[axis] == 0:
                run //= shape[axis]
            elif shape[axis] % run == 0 or axis == news[0]:
                new_counts[axis], new_sizes[axis], run = block_count(shape[axis], run), run, 1
            else:
                raise refusal
    if math.prod(new_counts.values()) == q.size > math.prod(grid_of(q).counts):
        raise refusal

    def move_leaf(leaf: Array) -> Array:
        spread, target = [1] * q.ndim, [1] * len(shape)
        for olds, news in runs:
            if any(leaf.shape[axis] != 1 for axis in olds):
                for axis in olds:
                    spread[axis] = counts[axis]
                for axis in news:
                    target[axis] = new_counts.get(axis, 1)
        return jnp.broadcast_to(leaf, spread).reshape(target)

    return moved(q, lambda x: x.reshape(shape), grid.map(move_leaf, blocks=blocks_from_end(new_sizes, len(shape))))


def batched(q: QTensor, axis: int = 0) -> QTensor:
    """Repeat shared scales along `axis`, so that `vmap` or `scan` can map that axis.

    >>> q = jaxq.batched(jaxq.quantize(jnp.ones((3, 2)), 0.5))
    >>> jax.vmap(jaxq.relu)(q).shape
    (3, 2)
    """
    (axis,) = checks.as_axes(checks.as_int(axis, "axis"), as_qtensor(q).ndim)
    return _batched(q, axis=axis)


@compiled
def _batched(q: QTensor, *, axis: int) -> QTensor:
    # Blocks and packing are counted from the end, so those up to `axis` would shift once it is mapped away.
    grid = grid_of(q).spread(q.shape, tuple(range(axis + 1)))
    grid = grid.map(lambda leaf: _with_length(leaf, axis, q.shape[axis]))
    if packing_of(q) is None or axis == q.ndim - 1:
        return moved(q, lambda x: x, grid)
    packing = choose_packing(q.shape, q.dtype, grid.blocks, first_axis=axis + 1)
    stored = stored_codes(q) if packing == packing_of(q) else pack_codes(codes_of(q), q.dtype, packing)
    return assemble(stored, grid, route_of(q), packing)


def concatenate(
    tensors: Sequence[Operand],
    axis: int = 0,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    *,
    out_dtype: QTypeLike | None = None,
) -> QTensor:
    """Join tensors along `axis`. With no output grid every part keeps its own, so nothing is rounded.

    >>> a, b = jaxq.quantize(jnp.ones(1), 0.5), jaxq.quantize(jnp.ones(2), 0.25)
    >>> jaxq.concatenate([a, b]).scale.tolist()
    [0.5, 0.25, 0.25]
    """
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"tensors must be a list, got {type(tensors).__name__}. Write concatenate([a, b]).")
    if not tensors:
        raise ValueError("tensors is empty. Pass at least one.")
    parts = tuple(as_operand(part, "tensors") for part in tensors)
    shapes = [getattr(part, "shape", ()) for part in parts]
    (axis,) = checks.as_axes(checks.as_int(axis, "axis"), len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"tensors have shapes {shapes}. Make them equal on every axis but {axis}.")
    out = output_qparams(out_scale, out_zero_point, out_dtype, *parts)
    if out is None and not all(isinstance(part, QTensor) and part.dtype == parts[0].dtype for part in parts):
        found = ", ".join(str(part.dtype) for part in parts)
        raise TypeError(f"tensors must be QTensors of one type to keep their grids, got {found}. Pass out_scale.")
    return _concatenate(parts, out, axis=axis)


@compiled
def _concatenate(parts: tuple[Any, ...], out: QParams | None, *, axis: int) -> QTensor:
    meaning = jnp.concatenate([real(part) for part in parts], axis)
    if out is not None:
        return from_real(meaning, out)
    # Blocks survive on an axis where all parts agree on them and, along `axis`, none is cut short.
    sizes = [block_sizes(grid_of(part).blocks, meaning.ndim) for part in parts]
    lost = {i for i, options in enumerate(zip(*sizes)) if len(set(options)) > 1}
    lost |= {axis} if any(part.shape[axis] % sizes[0][axis] for part in parts[:-1]) else set()
    grids = [grid_of(part).spread(part.shape, tuple(lost)) for part in parts]
    lengths = [block_count(part.shape[axis], 1 if axis in lost else sizes[0][axis]) for part in parts]

    def join(leaves: list[Array]) -> Array:
        common = jnp.broadcast_shapes(*((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in leaves))
        shapes = [(*common[:axis], length, *common[axis + 1 :]) for length in lengths]
        return jnp.concatenate(list(map(jnp.broadcast_to, leaves, shapes)), axis)

    grid = grids[0]._replace(scale=join([g.scale for g in grids]), zero_point=join([g.zero_point for g in grids]))
    if bits := max(g.multiplier_bits for g in grids):
        multipliers = [jnp.ones(g.scale.shape) if g.multiplier is None else g.multiplier for g in grids]
        multiplier = join([m.astype(multiplier_dtype(bits)) for m in multipliers])
        grid = grid._replace(multiplier=multiplier, multiplier_bits=bits)
    return assemble(jnp.concatenate([codes_of(part) for part in parts], axis), grid, meaning)

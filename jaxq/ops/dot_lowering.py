"""Computes a contraction of QTensors as float32, by converting them to the matrix form that the kernels take."""

import dataclasses
import math
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.element import element_of
from jaxq.core.granularity import Shape, block_sizes, on_axes
from jaxq.core.prepacked import Prepacked
from jaxq.core.qtensor import (
    QTensor,
    as_plain,
    as_sorted,
    assemble,
    codes_of,
    grid_of,
    order_of,
    packing_of,
    stored_codes,
    transforms_of,
    without_transforms,
)
from jaxq.core.rounding import fusable_rounding_barrier, rounding_barrier, widen
from jaxq.core.sizes import at_most
from jaxq.kernels import platform
from jaxq.kernels.matrix import Matrix
from jaxq.kernels.requantize import scaled_sums
from jaxq.ops.expansion import as_integers, expand, without_binary

# The contracted axes come first and then the batch axes, as in lax.
Dimensions: TypeAlias = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]


def free_axes(ndim: int, contracted: Shape, batch: Shape) -> Shape:
    return tuple(axis for axis in range(ndim) if axis not in contracted + batch)


def result_sources(dimensions: Dimensions, a_ndim: int, b_ndim: int) -> list[list[tuple[int, int]]]:
    """For each axis of a dot's result, the operands and their axes that it comes from."""
    (a_contracted, b_contracted), (a_batch, b_batch) = dimensions
    sources = [[(0, i), (1, j)] for i, j in zip(a_batch, b_batch)]
    sources += [[(0, axis)] for axis in free_axes(a_ndim, a_contracted, a_batch)]
    return sources + [[(1, axis)] for axis in free_axes(b_ndim, b_contracted, b_batch)]


def _merged(x: Array, groups: tuple[Shape, ...], shape: Shape) -> Array:
    """Merge each group of axes into one. If `x` has length 1 along a whole group, the merged axis has length 1 too."""
    varies = {axis: any(x.shape[i] != 1 for i in group) for group in groups for axis in group}
    x = jnp.broadcast_to(x, [length if varies[axis] else 1 for axis, length in enumerate(shape)])
    return x.transpose(sum(groups, ())).reshape([math.prod(x.shape[axis] for axis in group) for group in groups])


def _as_matrix(
    q: QTensor, batch: Shape, free: Shape, contracted: Shape, *, split_levels: bool
) -> tuple[Matrix, Array | None]:
    """Return `q` as a matrix, and its scales as `[stack, rows, 1]` if they can be applied after the sum.

    With `split_levels`, MX and NVFP4 leave only their multipliers in the matrix, whose values then have few bits.
    """
    grid = grid_of(q)
    varying = [i for i, axis in enumerate(contracted) if grid.counts[axis] != 1]
    # The last contracted axis along which the scales vary keeps its blocks, unless a short block would then end up in
    # the middle of the merged depth.
    kept, block = contracted[: varying[-1] + 1 if varying else 0], 1
    if kept:
        block = block_sizes(grid.blocks, q.ndim)[kept[-1]]
        block = block if len(kept) == 1 or q.shape[kept[-1]] % block == 0 else 1
    grid = grid.spread(q.shape, tuple(axis for axis in range(q.ndim) if block == 1 or axis != kept[-1]))
    counts = tuple(
        grid.counts[axis] if axis in contracted and axis not in kept[:-1] else n for axis, n in enumerate(q.shape)
    )
    block *= math.prod(q.shape[axis] for axis in contracted[len(kept) :]) if kept else 1

    inner, outer, scale_bits = (grid.step, None, 24) if kept else (None, grid.step, 24)
    levels, shared = grid.byte_multipliers, all(grid.scale.shape[axis] == 1 for axis in contracted)
    if kept and levels and shared and split_levels:
        inner, outer, scale_bits = levels.decode(grid.leaves[2]), grid.wide_scale, levels.significant_bits

    depth_first = bool(free and contracted) and contracted[-1] < free[-1]
    groups = (batch, contracted, free) if depth_first else (batch, free, contracted)
    depth_axis, packing, packed_axis = -2 if depth_first else -1, packing_of(q), None
    # Bytes stay packed if their codes are neighbours in the matrix too, and no block ends inside one.
    if packing is not None and packing.flattened is None:
        if free[-1:] == (packing.axis + q.ndim,):
            packed_axis = -3 - depth_axis
        elif contracted[-1:] == (packing.axis + q.ndim,) and not (kept and block % element_of(q.dtype).codes_per_byte):
            packed_axis = depth_axis
    codes = codes_of(q) if packed_axis is None else stored_codes(q)
    matrix = Matrix(
        _merged(codes, groups, codes.shape),
        _merged(grid.zero_point, groups, counts),
        None if inner is None else _merged(inner, groups, counts),
        q.dtype,
        depth_axis,
        block,
        packed_axis,
        scale_bits,
    )
    return matrix, None if outer is None else _merged(outer, (batch, free, contracted), counts)


def expanded(x: Any) -> Any:
    """Return `x` with one level of scales, and with no act-order or transform.

    A blockwise expansion, or a binary or IQ4_NL tensor, becomes the integers that it stands for.
    """
    if not isinstance(x, QTensor) or (grid := grid_of(x := as_integers(as_plain(x)))).multiplier is None:
        return x
    return expand(x) if grid.is_expansion else assemble(stored_codes(x), grid.widened(), None, packing_of(x))


def _beside_codes(q: QTensor) -> QTensor:
    """The form in which an operand enters a product of two QTensors."""
    q = as_integers(as_plain(q))
    return q if grid_of(q).byte_multipliers else expanded(q)


def _as_weights(w: QTensor, axes: list[Shape], both: bool) -> tuple[Matrix, Array | None]:
    """Like `_as_matrix`, for the operand that the kernels take as weights. `both` says that the other is quantized."""
    words = None
    if isinstance(w, Prepacked) and not (order_of(w) or transforms_of(w)):
        words, axes, w = w.words, list(map(w.held_axes, axes)), w.as_held()
    batch, free, contracted = axes
    matrix, scale = _as_matrix(
        _beside_codes(w) if both else without_binary(w), batch, free, contracted, split_levels=both
    )
    if words is not None and (contracted, free) == ((w.ndim - 2,), (w.ndim - 1,)) and matrix.packed_axis is not None:
        matrix = dataclasses.replace(matrix, codes=words.reshape(-1, *words.shape[-2:]))
    return matrix, scale


def _sorted_alike(x: Any, w: Any, x_contracted: Shape, w_contracted: Shape) -> tuple[Any, Any]:
    """Sort `x` into the act-order of `w`, so that `w` can be read in blocks as it is stored."""
    if not isinstance(w, QTensor) or (order := order_of(w)) is None:
        return x, w
    if not order.is_shared or order.axis + w.ndim not in w_contracted:
        return x, as_plain(w)
    axis = x_contracted[w_contracted.index(order.axis + w.ndim)]
    return x[(slice(None),) * axis + (order.indices.ravel(),)], as_sorted(w)


def _transformed_alike(x: Any, w: Any, x_contracted: Shape, w_contracted: Shape) -> tuple[Any, Any]:
    """Apply the transforms of `w` to a float `x`, so that `w` can be read as it is stored."""
    if not isinstance(w, QTensor) or not (transforms := transforms_of(w)):
        return x, w
    others = free_axes(w.ndim, w_contracted, ())
    varies_elsewhere = any(each.blocks or any(v.shape[axis] != 1 for axis in others) for each, v in transforms)
    if isinstance(x, QTensor) or varies_elsewhere:
        return x, as_plain(w)
    for each, vector in transforms:
        lengths = [vector.shape[axis] for axis in w_contracted]
        vector = on_axes(vector.transpose(w_contracted + others).reshape(lengths), x_contracted, x.ndim)
        axis = None if each.axis is None else x_contracted[w_contracted.index(each.axis + w.ndim)]
        x = rounding_barrier(each.transform.on_input(widen(x), vector, axis))
    return x, without_transforms(w)


def contract(a: Any, b: Any, dimensions: Dimensions) -> Array:
    """Compute `lax.dot_general` of the real values. At least one operand is quantized, and neither has a gradient."""
    (a_contracted, b_contracted), (a_batch, b_batch) = dimensions
    a_free, b_free = free_axes(a.ndim, a_contracted, a_batch), free_axes(b.ndim, b_contracted, b_batch)
    a_shape, b_shape = [a.shape[axis] for axis in a_free], [b.shape[axis] for axis in b_free]
    shape = (*(a.shape[axis] for axis in a_batch), *a_shape, *b_shape)
    if 0 in (a.size, b.size):
        return jnp.zeros(shape, jnp.float32)
    both = isinstance(a, QTensor) and isinstance(b, QTensor)
    for alike in _transformed_alike, _sorted_alike:
        a, b = alike(a, b, a_contracted, b_contracted)
        b, a = alike(b, a, b_contracted, a_contracted)
    left, right = (a, a_batch, a_free, a_contracted), (b, b_batch, b_free, b_contracted)
    # Kernels want the weights on the right, and are slow for a result with few columns.
    rows, columns = math.prod(a_shape), math.prod(b_shape)
    swap = at_most(columns, 7) and at_most(columns + 1, rows) if both else isinstance(a, QTensor)
    (x, *x_axes), (w, *w_axes) = (right, left) if swap else (left, right)

    weights, scale = _as_weights(w, w_axes, both)
    scale = None if scale is None else scale.mT
    if both:
        inputs, x_scale = _as_matrix(_beside_codes(x), *x_axes, split_levels=True)
        total = platform.product_of_codes(inputs, weights)
        if x_scale is not None and not (x.dtype.is_integer and w.dtype.is_integer):
            total = scaled_sums(total, x_scale)  # Apply the scales one vector at a time, which XLA fuses into the dot.
        elif x_scale is not None:
            scale = x_scale if scale is None else rounding_barrier(x_scale * scale)
        total = fusable_rounding_barrier(total) if scale is None else scaled_sums(total, scale)
    else:
        total = platform.product(_merged(x, tuple(x_axes), x.shape), weights)
        total = total if scale is None else rounding_barrier(total * scale)
    return lax.reshape(total.mT if swap else total, shape)

"""Applying a tensor's pending transposes and broadcasts, as late as possible."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.io.lowering.back_end import BackEnd, Unsupported
from jaxq.io.lowering.tensor import Tensor, broadcast_to, constant, is_plain_type, permuted, transpose
from jaxq.ops.shape import matching_axes, reshaped_granularity


def arranged(b: BackEnd, x: Tensor, order: Sequence[int]) -> Tensor:
    """The same tensor, with its data's axes in this order."""
    if (order := tuple(order)) == x.order:
        return x
    permutation, shape = [x.order.index(axis) for axis in order], permuted(x.held, order)
    if not x.is_computed:
        data = x.data.transpose(permutation)
    elif [axis for axis in order if x.held[axis] != 1] == [axis for axis in x.order if x.held[axis] != 1]:
        data = b.write_reshape(x.data, x.dtype, shape)
    else:
        data = b.write_transpose(x.data, x.dtype, shape, permutation)
    return x.replace(data=data, order=order)


def compact_value(b: BackEnd, x: Tensor) -> Any:
    """The tensor's data as a value in the graph, without applying its pending transpose or broadcast."""
    if isinstance(x.data, QTensor):
        return b.write_weight(x)
    if not is_plain_type(x.dtype):
        raise Unsupported(f"{b.name} does not compute with {x.dtype}. Use real floats, integers or booleans.")
    return b.write_constant(x.data, x.name) if x.is_constant else x.data


def value(b: BackEnd, x: Tensor, order: Sequence[int] | None = None) -> Any:
    """`x` as a value in the graph, fully broadcast, with its axes in `order` or by default in JAX's order."""
    x = arranged(b, x, range(x.ndim) if order is None else order)
    if x.held == x.shape:
        return compact_value(b, x)
    return b.write_broadcast(compact_value(b, x), x.dtype, permuted(x.shape, x.order), permuted(x.held, x.order))


def expanded(b: BackEnd, x: Tensor) -> Tensor:
    return x if x.held == x.shape else x.replace(data=value(b, x, x.order), held=x.shape)


def reshape(b: BackEnd, x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Reshape `x`. A transpose or broadcast stays pending, unless the reshape merges axes that it separates."""
    if (shape := tuple(shape)) == x.shape:
        return x
    if 0 in shape:
        return broadcast_to(constant(np.zeros([0 if n == 0 else 1 for n in shape], x.dtype)), shape)
    if math.prod(shape) != math.prod(x.shape):  # JAX does not check this for symbolic lengths.
        raise Unsupported(f"it turns the shape {x.shape} into {shape}, which fixes a length. Write -1 for that length.")
    runs = list(matching_axes(x.shape, shape))
    if any(len({x.held[axis] == 1 for axis in olds}) > 1 for olds, _ in runs):
        x = expanded(b, x)
    stored = [axis for axis in x.order if x.shape[axis] != 1]
    if any(stored[stored.index(olds[0]) :][: len(olds)] != olds for olds, _ in runs):
        x = arranged(b, x, range(x.ndim))
    moved = (axis for _, news in sorted(runs, key=lambda run: x.order.index(run[0][0])) for axis in news)
    order = tuple(axis if n == 1 else next(moved) for axis, n in enumerate(shape))
    pending = {axis for olds, news in runs if x.held[olds[0]] == 1 for axis in news}
    held = tuple(1 if axis in pending else n for axis, n in enumerate(shape))
    if x.is_constant or (isinstance(x.data, QTensor) and _scales_follow(x.data, permuted(held, order))):
        data = x.data.reshape(permuted(held, order))
    else:
        data = b.write_reshape(compact_value(b, x), x.dtype, permuted(held, order))
    return x.replace(data=data, shape=shape, held=held, order=order)


def _scales_follow(q: QTensor, shape: Shape) -> bool:
    return reshaped_granularity(q.shape, grid_of(q).counts, grid_of(q).blocks, shape) is not None


def regroup(b: BackEnd, x: Tensor, *groups: Sequence[int]) -> Tensor:
    """Transpose and reshape `x` so that each group of axes becomes one axis. An empty group gives a length of 1."""
    shape = [math.prod(permuted(x.shape, group)) for group in groups]
    return reshape(b, transpose(x, [axis for group in groups for axis in group]), shape)


def broadcast_in_dim(b: BackEnd, x: Tensor, shape: Sequence[Any], axes: Sequence[int] = ()) -> Tensor:
    lengths = dict(zip(axes, x.shape))
    x = transpose(x, np.argsort(axes).tolist())
    return broadcast_to(reshape(b, x, [lengths.get(axis, 1) for axis in range(len(shape))]), shape)

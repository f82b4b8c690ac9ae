"""Ops that only rearrange values. On a constant they write no node, and leave its broadcasts pending."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxq.core.sizes import is_symbolic
from jaxq.graph.nodes import Node
from jaxq.io.lowering.back_end import BackEnd
from jaxq.io.lowering.layout import broadcast_in_dim, compact_value, reshape, value
from jaxq.io.lowering.tensor import Tensor, broadcast_to, common_order, constant, permuted, transpose

_SAME_VALUES = "copy device_put name optimization_barrier pvary reshard sharding_constraint stage stop_gradient"


def with_length(shape: Sequence[Any], axis: int, *lengths: Any) -> tuple[Any, ...]:
    """`shape`, with `axis` replaced by any number of `lengths`."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def sliced(b: BackEnd, x: Tensor, bounds: Mapping[int, tuple[Any, Any, int]]) -> Tensor:
    """Slice `x`. `bounds` maps each sliced axis to its start, its stop and a positive step."""
    shape = list(x.shape)
    for axis, (start, stop, step) in bounds.items():
        shape[axis] = (stop - start + step - 1) // step
    return _cut(b, x, {axis: bounds[axis] for axis in bounds if shape[axis] != x.shape[axis]}, shape)


def flip(b: BackEnd, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _cut(b, x, dict.fromkeys(axes, (-1, np.iinfo(np.int64).min, -1)), x.shape)


def _cut(b: BackEnd, x: Tensor, bounds: Mapping[int, tuple[Any, Any, int]], shape: Sequence[Any]) -> Tensor:
    held = tuple(1 if old == 1 else new for old, new in zip(x.held, shape))
    cuts = {x.order.index(axis): cut for axis, cut in bounds.items() if x.held[axis] != 1}
    if not cuts:
        data = x.data
    elif x.is_computed or is_symbolic(*itertools.chain(*cuts.values())):
        data = b.write_slice(compact_value(b, x), x.dtype, permuted(held, x.order), cuts)
    else:
        data = x.data[tuple(slice(*cuts.get(axis, [None])) for axis in range(x.ndim))]
    return x.replace(data=data, shape=tuple(shape), held=held)


def entry(b: BackEnd, x: Tensor, index: int, axis: int = 0) -> Tensor:
    return reshape(b, sliced(b, x, {axis: (index, index + 1, 1)}), with_length(x.shape, axis))


def concatenate(b: BackEnd, xs: Sequence[Tensor], axis: int) -> Tensor:
    xs = [x for x in xs if x.shape[axis] != 0]
    if len(xs) == 1:
        return xs[0]
    order, shape = common_order(*xs), with_length(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
    data = b.write_concatenation(
        [value(b, x, order) for x in xs], xs[0].dtype, permuted(shape, order), order.index(axis)
    )
    return Tensor(data, xs[0].dtype, shape, shape, order)


def stack(b: BackEnd, xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate(b, [reshape(b, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs], axis)


def zeros(dtype: Any, shape: Sequence[Any]) -> Tensor:
    return broadcast_to(constant(np.zeros([1] * len(shape), dtype)), shape)


def _empty(b: BackEnd, node: Node) -> Tensor:
    return zeros(node.outputs[0].dtype, node.outputs[0].shape)


def _reshape(b: BackEnd, node: Node, x: Tensor) -> Tensor:
    order = node.params["dimensions"]
    return reshape(b, x if order is None else transpose(x, order), node.outputs[0].shape)


def _slice(b: BackEnd, node: Node, x: Tensor) -> Tensor:
    bounds = node.params["start_indices"], node.params["limit_indices"], node.params["strides"] or [1] * x.ndim
    return sliced(b, x, dict(enumerate(zip(*bounds))))


def _split(b: BackEnd, node: Node, x: Tensor) -> list[Tensor]:
    ends = itertools.accumulate((n if is_symbolic(n) else int(n) for n in node.params["sizes"]), initial=0)
    return [sliced(b, x, {node.params["axis"]: (start, stop, 1)}) for start, stop in itertools.pairwise(ends)]


def _unstack(b: BackEnd, node: Node, x: Tensor) -> list[Tensor]:
    return [entry(b, x, i, node.params["axis"]) for i in range(len(node.outputs))]


def _tile(b: BackEnd, node: Node, x: Tensor) -> Tensor:
    pairs = list(itertools.chain(*zip(node.params["reps"], x.shape, strict=True)))
    return reshape(b, broadcast_in_dim(b, x, pairs, range(1, len(pairs), 2)), node.outputs[0].shape)


VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME_VALUES.split(), lambda b, node, *xs: list(xs)),
    "empty": _empty,
    "empty2": _empty,
    "broadcast_in_dim": lambda b, node, x: broadcast_in_dim(
        b, x, node.outputs[0].shape, node.params["broadcast_dimensions"]
    ),
    "reshape": _reshape,
    "rev": lambda b, node, x: flip(b, x, node.params["dimensions"]),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda b, node, x: reshape(b, x, node.outputs[0].shape),
    "transpose": lambda b, node, x: transpose(x, node.params["permutation"]),
    "unstack": _unstack,
}


JOINS: dict[str, Callable[..., Any]] = {
    "concatenate": lambda b, node, *xs: concatenate(b, xs, node.params["dimension"]),
    "stack": lambda b, node, *xs: stack(b, xs, node.params["axis"]),
    "tile": _tile,
}

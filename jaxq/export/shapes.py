"""Primitives that move values about, or make them from shapes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from jaxq.core.sizes import at_most, is_symbolic
from jaxq.export.tensor import (
    Tensor,
    Writer,
    broadcast_in_dim,
    broadcast_to,
    cast,
    common_order,
    compact_value,
    constant,
    emit,
    permuted,
    reshape,
    scalar,
    transpose,
    value,
    widened,
)
from jaxq.model.graph import Node

_SAME_VALUES = "copy device_put name optimization_barrier pvary reshard sharding_constraint stage stop_gradient"


def with_length(shape: Sequence[Any], axis: int, *lengths: Any) -> tuple[Any, ...]:
    """`shape` with no, one or several lengths in the place of an axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def sliced(b: Writer, x: Tensor, bounds: Mapping[int, tuple[Any, Any, int]]) -> Tensor:
    """`bounds` has a start, a stop and a positive step for some axes."""
    shape = list(x.shape)
    for axis, (start, stop, step) in bounds.items():
        shape[axis] = (stop - start + step - 1) // step
    return _cut(b, x, {axis: bounds[axis] for axis in bounds if shape[axis] != x.shape[axis]}, shape)


def flip(b: Writer, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _cut(b, x, dict.fromkeys(axes, (-1, np.iinfo(np.int64).min, -1)), x.shape)


def _cut(b: Writer, x: Tensor, bounds: Mapping[int, tuple[Any, Any, int]], shape: Sequence[Any]) -> Tensor:
    held = tuple(1 if old == 1 else new for old, new in zip(x.held, shape))
    cuts = {x.order.index(axis): cut for axis, cut in bounds.items() if x.held[axis] != 1}
    if not cuts:
        data = x.data
    elif isinstance(x.data, ir.Value) or is_symbolic(*itertools.chain(*cuts.values())):
        starts, stops, steps = map(b.integers, zip(*cuts.values()))
        inputs = compact_value(b, x), starts, stops, b.integers(list(cuts)), steps
        data = b.op("Slice", inputs, x.dtype, permuted(held, x.order))
    else:
        data = x.data[tuple(slice(*cuts.get(axis, [None])) for axis in range(x.ndim))]
    return x.replace(data=data, shape=tuple(shape), held=held)


def entry(b: Writer, x: Tensor, index: int, axis: int = 0) -> Tensor:
    return reshape(b, sliced(b, x, {axis: (index, index + 1, 1)}), with_length(x.shape, axis))


def concatenate(b: Writer, xs: Sequence[Tensor], axis: int) -> Tensor:
    xs = [x for x in xs if x.shape[axis] != 0]
    if len(xs) == 1:
        return xs[0]
    order, shape = common_order(*xs), with_length(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
    return emit(b, "Concat", [value(b, x, order) for x in xs], xs[0].dtype, shape, order, axis=order.index(axis))


def stack(b: Writer, xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate(b, [reshape(b, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs], axis)


def pad(b: Writer, x: Tensor, fill: Tensor, config: Sequence[tuple[Any, Any, int]]) -> Tensor:
    """`lax.pad`: for each axis, how many values go before, after and between. Negative ends cut."""
    for axis, (_, _, between) in enumerate(config):
        if between:
            shape, n = x.shape, x.shape[axis]
            gaps = [(0, between * (i == axis + 1), 0) for i in range(x.ndim + 1)]
            x = pad(b, reshape(b, x, with_length(shape, axis, n, 1)), fill, gaps)
            x = reshape(b, x, with_length(shape, axis, n * (between + 1)))
            x = sliced(b, x, {axis: (0, x.shape[axis] - between, 1)})
    # A symbolic amount is left to Pad, whose own negative amounts cut.
    lows, highs = ([0 if at_most(ends[side], 0) else ends[side] for ends in config] for side in (0, 1))
    if any(n != 0 for n in lows + highs):
        shape, wide = tuple(low + n + high for low, n, high in zip(lows, x.shape, highs)), widened(b, x)
        amounts = b.integers(permuted(lows, x.order) + permuted(highs, x.order))
        inputs = value(b, wide, x.order), amounts, value(b, widened(b, fill))
        x = cast(b, emit(b, "Pad", inputs, wide.dtype, shape, x.order), x.dtype)
    ends = enumerate(zip(config, lows, highs, x.shape))
    return sliced(b, x, {axis: (low - given[0], n - high + given[1], 1) for axis, (given, low, high, n) in ends})


def length(b: Writer, n: Any, dtype: Any) -> Tensor:
    """A length, which may be symbolic, as a scalar."""
    if not is_symbolic(n):
        return scalar(n, dtype)
    return cast(b, reshape(b, Tensor(b.integers([n]), np.dtype(np.int64), (1,), (1,), (0,)), ()), dtype)


def _pad(b: Writer, node: Node, x: Tensor, fill: Tensor) -> Tensor:
    if 0 in x.shape:
        return broadcast_in_dim(b, fill, node.outputs[0].shape)
    return pad(b, x, fill, node.params["padding_config"])


def _iota(b: Writer, node: Node) -> Tensor:
    (out,), axis = node.outputs, node.params["dimension"]
    if is_symbolic(n := out.shape[axis]):
        bounds = [value(b, length(b, bound, np.int32)) for bound in (0, n, 1)]
        counted = cast(b, emit(b, "Range", bounds, np.dtype(np.int32), (n,)), out.dtype)
    else:
        counted = constant(np.arange(n).astype(out.dtype))
    return broadcast_in_dim(b, counted, out.shape, [axis])


def _reshape(b: Writer, node: Node, x: Tensor) -> Tensor:
    order = node.params["dimensions"]
    return reshape(b, x if order is None else transpose(x, order), node.outputs[0].shape)


def _slice(b: Writer, node: Node, x: Tensor) -> Tensor:
    bounds = node.params["start_indices"], node.params["limit_indices"], node.params["strides"] or [1] * x.ndim
    return sliced(b, x, dict(enumerate(zip(*bounds))))


def _split(b: Writer, node: Node, x: Tensor) -> list[Tensor]:
    ends = itertools.accumulate((n if is_symbolic(n) else int(n) for n in node.params["sizes"]), initial=0)
    return [sliced(b, x, {node.params["axis"]: (start, stop, 1)}) for start, stop in itertools.pairwise(ends)]


def _unstack(b: Writer, node: Node, x: Tensor) -> list[Tensor]:
    return [entry(b, x, i, node.params["axis"]) for i in range(len(node.outputs))]


def _tile(b: Writer, node: Node, x: Tensor) -> Tensor:
    pairs = list(itertools.chain(*zip(node.params["reps"], x.shape, strict=True)))
    return reshape(b, broadcast_in_dim(b, x, pairs, range(1, len(pairs), 2)), node.outputs[0].shape)


def zeros(dtype: Any, shape: Sequence[Any]) -> Tensor:
    return broadcast_to(constant(np.zeros([1] * len(shape), dtype)), shape)


# These cost nothing on a constant, and keep it as small as it is.
VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME_VALUES.split(), lambda b, node, *xs: list(xs)),
    **dict.fromkeys(["empty", "empty2"], lambda b, node: zeros(node.outputs[0].dtype, node.outputs[0].shape)),
    "broadcast_in_dim": lambda b, node, x: broadcast_in_dim(
        b, x, node.outputs[0].shape, node.params["broadcast_dimensions"]
    ),
    "dim_as_value": lambda b, node: length(b, node.params["dim"], node.outputs[0].dtype),
    "iota": _iota,
    "reshape": _reshape,
    "rev": lambda b, node, x: flip(b, x, node.params["dimensions"]),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda b, node, x: reshape(b, x, node.outputs[0].shape),
    "transpose": lambda b, node, x: transpose(x, node.params["permutation"]),
    "unstack": _unstack,
}

OPS: dict[str, Callable[..., Any]] = {
    **VIEWS,
    "concatenate": lambda b, node, *xs: concatenate(b, xs, node.params["dimension"]),
    "pad": _pad,
    "stack": lambda b, node, *xs: stack(b, xs, node.params["axis"]),
    "tile": _tile,
}

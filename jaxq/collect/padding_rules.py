"""Where each primitive puts the padding of its operands.

A mask is true at padding. It has its value's rank, and size 1 along the axes where it cannot vary, such as features.
An element that is combined with padding is padding. A reduction is padding only if all that it reduces is.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.graph.nodes import Node, Product

# A rule takes the node, its operands' masks (None for no padding) and its index operands. It returns one mask for all
# of the results, or a list with a mask for each.
Rule: TypeAlias = Callable[[Node, list[Any], Sequence[Array]], Any]


class CannotFollow(Exception):
    """The operands' masks do not say where the results' padding is."""


def _spread(mask: Array, shape: Sequence[int], axes: Iterable[int]) -> Array:
    """Broadcasts `mask` to the value's full size along `axes`."""
    sizes = {axis: shape[axis] for axis in axes}
    return jnp.broadcast_to(mask, [sizes.get(axis, n) for axis, n in enumerate(mask.shape)])


def _placed(mask: Array, axes: Sequence[int], rank: int) -> Array:
    """Moves the axes of `mask` to the positions `axes` of a value of this rank."""
    sizes = dict(zip(axes, mask.shape))
    return mask.transpose(np.argsort(axes).tolist()).reshape([sizes.get(axis, 1) for axis in range(rank)])


def _either(masks: Iterable[Any]) -> Any:
    distinct = list({id(mask): mask for mask in masks if mask is not None}.values())
    return functools.reduce(jnp.logical_or, distinct) if distinct else None


def _holds_rows(mask: Array, shape: Sequence[int], axis: int) -> bool:
    """Whether an axis tells rows apart, so that what is added along it is new rows and not more features."""
    return mask.shape[axis] > 1 or (shape[axis] == 1 and axis < len(shape) - 1)


def _elementwise(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    mask, rank = _either(masks), len(node.outputs[0].shape)
    if mask.ndim not in (0, rank):
        raise CannotFollow
    return mask if mask.ndim == rank else mask.reshape((1,) * rank)


def _reduce(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    return _either(masks).all(tuple(node.params["axes" if "axes" in node.params else "dimensions"]))


def _sort(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    if (mask := _either(masks)).shape[node.params.get("dimension", node.params.get("axis", -1))] > 1:
        raise CannotFollow
    return mask


def _broadcast(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    return _placed(masks[0], node.params["broadcast_dimensions"], len(node.outputs[0].shape))


def _reshape(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    mask, before, after = masks[0], node.inputs[0].shape, node.outputs[0].shape
    if node.name == "reshape" and (order := node.params["dimensions"]) is not None:
        mask, before = mask.transpose(order), tuple(before[axis] for axis in order)
    # Split both shapes into groups of axes that hold the same elements. Only the groups in which the mask varies are
    # broadcast to their full size.
    ends = [[math.prod(shape[: axis + 1]) for axis in range(len(shape))] for shape in (before, after)]
    cuts = set(ends[0]) & set(ends[1])
    old, new = ([sum(cut < end for cut in cuts) for end in each] for each in ends)
    varying = {group for group, n in zip(old, mask.shape) if n != 1}
    mask = _spread(mask, before, [axis for axis, group in enumerate(old) if group in varying])
    return mask.reshape([n if group in varying else 1 for group, n in zip(new, after)])


def _slice(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    mask, params = masks[0], node.params
    cuts = map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * mask.ndim)
    return mask[tuple(cut if n > 1 else slice(None) for cut, n in zip(cuts, mask.shape))]


def _dynamic_slice(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    if (mask := masks[0]) is None:
        return None
    return lax.dynamic_slice(mask, indices, list(map(min, mask.shape, node.outputs[0].shape)))


def _split(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    mask, axis = masks[0], node.params["axis"]
    if node.name == "unstack":
        return list(jnp.unstack(mask, axis=axis)) if mask.shape[axis] > 1 else mask.squeeze(axis)
    return list(lax.split(mask, node.params["sizes"], axis)) if mask.shape[axis] > 1 else mask


def _concatenate(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    axis, shapes = node.params["axis" if node.name == "stack" else "dimension"], [value.shape for value in node.inputs]
    if node.name == "stack":
        masks = [mask if mask is None else jnp.expand_dims(mask, axis) for mask in masks]
        shapes = [(*shape[:axis], 1, *shape[axis:]) for shape in shapes]
    given = [(mask, shape) for mask, shape in zip(masks, shapes) if mask is not None]
    if not any(_holds_rows(mask, shape, axis) for mask, shape in given):
        return _either(masks)
    joint = np.broadcast_shapes(*((*mask.shape[:axis], 1, *mask.shape[axis + 1 :]) for mask, _ in given))
    sizes = [(*joint[:axis], shape[axis], *joint[axis + 1 :]) for shape in shapes]
    return jnp.concatenate([jnp.broadcast_to(False if m is None else m, size) for m, size in zip(masks, sizes)], axis)


def _pad(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    if (mask := masks[0]) is None:
        return None
    shape, widths = node.inputs[0].shape, node.params["padding_config"]
    return lax.pad(mask, False, [each if _holds_rows(mask, shape, i) else (0, 0, 0) for i, each in enumerate(widths)])


def _tile(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    return jnp.tile(masks[0], [count if n > 1 else 1 for count, n in zip(node.params["reps"], masks[0].shape)])


def _update(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    (old, new), (whole, part) = masks[:2], (value.shape for value in node.inputs[:2])
    if new is None:
        return old
    old = jnp.zeros((1,) * new.ndim, bool) if old is None else old
    rows = [axis for axis in range(new.ndim) if old.shape[axis] > 1 or _holds_rows(new, part, axis)]
    return lax.dynamic_update_slice(_spread(old, whole, rows), _spread(new, part, rows), indices)


def _scatter(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    if masks[1] is not None or masks[2] is not None:
        raise CannotFollow
    return masks[0]


def _gather(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    (table, picks), numbers, rank = masks, node.params["dimension_numbers"], len(node.outputs[0].shape)
    if picks is not None:
        picks = _placed(picks.all(-1), [axis for axis in range(rank) if axis not in numbers.offset_dims], rank)
    if table is not None:
        table = _spread(table, node.inputs[0].shape, numbers.operand_batching_dims)
        sizes = tuple(map(min, table.shape, node.params["slice_sizes"]))
        table = lax.gather(table, indices[0], numbers, sizes, mode="clip")
    return _either([table, picks])


def _dot(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    (contracted, batch), rank = node.params["dimension_numbers"], len(node.outputs[0].shape)
    found, first, sums_rows, keeps_rows = [], len(batch[0]), [], False
    for mask, value, summed, shared in zip(masks, node.inputs, contracted, batch):
        free = [axis for axis in range(len(value.shape)) if axis not in (*summed, *shared)]
        places = dict(zip([*shared, *free], [*range(len(shared)), *range(first, first + len(free))]))
        first += len(free)
        if mask is not None:
            found.append(_placed(mask.all(tuple(summed)), [places[axis] for axis in sorted(places)], rank))
            keeps_rows |= any(mask.shape[axis] > 1 for axis in free)
            sums_rows.append(any(mask.shape[a] > 1 for a in summed) and any(value.shape[a] > 1 for a in free))
    if sums_rows == [True, True] and not keeps_rows:  # This may be a one-hot dispatch, which only moves rows.
        raise CannotFollow
    return _either(found)


def _ragged_dot(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    if masks[1] is None and isinstance(node, Product) and node.experts:  # `group_experts` has put the rows first.
        mask, rank = masks[0], len(node.outputs[0].shape)
        return None if mask is None else _placed(mask.all(tuple(range(1, mask.ndim))), [0], rank)
    if masks[1] is not None or [len(value.shape) for value in (*node.inputs[:2], *node.outputs)] != [2, 3, 2]:
        raise CannotFollow
    (contracted, _), _ = node.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return None if masks[0] is None else masks[0].all(tuple(contracted))[:, None]


def _windows(mask: Array, axis: int, size: int, window: int, stride: int, dilation: int) -> Array:
    """Marks as padding those of the `size` windows along an axis that a run without the padding would not have."""
    if (length := mask.shape[axis]) == 1:
        return mask
    starts = np.arange(size) * stride
    # The op pads its input itself, as a "same" or a causal convolution does.
    if size == -(-length * dilation // stride) and (window > stride or dilation > 1 or window == 1):
        return mask.take(starts // dilation, axis)
    if dilation > 1 or starts[-1] + window > length:
        raise CannotFollow
    return mask.take(starts, axis) | mask.take(starts + window - 1, axis)


def _conv(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    params, (lhs, rhs, out) = node.params, node.params["dimension_numbers"]
    if masks[1] is not None or params["batch_group_count"] != 1:
        raise CannotFollow
    mask = masks[0].transpose(lhs).all(1, keepdims=True)
    for axis, options in enumerate(zip(params["rhs_dilation"], params["window_strides"], params["lhs_dilation"]), 2):
        window = (node.inputs[1].shape[rhs[axis]] - 1) * options[0] + 1
        mask = _windows(mask, axis, node.outputs[0].shape[out[axis]], window, *options[1:])
    return _placed(mask, out, mask.ndim)


def _pool(node: Node, masks: list[Any], indices: Sequence[Array]) -> Any:
    mask, keys = masks[0], ("window_dimensions", "window_dilation", "window_strides", "base_dilation")
    for axis, (taps, spacing, *options) in enumerate(zip(*map(node.params.__getitem__, keys))):
        mask = _windows(mask, axis, node.outputs[0].shape[axis], (taps - 1) * spacing + 1, *options)
    return mask


_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp complex conj
    convert_element_type copy cos cosh cumlogsumexp cummax cummin cumprod cumsum device_put digamma div eq erf erf_inv
    erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul name ne
    neg nextafter not or pow pvary alias real reduce_precision rem reshard round rsqrt select_n sharding_constraint
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
_REDUCTIONS = "argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_REDUCTIONS.split(), _reduce),
    **dict.fromkeys(["sort", "top_k"], _sort),
    **dict.fromkeys(["reshape", "squeeze"], _reshape),
    **dict.fromkeys(["split", "unstack"], _split),
    **dict.fromkeys(["concatenate", "stack"], _concatenate),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-mul"], _scatter),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _pool),
    "optimization_barrier": lambda node, masks, indices: masks,
    "transpose": lambda node, masks, indices: masks[0].transpose(node.params["permutation"]),
    "rev": lambda node, masks, indices: lax.rev(masks[0], node.params["dimensions"]),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update,
    "pad": _pad,
    "tile": _tile,
    "gather": _gather,
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _conv,
}
# This is the position of each primitive's first index operand.
FIRST_INDEX = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
# Under these rules, a mask that covers all the rows is enough, even if another operand's mask was lost.
ALIGNING = _elementwise, _gather, _dot, _ragged_dot
WINDOWED = _conv, _pool

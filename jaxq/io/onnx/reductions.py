"""Reductions, running sums, sorting and pools."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.core.sizes import is_symbolic
from jaxq.graph.nodes import Node
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import regroup, reshape, value
from jaxq.io.lowering.tensor import Tensor, permuted, scalar, untranspose
from jaxq.io.lowering.views import with_length
from jaxq.io.onnx.builder import ir_shape, ir_type
from jaxq.io.onnx.shapes import pad
from jaxq.io.onnx.writer import Writer, cast, elementwise, emit, widened

_INT64 = np.dtype(np.int64)
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_RUNNING: dict[str, Any] = {"cumlogsumexp": jnp.logaddexp, "cummax": lax.max, "cummin": lax.min, "cumprod": lax.mul}


def _reduced(b: Writer, op: str, x: Tensor, over: Sequence[int], dtype: Any, *inputs: Any, **attributes: Any) -> Tensor:
    """Write a reduction that keeps its axes, and drop them by a reshape, which cancels if the model restores them."""
    b.reduced_orders[x.shape] = x.order
    kept = [1 if axis in over else n for axis, n in enumerate(x.shape)]
    result = emit(b, op, [value(b, x, x.order), *inputs], dtype, kept, x.order, **attributes)
    return reshape(b, result, [n for axis, n in enumerate(x.shape) if axis not in over])


def reduce(b: Writer, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes:  # ONNX would take an empty list to mean all axes.
        return x
    wide, stored = widened(b, x), sorted(map(x.order.index, axes))
    if op == "ReduceSum":
        return cast(b, _reduced(b, op, wide, axes, wide.dtype, b.integers(stored)), x.dtype)
    return cast(b, _reduced(b, op, wide, axes, wide.dtype, axes=stored), x.dtype)


def mean(b: Writer, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A mean over all spatial axes is written as GlobalAveragePool, for which runtimes have an integer kernel."""
    if x.ndim > 3 and set(axes) == set(x.order[2:]):
        return _reduced(b, "GlobalAveragePool", x, axes, x.dtype)
    return reduce(b, "ReduceMean", x, axes)


def softmax(b: Writer, x: Tensor, axis: int) -> Tensor:
    return emit(b, "Softmax", [value(b, x, x.order)], x.dtype, x.shape, x.order, axis=x.order.index(axis))


def _reduce(b: Writer, node: Node, x: Tensor) -> Tensor:
    if (kind := node.name.removeprefix("reduce_")) in ("and", "or") and x.dtype != bool:
        raise Unsupported("ONNX has no bitwise reduction. Reduce booleans.")
    return reduce(b, f"Reduce{_REDUCTIONS[kind]}", x, node.params["axes"])


def _arg_extreme(b: Writer, node: Node, x: Tensor) -> Tensor:
    """Write ArgMax or ArgMin. Like JAX, they give the first of equal values."""
    op, (axis,) = {"argmax": "ArgMax", "argmin": "ArgMin"}[node.name], node.params["axes"]
    return cast(b, _reduced(b, op, widened(b, x), [axis], _INT64, axis=x.order.index(axis)), node.outputs[0].dtype)


def _cumsum(b: Writer, node: Node, x: Tensor) -> Tensor:
    wide = widened(b, x)
    inputs = value(b, wide, x.order), b.constant(np.int64(x.order.index(node.params["axis"])))
    return cast(
        b, emit(b, "CumSum", inputs, wide.dtype, x.shape, x.order, reverse=int(node.params["reverse"])), x.dtype
    )


def _running(b: Writer, node: Node, x: Tensor) -> Tensor:
    if is_symbolic(x.shape[axis := node.params["axis"]]):
        raise Unsupported("it is written out for a fixed length. Give its axis a fixed length.")
    return b.call(lambda x: lax.associative_scan(_RUNNING[node.name], x, node.params["reverse"], axis), x)


def _top(b: Writer, x: Tensor, k: Any, axis: int, largest: bool) -> list[Tensor]:
    """The `k` largest or smallest values along `axis`, and their indices. Equal values keep their order."""
    wide, shape = widened(b, x), with_length(x.shape, axis, k)
    types = [(ir_type(dtype), ir_shape(permuted(shape, x.order))) for dtype in (wide.dtype, _INT64)]
    inputs = value(b, wide, x.order), b.integers([k])
    values, indices = b.node("TopK", inputs, types, axis=x.order.index(axis), largest=int(largest))
    return [Tensor(data, dtype, shape, shape, x.order) for data, dtype in ((values, wide.dtype), (indices, _INT64))]


def _top_k(b: Writer, node: Node, x: Tensor) -> list[Tensor]:
    results = _top(b, x, node.params["k"], node.params["axis"] % x.ndim, largest=True)
    return [cast(b, result, out.dtype) for result, out in zip(results, node.outputs)]


def _sort(b: Writer, node: Node, key: Tensor, *others: Tensor) -> list[Tensor]:
    if node.params["num_keys"] != 1:
        raise Unsupported("ONNX sorts by one key. Sort once for each key, from the last.")
    axis, order = node.params["dimension"], key.order
    keys, indices = _top(b, key, key.shape[axis], axis, largest=False)
    return [cast(b, keys, key.dtype)] + [
        emit(b, "GatherElements", [value(b, x, order), indices.data], x.dtype, x.shape, order, axis=order.index(axis))
        for x in others
    ]


def pool(b: Writer, op: str, x: Tensor, params: Mapping[str, Any], count_include_pad: bool = True) -> Tensor:
    """A MaxPool or an AveragePool. `params` are those of `reduce_window`."""
    window, strides, dilation = (params[f"window_{key}"] for key in ("dimensions", "strides", "dilation"))
    padding = [tuple(ends) for ends in params["padding"]]
    if x.dtype.kind != "f" or is_symbolic(*window, *strides):
        raise Unsupported("ONNX pools floats, in windows of a fixed size. Cast the input, or fix the window.")
    fits = all(not is_symbolic(n) and 0 <= n < size for ends, size in zip(padding, window) for n in ends)
    if not fits and not count_include_pad:
        raise Unsupported("ONNX leaves padding out of a mean only if its amount is fixed. Fix the image's size.")
    if not fits or set(params["base_dilation"]) - {1}:
        config = [(*ends, n - 1) for ends, n in zip(padding, params["base_dilation"])]
        x, padding = pad(b, x, scalar(-np.inf if op == "MaxPool" else 0, x.dtype), config), [(0, 0)] * x.ndim
    axes = [axis for axis in x.order if (window[axis], strides[axis]) != (1, 1)]
    if not axes:
        return x
    if x.ndim <= 5 and set(axes) <= set(x.order[2:]):
        axes = list(x.order[2:])
    if len(axes) > 3:
        raise Unsupported(f"ONNX Runtime pools over three axes at most, got {len(axes)}. Pool in two steps.")
    attributes: dict[str, Any] = {"count_include_pad": int(count_include_pad)} if op == "AveragePool" else {}
    if set(permuted(dilation, axes)) != {1}:
        b.require(19 if op == "AveragePool" else 13)
        attributes["dilations"] = permuted(dilation, axes)
    attributes |= {"kernel_shape": permuted(window, axes), "strides": permuted(strides, axes)}
    attributes["pads"] = [padding[axis][side] for side in (0, 1) for axis in axes]
    lengths = [(x.shape[a] + sum(padding[a]) - (window[a] - 1) * dilation[a] - 1) // strides[a] + 1 for a in axes]
    others = [axis for axis in x.order if axis not in axes]
    image = regroup(b, x, others[:-1], others[-1:], *([axis] for axis in axes))
    result = emit(b, op, [value(b, image)], x.dtype, (*image.shape[:2], *lengths), **attributes)
    return untranspose(reshape(b, result, (*permuted(x.shape, others), *lengths)), others + axes)


def _window_sum(b: Writer, node: Node, x: Tensor) -> Tensor:
    average = pool(b, "AveragePool", x, node.params)
    return elementwise(b, "Mul", average, scalar(math.prod(node.params["window_dimensions"]), x.dtype))


OPS: dict[str, Callable[..., Any]] = {
    **{f"reduce_{kind}": _reduce for kind in _REDUCTIONS},
    **dict.fromkeys(["argmax", "argmin"], _arg_extreme),
    **dict.fromkeys(_RUNNING, _running),
    "cumsum": _cumsum,
    "reduce_window_max": lambda b, node, x: pool(b, "MaxPool", x, node.params),
    "reduce_window_min": lambda b, node, x: b.call(lax.neg, pool(b, "MaxPool", b.call(lax.neg, x), node.params)),
    "reduce_window_sum": _window_sum,
    "sort": _sort,
    "top_k": _top_k,
}

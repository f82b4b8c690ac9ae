"""The primitives that a full-integer model leaves in float, such as those of a layer norm, and those on indices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxq.core.qtensor import QTensor, codes_of, grid_of
from jaxq.graph.nodes import Layer, Node
from jaxq.graph.numpy_probe import summed_axes
from jaxq.io.litert import windows
from jaxq.io.litert.writer import Scales, Writer, along_last_axis, elementwise, reduced
from jaxq.io.lowering import formulas
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import broadcast_in_dim, reshape, value
from jaxq.io.lowering.tensor import FLOAT, Tensor, array_of, computed_as, constant, scalar, untranspose, wrap
from jaxq.io.lowering.views import JOINS, VIEWS, sliced, with_length
from jaxq.planning.litert_limits import LAYERS

_SAME_NAME = "abs add ceil cos div exp floor log logistic mul neg pow rsqrt sin sqrt square sub tanh"
_SAME_TYPE = {
    **{name: name.upper() for name in _SAME_NAME.split()},
    "max": "MAXIMUM",
    "min": "MINIMUM",
    "and": "LOGICAL_AND",
    "or": "LOGICAL_OR",
    "not": "LOGICAL_NOT",
}
_COMPARISONS = {
    "eq": "EQUAL",
    "ne": "NOT_EQUAL",
    "lt": "LESS",
    "le": "LESS_EQUAL",
    "gt": "GREATER",
    "ge": "GREATER_EQUAL",
}


def cast(b: Writer, x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == computed_as(dtype) else elementwise(b, "CAST", x, dtype=computed_as(np.dtype(dtype)))


def _select(b: Writer, node: Node, which: Tensor, *cases: Tensor) -> Tensor:
    if which.dtype != bool:
        raise Unsupported("it selects by booleans only. Write it with jnp.where.")
    return elementwise(b, "SELECT_V2", which, *cases[::-1])


def _index_of(op: str, b: Writer, node: Node, x: Tensor) -> Tensor:
    (out,), axes = node.outputs, b.write_constant(np.array(node.params["axes"], np.int32), "")
    return cast(
        b, wrap(b.op(op, [value(b, x), axes], np.int32, out.shape, None, outputType=2), np.int32, out.shape), out.dtype
    )


def _cumsum(b: Writer, node: Node, x: Tensor) -> Tensor:
    data = b.moved("CUMSUM", value(b, x), x.shape, node.params["axis"], reverse=node.params["reverse"])
    return wrap(data, x.dtype, x.shape)


def _known(x: Tensor, what: str) -> Any:
    if not x.is_constant:
        raise Unsupported(f"its {what} must be a constant. Write it with jnp.where or jnp.take.")
    return x.data.item()


def _dynamic_slice(b: Writer, node: Node, x: Tensor, *starts: Tensor) -> Tensor:
    sizes = node.params["slice_sizes"]
    firsts = np.clip([_known(start, "start") for start in starts], 0, np.subtract(x.shape, sizes)).tolist()
    return sliced(b, x, {axis: (first, first + size, 1) for axis, (first, size) in enumerate(zip(firsts, sizes))})


def _pool(b: Writer, node: Node, x: Tensor) -> Tensor:
    if {*node.params["base_dilation"], *node.params["window_dilation"]} != {1}:
        raise Unsupported("its pools have no dilation. Write it as a convolution.")
    size, strides, padding = (node.params[key] for key in ("window_dimensions", "window_strides", "padding"))
    if node.name == "reduce_window_max":
        return windows.pool(b, "MAX_POOL_2D", x, size, strides, padding, False)
    means = windows.pool(b, "AVERAGE_POOL_2D", x, size, strides, padding, True)
    return elementwise(b, "MUL", means, scalar(math.prod(size), FLOAT))


def take(b: Writer, x: Tensor, ids: Tensor, axis: int) -> Tensor:
    """The indices must be in range. A table of codes is dequantized after its rows are taken."""
    if isinstance(x.data, QTensor):
        q = array_of(x)
        stored = b.write_constant(
            codes_of(q), x.name, Scales(1.0), q.dtype.bits <= 4 and axis == 0 and q.shape[-1] % 2 == 0
        )
        rows = elementwise(b, "DEQUANTIZE", take(b, wrap(stored, np.int8, q.shape), ids, axis), dtype=FLOAT)
        scale = constant(grid_of(q).spread(q.shape).step)
        shared = with_length(scale.shape, axis, *[1] * ids.ndim)
        return elementwise(
            b, "MUL", rows, take(b, scale, ids, axis) if scale.shape[axis] > 1 else reshape(b, scale, shared)
        )
    data, shape = value(b, x), with_length(x.shape, axis, *ids.shape)
    return wrap(b.op("GATHER", [data, value(b, ids)], x.dtype, shape, data.scales, axis=axis), x.dtype, shape)


def gather(b: Writer, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    numbers, sizes, (out,) = node.params["dimension_numbers"], tuple(node.params["slice_sizes"]), node.outputs
    axis, *others = numbers.start_index_map or (0, 0)
    if others or numbers.operand_batching_dims or sizes != with_length(x.shape, axis, 1):
        raise Unsupported("it gathers whole slices along one axis. Write it with jnp.take, one axis at a time.")
    ids, last = reshape(b, indices, indices.shape[:-1]), x.shape[axis] - 1
    taken = take(b, x, b.call(lambda ids: ids.astype(np.int32).clip(0, last), ids), axis)
    batch = [i for i in range(len(out.shape)) if i not in numbers.offset_dims]
    offsets = iter(numbers.offset_dims)
    places: list[int] = []
    for i in range(x.ndim):
        places += (batch if i == axis else []) + ([] if i in numbers.collapsed_slice_dims else [next(offsets)])
    taken = untranspose(reshape(b, taken, [out.shape[i] for i in places]), places)
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    inside = broadcast_in_dim(b, b.call(lambda ids: (ids >= 0) & (ids <= last), ids), out.shape, batch)
    return elementwise(b, "SELECT_V2", inside, taken, scalar(node.params["fill_value"], taken.dtype))


def product(b: Writer, node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    lhs, rhs = (cast(b, x, FLOAT) for x in (lhs, rhs))
    if node.name == "dot_general" and lhs.is_computed == rhs.is_computed:
        return cast(b, windows.batched_dot(b, node, lhs, rhs, None), node.outputs[0].dtype)
    side = int(node.name != "dot_general" or lhs.is_computed)
    weight = (lhs, rhs)[side]
    form = windows.as_convolution(b, node, side, (rhs, lhs)[side], weight.shape)
    kernel = form.kernel(weight)
    bias = b.write_constant(np.zeros(kernel.shape[0], FLOAT), "")
    return cast(b, windows.convolve(b, form, kernel, lambda w, _: value(b, w), bias, None), node.outputs[0].dtype)


def layer(b: Writer, node: Layer, inputs: list[Tensor]) -> Tensor | None:
    if len(inputs) != 1 or node.kind not in LAYERS:
        return None
    if node.kind == "softmax":
        return along_last_axis(b, "SOFTMAX", inputs[0], summed_axes(node), None, beta=1.0)
    return elementwise(b, "GELU", *inputs, approximate=node.kind == "gelu_tanh")


def _named(op: str, dtype: Any, b: Writer, node: Node, *xs: Tensor) -> Tensor:
    return elementwise(b, op, *xs, dtype=dtype)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_named, op, None) for name, op in _SAME_TYPE.items()},
    **{name: functools.partial(_named, op, np.bool_) for name, op in _COMPARISONS.items()},
    **dict.fromkeys(formulas.FORMULAS, lambda b, node, *xs: b.call(formulas.FORMULAS[node.name], *xs)),
    "convert_element_type": functools.partial(formulas.convert, cast),
    "integer_pow": formulas.integer_pow,
    "select_n": _select,
}
# These keep the grid of their first operand, so they serve codes too.
MOVES: dict[str, Callable[..., Any]] = {
    **VIEWS,
    "dynamic_slice": _dynamic_slice,
    "gather": gather,
    "reduce_max": lambda b, node, x: reduced(b, "REDUCE_MAX", x, node.params["axes"]),
    "reduce_min": lambda b, node, x: reduced(b, "REDUCE_MIN", x, node.params["axes"]),
}
OPS: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **JOINS,
    **MOVES,
    **dict.fromkeys(["conv_general_dilated", "dot_general"], product),
    **dict.fromkeys(["reduce_window_max", "reduce_window_sum"], _pool),
    "argmax": functools.partial(_index_of, "ARG_MAX"),
    "argmin": functools.partial(_index_of, "ARG_MIN"),
    "cumsum": _cumsum,
    "pad": lambda b, node, x, fill: windows.pad(b, x, node.params["padding_config"], _known(fill, "padding value")),
    "reduce_sum": lambda b, node, x: reduced(b, "SUM", x, node.params["axes"]),
}

"""The primitives that a full-integer model leaves in float, such as those of a layer norm, and those on indices."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.qtensor import QTensor, codes_of, grid_of
from jaxq.graph.nodes import Layer, Node
from jaxq.graph.numpy_probe import summed_axes
from jaxq.io.litert import windows
from jaxq.io.litert.writer import Scales, Writer, along_last_axis, elementwise, reduced
from jaxq.io.lowering import formulas
from jaxq.io.lowering.layout import broadcast_in_dim, regroup, reshape, value
from jaxq.io.lowering.tensor import FLOAT, Tensor, array_of, computed_as, constant, permuted, scalar, untranspose, wrap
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
    if which.dtype == bool:
        return elementwise(b, "SELECT_V2", which, *cases[::-1])
    found = cases[0]
    for index, case in enumerate(cases[1:], 1):
        found = elementwise(b, "SELECT_V2", b.call(functools.partial(jnp.less_equal, index), which), case, found)
    return found


def _index_of(op: str, b: Writer, node: Node, x: Tensor) -> Tensor:
    if x.dtype == np.uint32:  # The op has no kernel for int64, so the values are moved into the range of int32.
        x = b.call(lambda x: (x - np.uint32(2**31)).astype(np.int32), x)
    (out,), axes = node.outputs, b.write_constant(np.array(node.params["axes"], np.int32), "")
    return cast(
        b, wrap(b.op(op, [value(b, x), axes], np.int32, out.shape, None, outputType=2), np.int32, out.shape), out.dtype
    )


def _cumsum(b: Writer, node: Node, x: Tensor) -> Tensor:
    data = b.moved("CUMSUM", value(b, x), x.shape, node.params["axis"], reverse=node.params["reverse"])
    return wrap(data, x.dtype, x.shape)


def _dynamic_slice(b: Writer, node: Node, x: Tensor, *starts: Tensor) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, node.params["slice_sizes"])):
        last = x.shape[axis] - size
        if start.is_constant or last == 0:
            first = int(np.clip(start.data, 0, last)) if last else 0
            x = sliced(b, x, {axis: (first, first + size, 1)})
        else:
            places = functools.partial(_window, last, np.arange(size, dtype=np.int32))
            x = take(b, x, b.call(places, start), axis)
    return x


def _window(last: int, offsets: np.ndarray, start: Array) -> Array:
    return start.astype(np.int32).clip(0, last) + offsets


def _pad(b: Writer, node: Node, x: Tensor, fill: Tensor) -> Tensor:
    config = node.params["padding_config"]
    if fill.is_constant:
        return windows.pad(b, x, config, fill.data.item())
    is_own = constant(np.asarray(lax.pad(np.ones(x.shape, bool), False, config)))
    return elementwise(b, "SELECT_V2", is_own, windows.pad(b, x, config), fill)


def _pool(b: Writer, node: Node, x: Tensor) -> Tensor:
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
        # XNNPACK misreads a DEQUANTIZE of rows that were gathered from 4-bit codes, so this casts them.
        rows = cast(b, take(b, wrap(stored, np.int8, q.shape), ids, axis), FLOAT)
        scale = constant(grid_of(q).spread(q.shape).step)
        shared = with_length(scale.shape, axis, *[1] * ids.ndim)
        return elementwise(
            b, "MUL", rows, take(b, scale, ids, axis) if scale.shape[axis] > 1 else reshape(b, scale, shared)
        )
    data, shape = value(b, x), with_length(x.shape, axis, *ids.shape)
    return wrap(b.op("GATHER", [data, value(b, ids)], x.dtype, shape, data.scales, axis=axis), x.dtype, shape)


def gather(b: Writer, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    """GATHER indexes one axis, so the axes that are not taken whole are merged, and their indices with them."""
    numbers, sizes, (out,) = node.params["dimension_numbers"], node.params["slice_sizes"], node.outputs
    shape, dropped = x.shape, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    picked = [axis for axis in range(x.ndim) if axis in dropped or sizes[axis] != shape[axis]] or [0]
    before, after = range(picked[0]), [axis for axis in range(picked[0], x.ndim) if axis not in picked]
    strides = {axis: math.prod(permuted(shape, picked[i + 1 :])) for i, axis in enumerate(picked)}

    def starts(indices: Array) -> list[tuple[int, Array, int]]:
        """Each indexed axis, where its slices start, and the last place at which one fits."""
        return [(a, indices[..., i], shape[a] - sizes[a]) for i, a in enumerate(numbers.start_index_map)]

    def places(indices: Array) -> Array:
        fixed = np.ravel(sum(np.ix_(*(np.arange(sizes[axis], dtype=np.int32) * strides[axis] for axis in picked))))
        for axis, along in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
            fixed = fixed + np.indices((*indices.shape[:-1], 1), np.int32, sparse=True)[along] * strides[axis]
        terms: list[Any] = [fixed] if fixed.any() else []
        for axis, start, last in (each for each in starts(indices.astype(np.int32)) if each[0] in picked):
            clipped = start[..., None].clip(0, last)
            terms.append(clipped * strides[axis] if strides[axis] > 1 else clipped)
        total = functools.reduce(operator.add, terms or [fixed])
        return jnp.broadcast_to(total, (*indices.shape[:-1], fixed.shape[-1]))

    if len(picked) > 1:
        x = wrap(value(b, x), x.dtype, shape)
        x = regroup(b, x, *([axis] for axis in before), picked, *([axis] for axis in after))
    ids = b.call(places, indices)
    taken = take(b, x, reshape(b, ids, [math.prod(ids.shape)]), picked[0])
    batch = [i for i in range(len(out.shape)) if i not in numbers.offset_dims]
    kept = dict(zip((axis for axis in range(len(shape)) if axis not in dropped), numbers.offset_dims))
    order = [*(kept[a] for a in before), *batch, *(kept[a] for a in (*picked, *after) if a in kept)]
    taken = untranspose(reshape(b, taken, permuted(out.shape, order)), order)
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken

    def fits(indices: Array) -> Array:
        return functools.reduce(operator.and_, [(start >= 0) & (start <= last) for _, start, last in starts(indices)])

    inside = broadcast_in_dim(b, b.call(fits, indices), out.shape, batch)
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
    "pad": _pad,
    "reduce_sum": lambda b, node, x: reduced(b, "SUM", x, node.params["axes"]),
}

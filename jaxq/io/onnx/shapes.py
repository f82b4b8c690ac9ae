"""Padding, and the primitives that make values from shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxq.core.sizes import at_most, is_symbolic
from jaxq.graph.nodes import Node
from jaxq.io.lowering.layout import broadcast_in_dim, reshape, value
from jaxq.io.lowering.tensor import Tensor, constant, permuted, scalar
from jaxq.io.lowering.views import JOINS, VIEWS, sliced, with_length
from jaxq.io.onnx.writer import Writer, cast, emit, widened


def pad(b: Writer, x: Tensor, fill: Tensor, config: Sequence[tuple[Any, Any, int]]) -> Tensor:
    """Like `lax.pad`. `config` gives each axis's padding before, after and between values. Negative padding crops."""
    for axis, (_, _, between) in enumerate(config):
        if between:
            shape, n = x.shape, x.shape[axis]
            gaps = [(0, between * (i == axis + 1), 0) for i in range(x.ndim + 1)]
            x = pad(b, reshape(b, x, with_length(shape, axis, n, 1)), fill, gaps)
            x = reshape(b, x, with_length(shape, axis, n * (between + 1)))
            x = sliced(b, x, {axis: (0, x.shape[axis] - between, 1)})
    # A symbolic amount of unknown sign is left to Pad, which also crops if it is negative.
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


# These write no node unless a length is symbolic.
FROM_SHAPES: dict[str, Callable[..., Any]] = {
    "dim_as_value": lambda b, node: length(b, node.params["dim"], node.outputs[0].dtype),
    "iota": _iota,
}
OPS: dict[str, Callable[..., Any]] = {**VIEWS, **JOINS, **FROM_SHAPES, "pad": _pad}

"""The list of operators that becomes a file, and the ops that only move values."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.core.qtensor import codes_of, grid_of
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import arranged, compact_value, regroup, reshape, value
from jaxq.io.lowering.tensor import (
    FLOAT,
    Tensor,
    array_of,
    broadcast_to,
    common_order,
    common_shape,
    constant,
    permuted,
    untranspose,
    wrap,
)
from jaxq.io.lowering.translator import Translator

# LiteRT takes integers of 8 or 16 bits for codes, and has few ops on uint32. So plain ones are widened for each op.
_WIDER = {"int8": np.int32, "uint8": np.int32, "int16": np.int32, "uint16": np.int32, "uint32": np.int64}


class Scales(NamedTuple):
    """There is one scale, or one for each index of `axis`."""

    scale: Any
    zero_point: int = 0
    axis: int = 0


@dataclasses.dataclass(eq=False)
class Buffer:
    """A tensor of the file. Codes have `scales`, and constants have `data`."""

    name: str
    dtype: Any
    shape: Shape
    scales: Scales | None = None
    data: np.ndarray | None = None
    is_packed: bool = False  # Whether its codes are stored in four bits.


class Operator(NamedTuple):
    name: str
    inputs: list[Buffer]
    output: Buffer
    options: dict[str, Any]  # These have the field names of the schema.


class Writer(Translator):
    """The back end without its table of ops. The ops import this class, so `model.py` adds the table."""

    name = "LiteRT"

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Buffer] = []
        self.operators: list[Operator] = []

    def input(self, name: str, dtype: Any, shape: Shape) -> Buffer:
        self.inputs.append(Buffer(name, np.dtype(dtype), shape))
        return self.inputs[-1]

    def op(
        self, name: str, inputs: Sequence[Buffer], dtype: Any, shape: Shape, scales: Scales | None, **options: Any
    ) -> Buffer:
        if 0 in shape:
            raise Unsupported("it has no empty arrays. Leave them out of fn.")
        if name not in ("CAST", "RESHAPE") and any(x.scales is None and x.dtype.name in _WIDER for x in inputs):
            inputs = [self._cast(x, _WIDER.get(x.dtype.name, x.dtype)) if x.scales is None else x for x in inputs]
            wide = dtype if scales else _WIDER.get(np.dtype(dtype).name, dtype)
            return self._cast(self.op(name, inputs, wide, shape, scales, **options), dtype)
        output = Buffer(f"{self.scope}/{name.lower()}".lstrip("/"), np.dtype(dtype), tuple(shape), scales)
        self.operators.append(Operator(name, list(inputs), output, options))
        return output

    def _cast(self, x: Buffer, dtype: Any) -> Buffer:
        return x if x.dtype == dtype else self.op("CAST", [x], dtype, x.shape, None)

    def moved(self, name: str, x: Buffer, shape: Shape, *integers: Any, **options: Any) -> Buffer:
        """Write an op whose result has the type and the grid of `x`, and whose other operands are constant integers."""
        others = [self.write_constant(np.array(each, np.int32), "") for each in integers]
        return self.op(name, [x, *others], x.dtype, shape, x.scales, **options)

    def write_constant(self, array: Any, name: str, scales: Scales | None = None, is_packed: bool = False) -> Buffer:
        array = np.asarray(array)
        return Buffer(name or f"{self.scope}/constant", array.dtype, array.shape, scales, array, is_packed)

    def write_weight(self, x: Tensor) -> Buffer:
        """The file has scales along one axis only, so the axes along which they vary are merged into the first."""
        q, grid = x.data, grid_of(x.data).spread(x.data.shape)
        varying = [axis for axis in range(q.ndim) if grid.counts[axis] != 1]
        others = [axis for axis in range(q.ndim) if axis not in varying]
        codes = array_of(regroup(self, constant(codes_of(q)), varying, others))
        stored = self.write_constant(codes, x.name, Scales(np.ravel(grid.step)), q.dtype.bits <= 4)
        floats = wrap(self.op("DEQUANTIZE", [stored], FLOAT, codes.shape, None), FLOAT, codes.shape)
        return value(self, untranspose(reshape(self, floats, permuted(q.shape, varying + others)), varying + others))

    def write_transpose(self, data: Buffer, dtype: Any, shape: Shape, permutation: Sequence[int]) -> Buffer:
        return self.moved("TRANSPOSE", data, shape, permutation)

    def write_reshape(self, data: Buffer, dtype: Any, shape: Shape) -> Buffer:
        if self.operators and (last := self.operators[-1]).output is data and last.name == "RESHAPE":
            data = last.inputs[0]
        return data if data.shape == shape else self.moved("RESHAPE", data, shape, shape, newShape=list(shape))

    def write_broadcast(self, data: Buffer, dtype: Any, shape: Shape, old_shape: Shape) -> Buffer:
        return self.moved("BROADCAST_TO", data, shape, shape)

    def write_slice(self, data: Buffer, dtype: Any, shape: Shape, cuts: Mapping[int, tuple[Any, Any, int]]) -> Buffer:
        starts, stops, steps = zip(*(cuts.get(axis, (0, n, 1)) for axis, n in enumerate(shape)))
        stops = np.maximum(stops, -1 - np.array(data.shape))  # A flipped axis stops ahead of its first index.
        return self.moved("STRIDED_SLICE", data, shape, starts, stops, steps)

    def write_concatenation(self, parts: list[Buffer], dtype: Any, shape: Shape, axis: int) -> Buffer:
        return self.op("CONCATENATION", parts, dtype, shape, parts[0].scales, axis=axis)


def elementwise(
    b: Writer, op: str, *xs: Tensor, dtype: Any = None, scales: Scales | None = None, **options: Any
) -> Tensor:
    """Write an op that broadcasts. Unless `dtype` is given, the result has the type of the last operand."""
    order, held, dtype = common_order(*xs), common_shape(*(x.held for x in xs)), np.dtype(dtype or xs[-1].dtype)
    inputs = [compact_value(b, arranged(b, x, order) if x.ndim else x) for x in xs]
    data = b.op(op, inputs, dtype, permuted(held, order), scales, **options)
    return broadcast_to(Tensor(data, dtype, held, held, order), common_shape(*(x.shape for x in xs)))


def reduced(b: Writer, op: str, x: Tensor, axes: Sequence[int], scales: Scales | None = None) -> Tensor:
    """Reduce `x`, and drop `axes`. The result keeps the grid of `x`, unless it is given another."""
    data, kept = value(b, x, x.order), tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    if kept != x.shape or scales:
        data = b.moved(op, data, permuted(kept, x.order), sorted(map(x.order.index, axes)), keepDims=True)
        data.scales = scales or data.scales
    return reshape(b, Tensor(data, x.dtype, kept, kept, x.order), [n for i, n in enumerate(x.shape) if i not in axes])


def along_last_axis(
    b: Writer, op: str, x: Tensor, axes: Sequence[int], scales: Scales | None, **options: Any
) -> Tensor:
    """Write an op that keeps its operand's shape and works along the last axis, which `axes` are merged into."""
    others = [axis for axis in x.order if axis not in axes]
    shape = math.prod(permuted(x.shape, others)), math.prod(permuted(x.shape, axes))
    result = wrap(b.op(op, [value(b, regroup(b, x, others, axes))], x.dtype, shape, scales, **options), x.dtype, shape)
    return untranspose(reshape(b, result, permuted(x.shape, [*others, *axes])), [*others, *axes])

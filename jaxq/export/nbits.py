"""Products of floats with a quantized matrix, as ONNX Runtime's MatMulNBits.

The runtime makes that op of a DequantizeLinear and a MatMul by itself, but then has it round its input to 8 bits. Only
a MatMulNBits that is written in the file can ask for float32 arithmetic.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from jaxq.export.builder import Builder
from jaxq.export.indexing import take
from jaxq.export.rewrites import made_by, read_a_copy
from jaxq.export.shapes import sliced
from jaxq.export.tensor import (
    FLOAT,
    Writer,
    broadcast_to,
    cast,
    constant,
    elementwise,
    reshape,
    scalar,
    transpose,
    value,
    wrap,
)

_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128  # the kernel takes the powers of two between these
_FLOAT32_ARITHMETIC = 1  # as an `accuracy_level`


class _Weight(NamedTuple):
    """A matrix of `[inputs, outputs]`, as its DequantizeLinear has it."""

    codes: ir.Value  # an initializer
    scale: ir.Value
    zero_point: np.ndarray
    block_size: int  # along the inputs, or 0 if they all share a scale

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.codes)

    @property
    def bits(self) -> int:
        return _type(self.codes).bitwidth

    @property
    def offset(self) -> int:
        """What is added to the codes, as the kernel's are unsigned."""
        return 2 ** (self.bits - 1) * _type(self.codes).is_signed()


def _shape(stored: ir.Value) -> tuple[int, ...]:
    assert stored.shape is not None
    return stored.shape.numpy()


def _type(stored: ir.Value) -> ir.DataType:
    assert stored.dtype is not None
    return stored.dtype


def _integers(stored: ir.Value) -> np.ndarray:
    assert stored.const_value is not None
    return stored.const_value.numpy().astype(np.int16)


def _initializer(operand: ir.Value | None) -> ir.Value | None:
    """The stored integers that `operand` is, perhaps after a Cast to bytes."""
    stored = widening.inputs[0] if (widening := made_by(operand, "Cast")) else operand
    return stored if stored is not None and stored.const_value is not None and _type(stored).is_integer() else None


def _is_made_of_bytes(operand: ir.Value | None) -> bool:
    """Whether the runtime has integer kernels for this input. It takes one of 16 bits for floats."""
    source = made_by(operand, "DequantizeLinear")
    return source is not None and source.inputs[0] is not None and _type(source.inputs[0]).bitwidth == 8


def _products(b: Builder) -> Iterator[tuple[ir.Node, _Weight]]:
    """The products that the kernel can take. They include all that the runtime would give it."""
    for product in b.nodes("MatMul", "Gemm"):
        source = made_by(product.inputs[1], "DequantizeLinear")
        if source is None or _is_made_of_bytes(product.inputs[0]):
            continue
        codes, scale = _initializer(source.inputs[0]), source.inputs[1]
        if codes is None or scale is None or len(_shape(codes)) != 2 or _type(codes).bitwidth > 8:
            continue
        zero_point = _initializer(source.inputs[2]) if len(source.inputs) > 2 else None
        axis, block_size = source.attributes.get_int("axis", 1), source.attributes.get_int("block_size", 0)
        if axis == (0 if block_size else 1) and block_size % _SHORTEST_BLOCK == 0:
            yield product, _Weight(codes, scale, _integers(zero_point) if zero_point else np.zeros(()), block_size)


def leave_to_the_runtime(b: Builder) -> None:
    """Keep the standard ops, but stop the fusion that is wrong: it misreads rows of 2-bit codes that end mid-byte."""
    for product, weight in _products(b):
        if weight.bits == 2 and weight.shape[1] % 4:
            read_a_copy(b, product, 1)


def write(b: Writer) -> None:
    """Put a MatMulNBits in the place of each product that it can take."""
    packed_forms: dict[ir.Value, tuple[_Weight, ir.Value]] = {}
    for product, weight in list(_products(b)):
        with b.beside(product):
            packed_forms[weight.codes] = weight, _replace(b, product, weight)
    b.remove_unused()
    for weight, packed in packed_forms.values():
        # The file holds the codes once, also for others that read them as bytes, such as a tied embedding's lookup.
        for reader, index in weight.codes.uses():
            if weight.bits == 8 or reader.op_type == "Cast":
                with b.beside(reader):
                    reader.replace_input_with(index, _unpacked(b, weight, packed))
    b.remove_unused()
    for weight, packed in packed_forms.values():
        if not weight.codes.uses():
            packed.name = weight.codes.name


def _replace(b: Writer, product: ir.Node, weight: _Weight) -> ir.Value:
    """Gives the packed codes. What is done to the scales here, the runtime does once, when it loads the file."""
    (x, _, *bias), (old,), (inputs, outputs) = product.inputs, product.outputs, weight.shape
    block = max(math.gcd(weight.block_size or inputs, _LONGEST_BLOCK), _SHORTEST_BLOCK)
    count = -(-inputs // block)
    sources = np.arange(count) * block // (weight.block_size or inputs)  # the scale that each block has

    scale = wrap(weight.scale, FLOAT, _shape(weight.scale))
    if not weight.block_size:
        scale = broadcast_to(reshape(b, scale, (1, math.prod(scale.shape))), (count, outputs))
    elif block != weight.block_size:
        scale = take(b, scale, constant(sources), 0)

    codes = _packed(_integers(weight.codes).T + weight.offset, weight.bits, block).reshape(outputs, count, -1)
    operands = [x, packed := b.constant(codes, f"{weight.codes.name}/packed"), value(b, transpose(scale, (1, 0)))]
    zero_point = np.broadcast_to(weight.zero_point + weight.offset, (sources[-1] + 1, outputs))
    if (zero_point != 2 ** (weight.bits - 1)).any():
        zero_points = _packed(zero_point[sources].T, weight.bits, 8 // weight.bits)
        operands.append(b.constant(zero_points, f"{weight.codes.name}/zero_points"))

    sizes: dict[str, Any] = {"K": inputs, "N": outputs, "bits": weight.bits, "block_size": block}
    types = [(old.dtype, old.shape)]
    (new,) = b.node("com.microsoft.MatMulNBits", operands, types, accuracy_level=_FLOAT32_ARITHMETIC, **sizes)
    if bias:
        (new,) = b.node("Add", [new, *bias], types)
    if old.is_graph_output():
        new.name, old.name = old.name, new.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    return packed


def _packed(codes: np.ndarray, bits: int, multiple: int) -> np.ndarray:
    """Rows of unsigned codes as bytes, with the first code lowest. Each row is padded to a `multiple` of codes."""
    padded = np.pad(codes.astype(np.uint8), [(0, 0), (0, -codes.shape[1] % multiple)])
    shifted = padded.reshape(len(codes), -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
    return np.bitwise_or.reduce(shifted, -1)


def _unpacked(b: Writer, weight: _Weight, packed: ir.Value) -> ir.Value:
    """The weight's codes as bytes, computed from `packed` by ops that the runtime folds when it loads the file."""
    (inputs, outputs), byte = weight.shape, np.dtype(np.uint8)
    codes = reshape(b, wrap(packed, byte, _shape(packed)), (outputs, math.prod(_shape(packed)[1:]), 1))
    if weight.bits < 8:
        upwards = constant(np.arange(0, 8, weight.bits, dtype=byte)[None, None, ::-1])
        codes = elementwise(b, "BitShift", codes, upwards, direction="LEFT")
        codes = elementwise(b, "BitShift", codes, scalar(8 - weight.bits, byte), direction="RIGHT")
    codes = sliced(b, reshape(b, codes, (outputs, math.prod(codes.shape[1:]))), {1: (0, inputs, 1)})
    if weight.offset:
        b.require(14)
        codes = elementwise(b, "Add", cast(b, codes, np.int8), scalar(-weight.offset, np.int8))
    return value(b, transpose(codes, (1, 0)))

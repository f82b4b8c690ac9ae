"""Products of floats with a quantized matrix, as ONNX Runtime's MatMulNBits.

The runtime fuses a DequantizeLinear and a MatMul into that op by itself, but the fused op rounds its input to 8 bits.
Only a MatMulNBits that is written in the file can ask for float32 arithmetic.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from jaxq.io.bitstream import to_stream
from jaxq.io.lowering.layout import reshape, value
from jaxq.io.lowering.tensor import FLOAT, broadcast_to, constant, scalar, transpose, wrap
from jaxq.io.lowering.views import sliced
from jaxq.io.onnx.builder import Builder
from jaxq.io.onnx.indexing import take
from jaxq.io.onnx.rewrites import made_by, read_a_copy
from jaxq.io.onnx.writer import Writer, cast, elementwise

_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128  # The kernel's block size must be a power of two in this range.
_FLOAT32_ARITHMETIC = 1  # The `accuracy_level` that asks for float32.


class _Weight(NamedTuple):
    """A matrix of shape `[inputs, outputs]`, described by the operands of its DequantizeLinear."""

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
        """The offset to add to the codes, since the kernel takes unsigned ones."""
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
    """The integer initializer that `operand` reads, directly or through a Cast to bytes, or None."""
    stored = widening.inputs[0] if (widening := made_by(operand, "Cast")) else operand
    return stored if stored is not None and stored.const_value is not None and _type(stored).is_integer() else None


def _is_made_of_bytes(operand: ir.Value | None) -> bool:
    """Whether this input is dequantized from 8-bit codes. The runtime has no integer kernels for 16-bit ones."""
    source = made_by(operand, "DequantizeLinear")
    return source is not None and source.inputs[0] is not None and _type(source.inputs[0]).bitwidth == 8


def _products(b: Builder) -> Iterator[tuple[ir.Node, _Weight]]:
    """The products that MatMulNBits can compute, which include all that the runtime would itself convert to it."""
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
    """Keep the standard ops, but block the runtime's fusion where it misreads rows of 2-bit codes that end mid-byte."""
    for product, weight in _products(b):
        if weight.bits == 2 and weight.shape[1] % 4:
            read_a_copy(b, product, 1)


def write(b: Writer) -> None:
    """Replace each suitable product with a MatMulNBits."""
    packed_forms: dict[ir.Value, tuple[_Weight, ir.Value]] = {}
    for product, weight in list(_products(b)):
        with b.beside(product):
            packed_forms[weight.codes] = weight, _replace(b, product, weight)
    b.remove_unused()
    for weight, packed in packed_forms.values():
        # Other ops that read the codes as bytes, such as a tied embedding's lookup, unpack them from the packed copy,
        # so that the file holds them only once.
        for reader, index in weight.codes.uses():
            if weight.bits == 8 or reader.op_type == "Cast":
                with b.beside(reader):
                    reader.replace_input_with(index, _unpacked(b, weight, packed))
    b.remove_unused()
    for weight, packed in packed_forms.values():
        if not weight.codes.uses():
            packed.name = weight.codes.name


def _replace(b: Writer, product: ir.Node, weight: _Weight) -> ir.Value:
    """Replace one product with a MatMulNBits, and return the initializer of its packed codes.

    The ops that rearrange the scales run only once, when the runtime loads the file.
    """
    (x, _, *bias), (old,), (inputs, outputs) = product.inputs, product.outputs, weight.shape
    block = max(math.gcd(weight.block_size or inputs, _LONGEST_BLOCK), _SHORTEST_BLOCK)
    count = -(-inputs // block)
    sources = np.arange(count) * block // (weight.block_size or inputs)  # The index of each new block's scale.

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
    return to_stream(padded, bits).reshape(len(codes), -1)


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

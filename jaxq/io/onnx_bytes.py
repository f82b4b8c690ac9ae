"""Codes as the `raw_data` of an ONNX tensor."""

import math

import numpy as np

from jaxq.core.arguments import as_qtensor
from jaxq.core.element import element_of
from jaxq.core.granularity import Shape
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor
from jaxq.io.bitstream import from_stream, stream_bytes, to_stream
from jaxq.io.layouts import as_shape


def to_onnx_bytes(q: QTensor) -> bytes:
    """Serialize a tensor's codes as the `raw_data` of an ONNX tensor.

    Float8 and float4 codes are written as their bit patterns. ONNX has no NF4, so its codes are written as UINT4.

    Args:
        q: The tensor. Its scales and zero points are not written.

    Returns:
        The codes in row-major, little-endian order. Where several share a byte, the first is in the lowest bits.

    Examples:
        >>> jaxq.to_onnx_bytes(jaxq.QTensor([-3, 5, -8], 1.0, dtype=jaxq.qint4)).hex(" ")
        '5d 08'
    """
    return to_stream(np.asarray(as_qtensor(q).int_repr), element_of(q.dtype).packed_bits).tobytes()


def from_onnx_bytes(data: bytes, shape: Shape, qparams: QParams) -> QTensor:
    """Build a QTensor from the `raw_data` of an ONNX tensor.

    Args:
        data: The codes, as `to_onnx_bytes` writes them.
        shape: The tensor's shape.
        qparams: The type of the codes, and their grid.

    Returns:
        A QTensor of `shape` with these codes.

    Raises:
        ValueError: If the length of `data` does not match the shape and the type.

    Examples:
        >>> jaxq.from_onnx_bytes(b"\\x5d\\x08", (3,), jaxq.QParams(1.0, dtype=jaxq.qint4)).int_repr.tolist()
        [-3, 5, -8]
    """
    if not isinstance(qparams, QParams):
        raise TypeError(f"qparams must be a QParams, got {qparams!r}. Write QParams(scale, dtype=...).")
    if not isinstance(data, bytes | bytearray | memoryview | np.ndarray):
        raise TypeError(f"data must be bytes, got {type(data).__name__}. Pass the tensor's raw_data.")
    shape, dtype, raw = as_shape(shape), qparams.dtype, np.frombuffer(data, np.uint8)
    element = element_of(dtype)
    needed = stream_bytes(math.prod(shape), element.packed_bits)
    if raw.size != needed:
        raise ValueError(
            f"data has {raw.size} bytes, but {dtype}{list(shape)} takes {needed}. Check the shape and the type."
        )
    return QTensor(from_stream(raw, math.prod(shape), element.packed_bits, element.storage).reshape(shape), qparams)

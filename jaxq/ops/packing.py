"""Sub-byte storage."""

import math
from typing import Any

import numpy as np
from jax import Array

from jaxq.core import checks
from jaxq.core.combinator import compiled
from jaxq.core.element import element_of
from jaxq.core.granularity import Shape, block_count
from jaxq.core.packing import Packing, choose_packing, pack_codes, unpack_codes
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, as_qtensor, assemble, codes_of, grad_carrier_of, grid_of, packing_of
from jaxq.core.qtype import QType


def pack(q: QTensor) -> QTensor:
    """Hold four 2-bit codes, or two of 3 or 4 bits, in each byte. Wider types come back as they are.

    Every op takes a packed tensor.

    >>> q = jaxq.quantize(jnp.ones((64, 64)), 1.0, dtype=jaxq.qint4)
    >>> q.nbytes, jaxq.pack(q).nbytes
    (4104, 2056)
    """
    if element_of(as_qtensor(q).dtype).codes_per_byte == 1 or packing_of(q) is not None:
        return q
    return repack(q, packing=choose_packing(q.shape, q.dtype, grid_of(q).blocks))


def unpack(q: QTensor) -> QTensor:
    """The same tensor with one code per byte."""
    return q if packing_of(as_qtensor(q)) is None else repack(q, packing=None)


@compiled
def repack(q: QTensor, *, packing: Packing | None) -> QTensor:
    codes = codes_of(q) if packing is None else pack_codes(codes_of(q), q.dtype, packing)
    return assemble(codes, grid_of(q), grad_carrier_of(q), packing)


def to_onnx_bytes(q: QTensor) -> bytes:
    """The codes as an ONNX tensor's `raw_data`: row-major, little-endian, the first in the lowest bits.

    >>> jaxq.to_onnx_bytes(jaxq.QTensor([-3, 5, -8], 1.0, dtype=jaxq.qint4)).hex(" ")
    '5d 08'
    """
    codes: Array = as_qtensor(q).int_repr
    if element_of(q.dtype).codes_per_byte > 1:
        codes = _pack_flat(codes, dtype=q.dtype)
    return np.asarray(codes, codes.dtype.newbyteorder("<")).tobytes()


def from_onnx_bytes(data: bytes, shape: Shape, qparams: QParams) -> QTensor:
    """The tensor whose codes `to_onnx_bytes` wrote. `qparams` gives their type and grid.

    >>> jaxq.from_onnx_bytes(b"\\x5d\\x08", (3,), jaxq.QParams(1.0, dtype=jaxq.qint4)).int_repr.tolist()
    [-3, 5, -8]
    """
    if not isinstance(qparams, QParams):
        raise TypeError(f"qparams must be a QParams, got {qparams!r}. Write QParams(scale, dtype=...).")
    if not isinstance(data, bytes | bytearray | memoryview | np.ndarray):
        raise TypeError(f"data must be bytes, got {type(data).__name__}. Pass the tensor's raw_data.")
    shape, dtype = checks.as_ints(shape, "shape"), qparams.dtype
    if min(shape, default=0) < 0:
        raise ValueError(f"shape must not be negative, got {shape}. Pass the tensor's dims.")
    per_byte, storage, raw = element_of(dtype).codes_per_byte, element_of(dtype).storage, np.frombuffer(data, np.uint8)
    needed = block_count(math.prod(shape), per_byte) * storage.itemsize
    if raw.size != needed:
        raise ValueError(
            f"data has {raw.size} bytes, but {dtype}{list(shape)} takes {needed}. Check the shape and the type."
        )
    if per_byte == 1:
        return QTensor(raw.view(storage.newbyteorder("<")).astype(storage).reshape(shape), qparams)
    return QTensor(_unpack_flat(raw, dtype=dtype, shape=shape), qparams)


@compiled
def _pack_flat(codes: Array, *, dtype: QType) -> Array:
    return pack_codes(codes, dtype, Packing(flattened=codes.shape))


@compiled
def _unpack_flat(raw: Any, *, dtype: QType, shape: Shape) -> Array:
    return unpack_codes(raw, dtype, Packing(flattened=shape))

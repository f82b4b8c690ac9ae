"""Codes as one run of bits: row-major, lowest bit first, in two's complement."""

import math

import numpy as np

from jaxq.core.granularity import block_count
from jaxq.core.packing import bit_field


def stream_bytes(count: int, bits: int) -> int:
    return block_count(count * bits, 8)


def _rows(flat: np.ndarray, length: int) -> np.ndarray:
    return (np.pad(flat, (0, -flat.size % length)) if flat.size % length else flat).reshape(-1, length)


def to_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits >= 8:
        return np.asarray(codes, codes.dtype.newbyteorder("<"))
    codes_in_group = 8 // math.gcd(bits, 8)  # This is the fewest codes that fill whole bytes.
    groups = _rows(codes.reshape(-1).view(np.uint8), codes_in_group)
    stream = np.zeros((len(groups), codes_in_group * bits // 8), np.uint8)
    for i in range(codes_in_group):
        byte, shift = divmod(i * bits, 8)
        code = groups[:, i] & (2**bits - 1)
        stream[:, byte] |= code << shift
        if shift + bits > 8:
            stream[:, byte + 1] |= code >> (8 - shift)
    return stream.reshape(-1)[: stream_bytes(codes.size, bits)]


def from_stream(stream: np.ndarray, count: int, bits: int, storage: np.dtype) -> np.ndarray:
    if bits >= 8:
        return stream.view(storage.newbyteorder("<"))
    codes_in_group = 8 // math.gcd(bits, 8)
    groups = _rows(stream, codes_in_group * bits // 8)
    codes = np.empty((len(groups), codes_in_group), storage)
    for i in range(codes_in_group):
        byte, shift = divmod(i * bits, 8)
        code = groups[:, byte] >> shift
        if shift + bits > 8:
            code |= groups[:, byte + 1] << (8 - shift)
        codes[:, i] = bit_field(code.view(storage), 0, bits, storage.kind == "i")
    return codes.reshape(-1)[:count]


def from_rows(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpack a matrix in which each row is a separate stream of unsigned fields. Rows may end with padding fields."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    raw = np.pad(raw, ((0, 0), (0, -raw.shape[1] % bits))) if 8 % bits else raw
    return from_stream(raw.reshape(-1), raw.size * 8 // bits, bits, np.dtype(np.uint8)).reshape(len(raw), -1)

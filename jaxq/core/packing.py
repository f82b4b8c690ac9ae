"""Codes of four bits or fewer, several to a byte.

Neighbours along one axis share a byte, the first in the lowest bits, in two's complement. That keeps a
slice or a shard of the bytes a valid tensor, and a transpose only renames the axis. If no axis divides
evenly the flattened codes are packed, which is ONNX's order.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.granularity import Blocks, Shape, split_axis
from jaxq.core.qtype import QType, storage_dtype


class Packing(NamedTuple):
    axis: int = -1  # counted from the end
    flattened: Shape | None = None  # the trailing axes, if they were packed as one


def codes_per_byte(dtype: QType) -> int:
    return 4 if dtype.bits == 2 else 2 if dtype.bits <= 4 else 1


def choose_packing(shape: Shape, dtype: QType, blocks: Blocks = (), first_axis: int = 0) -> Packing:
    """Pack an axis that divides evenly. Axes before `first_axis` stay as they are.

    A blocked axis is the one that products contract, and the fastest to read. Otherwise the last is best.
    """
    for axis in sorted(range(-1, first_axis - len(shape) - 1, -1), key=lambda axis: axis not in dict(blocks)):
        if shape[axis] % codes_per_byte(dtype) == 0:
            return Packing(axis)
    return Packing(flattened=shape[first_axis:])


def unpacked_shape(stored: Shape, dtype: QType, packing: Packing) -> Shape:
    if packing.flattened is not None:
        return stored[:-1] + packing.flattened
    axis = packing.axis % len(stored)
    return (*stored[:axis], stored[axis] * codes_per_byte(dtype), *stored[axis + 1 :])


def pack_codes(codes: Array, dtype: QType, packing: Packing) -> Array:
    if (tail := packing.flattened) is not None:
        codes = codes.reshape(*codes.shape[: codes.ndim - len(tail)], math.prod(tail))
    count = codes_per_byte(dtype)
    width = 8 // count
    fields = split_axis(codes.astype(jnp.uint8) & (2**width - 1), packing.axis, count)
    parts = jnp.unstack(fields, axis=packing.axis)
    return sum((part << width * i for i, part in enumerate(parts[1:], 1)), parts[0])


def field(packed: Array, dtype: QType, index: int | Array) -> Array:
    """The `index`-th code of every byte, as int32."""
    width = 8 // codes_per_byte(dtype)
    on_top = packed.astype(jnp.int32) << (32 - width * (index + 1))
    shift = lax.shift_right_arithmetic if dtype.signed else lax.shift_right_logical
    return shift(on_top, np.int32(32 - width))


def byte_field(packed: Array, dtype: QType, index: int) -> Array:
    """`field` without leaving 8 bits, which a CPU is slow at but a GPU's compiler takes for the cheaper."""
    width = 8 // codes_per_byte(dtype)
    if not dtype.signed:
        return (packed >> width * index) & (2**width - 1)
    return (lax.bitcast_convert_type(packed, jnp.int8) << (8 - width * (index + 1))) >> (8 - width)


def unpack_codes(packed: Array, dtype: QType, packing: Packing) -> Array:
    axis, count = packing.axis % packed.ndim, codes_per_byte(dtype)
    index = jnp.arange(count, dtype=jnp.int32).reshape([-1 if i == axis + 1 else 1 for i in range(packed.ndim + 1)])
    codes = field(jnp.expand_dims(packed, axis + 1), dtype, index).astype(storage_dtype(dtype))
    codes = codes.reshape(unpacked_shape(packed.shape, dtype, Packing(packing.axis)))
    if packing.flattened is None:
        return codes
    return codes[..., : math.prod(packing.flattened)].reshape(packed.shape[:-1] + packing.flattened)


def unpack_at(packed: np.ndarray, dtype: QType, packing: Packing, index: tuple[np.ndarray, ...]) -> np.ndarray:
    """`unpack_codes(...)[index]` on the host, with an array of indices for every axis."""
    at, count = list(index), codes_per_byte(dtype)
    if (tail := packing.flattened) is not None:
        first = len(at) - len(tail)
        at[first:] = [np.asarray(sum(i * math.prod(tail[n + 1 :]) for n, i in enumerate(at[first:])))]
    at[packing.axis], place = np.divmod(at[packing.axis], count)
    width = 8 // count
    on_top = (packed[tuple(at)].astype(np.int64) << (8 - width * (place + 1))).astype(storage_dtype(dtype))
    return on_top >> (8 - width)

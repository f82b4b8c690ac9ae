"""What one code means, and how it is stored. A new number format is a new class here.

Every method works on *scaled* values: real values divided by their scale.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.qtype import QType

# Adding this leaves rne(v) in the low bits of the sum, for |v| < 2**22.
_ROUNDER = np.float32(1.5 * 2**23)
_INT32_TOP = 2.0**31 - 128  # the highest float32 that int32 holds


class IntegerElement:
    """Evenly spaced values: a code stands for `code - zero_point`."""

    def __init__(self, dtype: QType) -> None:
        self.dtype, bits = dtype, dtype.bits
        self.storage = np.dtype(f"{'' if dtype.signed else 'u'}int{8 if bits <= 8 else 16 if bits <= 16 else 32}")
        self.codes_per_byte = 4 if bits == 2 else 2 if bits <= 4 else 1  # when packed
        self.packed_bits = 8 * self.storage.itemsize // self.codes_per_byte
        self.middle = 0 if dtype.signed else 2 ** (bits - 1)  # the zero point of a symmetric grid

    def nearest(self, scaled: Array, zero_point: Array | float) -> Array:
        """`decode(encode(scaled))` without leaving float32, which `zero_point` is too."""
        return jnp.clip(jnp.round(scaled), float(self.dtype.qmin) - zero_point, float(self.dtype.qmax) - zero_point)

    def clips(self, scaled: Array, nearest: Array) -> Array:
        """Where `scaled` lies beyond the end codes, given what `nearest` made of it."""
        return nearest != jnp.round(scaled)

    def clamp(self, codes: Array) -> Array:
        """Codes or zero points that could not be checked, in range: int32, or rounded float32 if they are floats."""
        if not jnp.issubdtype(codes.dtype, jnp.floating):
            return saturate(codes, self.dtype.qmin, self.dtype.qmax)
        codes = self.nearest(jnp.nan_to_num(codes), 0)
        return jnp.minimum(codes, _INT32_TOP) if self.dtype.bits == 32 else codes

    def encode(self, scaled: Array, zero_point: Array) -> Array:
        """`clamp(rne(scaled) + zero_point)`. `scaled` holds no NaN, and is a quotient or behind a rounding barrier."""
        qmin, qmax = self.dtype.qmin, self.dtype.qmax
        if self.dtype.bits == 32:
            total = jnp.round(scaled) + zero_point.astype(jnp.float32)
            codes = jnp.clip(total, -(2.0**31), _INT32_TOP).astype(jnp.int32)
            return jnp.where(total >= 2.0**31, np.int32(qmax), jnp.maximum(codes, np.int32(qmin)))
        # A float's bits grow with it, and a negative sum reads as a negative int, so clamping them saturates.
        # This also reads `scaled` once: XLA writes out a quotient that has two readers.
        bits = lax.bitcast_convert_type(scaled + _ROUNDER, jnp.int32)
        bits_of_code_zero = _ROUNDER.view(np.int32) - zero_point
        bits = jnp.minimum(jnp.maximum(bits, bits_of_code_zero + qmin), bits_of_code_zero + qmax)
        return (bits - bits_of_code_zero).astype(self.storage)

    def decode(self, codes: Array, zero_point: Array) -> Array:
        """`float32(codes - zero_point)`, with no wrap."""
        if self.dtype.bits < 32:
            return (codes.astype(jnp.int32) - zero_point).astype(jnp.float32)
        high, low = (codes >> 8) - (zero_point >> 8), (codes & 255) - (zero_point & 255)
        return high.astype(jnp.float32) * 256 + low.astype(jnp.float32)


@functools.cache
def element_of(dtype: QType) -> IntegerElement:
    return IntegerElement(dtype)


def saturate(integers: Array, low: int, high: int) -> Array:
    """Integers of any type, clamped and then made int32. The other order would wrap."""
    if integers.dtype.itemsize < 4:
        integers = integers.astype(jnp.int32)
    held = jnp.iinfo(integers.dtype)
    return jnp.clip(integers, *np.array([max(held.min, low), min(held.max, high)], integers.dtype)).astype(jnp.int32)

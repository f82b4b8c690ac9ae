"""What one code means, and how it is stored. A new number format is a new class here.

Every method works on *scaled* values: real values divided by their scale.
"""

import functools
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.qtype import QType, nf4
from jaxq.core.rounding import round_to_float

# Adding this leaves rne(v) in the low bits of the sum, for |v| < 2**22.
_ROUNDER = np.float32(1.5 * 2**23)
_INT32_TOP = 2.0**31 - 128  # the highest float32 that int32 holds
# The quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class IntegerElement:
    """Evenly spaced values: a code stands for `code - zero_point`."""

    def __init__(self, dtype: QType) -> None:
        self.dtype, bits = dtype, dtype.bits
        self.storage = np.dtype(f"{'' if dtype.signed else 'u'}int{8 if bits <= 8 else 16 if bits <= 16 else 32}")
        self.codes_per_byte = 4 if bits == 2 else 2 if bits <= 4 else 1  # when packed
        self.packed_bits = 8 * self.storage.itemsize // self.codes_per_byte
        self.middle = 0 if dtype.signed else 2 ** (bits - 1)  # the zero point of a symmetric grid
        self.largest, self.finest = dtype.qmax - self.middle, 1  # there: the highest value, and the least above zero
        self.has_nan = False

    def zero_code(self, zero_point: Array) -> Array:
        return zero_point.astype(self.storage)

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


class _UnevenElement:
    """What floats and tables share. They take a zero point only to be called as integers are."""

    storage, middle = np.dtype(np.uint8), 0

    def __init__(self, dtype: QType, values: np.ndarray) -> None:
        self.dtype, self.codes_per_byte, self.packed_bits = dtype, 8 // dtype.bits, dtype.bits
        self.values, self.has_nan = values, bool(np.isnan(values).any())  # by code
        self.levels = np.unique(values[np.isfinite(values)])
        self.largest, self.finest = float(self.levels[-1]), float(self.levels[self.levels > 0][0])

    def zero_code(self, zero_point: Array) -> Array:
        return jnp.full_like(zero_point, np.flatnonzero(self.values == 0)[0], self.storage)

    def clamp(self, codes: Array) -> Array:
        return saturate(codes, 0, self.dtype.qmax)


class FloatElement(_UnevenElement):
    """Sign, exponent and mantissa. Rounding is to nearest even and saturates, where JAX's cast would give NaN."""

    def __init__(self, dtype: QType) -> None:
        self.float_type = np.dtype(getattr(jnp, str(dtype)))
        super().__init__(dtype, np.arange(2**dtype.bits, dtype=np.uint8).view(self.float_type).astype(np.float32))
        info = jnp.finfo(self.float_type)
        self._mantissa_bits, self._least_exponent = info.nmant, 127 + info.minexp  # as float32 writes it
        self._sign = dtype.bits - 1

    def nearest(self, scaled: Array, zero_point: Any = 0) -> Array:
        return jnp.copysign(round_to_float(jnp.minimum(abs(scaled), self.largest), self.float_type), scaled)

    def clips(self, scaled: Array, nearest: Array) -> Array:
        return round_to_float(jnp.minimum(abs(scaled), 2 * self.largest), self.float_type) > self.largest

    def encode(self, scaled: Array, zero_point: Any = 0) -> Array:
        bits = lax.bitcast_convert_type(scaled, jnp.int32)
        magnitude = jnp.minimum(bits & 0x7FFFFFFF, np.float32(self.largest).view(np.int32))
        exponent = jnp.maximum(magnitude >> 23, self._least_exponent)
        # The last place of this power of two is one step, so adding it rounds, and leaves the steps in the low bits.
        rounder = (exponent + (23 - self._mantissa_bits)) << 23
        steps = lax.bitcast_convert_type(_as_float(magnitude) + _as_float(rounder), jnp.int32) - rounder
        codes = steps + ((exponent - self._least_exponent) << self._mantissa_bits)
        if self.has_nan:
            codes = jnp.where(bits & 0x7FFFFFFF > 0x7F800000, int(np.array(np.nan, self.float_type).view("u1")), codes)
        return (codes | ((bits >> 31) & (1 << self._sign))).astype(self.storage)

    def decode(self, codes: Array, zero_point: Any = 0) -> Array:
        """Through normal numbers alone, since XLA flushes the others."""
        codes, width = codes.astype(jnp.int32), self._mantissa_bits
        magnitude = codes & (2**self._sign - 1)
        normal = _as_float((magnitude << (23 - width)) + ((self._least_exponent - 1) << 23))
        value = jnp.where(magnitude < 2**width, magnitude.astype(jnp.float32) * self.finest, normal)
        if self.has_nan:
            first = np.flatnonzero(~np.isfinite(self.values))[0]  # infinity, in a type that has one
            value = jnp.where(magnitude < first, value, jnp.where(magnitude == first, self.values[first], np.nan))
        return _as_float(lax.bitcast_convert_type(value, jnp.int32) | ((codes >> self._sign) << 31))

    def decode_through_float16(self, codes: Array) -> Array:
        """The same in fewer and narrower steps, for a device whose conversion from float16 keeps subnormals."""
        width, field = self._mantissa_bits, 2**self._sign - 1
        bits = (codes.astype(jnp.int16) << (15 - self._sign)) >> (5 + width - self._sign)
        bits &= np.uint16(0x8000 | field << (10 - width)).view(np.int16)
        if self.has_nan and not np.isinf(self.values).any():
            bits = jnp.where(bits & 0x7FFF == field << (10 - width), np.int16(0x7E00), bits)
        return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 2.0 ** (self._least_exponent - 113)


class TableElement(_UnevenElement):
    """A code is an index into rising values. A midpoint takes the lower code. Selects vectorize, unlike a gather."""

    def nearest(self, scaled: Array, zero_point: Any = 0) -> Array:
        return self.decode(self.encode(scaled))

    def clips(self, scaled: Array, nearest: Array) -> Array:
        """Beyond half of the last step, as for the other types."""
        low, high = (1.5 * self.values[end] - 0.5 * self.values[inner] for end, inner in ((0, 1), (-1, -2)))
        return (scaled < low) | (scaled > high)

    def encode(self, scaled: Array, zero_point: Any = 0) -> Array:
        midpoints = (self.values[:-1] + self.values[1:]) / 2
        return functools.reduce(jnp.add, [(scaled > x).astype(jnp.int32) for x in midpoints]).astype(self.storage)

    def decode(self, codes: Array, zero_point: Any = 0) -> Array:
        codes, options = codes.astype(jnp.int32), list(self.values)
        for bit in range(self.dtype.bits):
            is_set = codes & (1 << bit) != 0
            options = [jnp.where(is_set, high, low) for low, high in zip(options[::2], options[1::2])]
        return options[0]


Element: TypeAlias = IntegerElement | FloatElement | TableElement


@functools.cache
def element_of(dtype: QType) -> Element:
    if dtype == nf4:
        return TableElement(dtype, np.array(_NF4, np.float32))
    return IntegerElement(dtype) if dtype.is_integer else FloatElement(dtype)


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def saturate(integers: Array, low: int, high: int) -> Array:
    """Integers of any type, clamped and then made int32. The other order would wrap."""
    if integers.dtype.itemsize < 4:
        integers = integers.astype(jnp.int32)
    held = jnp.iinfo(integers.dtype)
    return jnp.clip(integers, *np.array([max(held.min, low), min(held.max, high)], integers.dtype)).astype(jnp.int32)

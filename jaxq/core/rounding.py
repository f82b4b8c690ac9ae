"""Float32 steps that XLA cannot rewrite, so that results do not depend on how a program was compiled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.qtype import QType, storage_dtype

# Adding this leaves rne(v) in the low bits of the sum, for |v| < 2**22.
_ROUNDER = np.float32(1.5 * 2**23)
# Just under the largest float32. At the largest, LLVM would see that `rounding_barrier` does nothing.
_HUGE = np.float32(3.4028233e38)


@jax.custom_jvp
def rounding_barrier(x: Array) -> Array:
    """`x`, rounded here and now: a select stops a product from joining an FMA or another product."""
    return jnp.where(x > _HUGE, np.float32(np.inf), x)


rounding_barrier.defjvp(lambda primals, tangents: (rounding_barrier(*primals), tangents[0]))


@jax.custom_jvp
def finite_rounding_barrier(x: Array) -> Array:
    """`rounding_barrier` in one instruction, for an `x` that is no NaN and may saturate."""
    return jnp.where(x < _HUGE, x, _HUGE)


finite_rounding_barrier.defjvp(lambda primals, tangents: (finite_rounding_barrier(*primals), tangents[0]))


@jax.custom_jvp
def fusable_rounding_barrier(x: Array) -> Array:
    """`rounding_barrier` for an `x` that may saturate. It reads `x` once, as every step must that is to join a GPU's dot."""
    return jnp.minimum(x, _HUGE)


fusable_rounding_barrier.defjvp(lambda primals, tangents: (fusable_rounding_barrier(*primals), tangents[0]))


def widen(x: Any) -> Array:
    """`x` as float32, keeping the rounding of a half-precision type, which XLA is free to skip."""
    x = jnp.asarray(x)
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return lax.reduce_precision(x.astype(jnp.float32), 8, jnp.finfo(x.dtype).nmant)
    return x.astype(jnp.float32)


def divide(x: Array, divisor: Any) -> Array:
    """True division, with 0 for a NaN `x`. XLA turns plain `x / scalar` into `x * (1 / scalar)`."""
    is_number = x == x
    divisor = jnp.where(is_number, divisor, np.float32(1))
    if jax.__version_info__ < (0, 12):
        # These see through the select when x is a constant. On their CPU a barrier costs nothing.
        divisor = lax.platform_dependent(divisor, cpu=lax.optimization_barrier, default=lambda d: d)
    return jnp.where(is_number, x, np.float32(0)) / divisor


def round_to_codes(steps: Array, zero_point: Array, dtype: QType) -> Array:
    """`clamp(rne(steps) + zero_point)`. `steps` holds no NaN, and is a quotient or is settled."""
    if dtype.bits == 32:
        total = jnp.round(steps) + zero_point.astype(jnp.float32)
        codes = jnp.clip(total, -(2.0**31), 2.0**31 - 128).astype(jnp.int32)
        return jnp.where(total >= 2.0**31, np.int32(dtype.qmax), jnp.maximum(codes, np.int32(dtype.qmin)))
    # A float's bits grow with it, and a negative sum reads as a negative int, so clamping them saturates.
    # This also reads `steps` once: XLA writes out a quotient that has two readers.
    bits = lax.bitcast_convert_type(steps + _ROUNDER, jnp.int32)
    bits_of_code_zero = _ROUNDER.view(np.int32) - zero_point
    bits = jnp.minimum(jnp.maximum(bits, bits_of_code_zero + dtype.qmin), bits_of_code_zero + dtype.qmax)
    return (bits - bits_of_code_zero).astype(storage_dtype(dtype))


def quantize_in_dot(x: Array, scale: Array, zero_point: Array, dtype: QType) -> Array:
    """`round_to_codes(divide(x, scale), ...)` for types that fill their storage, as XLA fuses it into a GPU's dot.

    That takes steps that each read the one before once, and eight operands in all, constants included. So the grid
    is one array, and the casts do the clamping: they saturate, and make NaN zero. It needs JAX 0.12: older XLA fuses
    no such steps into the dot, and on a CPU makes this division a multiplication.
    """
    scale, zero_point = lax.optimization_barrier(jnp.stack(jnp.broadcast_arrays(scale, zero_point.astype(jnp.float32))))
    scaled = lax.reduce_precision(x, 8, 23) / scale  # or a division that made `x` would join this one
    codes = (jnp.round(scaled).astype(jnp.int32).astype(jnp.float32) + zero_point).astype(storage_dtype(dtype))
    return lax.optimization_barrier(codes)  # the next op would bring more operands


def saturate(integers: Array, low: int, high: int) -> Array:
    """Integers of any type, clamped and then made int32. The other order would wrap."""
    if integers.dtype.itemsize < 4:
        integers = integers.astype(jnp.int32)
    held = jnp.iinfo(integers.dtype)
    return jnp.clip(integers, *np.array([max(held.min, low), min(held.max, high)], integers.dtype)).astype(jnp.int32)


def subtract_zero_point(codes: Array, zero_point: Array) -> Array:
    """`float32(codes - zero_point)`, with no wrap."""
    if codes.dtype != jnp.int32:
        return (codes.astype(jnp.int32) - zero_point).astype(jnp.float32)
    high, low = (codes >> 8) - (zero_point >> 8), (codes & 255) - (zero_point & 255)
    return high.astype(jnp.float32) * 256 + low.astype(jnp.float32)

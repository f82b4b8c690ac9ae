"""Float32 arithmetic that XLA cannot rewrite, so that results do not depend on how a program was compiled."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# This is just under the largest float32. With the largest itself, LLVM would see that a barrier does nothing.
_HUGE = np.float32(3.4028233e38)


def _with_identity_gradient(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    barrier = jax.custom_jvp(fn)
    barrier.defjvp(lambda primals, tangents: (barrier(*primals), tangents[0]))
    return barrier


@_with_identity_gradient
def rounding_barrier(x: Array) -> Array:
    """Force `x` to be rounded to float32 here. The select stops a product from joining an FMA or another product."""
    return jnp.where(x > _HUGE, np.float32(np.inf), x)


@_with_identity_gradient
def exact_rounding_barrier(x: Array) -> Array:
    """A `rounding_barrier` for a model's own values, where the largest float may be a mask and must stay finite."""
    return jnp.where(x == x, x, float("nan"))


@_with_identity_gradient
def finite_rounding_barrier(x: Array) -> Array:
    """A one-instruction `rounding_barrier`, for an `x` that holds no NaN and is allowed to saturate."""
    return jnp.where(x < _HUGE, x, _HUGE)


@_with_identity_gradient
def saturating_rounding_barrier(x: Array) -> Array:
    """A one-instruction `rounding_barrier`, for an `x` that is allowed to saturate. NaN stays NaN."""
    return jnp.where(x > _HUGE, _HUGE, x)


@_with_identity_gradient
def fusable_rounding_barrier(x: Array) -> Array:
    """A saturating `rounding_barrier` that reads `x` only once, so that XLA can fuse it into a GPU's dot."""
    return jnp.minimum(x, _HUGE)


def widen(x: Any) -> Array:
    """Convert `x` to float32, enforcing the rounding of a half-precision type, which XLA is otherwise free to skip."""
    x = jnp.asarray(x)
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return lax.reduce_precision(x.astype(jnp.float32), 8, jnp.finfo(x.dtype).nmant)
    return x.astype(jnp.float32)


def round_to_float(magnitude: Array, dtype: Any, to_whole: Callable[[Array], Array] = jnp.round) -> Array:
    """Round to the spacing of a narrower float type, without overflowing.

    This stays in float32, because XLA may drop a cast to the narrower type and back.
    """
    info, bits = jnp.finfo(dtype), lax.bitcast_convert_type(magnitude, jnp.int32)
    power = lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)
    spacing = jnp.maximum(power, float(info.smallest_normal)) * float(info.eps)
    return to_whole(magnitude / spacing) * spacing


def divide(x: Array, divisor: Any) -> Array:
    """Divide exactly, and give 0 where `x` is NaN. XLA would turn a plain `x / scalar` into `x * (1 / scalar)`."""
    is_number = x == x
    divisor = jnp.where(is_number, divisor, np.float32(1))
    if jax.__version_info__ < (0, 12):
        # These versions optimize the select away when x is a constant. On a CPU their barrier costs nothing.
        divisor = lax.platform_dependent(divisor, cpu=lax.optimization_barrier, default=lambda d: d)
    return jnp.where(is_number, x, np.float32(0)) / divisor


def divide_as_a_cpu(x: Array, divisor: Any) -> Array:
    """A `divide` that rounds to nearest on an accelerator too, whose own quotient can be off in its last two bits."""
    quotient = divide(x, divisor)
    return lax.platform_dependent(quotient, x, jnp.float32(divisor), cpu=lambda q, *_: q, default=corrected_quotient)


def corrected_quotient(quotient: Array, x: Array, divisor: Array) -> Array:
    """Refines an approximate `x / divisor` by adding the remainder, `x - quotient * divisor`, over the divisor.

    Float32 would round that product and lose the remainder. So both factors are split into halves of 12 bits, whose
    four products are exact.
    """

    def halves(value: Array) -> tuple[Array, Array]:
        high = lax.bitcast_convert_type(lax.bitcast_convert_type(value, jnp.int32) & -(2**12), jnp.float32)
        return high, value - high

    for a, b in itertools.product(halves(quotient), halves(divisor)):
        x -= a * b
    corrected = quotient + x / divisor
    return jnp.where(jnp.isfinite(corrected), corrected, quotient)

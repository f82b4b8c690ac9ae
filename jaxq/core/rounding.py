"""Float32 arithmetic that XLA cannot rewrite, so that results do not depend on how a program was compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Just under the largest float32. At the largest, LLVM would see that a barrier does nothing.
_HUGE = np.float32(3.4028233e38)


def _with_identity_gradient(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    barrier = jax.custom_jvp(fn)
    barrier.defjvp(lambda primals, tangents: (barrier(*primals), tangents[0]))
    return barrier


@_with_identity_gradient
def rounding_barrier(x: Array) -> Array:
    """`x`, rounded to float32 here: a select stops a product from joining an FMA or another product."""
    return jnp.where(x > _HUGE, np.float32(np.inf), x)


@_with_identity_gradient
def exact_rounding_barrier(x: Array) -> Array:
    """`rounding_barrier` for a model's own values, in which the largest float may be a mask and must stay finite."""
    return jnp.where(x == x, x, float("nan"))


@_with_identity_gradient
def finite_rounding_barrier(x: Array) -> Array:
    """`rounding_barrier` in one instruction, for an `x` that is no NaN and may saturate."""
    return jnp.where(x < _HUGE, x, _HUGE)


@_with_identity_gradient
def saturating_rounding_barrier(x: Array) -> Array:
    """`rounding_barrier` in one instruction, for an `x` that may saturate. NaN stays NaN."""
    return jnp.where(x > _HUGE, _HUGE, x)


@_with_identity_gradient
def fusable_rounding_barrier(x: Array) -> Array:
    """`rounding_barrier` for an `x` that may saturate. It reads `x` once, so XLA can fuse it into a GPU's dot."""
    return jnp.minimum(x, _HUGE)


def widen(x: Any) -> Array:
    """`x` as float32, keeping the rounding of a half-precision type, which XLA is free to skip."""
    x = jnp.asarray(x)
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return lax.reduce_precision(x.astype(jnp.float32), 8, jnp.finfo(x.dtype).nmant)
    return x.astype(jnp.float32)


def round_to_float(magnitude: Array, dtype: Any, to_whole: Callable[[Array], Array] = jnp.round) -> Array:
    """To a narrower float type's spacing, with no overflow. In float32, since XLA may drop a cast there and back."""
    info, bits = jnp.finfo(dtype), lax.bitcast_convert_type(magnitude, jnp.int32)
    power = lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)
    spacing = jnp.maximum(power, float(info.smallest_normal)) * float(info.eps)
    return to_whole(magnitude / spacing) * spacing


def divide(x: Array, divisor: Any) -> Array:
    """True division, with 0 for a NaN `x`. XLA turns plain `x / scalar` into `x * (1 / scalar)`."""
    is_number = x == x
    divisor = jnp.where(is_number, divisor, np.float32(1))
    if jax.__version_info__ < (0, 12):
        # These see through the select when x is a constant. On their CPU a barrier costs nothing.
        divisor = lax.platform_dependent(divisor, cpu=lax.optimization_barrier, default=lambda d: d)
    return jnp.where(is_number, x, np.float32(0)) / divisor

"""The exponential that turns `qstate`'s logarithms into scales."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.rounding import rounding_barrier


@jax.custom_jvp
@jax.jit
def exp(x: Array) -> Array:
    """Computes `exp` with the same bits however it is compiled.

    `jnp.exp` does not, since it gives other bits for a constant than for an argument.
    """
    x = jnp.clip(x, -50, 50)
    octaves = jnp.round(x * np.float32(1 / math.log(2)))
    rest = (
        x - rounding_barrier(octaves * np.float32(0.693359375)) + rounding_barrier(octaves * np.float32(2.12194440e-4))
    )
    square = rounding_barrier(rest * rest)
    # This is Padé's approximant.
    even, odd = 120 + rounding_barrier(12 * square), rounding_barrier(rest * (60 + square))
    power = lax.bitcast_convert_type((octaves.astype(jnp.int32) + 127) << 23, jnp.float32)
    return rounding_barrier((even + odd) * power) / (even - odd)


exp.defjvp(lambda primals, tangents: (exp(*primals), exp(*primals) * tangents[0]))

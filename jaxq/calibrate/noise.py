"""How much of a signal survives quantization."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.arguments import Operand
from jaxq.core.jit import compiled
from jaxq.core.qtensor import QTensor
from jaxq.core.real import real


def sqnr(x: ArrayLike, q: Operand) -> Array:
    """Measure the signal-to-quantization-noise ratio in decibels.

    The ratio is `10 * log10(sum(x**2) / sum((x - q)**2))`. An exact copy gives infinity, and each bit is worth about 6
    dB.

    Args:
        x: The original values. Positions where they are not finite are left out.
        q: Their approximation, as a QTensor or floats of the same shape.

    Returns:
        The ratio, as a float32 scalar.

    Examples:
        >>> round(float(jaxq.sqnr(jnp.array([10.0]), jnp.array([9.0]))), 3)
        20.0
    """
    x, other = checks.as_array(x, "x"), q if isinstance(q, QTensor) else checks.as_array(q, "q")
    if x.shape != other.shape:
        raise ValueError(f"x has shape {x.shape} and q has shape {other.shape}. Pass a tensor and its quantized form.")
    return _sqnr(x, other)


@compiled
def _sqnr(x: Any, q: Any) -> Array:
    x, q = real(x), real(q)
    kept = jnp.isfinite(x)
    x, q = jnp.where(kept, x, 0), jnp.where(kept, q, 0)
    unit = abs(x).max(initial=0)  # Dividing by this keeps the squares from overflowing or vanishing.
    unit = jnp.where(unit > 0, unit, 1)
    return decibels(jnp.square(x / unit).sum(), jnp.square((x - q) / unit).sum())


def decibels(signal: Array, noise: Array) -> Array:
    """Express the ratio of two sums of squares in decibels."""
    return jnp.where(noise == 0, jnp.inf, 10 * jnp.log10(jnp.divide(signal, noise)))

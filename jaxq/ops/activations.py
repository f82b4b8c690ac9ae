"""Elementwise ops of one tensor. Without an output grid, the result keeps the grid of the input."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.arguments import Operand, Scale, as_factor, as_operand, as_qtensor, output_qparams
from jaxq.core.element import element_of
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, assemble, codes_of, grid_of
from jaxq.core.real import kept_grid, real
from jaxq.core.ste import from_real, ste_surrogate, to_scaled


def relu(q: QTensor) -> QTensor:
    """Replace the negative values with zero.

    This computes `max(int_repr, zero_point)` directly on the integers.

    Args:
        q: The input.

    Returns:
        A QTensor on the grid of `q`.

    Examples:
        >>> jaxq.relu(jaxq.quantize(jnp.array([-1.0, 1.0]), 0.5, 3)).int_repr.tolist()
        [3, 5]
    """
    return _relu(as_qtensor(q))


def relu6(q: QTensor) -> QTensor:
    """Clip the values to the range from 0 to 6, as `hardtanh(q, 0, 6)` does.

    Args:
        q: The input.

    Returns:
        A QTensor on the grid of `q`.
    """
    return _hardtanh(as_qtensor(q), 0.0, 6.0)


def hardtanh(q: QTensor, min_val: ArrayLike = -1.0, max_val: ArrayLike = 1.0) -> QTensor:
    """Clip the codes to those of `min_val` and `max_val`.

    Args:
        q: The input.
        min_val: The lower bound, a real scalar.
        max_val: The upper bound, a real scalar that is at least `min_val`.

    Returns:
        A QTensor on the grid of `q`.

    Examples:
        >>> jaxq.hardtanh(jaxq.quantize(jnp.array([-3.0, 0.5, 3.0]), 0.5)).int_repr.tolist()
        [-2, 1, 2]
    """
    low, high = checks.as_array(min_val, "min_val"), checks.as_array(max_val, "max_val")
    on_host = [bound for bound in (low, high) if not isinstance(bound, jax.Array)]
    if low.ndim or high.ndim or (on_host and not on_host[0] <= on_host[-1]):
        raise ValueError(f"min_val and max_val must be scalars in order, got {min_val} and {max_val}. Fix them.")
    return _hardtanh(as_qtensor(q), low, high)


def leaky_relu(
    q: QTensor,
    negative_slope: ArrayLike = 0.01,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
) -> QTensor:
    """Multiply the negative values by a slope.

    The result is `x` where `x >= 0`, and `negative_slope * x` elsewhere.

    Args:
        q: The input.
        negative_slope: The slope, a finite scalar.
        out_scale: The scale of the result, or a `QParams`. If None, the result keeps the grid of `q`.
        out_zero_point: The zero point of the result. Defaults to 0.

    Returns:
        A QTensor on the output grid, or on the grid of `q` if there is no `out_scale`.

    Examples:
        >>> jaxq.leaky_relu(jaxq.quantize(jnp.array([-4.0, 4.0]), 1.0), 0.25).int_repr.tolist()
        [-1, 4]
    """
    out = output_qparams(out_scale, out_zero_point, None, as_qtensor(q))
    return _prelu(q, as_factor(negative_slope, "negative_slope"), out, axis=None)


def prelu(
    q: QTensor,
    weight: Operand,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    *,
    axis: int | None = None,
) -> QTensor:
    """Apply `leaky_relu` with one slope, or with one slope per channel.

    Args:
        q: The input.
        weight: The slopes, as floats or a QTensor. It holds one value, or is a vector with one per channel.
        out_scale: The scale of the result, or a `QParams`. If None, the result keeps the grid of `q`.
        out_zero_point: The zero point of the result. Defaults to 0.
        axis: The channel axis. Defaults to whichever of 1 (PyTorch) and -1 (Flax) fits `weight`. If both fit, it must
            be given.

    Returns:
        A QTensor on the output grid, or on the grid of `q` if there is no `out_scale`.

    Examples:
        >>> q = jaxq.quantize(jnp.array([[-4.0, -4.0]]), 1.0)
        >>> jaxq.prelu(q, jnp.array([0.25, 0.5])).int_repr.tolist()
        [[-1, -2]]
    """
    out = output_qparams(out_scale, out_zero_point, None, as_qtensor(q))
    axis = None if axis is None else checks.as_axes(checks.as_int(axis, "axis"), q.ndim)[0]
    return _prelu(q, as_operand(weight, "weight"), out, axis=axis)


@compiled
def _relu(q: QTensor) -> QTensor:
    codes, grid = codes_of(q), grid_of(q)
    full = grid.spread(q.shape)
    if not q.dtype.is_integer:
        return assemble(
            jnp.where(real(q) < 0, grid.element.zero_code(full.zero_point), codes), grid, jax.nn.relu(real(q))
        )
    # An optimizer can push a scale below zero, and then the higher codes are the negative values.
    zero, rising = full.zero_point.astype(codes.dtype), full.scale >= 0
    floor, ceiling = jnp.where(rising, zero, q.dtype.qmin), jnp.where(rising, q.dtype.qmax, zero)
    return assemble(jnp.clip(codes, floor, ceiling), grid, jax.nn.relu(real(q)))


def clamp(low: Array, high: Array, x: Array) -> Array:
    """A value exactly on a bound gets no gradient, as with relu at zero."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@compiled
def _hardtanh(q: QTensor, low: Any, high: Any) -> QTensor:
    x, grid, low, high = real(q), kept_grid(q), real(low), real(high)
    float_reference = clamp(low, high, x)
    # Float codes are not ordered by value, but values already on the grid round to themselves.
    if not q.dtype.is_integer:
        return from_real(float_reference, grid)
    full = grid.spread(q.shape)
    floor, ceiling = (codes_of(from_real(jnp.broadcast_to(b, full.counts), full)) for b in (low, high))
    floor, ceiling = jnp.where(full.scale < 0, ceiling, floor), jnp.where(full.scale < 0, floor, ceiling)
    carrier = ste_surrogate(float_reference, to_scaled(float_reference, grid), grid)
    # Clip in int32, so that a fused chain of ops does not narrow its codes and widen them again.
    codes, floor, ceiling = (part.astype(jnp.int32) for part in (codes_of(q), floor, ceiling))
    return assemble(jnp.minimum(jnp.maximum(codes, floor), ceiling).astype(element_of(q.dtype).storage), grid, carrier)


@compiled
def _prelu(q: QTensor, weight: Any, out: QParams | None, *, axis: int | None) -> QTensor:
    x, slopes = real(q), real(weight)
    if slopes.size == 1:
        slopes = slopes.reshape(())
    else:
        axis = _channel_axis(q.shape, slopes.shape, axis)
        slopes = slopes.reshape([n if i == axis else 1 for i, n in enumerate(q.shape)])
    return from_real(jnp.where(x >= 0, x, slopes * x), kept_grid(q) if out is None else out)


def _channel_axis(shape: tuple[int, ...], weight_shape: tuple[int, ...], axis: int | None) -> int:
    allowed = {1, len(shape) - 1} if axis is None else {axis}
    fitting = [i for i in allowed if 0 <= i < len(shape) and weight_shape == (shape[i],)]
    if len(fitting) != 1:
        tried = "1 or -1" if axis is None else axis
        problem = "fits both axis 1 and axis -1" if fitting else f"does not fit axis {tried}"
        raise ValueError(
            f"weight of shape {weight_shape} {problem} of shape {shape}. Pass one slope, or a vector with one per "
            "channel and the channels' axis: axis=1 in PyTorch's layout, or axis=-1 in Flax's."
        )
    return fitting[0]

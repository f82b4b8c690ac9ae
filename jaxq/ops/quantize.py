"""Conversions between floats and codes."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxq.calibrate.choose import checked_choice, choose_enclosing, choose_qparams
from jaxq.calibrate.observers import Observer
from jaxq.calibrate.ranges import counted
from jaxq.core import checks
from jaxq.core.arguments import Scale, as_qtensor, output_qparams
from jaxq.core.grad_carrier import expecting_floats
from jaxq.core.granularity import Axis, BlockSize, as_granularity
from jaxq.core.jit import compiled
from jaxq.core.noise import as_key, noise_from_key
from jaxq.core.qparams import QParams, as_qparams
from jaxq.core.qtensor import QTensor, assemble, codes_of, grad_carrier_of, grid_of
from jaxq.core.qtype import QType, QTypeLike, qint8
from jaxq.core.real import real
from jaxq.core.rounding import widen
from jaxq.core.ste import from_real, from_real_in_range


def quantize(
    x: ArrayLike,
    scale: Scale | None = None,
    zero_point: ArrayLike | None = None,
    dtype: QTypeLike | None = None,
    *,
    axis: Axis = None,
    block_size: BlockSize = None,
    scale_dtype: DTypeLike | None = None,
    key: Array | None = None,
) -> QTensor:
    """Round floats to the codes of a grid.

    For an integer type the codes are `clamp(rne(x / scale) + zero_point)`, where `rne` rounds to the nearest integer
    with ties to even. Infinities saturate, and NaN gives the zero point.

    For a float type a code is that of the value nearest to `x / scale`, which saturates too. Float8 keeps NaN.

    Args:
        x: The values to quantize.
        scale: A scalar, an array of scales, or a `QParams`. If None, the grid is the min-max grid of `x`.
        zero_point: The code of real zero. Defaults to 0, and needs a `scale`.
        dtype: The type of the codes. Defaults to `qint8`.
        axis: The axis or axes with one scale per index.
        block_size: Maps an axis to a size, for one scale per block. The last block may be short.
        scale_dtype: The type in which the scales are stored, as in `QParams`. Defaults to float32.
        key: A key from `jax.random`, for stochastic rounding. A value then goes to one of the two codes around it, with
            the chances that make its mean the value itself. With no `scale`, the grid is one that clips nothing.

    Returns:
        A QTensor with the shape of `x`.

    Examples:
        >>> jaxq.quantize(jnp.array([0.25, 0.75, 200.0]), 0.5, 3, jaxq.quint8).int_repr.tolist()
        [3, 5, 255]
    """
    arguments = _arguments(x, scale, zero_point, dtype, axis, block_size, scale_dtype, key)
    return _quantize(*arguments, own_range=scale is None)


def fake_quantize(
    x: ArrayLike,
    scale: Scale | None = None,
    zero_point: ArrayLike | None = None,
    dtype: QTypeLike | None = None,
    *,
    axis: Axis = None,
    block_size: BlockSize = None,
    scale_dtype: DTypeLike | None = None,
    key: Array | None = None,
) -> Array:
    """Round floats to the values of a grid, as `dequantize(quantize(x, ...))` does.

    Args:
        x: The values to quantize.
        scale: A scalar, an array of scales, or a `QParams`. If None, the grid is the min-max grid of `x`.
        zero_point: The code of real zero. Defaults to 0, and needs a `scale`.
        dtype: The type of the codes. Defaults to `qint8`.
        axis: The axis or axes with one scale per index.
        block_size: Maps an axis to a size, for one scale per block. The last block may be short.
        scale_dtype: The type in which the scales are stored, as in `QParams`. Defaults to float32.
        key: A key from `jax.random`, for stochastic rounding. A value then goes to one of the two codes around it, with
            the chances that make its mean the value itself. With no `scale`, the grid is one that clips nothing.

    Returns:
        An array in the float type of `x`, or in float32 if `x` does not hold floats.

    Examples:
        >>> jaxq.fake_quantize(jnp.array([0.3, 0.9]), 0.5).tolist()
        [0.5, 1.0]
    """
    arguments = _arguments(x, scale, zero_point, dtype, axis, block_size, scale_dtype, key)
    return _fake_quantize(*arguments, own_range=scale is None)


def quantize_per_tensor(x: ArrayLike, scale: Scale, zero_point: ArrayLike, dtype: QTypeLike = qint8) -> QTensor:
    """Call `quantize` with one scale, taking the arguments in PyTorch's order.

    Args:
        x: The values to quantize.
        scale: One scale for the whole tensor.
        zero_point: The code of real zero.
        dtype: The type of the codes.

    Returns:
        A QTensor with the shape of `x`.
    """
    if not isinstance(scale, QParams) and (found := checks.as_array(scale, "scale")).size != 1:
        raise ValueError(f"scale must be one number, got shape {found.shape}. Use quantize_per_channel.")
    return quantize(x, scale, zero_point, dtype)


def quantize_per_channel(
    x: ArrayLike, scales: ArrayLike, zero_points: ArrayLike, axis: int, dtype: QTypeLike = qint8
) -> QTensor:
    """Call `quantize` with one scale per channel, taking the arguments in PyTorch's order.

    Args:
        x: The values to quantize.
        scales: One scale per index along `axis`.
        zero_points: One zero point per index along `axis`, or one for all.
        axis: The channel axis.
        dtype: The type of the codes.

    Returns:
        A QTensor with the shape of `x`.
    """
    if isinstance(axis, QType):
        raise TypeError(f"axis must be an int, got {axis}. Pass the channels' axis ahead of dtype.")
    return quantize(x, scales, zero_points, dtype, axis=checks.as_int(axis, "axis"))


def dequantize(q: QTensor, dtype: DTypeLike = jnp.float32) -> Array:
    """Convert a quantized tensor to floats.

    The values are `float32(int_repr - zero_point) * scale`, cast to `dtype`.

    Args:
        q: The tensor to convert.
        dtype: The float type of the result.

    Returns:
        An array with the shape of `q`.

    Examples:
        >>> jaxq.dequantize(jaxq.QTensor(jnp.array([5, 1], jnp.uint8), 0.5, 3)).tolist()
        [1.0, -1.0]
    """
    return _dequantize(as_qtensor(q), dtype=checks.as_float_type(dtype, "dtype"))


def requantize(
    q: QTensor, out_scale: Scale, out_zero_point: ArrayLike | None = None, *, out_dtype: QTypeLike | None = None
) -> QTensor:
    """Round the values of a quantized tensor onto another grid.

    Args:
        q: The input.
        out_scale: The scale of the result, or a `QParams`.
        out_zero_point: The zero point of the result. Defaults to 0.
        out_dtype: The type of the result's codes. Defaults to that of `q`.

    Returns:
        A QTensor on the output grid.

    Examples:
        >>> jaxq.requantize(jaxq.quantize(jnp.array([1.0, 3.0]), 0.5), 0.25).int_repr.tolist()
        [4, 12]
    """
    out = output_qparams(out_scale, out_zero_point, out_dtype, as_qtensor(q))
    if out is None:
        raise TypeError("out_scale must be a scale or a QParams, got None. For floats use dequantize(q).")
    return _quantize(q, out)


def _arguments(
    x: Any, scale: Any, zero_point: Any, dtype: Any, axis: Any, block_size: Any, scale_dtype: Any, key: Any
) -> tuple[Any, QParams, Array | None]:
    x = checks.as_array(x, "x")
    qparams = as_qparams(scale, zero_point, dtype, as_granularity(axis, block_size), scale_dtype=scale_dtype)
    dtype = qint8 if dtype is None else dtype
    if qparams is None and key is None:
        qparams = choose_qparams(x, dtype, axis=axis, block_size=block_size, scale_dtype=scale_dtype)
    elif qparams is None:
        qparams = checked_choice(choose_enclosing, x, Observer(dtype, axis=axis, block_size=block_size), scale_dtype)
    return x, qparams, None if key is None else as_key(key)


def _from_floats(x: Array, qparams: QParams, key: Array | None, own_range: bool) -> QTensor:
    """Quantize floats. `own_range` says that the grid is the min-max grid of `x`."""
    q = from_real(widen(x), qparams, None if key is None else noise_from_key(key, x))
    if not own_range or qparams.dtype.signed or not qparams.dtype.is_integer or grad_carrier_of(q) is None:
        return q
    # If an affine zero point was rounded from a tie, the maximum can round to one past the last code. It is within the
    # range, so it must keep its gradient.
    return assemble(codes_of(q), grid_of(q), expecting_floats(jnp.where(counted(x)[1], widen(x), 0)))


@compiled
def _quantize(x: Any, qparams: QParams, key: Array | None = None, *, own_range: bool = False) -> QTensor:
    return from_real(real(x), qparams) if isinstance(x, QTensor) else _from_floats(x, qparams, key, own_range)


@compiled
def quantize_in_range(x: Array, qparams: QParams) -> QTensor:
    """Quantize on a grid that follows the range of `x`. Where such a grid clips, a larger value would widen it."""
    return from_real_in_range(widen(x), qparams, counted(x)[1])


@compiled
def _fake_quantize(x: Array, qparams: QParams, key: Array | None, *, own_range: bool) -> Array:
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32
    return real(_from_floats(x, qparams, key, own_range)).astype(dtype)


@compiled
def _dequantize(q: QTensor, *, dtype: Any) -> Array:
    return real(q).astype(dtype)

"""Convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.arguments import Operand, Scale
from jaxq.core.jit import compiled
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.qtype import QTypeLike
from jaxq.core.real import real
from jaxq.core.rounding import rounding_barrier
from jaxq.kernels.sliding import Window
from jaxq.ops.conv_lowering import convolve
from jaxq.ops.dot_lowering import expanded
from jaxq.ops.epilogue import Activation, Epilogue, as_epilogue, as_factor_operand, as_float, with_gradient_of
from jaxq.ops.hints import explained
from jaxq.ops.sharding import with_result_axes
from jaxq.ops.window_arguments import Padding, Sizes, as_window

_FEW_PIXELS = 64  # above this, dequantizing the kernel is small beside the work


@explained
def conv(
    x: Operand,
    kernel: Operand,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    lhs_dilation: Sizes = 1,
    rhs_dilation: Sizes = 1,
    groups: int = 1,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    bias: Operand | None = None,
    activation: Activation | None = None,
    out_dtype: QTypeLike | None = None,
) -> Any:
    """A convolution, with the operands and the other arguments of `matmul`. Padding is real zero.

    By default `x` is `[batch, *space, channels]` and `kernel` is `[*window, channels // groups, features]`, as in
    Flax. PyTorch's layout is `dimension_numbers=("NCHW", "OIHW", "NCHW")`. `padding` is `"SAME"`, `"SAME_LOWER"`,
    `"VALID"`, a number, or a number or `(low, high)` per spatial axis.

    >>> x, kernel = jaxq.quantize(jnp.ones((1, 4, 1)), 0.5), jaxq.quantize(jnp.ones((3, 1, 1)), 0.5)
    >>> jaxq.conv(x, kernel)[0, :, 0].tolist()
    [2.0, 3.0, 3.0, 2.0]
    """
    image, weights = as_factor_operand(x, "x"), as_factor_operand(kernel, "kernel")
    space, groups = image.ndim - 2, checks.as_int(groups, "groups")
    misfit = (
        f"x of shape {image.shape} and kernel of shape {weights.shape} do not fit groups={groups} and "
        f"dimension_numbers={dimension_numbers}. By default x is [batch, *space, channels] and kernel is "
        "[*window, channels // groups, features]; for PyTorch's layout pass ('NCHW', 'OIHW', 'NCHW')."
    )
    if space < 1 or weights.ndim != image.ndim:
        raise ValueError(misfit)
    channels_last = (0, space + 1, *range(1, space + 1))
    default = lax.ConvDimensionNumbers(channels_last, (space + 1, space, *range(space)), channels_last)
    layout = lax.conv_dimension_numbers(image.shape, weights.shape, dimension_numbers or default)
    layout = lax.ConvDimensionNumbers(*map(tuple, layout))
    _, channels, *lengths = (image.shape[axis] for axis in layout.lhs_spec)
    features, depth, *size = (weights.shape[axis] for axis in layout.rhs_spec)
    if groups < 1 or channels != depth * groups or features % groups:
        raise ValueError(misfit)
    window = as_window(tuple(lengths), tuple(size), strides, padding, lhs_dilation, rhs_dilation)
    epilogue = as_epilogue(x, kernel, out_scale, out_zero_point, out_dtype, bias, activation)
    return _conv(image, weights, epilogue, window=window, layout=layout, groups=groups)


@compiled
def _conv(x: Any, kernel: Any, epilogue: Epilogue, *, window: Window, layout: Any, groups: int) -> Any:
    batch, channels, *space = layout.lhs_spec
    features, depth, *size = layout.rhs_spec
    out_batch, out_features, *out_space = layout.out_spec

    def in_float(x: Array, kernel: Array, precision: lax.Precision | None = None) -> Array:
        options = window.strides, window.padding, window.input_dilation, window.dilation, layout, groups
        return lax.conv_general_dilated(x, kernel, *options, precision=precision)

    def product(x: Any, kernel: Any) -> Array:
        floats = real(x), real(kernel)
        outputs = jax.eval_shape(in_float, *floats).size
        if not (isinstance(kernel, QTensor) and x.size and outputs):
            return rounding_barrier(in_float(*floats, lax.Precision.HIGHEST))
        image = x
        # With a grid per pixel, no two terms of a sum share a scale.
        if not isinstance(x, QTensor) or any(grid_of(expanded(x)).counts[axis] != 1 for axis in space):
            if outputs > _FEW_PIXELS * kernel.shape[features]:
                value = rounding_barrier(in_float(*lax.stop_gradient(floats), lax.Precision.HIGHEST))
                return with_gradient_of(in_float, value, x, kernel)
            image = floats[0] if isinstance(x, QTensor) else as_float(x)
        operands = image.transpose(batch, *space, channels), kernel.transpose(*size, depth, features)
        value = convolve(*lax.stop_gradient(operands), window, groups)
        value = jnp.moveaxis(value, range(x.ndim), (out_batch, *out_space, out_features))
        return with_gradient_of(in_float, value, x, kernel)

    sources: list[list[tuple[int, int]]] = [[] for _ in range(x.ndim)]
    sources[out_batch], sources[out_features] = [(0, batch)], [(1, features)]
    return epilogue(with_result_axes(product, (x, kernel), sources), channel_axis=out_features)

"""Convolution."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.combinator import Operand, Scale, compiled, integer_parts, real
from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor, assemble, codes_of, grid_of
from jaxq.core.qtype import QTypeLike, qint8
from jaxq.core.rounding import settle
from jaxq.core.route import stand_in
from jaxq.kernels.platform import in_cached_batches
from jaxq.kernels.windows import Window, depthwise_sum, padded, taps
from jaxq.ops.epilogue import Activation, Epilogue, as_epilogue, as_factor_operand
from jaxq.ops.product import contract, expanded
from jaxq.ops.sharding import with_result_axes

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]

_MOST_UNROLLED_TAPS = 128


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


def _as_sizes(value: Any, count: int, name: str) -> Shape:
    sizes = checks.as_ints(value, name)
    sizes = sizes * count if len(sizes) == 1 else sizes
    if len(sizes) != count or min(sizes, default=1) < 1:
        raise ValueError(f"{name} must be a positive int, or {count} of them (one per spatial axis), got {value}.")
    return sizes


def as_window(
    lengths: Shape, size: Any, strides: Any, padding: Any, lhs_dilation: Any = 1, rhs_dilation: Any = 1
) -> Window:
    count = len(lengths)
    size, strides = _as_sizes(size, count, "window"), _as_sizes(strides, count, "strides")
    gaps, dilation = _as_sizes(lhs_dilation, count, "lhs_dilation"), _as_sizes(rhs_dilation, count, "rhs_dilation")
    pairs: Sequence[Any] = []
    if not isinstance(padding, str):
        entries = padding if isinstance(padding, tuple | list) else [padding] * count
        pairs = [checks.as_ints(p if isinstance(p, tuple | list) else (p, p), "padding") for p in entries]
    elif padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
        dilated = [[max((n - 1) * gap + 1, 0) for n, gap in zip(*pair)] for pair in ((lengths, gaps), (size, dilation))]
        pairs = lax.padtype_to_pads(dilated[0], dilated[1], strides, padding.upper())
    if [len(pair) for pair in pairs] != [2] * count:
        raise ValueError(
            f"padding must be 'SAME', 'SAME_LOWER', 'VALID', an int, or {count} ints or (low, high) pairs, "
            f"got {padding!r}."
        )
    return Window(size, strides, tuple((int(low), int(high)) for low, high in pairs), gaps, dilation)


@compiled
def _conv(x: Any, kernel: Any, epilogue: Epilogue, *, window: Window, layout: Any, groups: int) -> Any:
    def convolve(x: Any, kernel: Any) -> Array:
        options = window.strides, window.padding, window.input_dilation, window.dilation, layout, groups

        def in_float(x: Array, kernel: Array, precision: lax.Precision | None = None) -> Array:
            return lax.conv_general_dilated(x, kernel, *options, precision=precision)

        floats = real(x), real(kernel)
        batch, channels, *space = layout.lhs_spec
        if (
            not (isinstance(x, QTensor) and isinstance(kernel, QTensor))
            or not (x.size and jax.eval_shape(in_float, *floats).size)
            # With a grid per pixel, no two terms of a sum share a scale.
            or any(grid_of(expanded(x)).counts[axis] != 1 for axis in space)
        ):
            return in_float(*floats, lax.Precision.HIGHEST)
        features, depth, *size = layout.rhs_spec
        x, kernel = lax.stop_gradient((expanded(x), expanded(kernel)))
        value = _integer_conv(
            x.transpose(batch, *space, channels), kernel.transpose(*size, depth, features), window, groups
        )
        batch, features, *space = layout.out_spec
        return stand_in(jnp.moveaxis(value, range(x.ndim), (batch, *space, features)), in_float, *floats)

    sources: list[list[tuple[int, int]]] = [[] for _ in range(x.ndim)]
    sources[layout.out_spec[0]], sources[layout.out_spec[1]] = [(0, layout.lhs_spec[0])], [(1, layout.rhs_spec[0])]
    return epilogue(with_result_axes(convolve, (x, kernel), sources), channel_axis=layout.out_spec[1])


def _split_channels(q: QTensor, groups: int) -> QTensor:
    """The last axis as (groups, channels per group)."""
    if groups == 1:
        return q[..., None, :]
    grid = grid_of(q).spread(q.shape)

    def split(leaf: Array) -> Array:
        return leaf.reshape(*leaf.shape[:-1], *((1, 1) if leaf.shape[-1] == 1 else (groups, -1)))

    return assemble(split(codes_of(q)), grid.map(split))


def _integer_conv(x: QTensor, kernel: QTensor, window: Window, groups: int) -> Array:
    """Channels last."""
    bytes_only = max(x.dtype.bits, kernel.dtype.bits) <= 8
    one_scale_per_sum = all(n == 1 for n in grid_of(kernel).counts[:-1])
    if kernel.shape[-2] == 1 and bytes_only and one_scale_per_sum and math.prod(window.size) <= _MOST_UNROLLED_TAPS:
        return _depthwise_conv(x, kernel, window)
    x, kernel = _split_channels(x, groups), _split_channels(kernel, groups)
    if (grid := grid_of(x)).counts[0] != 1:
        return _conv_over_patches(x, kernel, window)
    patch_bytes = math.prod(x.shape[1:]) * math.prod(window.size) // math.prod(window.strides) + 1
    return in_cached_batches(
        lambda codes: _conv_over_patches(assemble(codes, grid), kernel, window), codes_of(x), patch_bytes
    )


def _depthwise_conv(x: QTensor, kernel: QTensor, window: Window) -> Array:
    features, grid = kernel.shape[-1], grid_of(x).spread(x.shape)
    codes, zero_point, x_scale = (
        part if part.shape[-1] in (1, features) else jnp.repeat(part, features // x.shape[-1], -1)
        for part in (codes_of(x), grid.zero_point, grid.scale)
    )
    whole, kernel_scale = integer_parts(kernel)
    total = depthwise_sum(codes, zero_point, whole.astype(jnp.int32).reshape(-1, features), window)
    return settle(total * settle(x_scale * kernel_scale))


def _conv_over_patches(x: QTensor, kernel: QTensor, window: Window) -> Array:
    """A dot is the one integer form that every platform has."""
    space, codes, grid = len(window.size), codes_of(x), grid_of(x).spread(x.shape, tuple(range(x.ndim - 1)))
    if codes.dtype == jnp.uint8:  # the dot wants signed bytes, and there are fewer now than in the patches
        codes, grid = (codes ^ 128).astype(jnp.int8), grid._replace(zero_point=grid.zero_point - 128, dtype=qint8)
    patches = jnp.concatenate(list(taps(padded(codes, grid.spread(x.shape).zero_point, window), window)), -1)
    patches = patches.reshape(*patches.shape[:-1], *window.size, -1)  # [batch, *space, groups, *window, channels]
    grid = grid.map(lambda leaf: jnp.expand_dims(leaf, range(space + 2, 2 * space + 2)))
    contracted = tuple(range(space + 2, patches.ndim)), tuple(range(space + 1))
    total = jnp.moveaxis(contract(assemble(patches, grid), kernel, (contracted, ((space + 1,), (space + 1,)))), 0, -2)
    return total.reshape(*total.shape[:-2], -1)

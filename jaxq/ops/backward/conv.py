"""The quantized backward pass of a convolution: a transposed convolution, and a dot over patches."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.spec import Spec
from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor, assemble, codes_of, grid_of
from jaxq.kernels.patches import patches
from jaxq.kernels.sliding import Window
from jaxq.ops.backward.dot import DotBackward
from jaxq.ops.backward.operands import Factored, factored, gradient_codes, operand_codes
from jaxq.ops.conv_lowering import Convolution, channels_last


@dataclasses.dataclass(frozen=True)
class ConvBackward:
    spec: Spec
    convolution: Convolution

    def keep(self, x: Any, kernel: Any) -> tuple[Any, Any]:
        return x, kernel

    def cotangents(self, gradient: Array, seed: Array, x: Any, kernel: Any) -> tuple[Array, Array]:
        (batch, channels, *space), (features, depth, *size), (out_batch, out_features, *out_space) = (
            self.convolution.layout
        )
        gradient = gradient.transpose(out_batch, *out_space, out_features)
        in_x, in_kernel = (batch, *space, channels), (*size, depth, features)
        lengths = tuple(x.shape[axis] for axis in space)
        to_x = self._to_input(gradient, _transposed(factored(kernel, (features,), self.spec), in_kernel), lengths, seed)
        to_kernel = self._to_kernel(gradient, _transposed(factored(x, (batch,), self.spec), in_x), seed)
        return jnp.moveaxis(to_x, range(x.ndim), in_x), jnp.moveaxis(to_kernel, range(x.ndim), in_kernel)

    def _to_input(self, gradient: Array, kernel: Factored, lengths: Shape, seed: Array) -> Array:
        """Convolves the gradient with the flipped kernel. Windows overlap, so each example has one scale."""
        (values, scale), groups, space = kernel, self.convolution.groups, len(lengths)
        gradient = gradient if scale is None else gradient * scale

        def flipped(kernel: Array) -> Array:
            *size, depth, features = kernel.shape
            by_group = jnp.flip(kernel, tuple(range(space))).reshape(*size, depth, groups, features // groups)
            return by_group.swapaxes(-1, -3).reshape(*size, features // groups, groups * depth)

        values = (
            assemble(flipped(codes_of(values)), grid_of(values)) if isinstance(values, QTensor) else flipped(values)
        )
        window = _transposed_window(self.convolution.window, lengths, gradient.shape[1:-1])
        return Convolution(window, channels_last(space), groups).value(
            gradient_codes(gradient, tuple(range(1, space + 2)), self.spec, seed),
            operand_codes(values, tuple(range(space + 1)), self.spec),
        )

    def _to_kernel(self, gradient: Array, x: Factored, seed: Array) -> Array:
        """The forward pass is a dot of patches, `[pixels, groups, taps]`, and a kernel, `[groups, taps, features]`."""
        (values, scale), window, groups = x, self.convolution.window, self.convolution.groups
        features = gradient.shape[-1]
        gradient = (gradient if scale is None else gradient * scale).reshape(-1, groups, features // groups)

        def as_rows(image: Array, zero: Array) -> Array:
            seen = patches(image.reshape(*image.shape[:-1], groups, -1), zero.reshape(()), window)
            return seen.reshape(len(gradient), groups, -1)

        if isinstance(values, QTensor):
            grid = grid_of(values).map(lambda leaf: leaf.reshape(1, 1, 1))
            rows: Any = Factored(
                assemble(as_rows(codes_of(values), grid.element.zero_code(grid.zero_point)), grid), None
            )
        else:
            rows = as_rows(values, jnp.zeros((), jnp.float32))
        dot = DotBackward(self.spec, (((2,), (1,)), ((1,), (0,))), (3, 3))
        return dot.cotangent(1, gradient.swapaxes(0, 1), rows, seed).swapaxes(0, 1).reshape(*window.size, -1, features)


def _transposed(x: Factored, axes: Shape) -> Factored:
    return Factored(x.values.transpose(axes), None if x.scale is None else x.scale.transpose(axes))


def _transposed_window(window: Window, lengths: Shape, out_lengths: Shape) -> Window:
    """The window that takes the gradient of a result of `out_lengths` back to an input of `lengths`."""

    def dilated(length: int, gap: int) -> int:
        return (length - 1) * gap + 1

    padding = []
    for axis, (low, _) in enumerate(window.padding):
        reach = dilated(window.size[axis], window.dilation[axis]) - 1
        missing = dilated(lengths[axis], window.input_dilation[axis]) - dilated(out_lengths[axis], window.strides[axis])
        padding.append((reach - low, missing + low))
    return window._replace(strides=window.input_dilation, input_dilation=window.strides, padding=tuple(padding))

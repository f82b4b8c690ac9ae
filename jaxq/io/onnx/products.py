"""Dots and convolutions. A bias, where one is given, is a vector with an entry for each output channel."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxq.core.granularity import Shape
from jaxq.core.sizes import is_symbolic
from jaxq.graph.nodes import Node
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import regroup, reshape, value
from jaxq.io.lowering.tensor import Tensor, permuted, scalar, transpose, untranspose
from jaxq.io.lowering.views import flip, zeros
from jaxq.io.onnx.shapes import pad
from jaxq.io.onnx.writer import Writer, cast, elementwise, emit, widened


def _free_axes(x: Tensor, numbers: Any, side: int) -> list[int]:
    """The axes that are neither contracted nor batch axes, in the order that costs no transpose."""
    order = x.order if x.is_computed else range(x.ndim)
    return [axis for axis in order if axis not in (*numbers[0][side], *numbers[1][side])]


def input_order(product: Node, side: int, x: Tensor) -> Shape:
    """The order in which a product with a weight reads the axes of its other operand, which is on this `side`."""
    numbers = product.params["dimension_numbers"]
    if product.name != "dot_general":
        return tuple(numbers.lhs_spec)
    return (*numbers[1][side], *_free_axes(x, numbers, side), *numbers[0][side])


def beside_result(b: Writer, product: Node, side: int, x: Tensor) -> Tensor:
    """Lay out `x` so that it broadcasts against the result of a dot.

    `x` has the axes of the dot's operand on this `side`, with a length of 1 on the contracted ones.
    """
    contracted, batch = (axes[side] for axes in product.params["dimension_numbers"])
    free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
    rows, ones = permuted(x.shape, free), (1,) * (len(product.outputs[0].shape) - len(batch) - len(free))
    lengths = permuted(x.shape, batch) + (ones + rows if side else rows + ones)
    return reshape(b, transpose(x, (*batch, *free, *contracted)), lengths)


def dot(b: Writer, lhs: Tensor, rhs: Tensor, numbers: Any, bias: Tensor | None = None) -> Tensor:
    """`lax.dot_general` as a MatMul or, with a bias, a Gemm. A weight goes second, where runtimes look for it."""
    first = int(rhs.is_computed and not lhs.is_computed)
    sides, (contracted, batch) = (first, 1 - first), numbers
    x, w = permuted((lhs, rhs), sides)
    rows, columns = _free_axes(x, numbers, first), _free_axes(w, numbers, 1 - first)
    shape = permuted(x.shape, (*batch[first], *rows)) + permuted(w.shape, columns)
    is_gemm = bias is not None and not batch[0]
    row_groups = [rows] if batch[0] or is_gemm or not rows else [[axis] for axis in rows]
    x = regroup(b, x, *([axis] for axis in batch[first]), *row_groups, contracted[first])
    w = regroup(b, w, *([axis] for axis in batch[1 - first]), contracted[1 - first], columns)
    inputs = [value(b, operand) for operand in (x, w, bias if is_gemm else None) if operand is not None]
    result = emit(b, "Gemm" if is_gemm else "MatMul", inputs, x.dtype, (*x.shape[:-1], w.shape[-1]))
    if bias is not None and not is_gemm:
        result = elementwise(b, "Add", result, reshape(b, bias, (*w.shape[:-2], 1, w.shape[-1])))
    found = [(first, axis) for axis in rows] + [(1 - first, axis) for axis in columns]
    places = [*range(len(batch[0])), *(len(batch[0]) + sorted(found).index(label) for label in found)]
    return untranspose(reshape(b, result, shape), places)


def conv(b: Writer, x: Tensor, kernel: Tensor, params: Mapping[str, Any], bias: Tensor | None = None) -> Tensor:
    """`lax.conv_general_dilated`, with that primitive's `params`, as a Conv or a ConvTranspose."""
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    if x.dtype.kind != "f" or params["batch_group_count"] != 1 or x.ndim < 3 or is_symbolic(*kernel.shape):
        raise Unsupported(
            "ONNX convolves floats over one axis or more, with a kernel of a fixed shape and no batch groups. "
            "Write it in that form."
        )
    x, kernel = transpose(x, numbers.lhs_spec), transpose(kernel, numbers.rhs_spec)
    strides, padding, gaps, dilations = (
        params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    )
    reach = [(n - 1) * dilation for n, dilation in zip(kernel.shape[2:], dilations)]
    lengths = [
        ((n - 1) * gap + sum(ends) - far) // stride + 1
        for n, gap, ends, far, stride in zip(x.shape[2:], gaps, padding, reach, strides)
    ]
    shape, (lows, highs) = (x.shape[0], kernel.shape[0], *lengths), map(list, zip(*padding))
    attributes = {"dilations": dilations, "group": groups, "kernel_shape": kernel.shape[2:]}
    is_dilated, is_fixed = set(gaps) != {1}, not is_symbolic(*lows, *highs)
    # ConvTranspose pads by the kernel's reach minus its `pads`, plus an `output_padding` of less than one stride.
    fits = is_fixed and all(low <= far and high - far < gap for (low, high), far, gap in zip(padding, reach, gaps))
    if is_dilated and set(strides) == {1} and fits:
        op, kernel = "ConvTranspose", _transposed_kernel(b, kernel, groups)
        attributes |= {"strides": gaps, "pads": [max(far - n, 0) for far, n in zip(reach * 2, lows + highs)]}
        attributes["output_padding"] = [max(high - far, 0) for far, high in zip(reach, highs)]
    else:
        op, pads = "Conv", lows + highs
        if is_dilated or not is_fixed or min(pads) < 0:
            config = [(0, 0, 0), (0, 0, 0), *((*ends, gap - 1) for ends, gap in zip(padding, gaps))]
            x, pads = pad(b, x, scalar(0, x.dtype), config), [0] * len(pads)
        attributes |= {"strides": strides, "pads": pads}
    inputs = [value(b, operand) for operand in (x, kernel, bias) if operand is not None]
    return untranspose(emit(b, op, inputs, x.dtype, shape, **attributes), numbers.out_spec)


def _transposed_kernel(b: Writer, kernel: Tensor, groups: int) -> Tensor:
    """Mirror a kernel, and rearrange it from [outputs, inputs per group, ...] to [inputs, outputs per group, ...]."""
    outputs, *rest = kernel.shape
    kernel = reshape(b, flip(b, kernel, range(2, kernel.ndim)), (groups, outputs // groups, *rest))
    return regroup(b, kernel, [0, 2], [1], *([axis] for axis in range(3, kernel.ndim)))


def product(b: Writer, node: Node, lhs: Tensor, rhs: Tensor, bias: Tensor | None = None) -> Tensor:
    """The dot or convolution that `node` came from, on these operands."""
    (out,) = node.outputs
    if 0 in lhs.shape:
        return zeros(out.dtype, out.shape)
    lhs, rhs = (widened(b, cast(b, x, out.dtype)) for x in (lhs, rhs))
    if node.name == "dot_general":
        return cast(b, dot(b, lhs, rhs, node.params["dimension_numbers"], bias), out.dtype)
    return conv(b, lhs, rhs, node.params, bias)


OPS: dict[str, Callable[..., Any]] = dict.fromkeys(["conv_general_dilated", "dot_general"], product)

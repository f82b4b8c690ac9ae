"""Padding, pools, dots and convolutions, for floats and for codes. LiteRT's images have their channels last."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.graph.nodes import Node
from jaxq.io.litert.writer import Buffer, Scales, Writer
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import regroup, reshape, value
from jaxq.io.lowering.tensor import Tensor, permuted, transpose, untranspose, wrap
from jaxq.io.lowering.views import sliced, with_length
from jaxq.ops.dot_lowering import free_axes
from jaxq.planning.litert_limits import is_same_padding

SAME, VALID = 0, 1


def pad(b: Writer, x: Tensor, config: Sequence[Shape], fill: Any = None) -> Tensor:
    """`lax.pad`. `fill` is a number of the type of `x`, and by default real zero."""
    for axis, (_, _, gap) in enumerate(config):
        if gap:
            rows = regroup(b, x, range(axis), [axis], [], range(axis + 1, x.ndim))
            rows = pad(b, rows, [(0, 0, 0), (0, 0, 0), (0, gap, 0), (0, 0, 0)], fill)
            length = x.shape[axis] * (gap + 1)
            x = sliced(b, reshape(b, rows, with_length(x.shape, axis, length)), {axis: (0, length - gap, 1)})
    x = sliced(b, x, {i: (max(-low, 0), x.shape[i] + min(high, 0), 1) for i, (low, high, _) in enumerate(config)})
    edges = [(max(low, 0), max(high, 0)) for low, high, _ in config]
    if not any(map(any, edges)):
        return x
    data, shape = value(b, x, x.order), tuple(n + sum(ends) for n, ends in zip(x.shape, edges))
    is_zero = fill is None or fill == (data.scales.zero_point if data.scales else 0)
    inputs = [data, b.write_constant(np.array(permuted(edges, x.order), np.int32), "")]
    inputs += [] if is_zero else [b.write_constant(np.array(fill, x.dtype), "", data.scales)]
    data = b.op("PAD" if is_zero else "PADV2", inputs, x.dtype, permuted(shape, x.order), data.scales)
    return Tensor(data, x.dtype, shape, shape, x.order)


def pool(b: Writer, op: str, x: Tensor, window: Shape, strides: Shape, padding: Any, counts_padding: bool) -> Tensor:
    """LiteRT's own padding is no part of any window. With `counts_padding`, real zeros are."""
    shape = [(n + sum(ends) - size) // step + 1 for n, size, step, ends in zip(x.shape, window, strides, padding)]
    is_same = not counts_padding and is_same_padding(x.shape, window, strides, padding)
    if not is_same:
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        x = pad(b, x, [(*ends, 0) for ends in padding], None if counts_padding else lowest)
    space = [axis for axis in x.order if (window[axis], strides[axis]) != (1, 1)]
    if not space:
        return x
    if len(space) > 2:
        raise Unsupported("its pools have one or two spatial axes. Pool in two steps.")
    channels = x.order[x.order.index(space[-1]) + 1 :]
    groups = [[axis for axis in x.order if axis not in (*space, *channels)], space[:-1], space[-1:], channels]
    (height, width), (down, across) = ((1, *permuted(each, space))[-2:] for each in (window, strides))
    options = {"filterHeight": height, "filterWidth": width, "strideH": down, "strideW": across}
    image, lengths = value(b, regroup(b, x, *groups)), tuple(math.prod(permuted(shape, axes)) for axes in groups)
    result = wrap(b.moved(op, image, lengths, padding=SAME if is_same else VALID, **options), x.dtype, lengths)
    order = [axis for axes in groups for axis in axes]
    return untranspose(reshape(b, result, permuted(shape, order)), order)


class AsConvolution(NamedTuple):
    """A product with a weight as a convolution. Dense layers are written so too.

    LiteRT's reference kernel for a dense layer scales its sums in float64, which microcontrollers do not. For a
    convolution both use the same fixed-point multiplier.
    """

    image: Tensor
    kernel: Callable[[Tensor], Tensor]  # This lays a weight out as `[features, height, width, depth]`.
    result: Callable[[Tensor], Tensor]  # This gives the resulting image the product's own shape.
    strides: Shape = (1, 1)
    dilations: Shape = (1, 1)
    padding: Any = ((0, 0), (0, 0))


def as_convolution(b: Writer, node: Node, side: int, x: Tensor, weight: Shape) -> AsConvolution:
    """`side` says which operand is the weight. Its batch axes in a dot become groups."""
    numbers, (out,) = node.params["dimension_numbers"], node.outputs
    if node.name == "dot_general":
        (summed, batch), own = numbers, 1 - side
        rows = [axis for axis in x.order if axis not in (*summed[own], *batch[own])]
        columns = free_axes(len(weight), summed[side], batch[side])
        labels = [(own, axis) for axis in rows] + [(-1, i) for i in range(len(batch[0]))] + [(side, i) for i in columns]
        places = [sorted(labels).index(label) for label in labels]
        return AsConvolution(
            regroup(b, x, [], [], rows, (*batch[own], *summed[own])),
            lambda w: regroup(b, w, (*batch[side], *columns), [], [], summed[side]),
            lambda y: untranspose(reshape(b, y, permuted(out.shape, places)), places),
        )
    if not 2 < x.ndim < 5 or node.params["batch_group_count"] != 1:
        raise Unsupported("its convolutions have one or two spatial axes, and no batch groups. Write it in that form.")

    def planar(x: Tensor, spec: Shape) -> Tensor:
        return regroup(b, x, spec[:1], spec[2:-1], spec[-1:], spec[1:2])

    strides, dilations, gaps = (
        (1, *node.params[key])[-2:] for key in ("window_strides", "rhs_dilation", "lhs_dilation")
    )
    places = [numbers.out_spec[0], *numbers.out_spec[2:], numbers.out_spec[1]]
    return AsConvolution(
        pad(b, planar(x, numbers.lhs_spec), [(0, 0, gap - 1) for gap in (1, *gaps, 1)]),
        lambda w: planar(w, numbers.rhs_spec),
        lambda y: untranspose(reshape(b, y, permuted(out.shape, places)), places),
        strides,
        dilations,
        ((0, 0), *node.params["padding"])[-2:],
    )


def convolve(
    b: Writer,
    form: AsConvolution,
    kernel: Tensor,
    stored: Callable[[Tensor, int], Buffer],
    bias: Buffer,
    out: Scales | None,
) -> Tensor:
    """`kernel` comes from `form.kernel`. `stored(kernel, axis)` writes it, given the axis of its features."""
    x, (features, *size, depth) = form.image, kernel.shape
    reach = [(n - 1) * dilation + 1 for n, dilation in zip(size, form.dilations)]
    space = [
        (n + sum(ends) - far) // step + 1 for n, ends, far, step in zip(x.shape[1:], form.padding, reach, form.strides)
    ]
    if not (is_same := is_same_padding(x.shape[1:3], reach, form.strides, form.padding)):
        x = pad(b, x, [(0, 0, 0), *((*ends, 0) for ends in form.padding), (0, 0, 0)])
    options = {"padding": SAME if is_same else VALID, "strideH": form.strides[0], "strideW": form.strides[1]}
    options |= {"dilationHFactor": form.dilations[0], "dilationWFactor": form.dilations[1]}
    if depth == 1 < x.shape[3]:
        op, weights = "DEPTHWISE_CONV_2D", stored(transpose(kernel, (3, 1, 2, 0)), 3)
        options["depthMultiplier"] = features // x.shape[3]
    else:
        op, weights = "CONV_2D", stored(kernel, 0)
    shape = x.shape[0], *space, features
    return form.result(wrap(b.op(op, [value(b, x), weights, bias], x.dtype, shape, out, **options), x.dtype, shape))


def batched_dot(b: Writer, node: Node, lhs: Tensor, rhs: Tensor, out: Scales | None) -> Tensor:
    summed, batch = node.params["dimension_numbers"]
    left = regroup(b, lhs, batch[0], free_axes(lhs.ndim, summed[0], batch[0]), summed[0])
    right = regroup(b, rhs, batch[1], summed[1], free_axes(rhs.ndim, summed[1], batch[1]))
    shape = *left.shape[:2], right.shape[2]
    result = b.op("BATCH_MATMUL", [value(b, left), value(b, right)], lhs.dtype, shape, out)
    return reshape(b, wrap(result, lhs.dtype, shape), node.outputs[0].shape)

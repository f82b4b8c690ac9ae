"""The weight layouts that outside formats assume, and moving scales into and out of them on the host."""

from typing import Any

import jax
import numpy as np

from jaxq.core import checks
from jaxq.core.granularity import BlockSize, Shape, blocks_from_end
from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams, from_grid
from jaxq.core.qtype import QType


def on_host(array: Any) -> np.ndarray:
    if checks.is_tracer(array):
        raise TypeError("found a traced array, whose values are not known yet. Call this outside jit and grad.")
    return np.asarray(array)


def as_shape(shape: Any) -> Shape:
    shape = checks.as_ints(shape, "shape")
    if min(shape, default=0) < 0:
        raise ValueError(f"shape must not be negative, got {shape}. Pass the tensor's shape.")
    return shape


def input_axis(axis: int, ndim: int) -> int:
    """The input-channel axis, along which blocks run, in [N, K], [K, N], OIHW and HWIO weights."""
    if ndim < 2 or axis not in (0, ndim - 1):
        raise ValueError(
            f"blocks need weights of two or more axes with the output channels first or last, got axis {axis} "
            f"of {ndim}. Transpose to [N, K], [K, N], OIHW or HWIO."
        )
    return 1 if axis == 0 else axis - 1


def weight_axes(per_block: np.ndarray, scale: np.ndarray | None, sizes: Shape) -> tuple[int, int]:
    """The output- and input-channel axes of a weight, inferred from the shapes of its scales and its block sizes."""
    ndim, channel_axes = per_block.ndim, () if scale is None else varying_axes(scale)
    layouts = [
        (axis, inputs)
        for axis, inputs in ((0, 1), (ndim - 1, ndim - 2))
        if ndim > 1
        and set(varying_axes(per_block)) <= {axis, inputs}
        and set(channel_axes) <= {axis}
        and (sizes[axis] == 1 or axis not in (*varying_axes(per_block), *channel_axes))
    ]
    if not layouts:
        raise ValueError(
            "it needs a scale per output channel, on the first or last axis, and blocks along the axis next to "
            "that one only. Use [N, K], [K, N], OIHW or HWIO weights."
        )
    # With a single channel or a single block both layouts may fit, so prefer the one that has blocks on its inputs.
    return max(layouts, key=lambda axes: (sizes[axes[1]] > 1, bool(channel_axes) or per_block.shape[axes[1]] > 1))


def along(values: np.ndarray, axes: Shape, ndim: int) -> np.ndarray:
    """Give `values` the data's rank, `ndim`, with its own axes placed at `axes` and a length of 1 elsewhere."""
    return np.moveaxis(values.reshape(values.shape + (1,) * (ndim - len(axes))), range(len(axes)), axes)


def per_channel(scale: np.ndarray, zero_point: np.ndarray, axis: int, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Reshape per-channel vectors of scales and zero points so that they broadcast along `axis` of `shape`."""
    axes = checks.as_axes(axis, len(shape))
    if len(scale) != shape[axis]:
        raise ValueError(
            f"{len(scale)} scales do not fit the {shape[axis]} channels on axis {axis} of shape {shape}. "
            "Check the axis of the output channels: it is 0 for [N, K] and OIHW, and the last for [K, N] and HWIO."
        )
    return along(scale, axes, len(shape)), along(zero_point, axes, len(shape))


def across(leaf: np.ndarray, axes: Shape, counts: Shape) -> np.ndarray:
    """The reverse of `along`, with shared values repeated to `counts`."""
    moved = np.moveaxis(leaf, axes, range(len(axes)))
    return np.broadcast_to(moved.reshape(moved.shape[: len(axes)]), counts)


def varying_axes(*leaves: Any) -> Shape:
    return tuple(axis for axis, n in enumerate(np.broadcast_shapes(*(leaf.shape for leaf in leaves))) if n != 1)


def to_qparams(dtype: QType, *leaves: np.ndarray, block_size: BlockSize = None, multiplier_bits: int = 0) -> QParams:
    """Build QParams from checked leaves that have the data's rank. If all zero points are equal, only one is kept."""
    scale, zero_point, *rest = leaves
    if zero_point.size and zero_point.min() == zero_point.max():
        zero_point = zero_point.flat[:1].reshape((1,) * scale.ndim)
    on_device = jax.device_put((scale, zero_point.astype(np.int32), *rest))
    return from_grid(Grid.from_leaves(on_device, dtype, blocks_from_end(block_size or {}, scale.ndim), multiplier_bits))

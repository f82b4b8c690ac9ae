"""Converting jaxq's grids to AIMET's entries, which must say which axis has the channels and which the blocks."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxq.core import checks
from jaxq.core.granularity import Shape, block_sizes
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, grid_of, refuse_transforms
from jaxq.io import layouts
from jaxq.io.aimet.encoding import Encoding
from jaxq.io.fields import brief


def as_encoding(name: str, value: Any, version: str) -> Encoding:
    """Convert a value that was passed to `save` to an entry that suits `version`."""
    if isinstance(value, Encoding):
        return value
    if not isinstance(value, QTensor | QParams):
        if not isinstance(value, type | np.dtype) or np.dtype(value) not in (np.float16, np.float32):
            raise TypeError(f"it is {brief.repr(value)}. Pass a QTensor, QParams, an Encoding or jnp.float16.")
        return Encoding(name=name, dtype=np.dtype(value), is_param=False)
    refuse_transforms(value, "AIMET's format")
    if not value.dtype.is_integer:
        raise ValueError(f"jaxq writes AIMET's grids for integers, got {value.dtype}. Use jaxq.qint8 or its kin.")
    if value.dtype.narrow:
        raise ValueError(f"AIMET has no narrow types such as {value.dtype}. Use the full range.")
    if not all(map(np.size, value._leaves)) or (isinstance(value, QTensor) and not value.size):
        raise ValueError("it is empty. Leave it out.")
    checks.as_scale(layouts.on_host(value._leaves[0]), "scale", wait=True)
    shape = value.shape if isinstance(value, QTensor) else _smallest_shape(value)
    grid = (grid_of(value) if isinstance(value, QTensor) else fit(value, shape)).widened()
    scale, zero_point, *multipliers = map(layouts.on_host, grid.leaves)
    scale, zero_point = np.broadcast_arrays(scale, zero_point.astype(np.int64))
    axes, sizes = layouts.varying_axes(*grid.leaves), block_sizes(grid.blocks, len(shape))
    # Only a vector of scales shows the number of channels. A scalar could be shared by any number of them.
    named = value._static.granularity.axes if isinstance(value, QParams) and np.ndim(value._leaves[0]) == 1 else ()
    is_param = isinstance(value, QTensor) or bool(axes or named)
    common: dict[str, Any] = {"name": name, "dtype": value.dtype, "is_param": is_param}
    blocked = [axis for axis in axes if sizes[axis] > 1]
    one_block = _one_block(shape, axes, sizes) if is_param and version != "0.6.1" else None
    if not (multipliers or blocked or one_block) and len(axes) < 2:
        from_end = isinstance(value, QParams) and min(value._static.granularity.axes, default=0) < 0
        axis = axes[0] - from_end * len(shape) if axes else named[0] if len(named) == 1 else None
        common |= {"_axis": axis, "_one_channel": axis is not None and not axes}
        return Encoding(**common, _scale=scale.squeeze(), _zero_point=zero_point.squeeze())
    if len(blocked) > 1 or not (blocked or multipliers or one_block or len(shape) == 2):
        raise ValueError(f"it is {grid.describe()}. AIMET has one channel axis, and blocks on one other.")
    # This version lists blocks flat. A reader lays them out again from the shape and the channel axis.
    flat = version == "1.0.0"
    if flat and not (blocked or multipliers or one_block):
        raise ValueError(
            "it has a scale for each value, and a flat list does not show their layout. Use version 2.0.0."
        )
    if one_block:
        axis, inputs = one_block
    elif flat or multipliers:
        try:
            axis, inputs = layouts.weight_axes((multipliers or [scale])[0], scale if multipliers else None, sizes)
        except ValueError as error:
            if not blocked or (multipliers and scale.shape[blocked[0]] > 1):
                raise
            if flat:
                raise ValueError(f"{error} Version 2.0.0 holds any layout.") from None
            axis = inputs = blocked[0]
            counts = tuple(1 if i == inputs else n for i, n in enumerate(grid.counts))
            scale, zero_point = np.broadcast_to(scale, counts), np.broadcast_to(zero_point, counts)
            multipliers = [np.broadcast_to(multipliers[0], grid.counts)]
    else:
        inputs = (blocked or [1])[0]
        axis = 1 - inputs if len(shape) == 2 else inputs
    if isinstance(value, QParams) and len(shape) > 1 and axes == (inputs,):
        raise ValueError("these QParams do not show how many channels share their blocks. Pass the QTensor.")
    if flat and shape[inputs] % sizes[inputs] and inputs in axes:
        raise ValueError(f"its last block is short. Use a block size that divides {shape[inputs]}, or version 2.0.0.")

    def per_channel(leaf: np.ndarray) -> np.ndarray:
        return leaf if axis == inputs else np.repeat(leaf, shape[axis] // leaf.shape[axis], axis)

    return Encoding(
        **common,
        _scale=per_channel(scale),
        _zero_point=per_channel(zero_point),
        _axis=inputs,
        _block_size=sizes[inputs] if inputs in axes else shape[inputs],
        _multiplier=per_channel(multipliers[0]) if multipliers else None,
        _multiplier_bits=int(grid.multiplier_type),
    )


def _one_block(shape: Shape, axes: Shape, sizes: Shape) -> tuple[int, int] | None:
    """The output- and input-channel axes, if each channel is exactly one block."""
    last = len(shape) - 1
    for axis, inputs in ((0, 1), (last, last - 1), (1, 0)) if last > 0 else ():
        if sizes[inputs] == shape[inputs] > 1 == sizes[axis] and axes == ((axis,) if shape[axis] > 1 else ()):
            return axis, inputs
    return None


def _smallest_shape(qparams: QParams) -> Shape:
    """The smallest shape that the grid fits. QParams do not record their tensor's shape."""
    (axes, blocks), shapes = qparams._static.granularity, list(map(np.shape, qparams._leaves))
    counts = np.broadcast_shapes(*shapes) if qparams._static.laid_out else max(shapes, key=math.prod)
    named = [*axes, *dict(blocks)]
    ndim = max([len(counts), *(axis + 1 if axis >= 0 else -axis for axis in named)])
    if len(named) == 1 and len(counts) < 2:
        counts = tuple(math.prod(counts) if i == named[0] % ndim else 1 for i in range(ndim))
    elif len(counts) < max(ndim, len(named)):
        raise ValueError("these QParams do not show the tensor's rank, which places their blocks. Pass the QTensor.")
    sizes = {axis % ndim: size for axis, size in blocks}
    return tuple(count * sizes.get(i, 1) for i, count in enumerate(counts))


def has_one_scale(encoding: Encoding) -> bool:
    return not encoding.is_float and encoding._block_size is None and encoding._scale.size == 1


def single_outputs(weights: dict[str, QTensor], entries: dict[str, Encoding]) -> dict[str, int | None]:
    """The channel axis of each weight that has a single output channel.

    Such a weight has one scale, which could be per tensor or per channel. It counts as per channel unless the other
    weights of the model are all per tensor.
    """
    kernels = {name: q.shape for name, q in weights.items() if q.ndim > 1}
    axes = {name: _single_output_axis(shape) for name, shape in kernels.items() if has_one_scale(entries[name])}
    all_per_tensor = None in axes.values() and len(axes) == len(kernels)
    return {name: axis for name, axis in axes.items() if axis is not None and not all_per_tensor}


def _single_output_axis(shape: Shape) -> int | None:
    """The axis of a weight's single output channel in [N, K], [K, N], OIHW or HWIO, or None if it has several.

    Two neighbouring axes of length 1 are taken for a 1x1 kernel rather than for channels.
    """
    if len(shape) > 1:
        for axis, inputs in (len(shape) - 1, -2), (0, 1):
            if shape[axis] == 1 and (shape[inputs] > 1 or math.prod(shape) == 1):
                return axis
    return None


def with_channel_axis(encoding: Encoding, value: Any, axis: int | None) -> Encoding:
    """Mark the entry as per channel along `axis`, or as per tensor for None, unless it already shows its layout."""
    axis = None if axis is None else checks.as_int(axis, "its entry in channel_axes")
    if has_one_scale(encoding):
        if axis is not None and isinstance(value, QTensor):
            (axis,) = checks.as_axes(axis, value.ndim)
            if value.shape[axis] != 1:
                raise ValueError(
                    f"it has one scale, but {value.shape[axis]} channels on axis {axis}. "
                    f"Quantize it with axis={axis}, or leave it out of channel_axes."
                )
        return dataclasses.replace(encoding, _axis=axis, _one_channel=axis is not None)
    if encoding._axis is None and encoding._block_size is None:
        return dataclasses.replace(encoding, _axis=axis)
    return encoding

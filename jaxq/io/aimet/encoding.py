"""One tensor's entry in an AIMET file, whatever the file's version."""

import dataclasses
from typing import Any

import numpy as np

from jaxq.core import checks
from jaxq.core.granularity import Shape, block_count
from jaxq.core.qparams import QParams, summarize
from jaxq.core.qtype import QType
from jaxq.core.two_level import IntegerMultipliers
from jaxq.core.warn import warn
from jaxq.io import layouts
from jaxq.io.fields import brief, naming


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Encoding:
    """A tensor's grid, as `load` found it in a file.

    Files hold no shapes, so `qparams` takes one.

    Args:
        name: The tensor's name.
        dtype: The codes' QType or, for a tensor that stays in float, `np.float16` or `np.float32`.
        is_param: True if the file lists the tensor with the parameters, and False if with the activations. It is None
            in version 2, which does not say.
    """

    name: str
    dtype: QType | np.dtype
    is_param: bool | None = None
    # `_scale` and `_zero_point` have the same shape: one value per tensor, or a vector per channel. With blocks they
    # have the tensor's rank if `_axis` is known, and are otherwise flat lists, ordered channel by channel.
    _scale: np.ndarray = dataclasses.field(default_factory=lambda: np.ones((), np.float32))
    _zero_point: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((), np.int64))
    _axis: int | None = None  # The axis of the blocks if there are any, and otherwise that of the channels.
    _block_size: int | None = None
    _multiplier: np.ndarray | None = None  # LPBQ has a multiplier per block, while `_scale` is per channel.
    _multiplier_bits: int = 0
    # The values alone do not show these two, but AIMET checks them against its quantizers.
    _one_channel: bool = False  # Whether a single scale is per channel rather than per tensor.
    _symmetric: bool | None = None  # If None, the grid is symmetric when its codes are signed and its zero point is 0.
    # These record where the entry came from.
    _version: str = dataclasses.field(default="", compare=False)  # The version whose form the entry had.
    # Whether it was nested under its module, as aimet-torch writes it.
    _nested: bool = dataclasses.field(default=False, compare=False)
    # Whether its flat list of blocks could be in either order.
    _order_unknown: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, QType):
            return
        if not self._scale.size or self._scale.shape != self._zero_point.shape:
            raise ValueError(
                f"it needs as many offsets or zero points as scales, and at least one, got the shapes "
                f"{self._zero_point.shape} and {self._scale.shape}."
            )
        if np.abs(self._zero_point).max() >= 2**24:
            raise ValueError("its 32-bit zero point is too far from 0 to be exact in float32. Make it symmetric.")
        if self._block_size is not None and self._block_size < 1:
            raise ValueError(f"block_size must be at least 1, got {self._block_size}.")
        if self._multiplier is not None:
            two_level = IntegerMultipliers(self._multiplier_bits)
            two_level.check(self.dtype, self._multiplier, self._zero_point)
            object.__setattr__(self, "_multiplier", self._multiplier.astype(two_level.storage))

    @property
    def is_float(self) -> bool:
        """Whether the tensor stays in float, and so has no `qparams`."""
        return not isinstance(self.dtype, QType)

    def qparams(self, shape: Shape, axis: int | None = None, *, order: str | None = None) -> QParams:
        """Return the grid for a tensor of `shape`.

        Args:
            shape: The tensor's shape.
            axis: The output-channel axis, which files before version 2 do not record. With later files it moves the
                grid to your layout, such as from PyTorch's OIHW to Flax's HWIO. Blocks run along the input channels, on
                the axis next to it. A per-tensor encoding ignores it.
            order: The order of version 1.0.0's flat list of blocks, which the file does not record. "channel", the
                default, has each channel's blocks together. "block" has each block's channels together: AIMET writes
                that for a transposed convolution, and aimet-torch's `sim.onnx.export` for a Linear that became a
                MatMul. Other encodings ignore it.

        Returns:
            The grid as QParams.

        Raises:
            ValueError: If the tensor stays in float, if the scales do not fit `shape`, or if `axis` is needed but not
                given.
        """
        with naming(f"Encoding {self.name!r}"):
            if not isinstance(self.dtype, QType):
                raise ValueError(f"the tensor stays in {self.dtype}, so it has no QParams. Check is_float first.")
            if order not in (None, "channel", "block"):
                raise ValueError(f"order must be 'channel', 'block' or None, got {brief.repr(order)}.")
            shape = layouts.as_shape(shape)
            if self._block_size is None and self._scale.size == 1:
                return layouts.to_qparams(self.dtype, self._scale.reshape(()), self._zero_point.reshape(()))
            if axis is not None:
                (axis,) = checks.as_axes(checks.as_int(axis, "axis"), len(shape))
            elif self._axis is None and len(shape) != 1:
                raise ValueError(
                    "the file does not say which axis has the output channels. "
                    "Pass axis=0 for [N, K] or OIHW weights, or axis=-1 for [K, N] or HWIO."
                )
            if self._block_size is None:
                axis = (self._axis or 0) if axis is None else axis
                return layouts.to_qparams(self.dtype, *layouts.per_channel(self._scale, self._zero_point, axis, shape))
            leaves, block_axis = self._per_block(shape, axis, self._block_size, order)
            blocks = {block_axis: self._block_size}
            return layouts.to_qparams(self.dtype, *leaves, block_size=blocks, multiplier_bits=self._multiplier_bits)

    def _per_block(self, shape: Shape, axis: int | None, size: int, order: str | None) -> tuple[list[np.ndarray], int]:
        """The leaves of a blocked encoding, laid out for data of `shape`, and the axis that the blocks run along."""
        found, own_axis = self._leaves[-1].shape, self._axis
        if own_axis is not None:
            others = [i for i in layouts.varying_axes(*self._leaves) if i != own_axis]
            if axis is None or (len(found) == len(shape) and axis in others):
                counts = [block_count(n, size) if i == own_axis else n for i, n in enumerate(shape)]
                spatial = [i for i in range(len(shape)) if i != own_axis and (others or len(shape) != 2)]
                if len(found) != len(shape) or any(
                    n != count and (n != 1 or i not in spatial) for i, (n, count) in enumerate(zip(found, counts))
                ):
                    raise ValueError(
                        f"its scales of shape {found}, for blocks of {size} on axis {own_axis}, do not fit shape "
                        f"{shape}. If your layout is not the file's, pass the axis of the output channels."
                    )
                return self._leaves, own_axis
        axis = axis or 0
        if axis == 1 and len(shape) > 2 and (own_axis is None or (own_axis, len(found)) == (0, len(shape))):  # IOHW
            if own_axis is None and order is None and shape[0] > size:
                raise ValueError(
                    f"blocks need the output channels first or last, got axis 1 of {len(shape)}. "
                    "For a transposed convolution's IOHW kernel, pass order='block'."
                )
            inputs = 0
        else:
            inputs = layouts.input_axis(axis, len(shape))
        counts = [shape[axis], block_count(shape[inputs], size)]
        rows = self._by_channel()
        if rows[-1].size != counts[0] * counts[1] or (rows[-1].ndim == 2 and len(rows[-1]) != counts[0]):
            raise ValueError(
                f"its scales of shape {found} do not fit the {counts[0]} channels of {counts[1]} blocks that "
                f"shape {shape} has on axes {axis} and {inputs}. Check the shape and the axis."
            )
        if self._order_unknown and order is None and len(shape) == 2 and min(counts) > 1:
            warn(
                f"Encoding {self.name!r} is from aimet-torch, whose version 1.0.0 does not say in which order it "
                "lists blocks. Pass order='block' if sim.onnx.export wrote it and the layer became a MatMul, and "
                "order='channel' otherwise. Or export version 2.0.0, which holds the layout."
            )
        if own_axis is None and order == "block":
            rows = [leaf.reshape(-1, counts[0]).T for leaf in rows]
        return [layouts.along(leaf.reshape(counts[0], -1), (axis, inputs), len(shape)) for leaf in rows], inputs

    @property
    def _leaves(self) -> list[np.ndarray]:
        """The scale, the zero point and any multiplier. If there are blocks, the last has one entry per block."""
        return [self._scale, self._zero_point] + ([] if self._multiplier is None else [self._multiplier])

    def _by_channel(self) -> list[np.ndarray]:
        """The leaves of a blocked encoding, ordered by channel, with one row per channel if their number is known."""
        if self._axis is None:
            return self._leaves if self._multiplier is None else [x.reshape(self._scale.size, -1) for x in self._leaves]
        if len([i for i in layouts.varying_axes(*self._leaves) if i != self._axis]) > 1:
            raise ValueError(
                f"its scales of shape {self._leaves[-1].shape} vary along more than channels and blocks, which "
                "only version 2 can hold, in the layout that it was written for."
            )
        rows = [np.moveaxis(leaf, self._axis, -1) for leaf in self._leaves]
        return [leaf.reshape(-1, leaf.shape[-1]) for leaf in rows]

    def __eq__(self, other: Any) -> bool:
        names = [field.name for field in dataclasses.fields(self) if field.compare]
        return type(other) is Encoding and all(np.array_equal(getattr(self, n), getattr(other, n)) for n in names)

    def __repr__(self) -> str:
        if self.is_float:
            return f"Encoding({self.name!r}, {self.dtype})"
        kind = "per tensor" if self._scale.size == 1 else f"{self._scale.size} channels"
        kind = "1 channel" if self._one_channel else kind
        kind = kind if self._block_size is None else f"blocks of {self._block_size}"
        kind += "" if self._axis is None else f" on axis {self._axis}"
        kind += f", {self._multiplier_bits}-bit multipliers" if self._multiplier_bits else ""
        values = f"scale={summarize(self._scale)}, zero_point={summarize(self._zero_point)}"
        return f"Encoding({self.name!r}, {self.dtype}, {kind}, {values})"

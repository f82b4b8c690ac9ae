"""Qualcomm QNN's encodings. In QNN `real = (code + offset) * scale`, so an offset is minus the zero point."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from jaxq.core.granularity import Shape, block_count
from jaxq.core.qparams import QParams
from jaxq.core.qtype import QType, QTypeLike, as_integer_type, integer_type
from jaxq.core.warn import warn
from jaxq.io import layouts
from jaxq.io.fields import as_integers, as_scales, brief, naming

_PREFIX = "QNN_QUANTIZATION_ENCODING_"
_STORAGE_PREFIX = "QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_"
_STORAGE_ENUM = {"0": "8", "1": "16"}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The base class of QNN's encodings.

    Encodings hold Python numbers and tuples, so they compare and hash by value.
    """

    _name: ClassVar[str]

    def qparams(self, shape: Shape, dtype: QTypeLike, *, per_tap: bool | None = None) -> QParams:
        """Return the grid for a tensor of `shape`, to quantize floats with.

        Args:
            shape: The tensor's shape.
            dtype: The tensor's type, such as `jnp.uint8`. It is needed because no encoding says whether codes are
                signed.
            per_tap: How to read the blockwise expansion of a kernel larger than 1x1. True reads each channel's
                multipliers in ExecuTorch's (block, height, width) order. With False the taps share them, as
                `to_encoding` writes them. None acts as False, with a warning if both readings fit.

        Returns:
            The grid as QParams.

        Raises:
            ValueError: If the encoding does not fit `shape` or `dtype`, or is `Undefined`.

        Examples:
            >>> jaxq.qnn.BwScaleOffset(4, 0.5, -3).qparams((2, 2), jnp.uint8)
            QParams(scale=0.5, zero_point=3, dtype=quint4)
        """
        with naming(type(self).__name__):
            if per_tap not in (None, False, True):
                raise TypeError(f"per_tap must be True, False or None, got {brief.repr(per_tap)}.")
            shape, dtype = layouts.as_shape(shape), self._code_type(as_integer_type(dtype))
            if isinstance(self, BlockwiseExpansion):
                return self._expansion(shape, dtype, per_tap)
            return self._qparams(shape, dtype)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Convert the encoding to a dict that is ready for JSON, and that `from_dict` reads.

        Returns:
            A dict that maps QNN's name for the encoding to its fields.

        Examples:
            >>> jaxq.qnn.ScaleOffset(0.5, -3).to_dict()
            {'QNN_QUANTIZATION_ENCODING_SCALE_OFFSET': {'scale': 0.5, 'offset': -3}}
        """
        return {_PREFIX + self._name: _as_plain(self)}

    def _code_type(self, container: QType) -> QType:
        return container

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        raise ValueError("the tensor is not quantized, so it has no QParams. Keep it in float.")

    def _set(self, name: str, checked: np.ndarray, count: int | None = None) -> None:
        """Store a field as one Python number or, given a count, as a tuple of that many."""
        if checked.shape != (() if count is None else (count,)):
            wanted = "one number" if count is None else f"a list of {count}, as the encoding's counts say"
            raise ValueError(f"{name} must be {wanted}, got shape {checked.shape}.")
        object.__setattr__(self, name, checked.item() if count is None else tuple(checked.tolist()))

    def _set_integer(self, name: str, low: int = -(2**31), high: int = 2**31 - 1) -> None:
        self._set(name, as_integers(getattr(self, name), name, low, high))

    def _set_pairs(self, name: str) -> None:
        """Store a tuple of ScaleOffsets, which may be given as dicts or as (scale, offset) pairs."""
        given = getattr(self, name)
        try:
            pairs = tuple(
                pair if type(pair) is ScaleOffset else ScaleOffset(**pair) if type(pair) is dict else ScaleOffset(*pair)
                for pair in given
            )
        except TypeError:
            raise ValueError(f"{name} must be a list of ScaleOffset(scale, offset), got {brief.repr(given)}.") from None
        object.__setattr__(self, name, pairs)


@dataclasses.dataclass(frozen=True)
class Undefined(Encoding):
    """A tensor that is not quantized."""

    _name = "UNDEFINED"


@dataclasses.dataclass(frozen=True)
class ScaleOffset(Encoding):
    """One scale and offset for a tensor of 8, 16 or 32 bits.

    Args:
        scale: The step between neighbouring codes.
        offset: Minus the zero point.
    """

    _name = "SCALE_OFFSET"
    scale: float
    offset: int

    def __post_init__(self) -> None:
        self._set("scale", as_scales(self.scale, "scale"))
        self._set_integer("offset")

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        return layouts.to_qparams(dtype, np.array(self.scale, np.float32), _zero_points(self.offset, dtype))


@dataclasses.dataclass(frozen=True)
class AxisScaleOffset(Encoding):
    """A `ScaleOffset` for each index along `axis`.

    Args:
        axis: The axis of the channels.
        num_scale_offsets: The number of channels, which must be the length of `scale_offset`.
        scale_offset: A `ScaleOffset` for each channel. Dicts and `(scale, offset)` pairs are accepted too.
    """

    _name = "AXIS_SCALE_OFFSET"
    axis: int
    num_scale_offsets: int
    scale_offset: tuple[ScaleOffset, ...]

    def __post_init__(self) -> None:
        self._set_integer("axis")
        self._set_integer("num_scale_offsets", low=0)
        self._set_pairs("scale_offset")
        if len(self.scale_offset) != self.num_scale_offsets:
            raise ValueError(
                f"num_scale_offsets is {self.num_scale_offsets}, but scale_offset has {len(self.scale_offset)}."
            )

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        return layouts.to_qparams(dtype, *_channels(self.axis, self.scale_offset, shape, dtype))


@dataclasses.dataclass(frozen=True)
class _BitWidth(Encoding):
    bitwidth: int

    def _code_type(self, container: QType) -> QType:
        if self.bitwidth > container.bits:
            raise ValueError(f"bitwidth {self.bitwidth} does not fit a tensor of {container}. Use a wider type.")
        return container if self.bitwidth == container.bits else integer_type(self.bitwidth, container.signed)


@dataclasses.dataclass(frozen=True)
class BwScaleOffset(_BitWidth):
    """One scale and offset, for codes in the low `bitwidth` bits of each element.

    Args:
        bitwidth: The number of bits in a code, from 1 to 32.
        scale: The step between neighbouring codes.
        offset: Minus the zero point.
    """

    _name = "BW_SCALE_OFFSET"
    scale: float
    offset: int

    def __post_init__(self) -> None:
        self._set_integer("bitwidth", 1, 32)
        self._set("scale", as_scales(self.scale, "scale"))
        self._set_integer("offset")

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        return ScaleOffset(self.scale, self.offset)._qparams(shape, dtype)


@dataclasses.dataclass(frozen=True)
class BwAxisScaleOffset(_BitWidth):
    """A scale and an offset for each index along `axis`, for codes in the low `bitwidth` bits of each element.

    Args:
        bitwidth: The number of bits in a code, from 1 to 32.
        axis: The axis of the channels.
        num_elements: The number of channels.
        scales: A scale for each channel.
        offsets: An offset for each channel. None, which is QNN's null pointer, is stored as zeros.
    """

    _name = "BW_AXIS_SCALE_OFFSET"
    axis: int
    num_elements: int
    scales: tuple[float, ...]
    offsets: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self._set_integer("bitwidth", 1, 32)
        self._set_integer("axis")
        self._set_integer("num_elements", low=0)
        self._set("scales", as_scales(self.scales, "scales"), self.num_elements)
        offsets = [0] * self.num_elements if self.offsets is None else self.offsets
        self._set("offsets", as_integers(offsets, "offsets"), self.num_elements)

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        scale, zero_point = np.array(self.scales, np.float32), _zero_points(self.offsets, dtype)
        return layouts.to_qparams(dtype, *layouts.per_channel(scale, zero_point, self.axis, shape))


@dataclasses.dataclass(frozen=True)
class Block(Encoding):
    """A `ScaleOffset` for each block of a tensor.

    The codes have the width of the tensor's type.

    Args:
        block_size: The size of a block along every axis. The last block on an axis may be short.
        scale_offset: A `ScaleOffset` for each block, in row-major order.
    """

    _name = "BLOCK"
    block_size: tuple[int, ...]
    scale_offset: tuple[ScaleOffset, ...]

    def __post_init__(self) -> None:
        sizes = as_integers(self.block_size, "block_size", low=1)
        if sizes.ndim != 1:
            raise ValueError(f"block_size must list a size for every axis, got {brief.repr(self.block_size)}.")
        self._set("block_size", sizes, sizes.size)
        self._set_pairs("scale_offset")

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        counts = tuple(map(block_count, shape, self.block_size))
        if len(shape) != len(self.block_size) or math.prod(counts) != len(self.scale_offset):
            raise ValueError(
                f"{len(self.scale_offset)} scales for blocks of {self.block_size} do not fit shape {shape}. "
                "It needs a size for every axis, and a scale for every block."
            )
        blocks = {axis: size for axis, size in enumerate(self.block_size) if counts[axis] > 1}
        leaves = (leaf.reshape(counts) for leaf in _vectors(self.scale_offset, dtype))
        return layouts.to_qparams(dtype, *leaves, block_size=blocks)


@dataclasses.dataclass(frozen=True)
class BlockwiseExpansion(Encoding):
    """A float scale per output channel, times an integer multiplier for each block of input channels.

    The width of the codes and `block_scale_bitwidth` add up to 8 or 16 bits.

    Args:
        axis: The axis of the output channels.
        scale_offsets: A `ScaleOffset` for each output channel. The offsets must be 0.
        num_blocks_per_axis: The number of multipliers for each output channel.
        block_scale_bitwidth: The bit width of the multipliers, from 1 to 14.
        block_scale_storage_type: 8 or 16, which says whether `blocks_scale8` or `blocks_scale16` holds the multipliers.
            QNN's enum for it, 0 or 1, is accepted too.
        blocks_scale8: The multipliers, channel by channel, if they are stored in 8 bits.
        blocks_scale16: The multipliers, channel by channel, if they are stored in 16 bits.
    """

    _name = "BLOCKWISE_EXPANSION"
    axis: int
    scale_offsets: tuple[ScaleOffset, ...]
    num_blocks_per_axis: int
    block_scale_bitwidth: int
    block_scale_storage_type: int
    blocks_scale8: tuple[int, ...] | None = None
    blocks_scale16: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self._set_integer("axis")
        self._set_pairs("scale_offsets")
        self._set_integer("num_blocks_per_axis", low=1)
        self._set_integer("block_scale_bitwidth", 1, 14)
        storage = str(self.block_scale_storage_type).removeprefix(_STORAGE_PREFIX)
        storage = _STORAGE_ENUM.get(storage, storage)
        given = [str(bits) for bits in (8, 16) if getattr(self, f"blocks_scale{bits}") is not None]
        if given != [storage]:
            raise ValueError(
                "block_scale_storage_type must be 8 or 0, with only blocks_scale8, or 16 or 1, with only "
                "blocks_scale16. "
                f"Got {brief.repr(self.block_scale_storage_type)} with {[f'blocks_scale{bits}' for bits in given]}."
            )
        object.__setattr__(self, "block_scale_storage_type", int(storage))
        name, high = f"blocks_scale{storage}", min(2**self.block_scale_bitwidth, 2 ** int(storage) - 1)
        count = len(self.scale_offsets) * self.num_blocks_per_axis
        self._set(name, as_integers(getattr(self, name), name, 1, high), count)
        if offset := next((pair.offset for pair in self.scale_offsets if pair.offset), 0):
            raise ValueError(f"the offsets of a blockwise expansion must be 0, got {offset}.")

    def _code_type(self, container: QType) -> QType:
        bits = (8 if container.bits <= 8 and self.block_scale_bitwidth < 8 else 16) - self.block_scale_bitwidth
        if not container.signed or not 2 <= bits <= container.bits:
            raise ValueError(
                f"block_scale_bitwidth {self.block_scale_bitwidth} needs signed codes of {bits} bits, which a "
                f"tensor of {container} does not hold. 4-bit weights are int8, with a bit width of 4 or 12."
            )
        return container if bits == container.bits else integer_type(bits)

    def _expansion(self, shape: Shape, dtype: QType, per_tap: bool | None) -> QParams:
        scale, zero_point = _channels(self.axis, self.scale_offsets, shape, dtype)
        axis = self.axis % len(shape)
        inputs, count = layouts.input_axis(axis, len(shape)), self.num_blocks_per_axis
        spatial = {i: n for i, n in enumerate(shape) if i not in (axis, inputs)}
        taps = math.prod(spatial.values())
        fits_taps = taps > 1 and count % taps == 0 and shape[inputs] % (count // taps) == 0
        if per_tap and taps > 1:
            if not fits_taps:
                raise ValueError(
                    f"num_blocks_per_axis is {count}, which is not {taps} taps times a number of blocks that divides "
                    f"the {shape[inputs]} input channels of shape {shape}. Check the shape, or pass per_tap=False."
                )
            count //= taps
        else:
            spatial = {}
        if shape[inputs] % count or not shape[inputs]:
            fix = "For ExecuTorch's order pass per_tap=True" if fits_taps else "Check the shape and the axis"
            raise ValueError(
                f"num_blocks_per_axis is {count}, which does not divide the {shape[inputs]} input channels on "
                f"axis {inputs} of shape {shape}. {fix}."
            )
        if fits_taps and per_tap is None:
            warn(
                f"BlockwiseExpansion: {count} multipliers per channel are read as {count} blocks that the {taps} taps "
                f"of shape {shape} share, but ExecuTorch writes one per block and tap. Pass per_tap=True if they "
                "are ExecuTorch's, and per_tap=False if they are from to_encoding."
            )
        flat = np.array(self.blocks_scale8 or self.blocks_scale16 or (), f"uint{self.block_scale_storage_type}")
        rows = flat.reshape(shape[axis], count, *spatial.values())
        multiplier = layouts.along(rows, (axis, inputs, *spatial), len(shape))
        blocks, bits = {inputs: shape[inputs] // count}, self.block_scale_bitwidth
        return layouts.to_qparams(dtype, scale, zero_point, multiplier, block_size=blocks, multiplier_bits=bits)


KINDS = (Undefined, ScaleOffset, AxisScaleOffset, BwScaleOffset, BwAxisScaleOffset, Block, BlockwiseExpansion)


def _as_plain(value: Any) -> Any:
    if isinstance(value, Encoding):
        return {name: _as_plain(part) for name, part in vars(value).items() if part is not None}
    return list(map(_as_plain, value)) if isinstance(value, tuple) else value


def _zero_points(offsets: Any, dtype: QType) -> np.ndarray:
    with naming(f"for {dtype}, where an offset is minus the zero point"):
        return np.asarray(-as_integers(offsets, "offset", -dtype.qmax, -dtype.qmin))


def _vectors(pairs: tuple[ScaleOffset, ...], dtype: QType) -> tuple[np.ndarray, np.ndarray]:
    return np.array([pair.scale for pair in pairs], np.float32), _zero_points([pair.offset for pair in pairs], dtype)


def _channels(axis: int, pairs: tuple[ScaleOffset, ...], shape: Shape, dtype: QType) -> tuple[np.ndarray, np.ndarray]:
    return layouts.per_channel(*_vectors(pairs, dtype), axis, shape)


def from_dict(data: Mapping[str, Any]) -> Encoding:
    """Build an encoding from a dict that `Encoding.to_dict` returned.

    Args:
        data: Maps one encoding's name to its fields. The name may leave out `QNN_QUANTIZATION_ENCODING_`.

    Returns:
        An instance of the named `Encoding` subclass.

    Raises:
        ValueError: If the name is unknown, or the fields are not valid for that encoding.

    Examples:
        >>> jaxq.qnn.from_dict({"SCALE_OFFSET": {"scale": 0.5, "offset": -3}})
        ScaleOffset(scale=0.5, offset=-3)
    """
    if not isinstance(data, Mapping) or len(data) != 1:
        raise ValueError(f"data must map one encoding's name to its fields, as to_dict does, got {brief.repr(data)}.")
    ((name, fields),) = data.items()
    kind = next((kind for kind in KINDS if name in (kind._name, _PREFIX + kind._name)), None)
    if kind is None:
        known = ", ".join(_PREFIX + kind._name for kind in KINDS)
        raise ValueError(f"{brief.repr(name)} is not an encoding that jaxq knows. Use one of {known}.")
    with naming(name):
        try:
            return kind(**fields)
        except TypeError:
            names = [field.name for field in dataclasses.fields(kind)]
            found = list(fields) if isinstance(fields, Mapping) else fields
            raise ValueError(f"the fields are {names}, got {brief.repr(found)}.") from None

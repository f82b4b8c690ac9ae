"""Qualcomm QNN's six encodings. QNN means `real = (code + offset) * scale`: an offset is minus the zero point."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.element import element_of
from jaxq.core.granularity import Shape, block_sizes
from jaxq.core.grid import Grid
from jaxq.core.packing import bit_field
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.qtype import QType, QTypeLike, as_qtype
from jaxq.core.scales import TwoLevelScales
from jaxq.formats import layouts
from jaxq.formats.fields import as_integers, as_scales, brief, naming

_PREFIX = "QNN_QUANTIZATION_ENCODING_"
_STORAGE_PREFIX = "QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_"


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What the six encodings share. They hold Python numbers and tuples, so they compare and hash by value."""

    _name: ClassVar[str]

    def qparams(self, shape: Shape, dtype: QTypeLike) -> QParams:
        """The grid for a tensor of `shape`, to quantize floats with.

        `dtype` is the tensor's type, such as `jnp.uint8`: no encoding says whether codes are signed.

        >>> jaxq.qnn.BwScaleOffset(4, 0.5, -3).qparams((2, 2), jnp.uint8)
        QParams(scale=0.5, zero_point=3, dtype=quint4)
        """
        with naming(type(self).__name__):
            return self._qparams(layouts.as_shape(shape), self._code_type(as_qtype(dtype)))

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """The fields under QNN's name for the encoding, ready for JSON. `from_dict` reads it.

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
    """One scale and offset for a tensor of 8, 16 or 32 bits."""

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
    """A `ScaleOffset` for each index along `axis`."""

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
        return container if self.bitwidth == container.bits else QType(self.bitwidth, container.signed)


@dataclasses.dataclass(frozen=True)
class BwScaleOffset(_BitWidth):
    """One scale and offset, for codes in the low `bitwidth` bits of each element."""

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
    """A scale and an offset for each index along `axis`, for codes in the low `bitwidth` bits of each element."""

    _name = "BW_AXIS_SCALE_OFFSET"
    axis: int
    num_elements: int
    scales: tuple[float, ...]
    offsets: tuple[int, ...]

    def __post_init__(self) -> None:
        self._set_integer("bitwidth", 1, 32)
        self._set_integer("axis")
        self._set_integer("num_elements", low=0)
        self._set("scales", as_scales(self.scales, "scales"), self.num_elements)
        self._set("offsets", as_integers(self.offsets, "offsets"), self.num_elements)

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        scale, zero_point = np.array(self.scales, np.float32), _zero_points(self.offsets, dtype)
        return layouts.to_qparams(dtype, *layouts.per_channel(scale, zero_point, self.axis, shape))


@dataclasses.dataclass(frozen=True)
class BlockwiseExpansion(Encoding):
    """A float scale per output channel, along `axis`, times an integer for each block of input channels.

    `block_scale_storage_type` is 8 or 16, and says which of `blocks_scale8` and `blocks_scale16` holds those
    integers, channel by channel. The codes have the bits that make 8 or 16 with `block_scale_bitwidth`.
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
        given = [str(bits) for bits in (8, 16) if getattr(self, f"blocks_scale{bits}") is not None]
        if given != [storage]:
            raise ValueError(
                f"block_scale_storage_type must be 8, with only blocks_scale8, or 16, with only blocks_scale16. "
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
        return container if bits == container.bits else QType(bits)

    def _qparams(self, shape: Shape, dtype: QType) -> QParams:
        scale, zero_point = _channels(self.axis, self.scale_offsets, shape, dtype)
        axis = self.axis % len(shape)
        inputs, count = layouts.input_axis(axis, len(shape)), self.num_blocks_per_axis
        if shape[inputs] % count or not shape[inputs]:
            raise ValueError(
                f"num_blocks_per_axis is {count}, which does not divide the {shape[inputs]} input channels on "
                f"axis {inputs} of shape {shape}. Check the shape and the axis."
            )
        flat = np.array(self.blocks_scale8 or self.blocks_scale16 or (), f"uint{self.block_scale_storage_type}")
        multiplier = layouts.along(flat.reshape(shape[axis], count), (axis, inputs), len(shape))
        blocks, bits = {inputs: shape[inputs] // count}, self.block_scale_bitwidth
        return layouts.to_qparams(dtype, scale, zero_point, multiplier, block_size=blocks, multiplier_bits=bits)


_KINDS = (Undefined, ScaleOffset, AxisScaleOffset, BwScaleOffset, BwAxisScaleOffset, BlockwiseExpansion)


def _as_plain(value: Any) -> Any:
    if isinstance(value, Encoding):
        return {name: _as_plain(part) for name, part in vars(value).items() if part is not None}
    return list(map(_as_plain, value)) if isinstance(value, tuple) else value


def _zero_points(offsets: Any, dtype: QType) -> np.ndarray:
    with naming(f"for {dtype}, where an offset is minus the zero point"):
        return np.asarray(-as_integers(offsets, "offset", -dtype.qmax, -dtype.qmin))


def _channels(axis: int, pairs: tuple[ScaleOffset, ...], shape: Shape, dtype: QType) -> tuple[np.ndarray, np.ndarray]:
    scale = np.array([pair.scale for pair in pairs], np.float32)
    return layouts.per_channel(scale, _zero_points([pair.offset for pair in pairs], dtype), axis, shape)


def from_dict(data: Mapping[str, Any]) -> Encoding:
    """The encoding that `to_dict` describes. The name may leave out `QNN_QUANTIZATION_ENCODING_`.

    >>> jaxq.qnn.from_dict({"SCALE_OFFSET": {"scale": 0.5, "offset": -3}})
    ScaleOffset(scale=0.5, offset=-3)
    """
    if not isinstance(data, Mapping) or len(data) != 1:
        raise ValueError(f"data must map one encoding's name to its fields, as to_dict does, got {brief.repr(data)}.")
    ((name, fields),) = data.items()
    kind = next((kind for kind in _KINDS if name in (kind._name, _PREFIX + kind._name)), None)
    if kind is None:
        known = ", ".join(_PREFIX + kind._name for kind in _KINDS)
        raise ValueError(f"{brief.repr(name)} is not an encoding that jaxq knows. Use one of {known}.")
    with naming(name):
        try:
            return kind(**fields)
        except TypeError:
            names = [field.name for field in dataclasses.fields(kind)]
            found = list(fields) if isinstance(fields, Mapping) else fields
            raise ValueError(f"the fields are {names}, got {brief.repr(found)}.") from None


def from_encoding(int_repr: ArrayLike, encoding: Encoding) -> QTensor | Array:
    """The tensor that QNN means by these codes, one per element. `Undefined` gives the array back.

    The array's type says whether codes are signed. Bit-width encodings ignore its upper bits.

    >>> codes = np.array([0x0D, 0x05], np.int8)
    >>> jaxq.dequantize(jaxq.qnn.from_encoding(codes, jaxq.qnn.BwScaleOffset(4, 0.5, 0))).tolist()
    [-1.5, 2.5]
    """
    if not isinstance(encoding, _KINDS):
        raise TypeError(f"encoding must be one of jaxq.qnn's, got {type(encoding).__name__}. For a dict use from_dict.")
    codes = checks.as_array(int_repr, "int_repr", range_checked=True)
    if isinstance(encoding, Undefined):
        return codes
    if isinstance(int_repr, list | tuple):
        raise TypeError("int_repr must be an array, whose type gives the sign. Write np.array(codes, np.int8).")
    qparams = encoding.qparams(codes.shape, as_qtype(codes.dtype, "int_repr's type, which gives the sign,"))
    bits, spare = qparams.dtype.bits, jnp.iinfo(codes.dtype).bits - qparams.dtype.bits
    values = checks.readable(codes, wait=True) if isinstance(encoding, BlockwiseExpansion) else None
    if values is not None and values.size and not -(2 ** (bits - 1)) <= values.min() <= values.max() < 2**bits:
        raise ValueError(
            f"int_repr must hold {bits}-bit codes, one per element, got {values.min()} to {values.max()}. "
            "Pass the weights unpacked and before their expansion."
        )
    return QTensor(bit_field(codes, 0, bits, qparams.dtype.signed) if spare else codes, qparams)


def to_encoding(q: QTensor | ArrayLike) -> Encoding:
    """The simplest encoding under which `q.int_repr` means the values of `q`. A plain array gives `Undefined`.

    >>> jaxq.qnn.to_encoding(jaxq.quantize(jnp.ones(2), 0.5, 3, jaxq.quint8))
    ScaleOffset(scale=0.5, offset=-3)
    """
    if not isinstance(q, QTensor):
        checks.as_array(q, "q", range_checked=True)
        return Undefined()
    grid = grid_of(q)
    with naming(f"No QNN encoding fits {q.dtype}{list(q.shape)}, {grid.describe()}"):
        scale, offset = layouts.on_host(grid.scale), -layouts.on_host(grid.zero_point).astype(np.int64)
        if grid.multiplier is not None:
            return _expansion(grid, q.shape)
        axes, bits = layouts.varying_axes(scale, offset), q.dtype.bits
        if any(block_sizes(grid.blocks, q.ndim)[axis] > 1 for axis in axes):
            raise ValueError(
                "its blocks have float scales. Use quantize_blockwise_expansion, or one scale per channel."
            )
        if len(axes) > 1:
            raise ValueError("its scales vary along more than one axis. Requantize it per channel or per tensor.")
        whole = bits == 8 * element_of(q.dtype).storage.itemsize
        if not axes:
            pair = scale.item(), offset.item()
            return ScaleOffset(*pair) if whole else BwScaleOffset(bits, *pair)
        count = q.shape[axes[0]]
        scales, offsets = (tuple(layouts.across(leaf, axes, (count,)).tolist()) for leaf in (scale, offset))
        if whole:
            return AxisScaleOffset(axes[0], count, tuple(map(ScaleOffset, scales, offsets)))
        return BwAxisScaleOffset(bits, axes[0], count, scales, offsets)


def _expansion(grid: Grid, shape: Shape) -> BlockwiseExpansion:
    scale, zero_point, multiplier = map(layouts.on_host, grid.leaves)
    dtype, bits = grid.dtype, grid.multiplier_bits
    TwoLevelScales(bits).check(dtype, multiplier, zero_point)
    if dtype.bits + bits not in (8, 16):
        raise ValueError(
            f"QNN expands to exactly 8 or 16 bits, not {dtype.bits + bits}. "
            f"Use multiplier_bits={(8 if dtype.bits + bits < 8 else 16) - dtype.bits}, or jaxq.expand(q)."
        )
    axis, inputs = layouts.weight_axes(multiplier, scale, block_sizes(grid.blocks, len(shape)))
    size, count = block_sizes(grid.blocks, len(shape))[inputs], multiplier.shape[inputs]
    if count > 1 and shape[inputs] % size:
        raise ValueError(f"its last block is short. Use a block size that divides {shape[inputs]}, or jaxq.expand(q).")
    pairs = tuple(ScaleOffset(value, 0) for value in layouts.across(scale, (axis,), (shape[axis],)).tolist())
    flat = tuple(layouts.across(multiplier, (axis, inputs), (shape[axis], count)).ravel().tolist())
    storage = 8 * multiplier.itemsize
    return BlockwiseExpansion(axis, pairs, count, bits, storage, *((flat, None) if storage == 8 else (None, flat)))

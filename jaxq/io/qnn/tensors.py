"""Converting between QTensors and QNN's codes and encodings."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.element import element_of
from jaxq.core.granularity import Shape, block_count, block_sizes
from jaxq.core.grid import Grid
from jaxq.core.packing import bit_field
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.qtype import as_integer_type
from jaxq.core.two_level import IntegerMultipliers
from jaxq.io import layouts
from jaxq.io.fields import naming
from jaxq.io.qnn.encodings import (
    KINDS,
    AxisScaleOffset,
    Block,
    BlockwiseExpansion,
    BwAxisScaleOffset,
    BwScaleOffset,
    Encoding,
    ScaleOffset,
    Undefined,
)


def from_encoding(int_repr: ArrayLike, encoding: Encoding, *, per_tap: bool | None = None) -> QTensor | Array:
    """Build the QTensor that QNN's codes and their encoding describe.

    Args:
        int_repr: An array with one code per element. Its type says whether the codes are signed. Bit-width encodings
            ignore its upper bits.
        encoding: The tensor's encoding.
        per_tap: How to read a kernel's blockwise expansion, as in `Encoding.qparams`.

    Returns:
        The QTensor or, for `Undefined`, the array itself.

    Examples:
        >>> codes = np.array([0x0D, 0x05], np.int8)
        >>> jaxq.dequantize(jaxq.qnn.from_encoding(codes, jaxq.qnn.BwScaleOffset(4, 0.5, 0))).tolist()
        [-1.5, 2.5]
    """
    if not isinstance(encoding, KINDS):
        raise TypeError(f"encoding must be one of jaxq.qnn's, got {type(encoding).__name__}. For a dict use from_dict.")
    codes = checks.as_array(int_repr, "int_repr", range_checked=True)
    if isinstance(encoding, Undefined):
        return codes
    if isinstance(int_repr, list | tuple):
        raise TypeError("int_repr must be an array, whose type gives the sign. Write np.array(codes, np.int8).")
    container = as_integer_type(codes.dtype, "int_repr's type, which gives the sign,")
    qparams = encoding.qparams(codes.shape, container, per_tap=per_tap)
    bits, spare = qparams.dtype.bits, jnp.iinfo(codes.dtype).bits - qparams.dtype.bits
    values = checks.readable(codes, wait=True) if isinstance(encoding, BlockwiseExpansion) else None
    if values is not None and values.size and not -(2 ** (bits - 1)) <= values.min() <= values.max() < 2**bits:
        raise ValueError(
            f"int_repr must hold {bits}-bit codes, one per element, got {values.min()} to {values.max()}. "
            "Pass the weights unpacked and before their expansion."
        )
    return QTensor(bit_field(codes, 0, bits, qparams.dtype.signed) if spare else codes, qparams)


def to_encoding(q: QTensor | ArrayLike) -> Encoding:
    """Find the simplest QNN encoding under which `q.int_repr` has the values of `q`.

    Args:
        q: A QTensor of an integer type, or a plain array.

    Returns:
        The encoding, which is `Undefined` for a plain array.

    Raises:
        ValueError: If no QNN encoding can express the grid of `q`.

    Examples:
        >>> jaxq.qnn.to_encoding(jaxq.quantize(jnp.ones(2), 0.5, 3, jaxq.quint8))
        ScaleOffset(scale=0.5, offset=-3)
    """
    if not isinstance(q, QTensor):
        checks.as_array(q, "q", range_checked=True)
        return Undefined()
    grid = grid_of(q).widened()
    with naming(f"No QNN encoding fits {q.dtype}{list(q.shape)}, {grid.describe()}"):
        if not q.dtype.is_integer:
            raise ValueError("its encodings are for integers. Requantize it to jaxq.qint8 or its kin.")
        scale, offset = layouts.on_host(grid.scale), -layouts.on_host(grid.zero_point).astype(np.int64)
        if grid.multiplier is not None:
            return _expansion(grid, q.shape)
        axes, bits = layouts.varying_axes(scale, offset), q.dtype.bits
        sizes = block_sizes(grid.blocks, q.ndim)
        if len(axes) > 1 or any(sizes[axis] > 1 for axis in axes):
            block = tuple(sizes[i] if i in axes else max(n, 1) for i, n in enumerate(q.shape))
            counts = tuple(map(block_count, q.shape, block))
            scales, offsets = (tuple(np.broadcast_to(leaf, counts).ravel().tolist()) for leaf in (scale, offset))
            return Block(block, tuple(map(ScaleOffset, scales, offsets)))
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
    dtype, bits = grid.dtype, int(grid.multiplier_type)
    IntegerMultipliers(bits).check(dtype, multiplier, zero_point)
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

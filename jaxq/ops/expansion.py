"""Blockwise expansion: a block's scale is a small integer times its channel's float scale."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxq.calibrate.ranges import finite_range, range_grid
from jaxq.core import checks
from jaxq.core.arguments import as_qtensor
from jaxq.core.description import describe_grid
from jaxq.core.element import element_of
from jaxq.core.granularity import Granularity, as_granularity, blocks_from_end
from jaxq.core.grid import Grid
from jaxq.core.jit import compiled
from jaxq.core.qtensor import (
    QTensor,
    assemble,
    codes_of,
    grad_carrier_of,
    grid_of,
    transforms_of,
    with_transforms,
    without_transforms,
)
from jaxq.core.qtype import QType, QTypeLike, as_qtype, binary, iq4_nl, qint2, qint4, qint8
from jaxq.core.real import integer_parts
from jaxq.core.rounding import widen
from jaxq.core.ste import from_real
from jaxq.core.two_level import IntegerMultipliers


def quantize_blockwise_expansion(
    x: ArrayLike,
    *,
    axis: int,
    block_size: int | Mapping[int, int],
    dtype: QTypeLike = qint4,
    multiplier_bits: int = 4,
) -> QTensor:
    """Quantize to low-bit codes with an integer multiplier per block and a float scale per channel.

    This is Qualcomm's LPBQ. Block scales are min-max, and codes are rounded against the final two-level scale.

    Args:
        x: The weights.
        axis: The output-channel axis.
        block_size: Maps the input-channel axis to a size, such as `{2: 32}` for an HWIO kernel. For a matrix, the size
            alone is enough. Other axes share a block's multiplier.
        dtype: The type of the codes, which must be a signed integer type.
        multiplier_bits: Multipliers run from 1 to `2**multiplier_bits`. These bits and those of `dtype` must add up to
            at most 16.

    Returns:
        A QTensor with two levels of scales, which `expand` turns into a per-channel tensor.

    Examples:
        >>> w = jnp.array([[7.0, -3.0, 0.875, 0.25]])
        >>> q = jaxq.quantize_blockwise_expansion(w, axis=0, block_size={1: 2})
        >>> q.int_repr.tolist(), jaxq.expand(q).int_repr.tolist()
        ([[7, -3, 7, 2]], [[112, -48, 14, 4]])
    """
    weights, qtype = checks.as_array(x, "x"), as_qtype(dtype)
    (axis,) = checks.as_axes(checks.as_int(axis, "axis"), weights.ndim)
    if not isinstance(block_size, Mapping) and weights.ndim == 2:
        block_size = {1 - axis: block_size}
    if not isinstance(block_size, Mapping) or not block_size:
        raise ValueError(
            f"block_size must name the input-channel axis of shape {weights.shape}, got {block_size}. "
            "Write {2: 32} for an HWIO kernel, or {1: 32} for OIHW."
        )
    named, bits = as_granularity(axis, block_size), checks.as_int(multiplier_bits, "multiplier_bits")
    IntegerMultipliers(bits).expanded_type(qtype)  # This raises if no type can hold the expanded codes.
    return _quantize(weights, named=named, dtype=qtype, bits=bits)


@compiled
def _quantize(x: Array, *, named: Granularity, dtype: QType, bits: int) -> QTensor:
    counts, blocks = named.layout(x.shape)
    grid = range_grid(*finite_range(x, counts, blocks), dtype, True, blocks)
    others = tuple(axis for axis in range(x.ndim) if axis not in named.axes)
    channel = IntegerMultipliers(bits).channel_scale(grid.scale.max(others, keepdims=True, initial=0))
    multiplier = IntegerMultipliers(bits).multiplier(grid.scale, channel)
    return from_real(widen(x), grid._replace(scale=channel, multiplier=multiplier, multiplier_type=bits))


def expand(q: QTensor) -> QTensor:
    """Multiply the codes of a blockwise expansion by their multipliers.

    Args:
        q: A tensor made by `quantize_blockwise_expansion`.

    Returns:
        The per-channel int8 or int16 QTensor with the same values.

    Raises:
        ValueError: If `q` is not a blockwise expansion.
    """
    if not grid_of(without_transforms(as_qtensor(q))).is_expansion:
        raise ValueError(
            f"q is {describe_grid(q)}, with no multipliers to expand. "
            "Make it with quantize_blockwise_expansion, or use requantize."
        )
    return with_transforms(_expand(without_transforms(q)), transforms_of(q))


def without_binary(q: QTensor) -> QTensor:
    """Return binary codes as the integers -1 and 1, which kernels and runtimes take. Other types pass unchanged."""
    if q.dtype != binary:
        return q
    signs = codes_of(q).astype(jnp.int8) * 2 - 1
    return assemble(signs, grid_of(q)._replace(dtype=qint2), grad_carrier_of(q))


def as_integers(q: QTensor) -> QTensor:
    """Return a table type whose values are whole numbers as those integers, which have a code for zero."""
    if q.dtype != iq4_nl:
        return without_binary(q)
    values = element_of(iq4_nl).decode(codes_of(q), jnp.int32(0)).astype(jnp.int8)
    return assemble(values, grid_of(q)._replace(dtype=qint8), grad_carrier_of(q))


@compiled
def _expand(q: QTensor) -> QTensor:
    grid = grid_of(q)
    dtype = IntegerMultipliers(int(grid.multiplier_type)).expanded_type(grid.dtype)
    blocks = blocks_from_end({axis: size for axis, size in grid.blocks if grid.scale.shape[axis] != 1}, q.ndim)
    expanded = Grid(grid.scale, jnp.zeros((1,) * q.ndim, jnp.int32), dtype, blocks)
    return assemble(integer_parts(q)[0].astype(element_of(dtype).storage), expanded, grad_carrier_of(q))

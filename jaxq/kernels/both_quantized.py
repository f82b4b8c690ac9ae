"""Products of two quantized operands on a GPU or TPU, where one has blocks or a float type."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.element import FloatElement, element_of
from jaxq.core.granularity import block_count
from jaxq.core.qtype import nf4
from jaxq.core.rounding import fusable_rounding_barrier
from jaxq.core.sizes import at_most, is_symbolic
from jaxq.kernels import integer
from jaxq.kernels.matrix import Matrix, stacked_dot
from jaxq.kernels.weight_only_accelerator import SHORTEST_DOT, in_float16

_MOST_PARTIAL_SUMS = 2**24
_MX_BLOCK = 32


def _shared_block(x: Matrix, w: Matrix) -> int:
    """The length over which neither operand's scale changes, or 0 if neither has blocks."""
    return math.gcd(*(m.block for m in (x, w) if m.scale is not None))


def _is_float8(m: Matrix) -> bool:
    return m.dtype.bits == 8 and not m.dtype.is_integer


def _codes_fit_bfloat16(x: Matrix, w: Matrix) -> bool:
    return all(m.dtype.bits <= 8 and m.dtype != nf4 for m in (x, w))


def suits_one_dot(x: Matrix, w: Matrix) -> bool:
    return _codes_fit_bfloat16(x, w) and not _shared_block(x, w)


def one_dot(x: Matrix, w: Matrix) -> Array:
    """Compute a dot whose terms are all exact. Two float8 operands are used as they are, and others as bfloat16."""

    def operand(m: Matrix) -> Array:
        element = element_of(m.dtype)
        if m.dtype.bits == 8 and isinstance(element, FloatElement):
            floats = lax.bitcast_convert_type(m.codes, element.float_type)
            return floats if _is_float8(x) and _is_float8(w) else floats.astype(jnp.bfloat16)
        return element.decode(m.unpacked().codes, m.zero_point).astype(jnp.bfloat16)

    return stacked_dot(operand(x), operand(w), w.depth_axis)


def suits_dot_per_block(x: Matrix, w: Matrix) -> bool:
    """Each block's sums are written to memory, so there must be few of them."""
    block, integers = _shared_block(x, w), x.dtype.is_integer and w.dtype.is_integer
    if block < SHORTEST_DOT or not (integers or _codes_fit_bfloat16(x, w)):
        return False
    return at_most(block_count(w.depth, block) * w.codes.shape[0] * x.rows * w.rows, _MOST_PARTIAL_SUMS)


def dot_per_block(x: Matrix, w: Matrix) -> Array:
    sums = integer.aligned_exact_product if x.dtype.is_integer and w.dtype.is_integer else one_dot
    return integer.blocked_product(x, w, _shared_block(x, w), sums)


def suits_scaled_dot(x: Matrix, w: Matrix) -> bool:
    """Both must be MXFP8, in whole blocks."""
    if is_symbolic(x.rows, w.rows, w.depth) or w.depth % _MX_BLOCK or w.codes.shape[0] != 1:
        return False
    return all(_is_float8(m) and m.scale_bits == 0 and m.block == _MX_BLOCK for m in (x, w))


def scaled_dot(x: Matrix, w: Matrix) -> Array:
    """XLA applies the scales inside this dot, so neither operand is written out."""

    def parts(m: Matrix) -> tuple[Array, Array]:
        element, shape = element_of(m.dtype), list(m.codes.shape[1:])
        assert m.scale is not None and isinstance(element, FloatElement)
        shape[m.depth_axis] //= _MX_BLOCK
        exponents = (lax.bitcast_convert_type(jnp.broadcast_to(m.scale[0], shape), jnp.int32) >> 23).astype(jnp.uint8)
        return m.codes[0].view(element.float_type), exponents.view(jnp.float8_e8m0fnu)

    (x_codes, x_scale), (w_codes, w_scale) = parts(x), parts(w)
    dimensions = ((1,), (w.depth_axis + 2,)), ((), ())
    return lax.scaled_dot(
        x_codes,
        w_codes,
        lhs_scale=x_scale,
        rhs_scale=w_scale,
        dimension_numbers=dimensions,
        preferred_element_type=jnp.float32,
    )[None]


def values_fit_bfloat16(x: Matrix, w: Matrix) -> bool:
    """Whether bfloat16's 8 significant bits hold every code times its block's scale, as they do for MX and NVFP4."""

    def bits(m: Matrix) -> int:
        element = element_of(m.dtype)
        own = jnp.finfo(element.float_type).nmant + 1 if isinstance(element, FloatElement) else m.dtype.bits
        return own + (0 if m.scale is None else m.scale_bits)

    return _codes_fit_bfloat16(x, w) and max(bits(x), bits(w)) <= 8


def bfloat16_copies(x: Matrix, w: Matrix) -> Array:
    return stacked_dot(x.values().astype(jnp.bfloat16), w.values().astype(jnp.bfloat16), w.depth_axis)


def may_round_operands(x: Matrix, w: Matrix) -> bool:
    """Whether the product is one in blocks, and the caller has asked for no particular precision."""
    by_default = jax.config.jax_default_matmul_precision in (None, "default")  # type: ignore[attr-defined]
    return by_default and _codes_fit_bfloat16(x, w) and _shared_block(x, w) >= SHORTEST_DOT


def float16_copies(x: Matrix, w: Matrix) -> Array:
    """float16 has the 11 bits that a card's float32 dot keeps of its operands by default, at twice that dot's speed."""
    (x_values, x_unit), (w_values, w_unit) = in_float16(x), in_float16(w)
    # XLA fuses the factors into the dot only if they are vectors that are already computed.
    x_unit, w_unit = lax.optimization_barrier((x_unit, w.as_columns(w_unit)))
    return fusable_rounding_barrier(stacked_dot(x_values, w_values, w.depth_axis) * x_unit) * w_unit


def float32_copies(x: Matrix, w: Matrix) -> Array:
    return stacked_dot(x.values(), w.values(), w.depth_axis, full_precision=not may_round_operands(x, w))

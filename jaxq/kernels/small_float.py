"""Products of two quantized operands on a GPU or TPU, where one or both have a float type."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.element import FloatElement, element_of
from jaxq.core.qtype import nf4
from jaxq.kernels import integer, weight_only_accelerator
from jaxq.kernels.matrix import Matrix, stacked_dot


def accelerator_product(x: Matrix, w: Matrix) -> Array:
    block = math.gcd(*(m.block for m in (x, w) if m.scale is not None))  # 0 if neither has blocks
    fit_bfloat16 = all(m.dtype.bits <= 8 and m.dtype != nf4 for m in (x, w))
    if not fit_bfloat16 or 0 < block < weight_only_accelerator.SHORTEST_DOT:
        return weight_only_accelerator.float32_product(x.values(), w)
    return integer.blocked_product(x, w, block, _sums) if block else _sums(x, w)


def cuda_product(x: Matrix, w: Matrix) -> Array:
    """Use a reduction for 4-bit weights where it suits, because a dot would first write them out to memory."""
    size = weight_only_accelerator.run_length(x.rows, w, weight_only_accelerator.reduced_rows(w))
    return (
        weight_only_accelerator.reduction(x.values(), w, size)
        if size and w.dtype.bits <= 4
        else accelerator_product(x, w)
    )


def _sums(x: Matrix, w: Matrix) -> Array:
    """Compute a dot whose terms are all exact. Two float8 operands are used as they are, and others as bfloat16."""
    native = all(m.dtype.bits == 8 and not m.dtype.is_integer for m in (x, w))

    def operand(m: Matrix) -> Array:
        element = element_of(m.dtype)
        if m.dtype.bits == 8 and isinstance(element, FloatElement):
            floats = lax.bitcast_convert_type(m.codes, element.float_type)
            return floats if native else floats.astype(jnp.bfloat16)
        return element.decode(m.unpacked().codes, m.zero_point).astype(jnp.bfloat16)

    return stacked_dot(operand(x), operand(w), w.depth_axis)

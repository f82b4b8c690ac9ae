"""Exact sums of `(a - a's zero point) * (b - b's zero point)`, built from signed 8-bit dots."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.granularity import block_count, split_axis
from jaxq.core.qtype import qint8
from jaxq.kernels.matrix import Matrix, stacked_dot

# Gives the int32 dot of int8 `a` and `b`, and the sums of each along the depth, shaped to broadcast.
ByteDot: TypeAlias = Callable[[Array, Array, int], tuple[Array, Array, Array]]

_MAX_DEPTH = 2**15  # 255 * 255 * 2**15 < 2**31
_MAX_PARTIAL_SUMS = 2**24


def cpu_byte_dot(a: Array, b: Array, depth_axis: int) -> tuple[Array, Array, Array]:
    """Sums are dots with ones, which are faster than XLA's CPU reductions."""
    stack, rows, depth = a.shape
    ones = jnp.ones((stack, 1, depth), jnp.int8)
    # The barriers keep a transpose out of the dot, where it would miss the fast integer kernel.
    a, b = lax.optimization_barrier((a, b))
    a_sums = stacked_dot(a, ones, -1, jnp.int32)
    if rows > 32:
        return stacked_dot(a, b, depth_axis, jnp.int32), a_sums, stacked_dot(ones, b, depth_axis, jnp.int32)
    # Reading b is the whole cost here, so do it once.
    both = stacked_dot(jnp.concatenate([a, ones], 1), b, depth_axis, jnp.int32)
    return both[:, :-1], a_sums, both[:, -1:]


def tiled_byte_dot(a: Array, b: Array, depth_axis: int) -> tuple[Array, Array, Array]:
    """Matrix units take sizes in multiples of 16. Zeros add nothing to a dot."""
    a_sums, b_sums = a.sum(-1, jnp.int32)[:, :, None], b.sum(depth_axis, jnp.int32)[:, None]
    padded = [jnp.pad(x, [(0, 0), *((0, -n % 16) for n in x.shape[1:])]) for x in (a, b)]
    product = stacked_dot(padded[0], padded[1], depth_axis, jnp.int32)
    return product[:, : a_sums.shape[1], : b_sums.shape[2]], a_sums, b_sums


def _signed_bytes(m: Matrix) -> list[tuple[int, Matrix]]:
    """(shift, int8 matrix) pairs, where `codes - zero_point` is the sum of each one's, shifted."""
    m = m.unpacked()
    if m.codes.dtype == jnp.int8:
        return [(0, m)]

    def part(shift: int, offset: int) -> tuple[int, Matrix]:
        # An unsigned byte moves down by 128, and so does its zero point.
        byte = m.map(lambda x: (((x.astype(jnp.int32) >> shift) - offset) << 24) >> 24)
        return shift, Matrix(byte.codes.astype(jnp.int8), byte.zero_point, None, qint8, m.depth_axis)

    return [part(0, 128)] + ([part(8, 0 if m.dtype.signed else 128)] if m.dtype.bits > 8 else [])


def _in_blocks(m: Matrix, size: int) -> Matrix:
    """Blocks of the depth as a stack of their own. Real zeros fill a short last one."""
    m = m.unpacked()
    count = block_count(m.depth, size)
    codes, axis = split_axis(m.codes, m.depth_axis, size), m.depth_axis + 3

    def per_block(leaf: Array) -> Array:
        if leaf.shape[axis] != 1:
            leaf = jnp.repeat(leaf, m.block // size, axis)[(slice(None),) * axis + (slice(count),)]
        return jnp.expand_dims(leaf, axis + 1)

    def stacked(leaf: Array) -> Array:
        leaf = jnp.moveaxis(leaf, axis, 0)
        return jnp.broadcast_to(leaf, (count, len(m.codes), *leaf.shape[2:]))

    if m.depth % size:
        present = (np.arange(count * size) < m.depth).reshape(count, size, *(1,) * (2 - axis))
        codes = jnp.where(present, codes, per_block(m.zero_point).astype(codes.dtype))
    scale = None if m.scale is None else stacked(per_block(m.scale))
    return dataclasses.replace(m, codes=stacked(codes), zero_point=stacked(per_block(m.zero_point)), scale=scale)


def _merge_stacks(m: Matrix) -> Matrix:
    return m.map(lambda x: x.reshape(-1, *x.shape[2:]))


def _as_columns(leaf: Array, m: Matrix) -> Array:
    return leaf.mT if m.depth_axis == -1 else leaf


def _byte_product(a: Matrix, b: Matrix, byte_dot: ByteDot) -> Array:
    # A step may wrap, but the result fits int32, so it is right.
    product, a_sums, b_sums = byte_dot(a.codes, b.codes, b.depth_axis)
    return product - a.zero_point * b_sums - _as_columns(b.zero_point, b) * (a_sums - a.depth * a.zero_point)


def exact_product(a: Matrix, b: Matrix, byte_dot: ByteDot) -> Array:
    """The sums, rounded once to float32. `a` has its depth last, and neither has blocks."""
    terms = []
    for a_shift, a_byte in _signed_bytes(a):
        for b_shift, b_byte in _signed_bytes(b):
            shift = a_shift + b_shift
            if a.depth <= _MAX_DEPTH:
                terms.append((shift, _byte_product(a_byte, b_byte, byte_dot)))
                continue
            a_parts, b_parts = (_merge_stacks(_in_blocks(m, _MAX_DEPTH)) for m in (a_byte, b_byte))
            parts = _byte_product(a_parts, b_parts, byte_dot).reshape(-1, len(a.codes), a.rows, b.rows)
            terms += [(shift, (parts & 0xFFFF).sum(0, jnp.int32)), (shift + 16, (parts >> 16).sum(0, jnp.int32))]
    return terms[0][1].astype(jnp.float32) if len(terms) == 1 else _combine(terms)


def _combine(terms: list[tuple[int, Array]]) -> Array:
    """The sum of `term << shift`. Terms cancel, so their low 24 bits are added as integers."""
    low = sum((term & (2 ** (24 - shift) - 1)) << shift for shift, term in terms if shift < 24)
    high = sum(
        (term >> max(24 - shift, 0)).astype(jnp.float32) * 2.0 ** max(shift - 24, 0) for shift, term in terms
    ) + jnp.right_shift(low, 24).astype(jnp.float32)
    return high * 2.0**24 + jnp.bitwise_and(low, 2**24 - 1).astype(jnp.float32)


def blocked_product(a: Matrix, b: Matrix, block: int, byte_dot: ByteDot) -> Array:
    """An exact sum per block of the depth, scaled and added in float32."""

    def scaled(a: Matrix, b: Matrix) -> Array:
        total = exact_product(a, b, byte_dot)
        total = total if a.scale is None else total * a.scale
        return total if b.scale is None else total * _as_columns(b.scale, b)

    shape = (len(a.codes), a.rows, b.rows)
    a, b = _in_blocks(a, block), _in_blocks(b, block)
    if len(a.codes) * np.prod(shape) <= _MAX_PARTIAL_SUMS:
        return scaled(_merge_stacks(a), _merge_stacks(b)).reshape(-1, *shape).sum(0)
    first = scaled(a.map(lambda x: x[0]), b.map(lambda x: x[0]))
    rest = a.map(lambda x: x[1:]), b.map(lambda x: x[1:])
    return lax.scan(lambda total, pair: (total + scaled(*pair), None), first, rest)[0]

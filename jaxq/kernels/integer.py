"""Exact sums of `(a - a's zero point) * (b - b's zero point)`, built from signed 8-bit dots."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.granularity import block_count, split_axis
from jaxq.core.qtype import qint8
from jaxq.core.sizes import at_most, is_symbolic
from jaxq.kernels.matrix import Matrix, stacked_dot, streaming_dot

# A byte product returns the int32 sums for two int8 matrices, with their zero points subtracted.
ByteProduct: TypeAlias = Callable[[Matrix, Matrix], Array]

MAX_DEPTH = 2**15  # 255 * 255 * 2**15 < 2**31
FEW_ROWS = 32


def _centred(product: Array, a_sums: Array, b_sums: Array, a: Matrix, b: Matrix) -> Array:
    # An intermediate step may wrap around, but the final result fits in int32 and is therefore exact.
    a_zero_point = a.zero_point if a.depth_axis == -1 else a.zero_point.mT
    for term in a_zero_point * b_sums, b.as_columns(b.zero_point) * (a_sums - a.depth * a_zero_point):
        # On a GPU, XLA fuses the following steps into the dot only if they read vectors that are already computed.
        product -= lax.optimization_barrier(term) if 1 in term.shape[-2:] else term
    return product


def cpu_byte_product(a: Matrix, b: Matrix) -> Array:
    """Multiply int8 matrices on a CPU. Sums along the depth are dots with ones, which beat reductions there.

    With more than `FEW_ROWS` rows, `a` may have its depth first.
    """
    # Drop the stack axis now, because behind the barrier XLA would copy the codes to drop it.
    if a.codes.shape[0] == 1 and a.codes.ndim == 3:
        return cpu_byte_product(a.map(lambda x: x[0]), b.map(lambda x: x[0]))[None]
    # The barrier keeps a transpose out of the dot, where it would miss the fast integer kernel.
    left, right = lax.optimization_barrier((a.codes, b.codes))
    stack = left.shape[:-2]
    # A single row of ones would miss that kernel too. XLA would compile a loop to fill an array that is all ones.
    if is_symbolic(*stack, a.depth):
        ones = jnp.ones((*stack, 2, a.depth), jnp.int8)
    else:
        ones = jnp.broadcast_to(np.repeat(np.array([[1], [0]], np.int8), a.depth, 1), (*stack, 2, a.depth))

    def sums(codes: Array, m: Matrix, other: Matrix) -> Array:
        def add_up(codes: Array) -> Array:
            operands = (codes, ones) if m.depth_axis == -1 else (ones, codes)
            return stacked_dot(*operands, m.depth_axis, jnp.int32)

        def skip(codes: Array) -> Array:
            return jnp.zeros_like(codes, jnp.int32, (*stack, m.rows, 2) if m.depth_axis == -1 else (*stack, 2, m.rows))

        found = lax.cond(other.zero_point.any(), add_up, skip, codes)
        return found[..., :1] if m.depth_axis == -1 else found[..., :1, :].mT

    if not at_most(a.rows, FEW_ROWS):
        stack_axes, depths = tuple(range(len(stack))), ((left.ndim + a.depth_axis,), (left.ndim + b.depth_axis,))
        product = lax.dot_general(left, right, (depths, (stack_axes, stack_axes)), preferred_element_type=jnp.int32)
        b_sums = sums(right, b, a).mT
    else:  # With few rows, reading b is the whole cost, so read it only once.
        product, b_sums = _with_column_sums(lambda left: streaming_dot(left, right, b.depth_axis, jnp.int32), left)
    return _centred(product, sums(left, a, b), b_sums, a, b)


def aligned_byte_product(a: Matrix, b: Matrix) -> Array:
    """Multiply int8 matrices padded to multiples of 16, as matrix units require. The zeros add nothing to a dot."""

    def dot(left: Array) -> Array:
        padded = (
            jnp.pad(x, [(0, 0), *((0, 0 if is_symbolic(n) else -n % 16) for n in x.shape[1:])]) for x in (left, b.codes)
        )
        return stacked_dot(next(padded), next(padded), b.depth_axis, jnp.int32)[:, : left.shape[1], : b.rows]

    if not at_most(16 * a.rows, a.depth):
        product, b_sums = dot(a.codes), b.as_columns(b.codes.sum(b.depth_axis, jnp.int32, keepdims=True))
    else:  # Writing the sums to memory costs less than reading b twice.
        product, b_sums = _with_column_sums(dot, a.codes)
    return _centred(product, a.codes.sum(-1, jnp.int32, keepdims=True), b_sums, a, b)


def _with_column_sums(dot: Callable[[Array], Array], left: Array) -> tuple[Array, Array]:
    """Return `dot(left)` and the other operand's column sums, which come from an extra row of ones."""
    both = dot(jnp.concatenate([left, jnp.ones_like(left[..., :1, :])], -2))
    return both[..., :-1, :], both[..., -1:, :]


def _signed_bytes(m: Matrix) -> list[tuple[int, Matrix]]:
    """Split `m` into (shift, int8 matrix) pairs, whose shifted `codes - zero_point` add up to those of `m`."""
    if m.dtype.bits <= 8:
        return [(0, m.signed_bytes())]

    def part(shift: int, offset: int) -> tuple[int, Matrix]:
        # An unsigned byte moves down by 128, and so does its zero point.
        byte = m.map(lambda x: (((x.astype(jnp.int32) >> shift) - offset) << 24) >> 24)
        return shift, Matrix(byte.codes.astype(jnp.int8), byte.zero_point, None, qint8, m.depth_axis)

    return [part(0, 128), part(8, 0 if m.dtype.signed else 128)]


def _in_blocks(m: Matrix, size: int) -> Matrix:
    """Move the blocks of the depth to a new leading axis. A short last block is padded with real zeros."""
    m = m.unpacked()
    count = block_count(m.depth, size)
    codes, axis = split_axis(m.codes, m.depth_axis, size), m.depth_axis + 3

    def per_block(leaf: Array) -> Array:
        if leaf.shape[axis] != 1:
            leaf = jnp.repeat(leaf, m.block // size, axis)[(slice(None),) * axis + (slice(count),)]
        return jnp.expand_dims(leaf, axis + 1)

    def stacked(leaf: Array) -> Array:
        leaf = jnp.moveaxis(leaf, axis, 0)
        return jnp.broadcast_to(leaf, (count, m.codes.shape[0], *leaf.shape[2:]))

    if m.depth % size != 0:
        present = (jnp.arange(count * size, dtype=jnp.int32) < m.depth).reshape(count, size, *(1,) * (2 - axis))
        codes = jnp.where(present, codes, per_block(m.zero_point).astype(codes.dtype))
    scale = None if m.scale is None else stacked(per_block(m.scale))
    return dataclasses.replace(m, codes=stacked(codes), zero_point=stacked(per_block(m.zero_point)), scale=scale)


def _merge_stacks(m: Matrix) -> Matrix:
    return m.map(lambda x: x.reshape(-1, *x.shape[2:]))


def exact_product(a: Matrix, b: Matrix, byte_product: ByteProduct) -> Array:
    """Compute the exact sums, and round them once to float32. Neither operand has blocks."""
    terms = []
    for a_shift, a_byte in _signed_bytes(a):
        for b_shift, b_byte in _signed_bytes(b):
            shift = a_shift + b_shift
            if at_most(a.depth, MAX_DEPTH):
                terms.append((shift, byte_product(a_byte, b_byte)))
                continue
            # A symbolic depth may turn out to be short, and must then not be padded to MAX_DEPTH.
            run = block_count(a.depth, block_count(a.depth, MAX_DEPTH)) if is_symbolic(a.depth) else MAX_DEPTH
            a_parts, b_parts = (_merge_stacks(_in_blocks(m, run)) for m in (a_byte, b_byte))
            parts = byte_product(a_parts, b_parts).reshape(-1, a.codes.shape[0], a.rows, b.rows)
            terms += [(shift, (parts & 0xFFFF).sum(0, jnp.int32)), (shift + 16, (parts >> 16).sum(0, jnp.int32))]
    return terms[0][1].astype(jnp.float32) if len(terms) == 1 else _combine(terms)


def _combine(terms: list[tuple[int, Array]]) -> Array:
    """Add up `term << shift` over all terms. Terms can cancel, so their low 24 bits are added as integers."""
    low = sum((term & (2 ** (24 - shift) - 1)) << shift for shift, term in terms if shift < 24)
    high = sum(
        (term >> max(24 - shift, 0)).astype(jnp.float32) * 2.0 ** max(shift - 24, 0) for shift, term in terms
    ) + jnp.right_shift(low, 24).astype(jnp.float32)
    return high * 2.0**24 + jnp.bitwise_and(low, 2**24 - 1).astype(jnp.float32)


def blocked_product(a: Matrix, b: Matrix, block: int, sums: Callable[[Matrix, Matrix], Array]) -> Array:
    """Compute `sums` for each block of the depth, then scale the results and add them in float32."""
    shape = a.codes.shape[0], a.rows, b.rows
    a, b = (_merge_stacks(_in_blocks(m, block)) for m in (a, b))
    total = sums(a, b)
    total = total if a.scale is None else total * a.scale
    return (total if b.scale is None else total * b.as_columns(b.scale)).reshape(-1, *shape).sum(0)


def has_exact_sums(x: Matrix, w: Matrix) -> bool:
    return all(m.dtype.is_integer and m.scale is None for m in (x, w))


def aligned_exact_product(x: Matrix, w: Matrix) -> Array:
    """`exact_product` in the form that accelerators take."""
    return exact_product(x, w, byte_product=aligned_byte_product)

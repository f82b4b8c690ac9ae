"""Float activations `[stack, m, depth]` times quantized weights on a CPU, without a float copy of the weights."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.devices import may_be_split
from jaxq.core.element import FloatElement, element_of
from jaxq.core.granularity import block_count, spread
from jaxq.core.packing import bit_field
from jaxq.core.rounding import widen
from jaxq.core.sizes import at_most, is_symbolic
from jaxq.kernels.matrix import Matrix, stacked_dot, total

_FEW_WEIGHTS = 2**16  # Converting this few weights costs next to nothing.
_TILE = 2**20  # This many weights stay in the cache as floats.
_UNROLLED_BATCH = 2
_UNROLLED_FIELDS = 32  # Each field needs a vector of activations that the loop must hold.
_TILED_BATCH = 256


def cpu_product(x: Array, w: Matrix) -> Array:
    """XLA's CPU dot fuses nothing, so convert the weights in registers or a tile at a time."""
    x = widen(x)
    scale_per_weight = w.scale is not None and math.prod(w.scale.shape[1:]) == w.rows * w.depth
    many_rows = at_most(_TILED_BATCH + 1, x.shape[1])
    if is_symbolic(w.rows, w.depth) or w.rows * w.depth <= _FEW_WEIGHTS or many_rows or scale_per_weight:
        return _converted(x, w)
    unit = 32 if w.scale is None else w.block
    if is_symbolic(*x.shape) or x.shape[1] > _UNROLLED_BATCH or unit % 8 or w.depth < unit:
        return _tiled(x, w)
    unrolled = functools.partial(_unrolled, unit=unit)
    product = jax.jit(functools.partial(_by_field, unrolled) if w.packed_axis == w.row_axis else unrolled)
    # If the slice that `scan` takes of stacked layers were fused into the loop, the loop would not be vectorized. XLA
    # before 0.12 drops a barrier before it fuses, but it never fuses into a branch, so a cond is used. The other branch
    # never runs.
    return lax.cond(lax.optimization_barrier(True), product, lambda x, w: jnp.zeros_like(product(x, w)), x, w)


def _by_field(product: Callable[[Array, Matrix], Array], x: Array, w: Matrix) -> Array:
    """Apply `product` to each field of the packed bytes. This interleaves activations or results, never weights."""
    if w.packed_axis is None:
        return product(x, w)
    count = w.per_byte(w.packed_axis)
    if w.packed_axis == w.row_axis:
        return jnp.stack([product(x, w.field(i)) for i in range(count)], -1).reshape(*x.shape[:2], w.rows)
    return total([product(x[..., i::count], w.field(i)) for i in range(count)])


def _converted(x: Array, w: Matrix) -> Array:
    # With one row, XLA would fuse the conversion into a dot that it cannot vectorize.
    rows = x.shape[1]
    x = jnp.pad(x, ((0, 0), (0, int(rows == 1)), (0, 0)))
    return _by_field(lambda x, part: stacked_dot(x, part.values(), w.depth_axis), x, w)[:, :rows]


def _tiled(x: Array, w: Matrix) -> Array:
    size = max(4, min(_TILE // w.depth, w.rows // 4) // 4 * 4)  # A multiple of 4 fills whole bytes.
    if size >= w.rows or may_be_split(w.codes):
        return _converted(x, w)

    def tile(start: Array) -> Array:
        def in_units(unit: int) -> Callable[[Array], Array]:
            return lambda leaf: lax.dynamic_slice_in_dim(leaf, start // unit, size // unit, w.row_axis % 3)

        return _converted(x, w.cut(w.row_axis, in_units(w.per_byte(w.row_axis)), in_units(1)))

    # Dynamic slices are clamped, so a short last tile overlaps the one before it.
    def step(i: Array, result: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(result, tile(i * size), i * size, 2)

    # The carry is modelled on a product, so that under shard_map it varies over the same devices.
    start = jnp.zeros_like(tile(jnp.int32(0)), shape=(*x.shape[:2], w.rows))
    return lax.fori_loop(0, block_count(w.rows, size), step, start)


def _unrolled(x: Array, w: Matrix, unit: int) -> Array:
    """Multiply in a loop unrolled over whole units of the depth. The few weights left over are converted to floats."""
    units, per_byte = w.depth // unit, w.per_byte(w.depth_axis)
    if w.depth_axis == -1:
        most = min(units, _UNROLLED_FIELDS // per_byte)
        unroll = min(range(most, most // 3, -1), key=lambda n: units % n)
        end, row_product = (units - units % unroll) * unit, functools.partial(_along_rows, unroll=unroll, unit=unit)
    else:
        end, row_product = units * unit, functools.partial(_across_rows, unroll=math.gcd(unit, 8 * per_byte))

    def one_matrix(x: Array, w: Matrix) -> Array:
        return jnp.stack([row_product(row, w) for row in x])

    # Drop a stack axis of length 1, because XLA picks layouts for it that cost a copy.
    head, weights = x[..., :end], w.depth_slice(0, end)
    if len(x) == 1:
        result = one_matrix(head[0], weights.map(lambda leaf: leaf[0]))[None]
    else:
        result = jax.vmap(one_matrix)(head, weights.map(lambda leaf: jnp.broadcast_to(leaf, (len(x), *leaf.shape[1:]))))
    return result if end == w.depth else result + _converted(x[..., end:], w.depth_slice(end, w.depth))


def _decoded_field(stored: Array, zero_point: Array, w: Matrix, index: int) -> Array:
    """Return the `index`-th code of every byte minus its zero point, as float32."""
    element = element_of(w.dtype)
    if isinstance(element, FloatElement):  # No mask is needed, because decoding drops the bits above the field.
        return element.decode_through_float16(stored >> (element.packed_bits * index))
    if w.packed_axis is None:
        return element.decode(stored, zero_point)
    # With its sign bit flipped a field is unsigned, and one instruction extracts it.
    width = 8 // w.per_byte(w.packed_axis)
    offset = w.dtype.signed << (width - 1)
    unsigned = (stored ^ (offset * 255 // (2**width - 1))).astype(jnp.int32)
    return element.decode(bit_field(unsigned, width * index, width, signed=False), zero_point + offset)


def _across_rows(x: Array, w: Matrix, unroll: int) -> Array:
    """Multiply by `[depth, rows]` weights. A fused loop adds `unroll` neighbouring lines, and a dot adds the sums.

    More than eight lines of bytes at once evict each other from the cache when `rows` is a power of two.
    """
    count, per_byte = len(x) // unroll, w.per_byte(-2)
    x, stored = lax.optimization_barrier(x).reshape(count, unroll, 1), w.codes.reshape(count, -1, w.rows)

    def per_sum(leaf: Array) -> Array:
        return spread(leaf, ((-2, w.block // unroll),), (count, w.rows))

    zero_point = per_sum(w.zero_point)
    sums = total(
        [x[:, j] * _decoded_field(stored[:, j // per_byte], zero_point, w, j % per_byte) for j in range(unroll)]
    )
    sums = sums if w.scale is None else sums * per_sum(w.scale)
    # Use two rows of ones, because newer XLA picks a slow kernel for a single row.
    return stacked_dot(jnp.ones((2, count), jnp.float32), sums, -2)[0]


def _along_rows(x: Array, w: Matrix, unroll: int, unit: int) -> Array:
    """Multiply by `[rows, depth]` weights. A fused loop adds `unroll` stretches of a row, and a dot adds the rest."""
    per_byte = w.per_byte(-1)
    lanes = unit // per_byte
    # Group the activations by the field of a byte that they multiply.
    x = lax.optimization_barrier(x.reshape(-1, per_byte).T).reshape(per_byte, unroll, 1, -1, lanes)
    stored = w.codes.reshape(w.rows, unroll, -1, lanes)

    def stretch(leaf: Array, j: int) -> Array:
        return leaf[:, :, None] if leaf.shape[-1] == 1 else leaf.reshape(len(leaf), unroll, -1, 1)[:, j]

    terms = []
    for j in range(unroll):
        term = total([x[i, j] * _decoded_field(stored[:, j], stretch(w.zero_point, j), w, i) for i in range(per_byte)])
        terms.append(term if w.scale is None else term * stretch(w.scale, j))
    sums = total(terms).reshape(w.rows, -1)
    return jnp.dot(sums, jnp.ones(sums.shape[1], jnp.float32), precision="highest")

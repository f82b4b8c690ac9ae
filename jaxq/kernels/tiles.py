"""Cuts rows that are sorted by expert into tiles of one size, each of which starts within one expert's rows."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.granularity import block_count
from jaxq.core.sizes import is_symbolic

_LARGEST_TILE = 256
_SYMBOLIC_TILE = 16


def tile_size(rows: int, experts: int) -> int:
    """Choose about one expert's share of the rows, so that all tiles together hold at most a few times the rows."""
    if is_symbolic(rows, experts):
        return _SYMBOLIC_TILE
    return min(_LARGEST_TILE, rows, 1 << (block_count(rows, experts) - 1).bit_length())


def clipped_sizes(group_sizes: Array, rows: int) -> Array:
    """Make traced sizes valid, as they cannot be checked. Negative ones become zero, and groups stop at `rows`."""
    sizes = jnp.maximum(group_sizes.astype(jnp.int32), 0)
    return jnp.diff(
        lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), jnp.minimum(sizes, rows)), prepend=0
    )


def over_tiles(
    step: Callable[[Array, Array, Array, Array], Array], start: Array, group_sizes: Array, rows: int, size: int
) -> Array:
    """Fold `step(carry, expert, first row, end of the expert's rows)` over the tiles, in order.

    An expert with no rows has no tile. A tile may reach past its expert's rows, or past the last row.
    """
    counts = (group_sizes + (size - 1)) // size
    row_ends, tile_ends = (jnp.cumsum(x, dtype=jnp.int32) for x in (group_sizes, counts))

    def body(tile: Array, carry: Array) -> Array:
        expert = (tile_ends[:-1] <= tile).sum(dtype=jnp.int32)
        first = row_ends[expert] - group_sizes[expert] + (tile - tile_ends[expert] + counts[expert]) * size
        return step(carry, expert, first, row_ends[expert])

    # With a fixed trip count, as in decoding, an accelerator need not ask the host whether to continue.
    return lax.fori_loop(jnp.int32(0), jnp.int32(rows) if size == 1 else tile_ends[-1], body, start)

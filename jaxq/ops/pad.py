"""Padding."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core import checks
from jaxq.core.arguments import as_qtensor
from jaxq.core.granularity import Shape, block_count, block_sizes
from jaxq.core.jit import compiled
from jaxq.core.qtensor import QTensor, assemble, codes_of, grid_of
from jaxq.core.real import real
from jaxq.core.sizes import at_most
from jaxq.ops.sharding import with_result_axes

_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def pad(q: QTensor, pad_width: Any, mode: str = "constant") -> QTensor:
    """Pad a tensor as `jnp.pad` does, without rounding any value.

    Args:
        q: The tensor to pad.
        pad_width: A number, one `(low, high)` pair, or a pair for every axis. Widths must not be negative.
        mode: `"constant"` pads with real zero, on the grid of the nearest values. `"edge"`, `"reflect"`, `"symmetric"`
            and `"wrap"` repeat values together with their scales.

    Returns:
        The padded QTensor.

    Examples:
        >>> jaxq.pad(jaxq.QTensor(jnp.array([5, 7], jnp.uint8), 0.5, 3), 1).int_repr.tolist()
        [3, 5, 7, 3]
    """
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(
            f"mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}. "
            "PyTorch's 'replicate' is 'edge', and its 'circular' is 'wrap'."
        )
    given = np.array(pad_width, object)
    if given.shape not in ((), (1,), (2,), (1, 1), (1, 2), (as_qtensor(q).ndim, 1), (q.ndim, 2)):
        raise ValueError(
            f"pad_width must be a number, one (low, high), or a pair for each of the {q.ndim} axes from the first, "
            f"got {pad_width!r}."
        )
    widths = tuple(checks.as_ints(list(pair), "pad_width") for pair in np.broadcast_to(given, (q.ndim, 2)))
    if any(at_most(width, -1) for pair in widths for width in pair):
        raise ValueError(f"pad_width must not be negative, got {pad_width!r}. To crop, slice the tensor.")
    return _pad(q, widths=widths, mode=mode) if q.ndim else q


def _padded(x: Array, widths: Sequence[Shape], mode: str) -> Array:
    """Pad `x`. On an explicit mesh, the axes that are not padded keep their sharding."""
    sources = [[(0, axis)] if pair == (0, 0) else [] for axis, pair in enumerate(widths)]
    return with_result_axes(lambda x: jnp.pad(x, widths, mode), (x,), sources)


@compiled
def _pad(q: QTensor, *, widths: tuple[Shape, ...], mode: str) -> QTensor:
    float_reference = _padded(real(q), widths, mode)
    # Blocks are kept if zeros are added after the data, or before it in whole blocks. Any other padding needs a scale
    # per index.
    sizes = block_sizes(grid_of(q).blocks, q.ndim)
    cut = (i for i, pair in enumerate(widths) if pair != (0, 0) and (mode != "constant" or pair[0] % sizes[i] != 0))
    grid = grid_of(q).spread(q.shape, tuple(cut))
    sizes = block_sizes(grid.blocks, q.ndim)

    def pad_leaf(leaf: Array) -> Array:
        added = [
            (0, 0) if count == 1 else (low // size, block_count(length, size) - count - low // size)
            for count, (low, _), length, size in zip(leaf.shape, widths, float_reference.shape, sizes)
        ]
        if leaf.size == 0:
            return jnp.pad(leaf, added, constant_values=1)
        return _padded(leaf, added, "edge" if mode == "constant" else mode)

    padded, codes = grid.map(pad_leaf), codes_of(q)
    if mode != "constant":
        return assemble(_padded(codes, widths, mode), padded, float_reference)
    before, after = (
        g.element.zero_code(g.spread(x.shape).zero_point) for g, x in ((grid, q), (padded, float_reference))
    )
    # The subtraction may wrap around, but the addition then undoes it.
    return assemble(_padded(codes - before, widths, mode) + after, padded, float_reference)

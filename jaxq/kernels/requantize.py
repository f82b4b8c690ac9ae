"""The steps after an integer dot, written so that XLA fuses them into it on a GPU."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.grid import Grid
from jaxq.core.qtype import qint8, quint8
from jaxq.core.rounding import fusable_rounding_barrier
from jaxq.kernels import platform


def scaled_sums(total: Array, scale: Array) -> Array:
    """Convert sums of codes to real values. No allowed scale can make them overflow."""
    return fusable_rounding_barrier(total * (lax.optimization_barrier(scale) if 1 in scale.shape[-2:] else scale))


def output_codes(codes: Array, value: Array, grid: Grid) -> Array:
    """Return `codes`, the codes of `value` on `grid`, but recompute them inside the dot where XLA can fuse that.

    Before JAX 0.12, XLA does not fuse such a chain into the dot, and on a CPU turns its division into a multiplication.
    """
    if grid.dtype not in (qint8, quint8) or jax.__version_info__ < (0, 12):
        return codes
    operands = lax.stop_gradient((codes, value, grid.spread(value.shape)))
    kept, in_dot = lambda codes, *_: codes, lambda _, value, grid: encode_in_dot(value, grid)
    return platform.choose(*operands, cpu=kept, cuda=in_dot, accelerator=kept)


def encode_in_dot(x: Array, grid: Grid) -> Array:
    """Compute the codes of `x`, for a type that uses the whole range of its storage.

    XLA fuses a chain only if each op reads the previous one once, and there are at most eight operands including
    constants. So the grid is passed as one array, and the casts do the clamping: they saturate, and turn NaN into zero.
    """
    stacked = jnp.stack(jnp.broadcast_arrays(grid.step, grid.zero_point.astype(jnp.float32)))
    scale, zero_point = lax.optimization_barrier(stacked)
    # reduce_precision keeps XLA from merging this division with one that produced `x`.
    scaled = lax.reduce_precision(x, 8, 23) / scale
    codes = (jnp.round(scaled).astype(jnp.int32).astype(jnp.float32) + zero_point).astype(grid.element.storage)
    return lax.optimization_barrier(codes)  # Fusing the next op too would add more operands.

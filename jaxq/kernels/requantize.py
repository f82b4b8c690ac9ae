"""The steps after an integer dot, written so that XLA fuses them into it on a GPU."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.grid import Grid
from jaxq.core.qtype import qint8, quint8
from jaxq.core.rounding import fusable_rounding_barrier
from jaxq.kernels import platform


def scaled_sums(total: Array, scale: Array) -> Array:
    """Sums of codes as real values, which no allowed scale can overflow."""
    return fusable_rounding_barrier(total * (lax.optimization_barrier(scale) if 1 in scale.shape[-2:] else scale))


def output_codes(codes: Array, value: Array, grid: Grid) -> Array:
    """`codes`, which are those of `value` on `grid`, computed inside the dot where that can be done.

    Before JAX 0.12 XLA fuses no such chain into the dot, and on a CPU makes its division a multiplication.
    """
    if grid.dtype not in (qint8, quint8) or jax.__version_info__ < (0, 12):
        return codes
    operands = lax.stop_gradient((codes, value, grid.spread(value.shape)))
    kept, in_dot = lambda codes, *_: codes, lambda _, value, grid: encode_in_dot(value, grid)
    return platform.choose(*operands, cpu=kept, cuda=in_dot, accelerator=kept)


def encode_in_dot(x: Array, grid: Grid) -> Array:
    """The codes of `x`, for a type that fills its storage.

    XLA fuses a chain in which each op reads the one before once, with eight operands in all, constants included.
    So the grid is one array, and the casts do the clamping: they saturate, and make NaN zero.
    """
    stacked = jnp.stack(jnp.broadcast_arrays(grid.step, grid.zero_point.astype(jnp.float32)))
    scale, zero_point = lax.optimization_barrier(stacked)
    scaled = lax.reduce_precision(x, 8, 23) / scale  # or a division that made `x` would join this one
    codes = (jnp.round(scaled).astype(jnp.int32).astype(jnp.float32) + zero_point).astype(grid.element.storage)
    return lax.optimization_barrier(codes)  # the next op would bring more operands

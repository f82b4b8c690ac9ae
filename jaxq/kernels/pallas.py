"""The switch for the hand-written kernels, and which products they take."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
from jax import Array

from jaxq.core.sizes import is_symbolic
from jaxq.kernels import mosaic_gpu, mosaic_tpu
from jaxq.kernels.matrix import Matrix
from jaxq.kernels.weight_only_accelerator import HALF_PRECISION

_MOST_ROWS = 256  # With more rows, arithmetic dominates a product and a copy of the weights matters little.
_KERNELS = {"cuda": mosaic_gpu, "tpu": mosaic_tpu}

# The setting is False, True, or the platform whose kernel the CPU interprets. It is part of jit's cache key.
_setting = jax.make_user_context(False)


def use_pallas(enabled: bool = True, *, interpret: Literal["cuda", "tpu"] | None = None) -> AbstractContextManager[Any]:
    """Switch the Pallas kernels for weight-only products on or off, inside a `with` block.

    The kernels multiply blocked int4 and int8 weights by up to 256 half-precision rows. There is one for Hopper GPUs
    and one for TPUs. Every other product, and every other device, goes through XLA as usual.

    Args:
        enabled: Whether to use the kernels.
        interpret: `"cuda"` or `"tpu"` makes the CPU run that platform's kernel in Pallas's interpreter. This is slow,
            and only meant for checking.

    Returns:
        A context manager.

    Examples:
        >>> w = jaxq.pack(jaxq.quantize(jnp.ones((64, 128)), 0.5, dtype=jaxq.qint4, axis=0, block_size={1: 32}))
        >>> with jaxq.use_pallas():
        ...     float(jaxq.einsum("k,nk->n", jnp.ones(128, jnp.bfloat16), w)[0])
        128.0
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {enabled!r}. Write `with jaxq.use_pallas():`.")
    if interpret not in (None, *_KERNELS):
        raise ValueError(f"interpret must be 'cuda', 'tpu' or None, got {interpret!r}. Name the kernel's platform.")
    return _setting(enabled and (interpret or True))


def kernels_for(x: Array, w: Matrix) -> dict[str, Callable[[Array, Matrix], Array]]:
    """Map each platform to its Pallas kernel, if the kernels are switched on and it supports this product."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in (x, w.codes))
    on_one_device = all(mesh.size <= 1 and not mesh.manual_axes for mesh in meshes)
    fixed = not is_symbolic(*x.shape, w.rows)
    few_half_rows = fixed and len(x) == 1 and x.shape[1] <= _MOST_ROWS and x.dtype in HALF_PRECISION
    bytes_or_nibbles = (
        w.dtype.is_integer and w.dtype.bits <= 8 and (w.packed_axis is None or w.per_byte(w.depth_axis) == 2)
    )
    if not (_setting.value and on_one_device and few_half_rows and bytes_or_nibbles and w.scale is not None):
        return {}

    def stacked(platform: str, interpret: bool) -> Callable[[Array, Matrix], Array]:
        return lambda x, w: _KERNELS[platform].product(x[0], w, interpret)[None]

    able = [platform for platform, kernel in _KERNELS.items() if kernel.supports(x, w)]
    interpreted = {"cpu": stacked(_setting.value, True)} if _setting.value in able else {}
    return {platform: stacked(platform, False) for platform in able} | interpreted

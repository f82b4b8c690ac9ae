"""Runs a product, or any other step, in the way that suits the platform. `table` says which kernel that is."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxq.core.devices import may_be_split
from jaxq.core.sizes import at_most, is_symbolic
from jaxq.kernels import integer, table
from jaxq.kernels.matrix import Matrix

T = TypeVar("T")
_CACHE_BYTES = 2**22


def choose(*args: Any, cpu: Callable[..., T], accelerator: Callable[..., T], **by_platform: Callable[..., T]) -> T:
    """Call the implementation for the current platform.

    `accelerator` serves every platform that has none of its own. `by_platform` may name `cuda` and `tpu`.
    """
    named = {name: fn for name, fn in {"cpu": cpu, **by_platform}.items() if fn is not accelerator}
    return lax.platform_dependent(*args, default=accelerator, **named) if named else accelerator(*args)


def in_own_layout(codes: Array) -> Array:
    """Makes a GPU round a weight as it lies in memory, and transpose only the codes if a dot needs that.

    XLA would otherwise transpose the floats ahead of the rounding, and write them out as float32. A flat array
    has only one layout, so that choice cannot pass through it. Unlike a layout constraint, it can be exported.
    """
    if codes.ndim < 2 or may_be_split(codes):
        return codes
    return lax.platform_dependent(
        codes, cuda=lambda x: lax.optimization_barrier(x.ravel()).reshape(x.shape), default=lambda x: x
    )


def in_cached_batches(fn: Callable[[Array], Array], x: Array, scratch_bytes: int) -> Array:
    """Compute `fn(x)`, where `fn` treats each `x[i]` independently and needs `scratch_bytes` for it.

    A CPU processes a few at a time, because large scratch buffers are mapped anew, page by page, on every call.
    """
    if is_symbolic(*x.shape):
        return fn(x)
    fitting = [n for n in range(1, min(len(x), _CACHE_BYTES // scratch_bytes) + 1) if len(x) % n == 0]
    size = max(fitting, default=1)
    if size == len(x) or size * scratch_bytes < _CACHE_BYTES // 16 or may_be_split(x):
        return fn(x)

    def looped(x: Array) -> Array:
        result = lax.map(fn, x.reshape(-1, size, *x.shape[1:]))
        return result.reshape(len(x), *result.shape[2:])

    return choose(x, cpu=looped, accelerator=fn)


def product_of_codes(x: Matrix, w: Matrix) -> Array:
    """Like `product`, for an `x` of either layout. A weight's gradient has its depth first."""
    has_exact_sums = integer.has_exact_sums(x, w)
    # From JAX 0.12, a CPU's fast integer dot reads such an operand as it lies.
    if x.depth_axis == -1 or not has_exact_sums or at_most(x.rows, integer.FEW_ROWS) or jax.__version_info__ < (0, 12):
        return product(x.depth_last(), w)
    return choose(x, w, **table.by_platform(x, w))


@custom_vmap
def product(x: Matrix | Array, w: Matrix) -> Array:
    """Multiply `x` of shape `[stack, m, depth]` by `w`, giving float32 `[stack, m, rows]`. It has no gradient."""
    return choose(x, w, **table.by_platform(x, w))


@product.def_vmap
def _product_of_batch(size: int, mapped: Any, x: Any, w: Matrix) -> tuple[Array, bool]:
    """Fold the mapped axis into the product, so that the implementation is chosen for the real batch size.

    For example, a mapped matrix-vector product is a matrix product.
    """
    stack, m = jax.tree.leaves(x)[0].shape[-3:-1]
    axis = 0 if any(jax.tree.leaves(mapped[1])) else 1

    def fold(is_mapped: bool, leaf: Array) -> Array:
        if not is_mapped and leaf.shape[axis] == 1 and (stack, m)[axis] != 1:
            return leaf
        shape = list(leaf.shape[-3:])
        shape[axis] = (stack, m)[axis]
        leaf = jnp.moveaxis(jnp.broadcast_to(leaf, (size, *shape)), 0, axis)
        shape[axis] *= size
        return leaf.reshape(shape)

    if size == 0:
        return jnp.zeros((0, stack, m, w.rows), jnp.float32), True
    if axis == 0:
        return product(*jax.tree.map(fold, list(mapped), [x, w])).reshape(size, stack, m, -1), True
    return product(jax.tree.map(fold, mapped[0], x), w).reshape(stack, size, m, -1).swapaxes(0, 1), True

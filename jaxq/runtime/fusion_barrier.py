"""Keeping the ops that make codes and scales in `apply` out of the loops that read them.

How XLA's CPU compiler orders a float sum depends on what else is in its loop. So `apply` has the bits of `infer` only
if its loops also read codes and scales from memory.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.core.grad_carrier import WithCarrier, carriers_are_leaves

T = TypeVar("T")


def in_memory(tree: T) -> T:
    """Returns `tree`, with all but its grad carriers written to memory.

    From JAX 0.12, the optimization barriers around it do that. Earlier versions drop those before they fuse for a CPU.
    """
    if jax.__version_info__ >= (0, 12):
        return tree
    with carriers_are_leaves(True):
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: type(x) is WithCarrier)
        arrays = [x.codes if type(x) is WithCarrier else x for x in leaves]
        arrays = lax.platform_dependent(arrays, cpu=_through_a_branch, default=lambda arrays: arrays)
        return jax.tree.unflatten(
            structure,
            [old._replace(codes=new) if type(old) is WithCarrier else new for old, new in zip(leaves, arrays)],
        )


def _through_a_branch(arrays: list[Any]) -> list[Any]:
    return lax.cond(lax.optimization_barrier(jnp.bool(True)), lambda: arrays, lambda: list(map(jnp.zeros_like, arrays)))

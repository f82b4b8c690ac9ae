"""Arrays on an explicit mesh, as `jax.make_mesh` makes it. There JAX refuses any op whose sharding it cannot tell."""

import contextlib
import math
from typing import Any

import jax
from jax import Array

from jaxq.core.granularity import Granularity, block_sizes


def mesh_of(*trees: Any) -> contextlib.AbstractContextManager[Any]:
    """For code that is being traced: the mesh of these arrays, if the caller has set none."""
    if jax.sharding.get_abstract_mesh().empty:
        for x in jax.tree.leaves(trees):
            if (mesh := jax.typeof(x).sharding.mesh).explicit_axes:
                return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def in_whole_blocks(x: Array, granularity: Granularity, codes_per_byte: int = 1) -> Array:
    """`x`, gathered along each axis on which a device would otherwise hold part of a block or of a byte."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    spec = []
    for names, length, size in zip(sharding.spec, x.shape, block_sizes(granularity.layout(x.shape)[1], x.ndim)):
        shards = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
        spec.append(None if length % (shards * math.lcm(size, codes_per_byte)) else names)
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))

"""Arrays on an explicit mesh, as `jax.make_mesh` makes it. There JAX refuses any op whose sharding it cannot tell."""

import math
from collections.abc import Sequence

import jax
from jax import Array

from jaxq.core.granularity import Granularity, block_sizes
from jaxq.graph.moves import View
from jaxq.ops.sharding import with_result_axes


def gathered_layer(view: View, x: Array, layer: Sequence[Array]) -> Array:
    """Returns `view.at(x, layer)` on every device. It slices first, so the rest of a stack is not gathered."""
    return with_result_axes(lambda x, *layer: view.at(x, layer), (x, *layer), [])


def in_whole_blocks(x: Array, granularity: Granularity, codes_per_byte: int = 1) -> Array:
    """Gathers `x` along each axis on which a device would otherwise hold part of a block or of a byte."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    spec = []
    for names, length, size in zip(sharding.spec, x.shape, block_sizes(granularity.layout(x.shape)[1], x.ndim)):
        shards = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
        spec.append(None if length % (shards * math.lcm(size, codes_per_byte)) else names)
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))

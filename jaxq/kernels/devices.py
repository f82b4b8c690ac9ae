"""What a kernel may know of the mesh."""

import jax
from jax import Array


def may_be_split(x: Array) -> bool:
    """Whether XLA may spread `x` over devices. A loop along one of its axes would then gather it on each."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def replicated(x: Array) -> Array:
    """On an explicit mesh JAX would ask how to shard each step of a computation that is done once."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P())) if mesh.explicit_axes else x

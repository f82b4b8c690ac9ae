"""What kernels need to know about the mesh of devices."""

import jax
from jax import Array


def may_be_split(x: Array) -> bool:
    """Whether XLA may spread `x` over devices. A loop along one of its axes would then gather it on each."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def replicated(x: Array) -> Array:
    """Replicate `x` on an explicit mesh, where JAX would otherwise need a sharding for each step that uses it."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P())) if mesh.explicit_axes else x

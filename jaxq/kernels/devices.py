"""What a kernel may know of the mesh."""

import jax
from jax import Array


def may_be_split(x: Array) -> bool:
    """Whether XLA may spread `x` over devices. A loop along one of its axes would then gather it on each."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())

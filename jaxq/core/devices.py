"""What ops and kernels need to know about the mesh of devices."""

from typing import Any

import jax
from jax import Array, lax


def may_be_split(x: Array) -> bool:
    """Whether XLA may spread `x` over devices. A loop along one of its axes would then gather it on each."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def replicated(x: Array) -> Array:
    """Replicate `x` on an explicit mesh, where JAX would otherwise need a sharding for each step that uses it."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P())) if mesh.explicit_axes else x


def varying_axes(x: Array) -> frozenset[Any]:
    """The axes of a `shard_map` along which `x` differs from device to device."""
    return jax.typeof(x).manual_axis_type.varying


def varying_like(x: Array, *others: Array) -> Array:
    """Make `x` vary over the devices that `others` do, as a loop's initial carry must inside `shard_map`."""
    missing = frozenset().union(*map(varying_axes, others)) - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x

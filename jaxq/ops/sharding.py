"""QTensors on a mesh of devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxq.core.arguments import as_qtensor
from jaxq.core.granularity import block_sizes
from jaxq.core.qtensor import (
    QTensor,
    order_of,
    packing_of,
    stored_codes,
    stored_grid,
    unflatten_qtensor,
)

T = TypeVar("T")


def axis_names(entry: Any) -> tuple[Any, ...]:
    """List the mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _leaf_spec(entries: Any, leaf: Array) -> PartitionSpec:
    """Split a grid's leaf like the data, except along the axes where it has length 1."""
    return PartitionSpec(*(entry if n != 1 else None for entry, n in zip(entries, leaf.shape)))


def partition_specs(q: QTensor, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> Any:
    """Make a `PartitionSpec` for each leaf of a tensor, for use with `shard_map`.

    Args:
        q: The tensor to be split.
        mesh: The mesh of devices, which may be abstract.
        spec: How the data is split over the mesh. The scales follow it.

    Returns:
        A pytree with the structure of `q`, whose leaves are `PartitionSpec`s.

    Raises:
        ValueError: If `spec` does not fit, or the shards would not hold whole values, blocks and packed bytes.

    Examples:
        >>> mesh = jax.make_mesh((1,), ("x",))
        >>> q = jaxq.quantize(jnp.ones((4, 8)), axis=1)
        >>> specs = jaxq.partition_specs(q, mesh, jax.P(None, "x"))
        >>> [tuple(spec) for spec in jax.tree.leaves(specs)]
        [(None, 'x'), (None, 'x'), (None, None)]
    """
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"spec must be a PartitionSpec, got {spec!r}. Write jax.P('data', None).")
    if problem := sharding_problem(as_qtensor(q), mesh, spec):
        raise ValueError(problem)
    entries = (*spec, *(None,) * (q.ndim - len(spec)))
    leaves = [_leaf_spec(entries, leaf) for leaf in q._leaves]
    # The indices sort the whole of the other operand, so they are not split along their own axis.
    if (order := order_of(q)) is not None:
        leaves[-1] = PartitionSpec(*(None if i == order.axis else x for i, x in enumerate(leaves[-1], -q.ndim)))
    return unflatten_qtensor(q._static, (PartitionSpec(*entries[: _whole_axes(q)]), *leaves))


def _whole_axes(q: QTensor) -> int:
    """Count the leading axes that are not flattened into packed bytes."""
    return stored_codes(q).ndim - ((packing := packing_of(q)) is not None and packing.flattened is not None)


def sharding_problem(q: QTensor, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> str | None:
    """Explain why `q` cannot be split as `spec` says, or return None if it can."""
    grid, stored = stored_grid(q), stored_codes(q)
    if len(spec) > q.ndim or not {name for entry in spec for name in axis_names(entry)} <= set(mesh.shape):
        return f"spec {spec} does not fit shape {q.shape}. Name axes of the mesh: {dict(mesh.shape)}."
    for axis, (entry, size) in enumerate(zip(spec, block_sizes(grid.blocks, q.ndim))):
        shards = math.prod(mesh.shape[name] for name in axis_names(entry))
        size = size if grid.counts[axis] != 1 else 1
        if shards > 1 and (q.shape[axis] % (shards * size) or axis >= _whole_axes(q) or stored.shape[axis] % shards):
            return (
                f"Cannot split axis {axis} of a QTensor of shape {q.shape} ({grid.describe()}) into {shards} shards "
                "of whole values, blocks and bytes. Shard another axis, use smaller blocks, or unpack it."
            )
    return None


def shard(q: QTensor, mesh: Mesh, spec: PartitionSpec) -> QTensor:
    """Place a tensor on a mesh of devices.

    Args:
        q: The tensor to place.
        mesh: The mesh of devices.
        spec: How the data is split over the mesh. The scales follow it.

    Returns:
        A sharded QTensor with the same values.

    Raises:
        ValueError: If `spec` does not fit, or the shards would not hold whole values, blocks and packed bytes.

    Examples:
        >>> q = jaxq.shard(jaxq.quantize(jnp.ones((4, 8)), axis=1), jax.make_mesh((1,), ("x",)), jax.P(None, "x"))
        >>> tuple(q.int_repr.sharding.spec)
        (None, 'x')
    """
    specs = partition_specs(q, mesh, spec)

    def place(leaf: Array, spec: PartitionSpec) -> Array:
        sharding = NamedSharding(mesh, spec)
        if not isinstance(leaf, jax.core.Tracer):
            return jax.device_put(leaf, sharding)
        explicit = AxisType.Explicit in mesh.axis_types
        return (jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint)(leaf, sharding)

    # The grad carrier, if there is one, goes where the codes go.
    data = jax.tree.map(lambda leaf: place(leaf, specs._data), q._data)
    return unflatten_qtensor(q._static, (data, *map(place, q._leaves, specs._leaves)))


def sharded_like(leaf: Array, q: QTensor) -> Array:
    """Shard a grid's leaf like the codes of `q` if the mesh is explicit. Otherwise return it unchanged."""
    sharding = jax.typeof(stored_codes(q)).sharding
    if not any(sharding.spec):
        return leaf
    return jax.sharding.reshard(leaf, sharding.update(spec=_leaf_spec(sharding.spec, leaf)))


def keeping_sharding(update: Callable[..., T], arrays: T, *others: Any) -> T:
    """Call `update(arrays, *others)`, and shard the result like `arrays`.

    On an explicit mesh, the sharding of the intermediate values is left to XLA.
    """
    meshes = [mesh for x in jax.tree.leaves((arrays, others)) if (mesh := jax.typeof(x).sharding.mesh).explicit_axes]
    if not meshes:
        return update(arrays, *others)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, arrays)
    with jax.sharding.use_abstract_mesh(meshes[0]):
        return jax.sharding.auto_axes(update, axes=meshes[0].explicit_axes, out_sharding=specs)(arrays, *others)


def with_result_axes(fn: Callable[..., Array], operands: Sequence[Any], sources: list[list[tuple[int, int]]]) -> Array:
    """Call `fn(*operands)`. On an explicit mesh, the sharding of the intermediate values is left to XLA.

    `sources` lists, for each axis of the result, the (operand, axis) pairs whose sharding it takes.
    """
    shardings = [jax.typeof(stored_codes(x) if isinstance(x, QTensor) else x).sharding for x in operands]
    meshes = [sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes]
    if not meshes:
        return fn(*operands)
    entries: list[Any] = []
    for options in sources:
        used = {name for entry in entries for name in axis_names(entry)}
        found = [shardings[i].spec[axis] for i, axis in options if axis < len(shardings[i].spec)]
        entries.append(next((entry for entry in found if entry and used.isdisjoint(axis_names(entry))), None))
    with jax.sharding.use_abstract_mesh(meshes[0]):
        auto = jax.sharding.auto_axes(fn, axes=meshes[0].explicit_axes, out_sharding=PartitionSpec(*entries))
        return auto(*operands)

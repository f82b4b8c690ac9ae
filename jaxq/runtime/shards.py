"""A weight's codes inside `shard_map`: the part that one device holds, and gathering those parts."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxq.core.granularity import block_sizes
from jaxq.core.qtensor import QTensor, order_of, stored_grid, transforms_of, unflatten_qtensor
from jaxq.ops.sharding import axis_names, partition_specs, sharding_problem


def shard_shapes(like: QTensor, mesh: Any, spec: jax.P) -> QTensor | None:
    """The shapes of one device's part of a tensor, or None if its codes cannot be split as `spec` says."""
    if order_of(like) is not None or transforms_of(like) or sharding_problem(like, mesh, spec):
        return None

    def part(leaf: Any, spec: jax.P) -> Any:
        shards = [math.prod(mesh.shape[name] for name in axis_names(entry)) for entry in spec]
        return jax.ShapeDtypeStruct([n // count for n, count in zip(leaf.shape, shards, strict=True)], leaf.dtype)

    specs = partition_specs(like, mesh, spec)
    leaves = zip((like._data, *like._leaves), (specs._data, *specs._leaves))
    return unflatten_qtensor(like._static, [part(*pair) for pair in leaves])


def gathered(q: QTensor, axis: int, gather: Callable[[Any], Any]) -> QTensor:
    """Joins the shards of `q` along `axis`, given a function that does so for one array. Shared scales stay put."""
    grid = stored_grid(q)
    count = grid.counts[axis]
    is_split = count * block_sizes(grid.blocks, q.ndim)[axis] == q.shape[axis]
    leaves = [gather(leaf) if is_split and leaf.shape[axis] == count else leaf for leaf in q._leaves]
    return unflatten_qtensor(q._static, (jax.tree.map(gather, q._data), *leaves))


def gathered_shapes(like: QTensor, axis: int, devices: int) -> QTensor:
    def joined(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct([n * devices if i == axis else n for i, n in enumerate(leaf.shape)], leaf.dtype)

    return gathered(like, axis, joined)

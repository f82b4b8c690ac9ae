"""Following `table[ids]` through the shape ops after it, as ops on the table and on the ids."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.granularity import Shape
from jaxq.graph.nodes import Lookup, Node, ShapeOp, Value
from jaxq.graph.uses import rearranges
from jaxq.ops.shape import matching_axes

Step = Callable[[Array], Array]


class Gathered(NamedTuple):
    """A value that is whole slices of a table, picked by an array of ids."""

    nodes: tuple[Node, ...]  # These are the gather and the shape ops after it.
    # For each axis of the value, this is the table's axis, or None if it runs over ids or has length 1.
    axes: tuple[int | None, ...]
    table_steps: tuple[Step, ...] = ()
    id_steps: tuple[Step, ...] = ()

    @property
    def lookup(self) -> Node:
        return self.nodes[0]

    def table(self, table: Array) -> Array:
        for step in self.table_steps:
            table = step(table)
        return table

    def ids(self, indices: Array) -> Array:
        """Returns flat ids, with length 1 on the table's axes. One past the last id stands for the fill value."""
        lookup, count = self.lookup, 1
        ids, inside = jnp.zeros(indices.shape[:-1], jnp.int32), jnp.ones(indices.shape[:-1], bool)
        for axis in indexed_axes(lookup):
            length = lookup.inputs[0].shape[axis]
            index = indices[..., lookup.params["dimension_numbers"].start_index_map.index(axis)]
            clipped = jnp.clip(index, 0, min(length - 1, jnp.iinfo(index.dtype).max))
            ids, inside, count = ids * length + clipped.astype(jnp.int32), inside & (index == clipped), count * length
        ids = jnp.where(inside, ids, count) if fills(lookup) else ids
        ids = jnp.expand_dims(ids, lookup.params["dimension_numbers"].offset_dims)
        for step in self.id_steps:
            ids = step(ids)
        return ids


def fills(lookup: Node) -> bool:
    return bool(lookup.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP)


def indexed_axes(lookup: Node) -> Shape:
    """The axes of which a gather takes one entry at a time."""
    sizes, numbers = lookup.params["slice_sizes"], lookup.params["dimension_numbers"]
    return tuple(axis for axis in sorted(numbers.start_index_map) if sizes[axis] == 1)


def gathered(value: Value, makers: Mapping[Value, Node]) -> Gathered | None:
    if (node := makers.get(value)) is None or not node.inputs:
        return None
    if isinstance(node, Lookup):
        return _of_lookup(node)
    # Check the name too, since a shape op on a symbolic batch size is not a `ShapeOp`.
    is_shape_op = isinstance(node, ShapeOp) or rearranges(node)
    if not is_shape_op or (found := gathered(node.inputs[0], makers)) is None:
        return None
    found = found._replace(nodes=(*found.nodes, node))
    if node.name == "transpose":
        return _transposed(found, node.params["permutation"])
    if node.name == "stop_gradient":
        return found._replace(table_steps=(*found.table_steps, lax.stop_gradient))
    if node.name == "convert_element_type":
        return found._replace(table_steps=(*found.table_steps, operator.methodcaller("astype", value.dtype)))
    if rearranges(node):
        return _reshaped(found, node.inputs[0].shape, value.shape)
    if not isinstance(node, ShapeOp) or node.name not in ("slice", "split", "unstack"):
        return None
    cut = node.moves[node.outputs.index(value)][0]
    return _reshaped(_sliced(found, cut.detail), cut.after, value.shape)


def _of_lookup(lookup: Node) -> Gathered | None:
    shape, sizes, numbers = lookup.inputs[0].shape, lookup.params["slice_sizes"], lookup.params["dimension_numbers"]
    indexed = indexed_axes(lookup)
    whole = all(axis in indexed or size == shape[axis] for axis, size in enumerate(sizes))
    # `vmap` of `table[i]` gives the whole axes a start as well, which clipping makes zero.
    if (
        not (indexed and whole)
        or numbers.operand_batching_dims
        or (fills(lookup) and indexed != numbers.start_index_map)
    ):
        return None
    offsets = dict(zip(numbers.offset_dims, (a for a in range(len(shape)) if a not in numbers.collapsed_slice_dims)))
    return Gathered((lookup,), tuple(offsets.get(i) if n != 1 else None for i, n in enumerate(lookup.outputs[0].shape)))


def _transposed(found: Gathered, order: Shape) -> Gathered:
    step = operator.methodcaller("transpose", order)
    return found._replace(axes=tuple(found.axes[i] for i in order), id_steps=(*found.id_steps, step))


def _reshaped(found: Gathered, before: Shape, after: Shape) -> Gathered | None:
    """Follows a reshape that splits or merges the ids' axes. It returns None if the table's axes would change."""
    if 0 in before:
        return None
    axes: list[int | None] = [None] * len(after)
    for olds, news in matching_axes(before, after):
        if len(olds) == len(news) == 1:
            axes[news[0]] = found.axes[olds[0]]
        elif any(found.axes[i] is not None for i in olds):
            return None
    step = operator.methodcaller("reshape", [n if axis is None else 1 for axis, n in zip(axes, after)])
    return found._replace(axes=tuple(axes), id_steps=(*found.id_steps, step))


def _sliced(found: Gathered, ranges: tuple[range, ...]) -> Gathered:
    cuts = [slice(r.start, r.stop, r.step) for r in ranges]

    def cut_table(table: Any) -> Any:
        for axis, cut in zip(found.axes, cuts):
            if axis is not None and range(table.shape[axis])[cut] != range(table.shape[axis]):
                table = lax.slice_in_dim(table, cut.start, cut.stop, cut.step, axis)
        return table

    cut_ids = operator.itemgetter(tuple(cut if axis is None else slice(None) for axis, cut in zip(found.axes, cuts)))
    return found._replace(table_steps=(*found.table_steps, cut_table), id_steps=(*found.id_steps, cut_ids))

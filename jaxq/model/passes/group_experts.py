"""Give every mixture of experts one form: a product of rows sorted by expert, the whole table, and group sizes.

`lax.ragged_dot` has that form already. A dot with `table[ids]` is rewritten, so that no expert is copied per token.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.kernels.devices import replicated
from jaxq.kernels.tiles import clipped_sizes
from jaxq.model.graph import Graph, Node, Value
from jaxq.model.moves import View, moves_of
from jaxq.model.origins import Origin
from jaxq.model.passes.gathers import Gathered, fills, gathered, indexed_axes
from jaxq.model.passes.import_jaxpr import inline
from jaxq.model.reasons import Reason
from jaxq.model.recipe import Recipe, rule_for
from jaxq.model.stored import Stored
from jaxq.ops.dot_lowering import free_axes
from jaxq.ops.ragged import ExpertAxes, without_spare_rows


class _Found(NamedTuple):
    table: Value
    rewrite: Callable[[], list[Node]]
    replaced: tuple[Node, ...] = ()  # what made the product's operand


def group_experts(
    graph: Graph,
    origins: Mapping[Value, Origin],
    recipe: Recipe,
    state: Collection[str],
    given: Collection[str],
    stored: Stored,
) -> dict[str, Reason]:
    """Rewrite the products of experts that will be codes. The result says, by path, why the others stay in float."""
    makers = {value: node for node in graph.walk() for value in node.outputs}
    in_float, replaced = dict[str, Reason](), set[Node]()

    def grouped(node: Node) -> list[Node]:
        if node.op != "product" or not all(v.is_float and 0 not in v.shape for v in (*node.inputs[:2], *node.outputs)):
            return [node]
        for found in filter(None, [_ragged(node), *(_gather_and_dot(node, side, makers, origins) for side in (1, 0))]):
            if not isinstance(view := origins.get(found.table), View) or view.path in state:
                continue
            if view.path not in given:
                if (chosen := rule_for(recipe, view.path, view.path)[1]) is None:
                    continue
                if reason := _why_float(view.path, recipe, chosen, stored):
                    in_float[view.path] = reason
                    continue
            replaced.update(found.replaced)
            return found.rewrite()
        return [node]

    for region in list(graph.regions()):
        region.nodes = [new for node in region.nodes for new in grouped(node)]
    while replaced:
        read = {*graph.outputs, *(value for node in graph.nodes for value in node.reads())}
        unread = {node for node in replaced if read.isdisjoint(node.outputs)}
        for region in graph.regions():
            region.nodes = [node for node in region.nodes if node not in unread]
        replaced = replaced - unread if unread else set()
    return in_float


def _why_float(path: str, recipe: Recipe, chosen: Recipe, stored: Stored) -> Reason | None:
    """`chosen` is the recipe of the rule that matches `path`."""
    if (recipe.experts if chosen.experts is None else chosen.experts) is False:
        return Reason.EXPERTS_OFF
    if recipe.full_integer:
        return Reason.EXPERTS_IN_FULL_INTEGER
    return Reason.NOT_STORED if path in stored.left_out else None


def _traced(fn: Callable[..., Any], inputs: list[Value], nodes: list[Node]) -> list[Value]:
    """Append the nodes of `fn(*inputs)`, and return its results."""
    first, results = len(nodes), inline(jax.make_jaxpr(fn)(*(value.aval for value in inputs)), inputs, nodes)
    for node in nodes[first:]:
        if (moves := moves_of(node)) is not None:
            node.op, node.attributes = "move", {"moves": moves}
    return results


@functools.cache
def _ragged_dot_primitive() -> Any:
    """JAX does not export it."""
    floats, sizes = jax.ShapeDtypeStruct((1, 1), jnp.float32), jax.ShapeDtypeStruct((1,), jnp.int32)
    return jax.make_jaxpr(lax.ragged_dot)(floats, floats.update(shape=(1, 1, 1)), sizes).eqns[-1].primitive


def _product(old: Node, inputs: list[Value], result: Value, axes: ExpertAxes) -> Node:
    params = {"experts": axes, "precision": old.params["precision"]}
    return dataclasses.replace(old, inputs=inputs, outputs=[result], primitive=_ragged_dot_primitive(), params=params)


def _ragged(product: Node) -> _Found | None:
    if product.name != "ragged_dot_general" or product.params["group_offset"] is not None:
        return None
    (x, table, sizes), numbers = product.inputs, product.params["ragged_dot_dimension_numbers"]
    (x_contracted, contracted), (batch, _) = (map(tuple, pair) for pair in numbers.dot_dimension_numbers)
    ragged, experts = tuple(numbers.lhs_ragged_dimensions), tuple(numbers.rhs_group_dimensions)
    if batch or not experts or len(sizes.shape) != 1 or free_axes(len(x.shape), x_contracted, ()) != ragged:
        return None

    def before(x: Array, sizes: Array) -> tuple[Array, Array]:
        """Rows of no expert may hold anything, which must not count in a range."""
        x = x.transpose(*ragged, *x_contracted)
        sizes = clipped_sizes(replicated(sizes), x.shape[0])
        return without_spare_rows(x, sizes), sizes

    def rewrite() -> list[Node]:
        nodes: list[Node] = []
        rows, clipped = _traced(before, [x, sizes], nodes)
        axes = ExpertAxes(experts, contracted, free_axes(len(table.shape), contracted, experts))
        return [*nodes, _product(product, [rows, table, clipped], product.outputs[0], axes)]

    return _Found(table, rewrite)


def _gather_and_dot(
    product: Node, side: int, makers: Mapping[Value, Node], origins: Mapping[Value, Origin]
) -> _Found | None:
    """Experts are matrices that meet an activation. Looked-up rows that meet a weight are an activation themselves."""
    if product.name != "dot_general" or isinstance(origins.get(product.inputs[1 - side]), View):
        return None
    if (found := gathered(product.inputs[side], makers)) is None:
        return None
    contracted, batch = (tuple(pair[side]) for pair in product.params["dimension_numbers"])
    free = free_axes(len(found.axes), contracted, batch)
    if [any(found.axes[i] is not None for i in part) for part in (contracted, free, batch)] != [True, True, False]:
        return None
    return _Found(found.lookup.inputs[0], lambda: _sorted_by_expert(product, side, found), found.nodes)


def _sorted_by_expert(product: Node, side: int, found: Gathered) -> list[Node]:
    """A row for each pair of a token and one of its experts."""
    x, picked, (out,) = product.inputs[1 - side], product.inputs[side], product.outputs
    x_labels, labels, out_labels = _labels(product, side)
    lengths = dict(zip(x_labels + labels, x.shape + picked.shape))
    of_table = {label: axis for label, axis in zip(labels, found.axes) if axis is not None}
    row_labels = [label for label in lengths if label not in of_table]
    inner = [x_labels[i] for i in product.params["dimension_numbers"][0][1 - side] if x_labels[i] in of_table]
    (table, indices), experts = found.lookup.inputs, indexed_axes(found.lookup)
    contracted = tuple(of_table[label] for label in inner)
    axes = ExpertAxes(experts, contracted, free_axes(len(table.shape), contracted, experts))
    outer = sorted(of_table.keys() - inner, key=of_table.__getitem__)
    count, rows = math.prod(table.shape[axis] for axis in experts), math.prod(lengths[label] for label in row_labels)

    def as_rows(x: Array, own: list[int], trailing: list[int]) -> Array:
        wanted = row_labels + trailing
        kept = [label for label in wanted if label in own]
        x = x.transpose([*map(own.index, kept), *(i for i, label in enumerate(own) if label not in kept)])
        x = x.reshape([lengths[label] if label in own else 1 for label in wanted])
        return jnp.broadcast_to(x, [lengths[label] for label in wanted]).reshape(rows, *x.shape[len(row_labels) :])

    def before(x: Array, table: Array, indices: Array) -> tuple[Array, ...]:
        x, ids = as_rows(replicated(x), x_labels, inner), as_rows(found.ids(replicated(indices)), labels, [])
        order, sizes = jnp.argsort(ids), jnp.zeros(count, jnp.int32).at[ids].add(1, mode="drop")
        return without_spare_rows(x[order], sizes), found.table(table), sizes, order, x, ids

    def after(y: Array, order: Array, x: Array, ids: Array) -> Array:
        y = y.reshape(rows, -1)[jnp.argsort(order)]
        if fills(found.lookup):  # selected twice, or a NaN fill would reach every gradient
            outside = (ids == count)[:, None]
            sums = jnp.where(outside, x.reshape(rows, -1), 0).sum(1, y.dtype, keepdims=True)
            y = jnp.where(outside, sums * jnp.asarray(found.lookup.params["fill_value"], y.dtype), y)
        own = row_labels + outer
        y = y.reshape([lengths[label] for label in own]).sum([i for i, a in enumerate(own) if a not in out_labels])
        own = [label for label in own if label in out_labels]
        y = y.transpose([*map(own.index, out_labels)]).astype(out.dtype)
        return jax.sharding.reshard(y, out.aval.sharding) if out.aval.sharding.mesh.explicit_axes else y

    nodes: list[Node] = []
    sorted_rows, table, sizes, *others = _traced(before, [x, table, indices], nodes)
    shape = rows, *(table.shape[axis] for axis in axes.free)
    result = Value(out.aval.update(shape=shape, sharding=out.aval.sharding.update(spec=jax.P())))
    nodes.append(_product(product, [sorted_rows, table, sizes], result, axes))
    (last,) = _traced(after, [result, *others], nodes)
    for node in nodes:
        node.outputs = [out if value is last else value for value in node.outputs]
    return nodes


def _labels(dot: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """A dot as an einsum: labels for the axes of its other operand, of the one on `side`, and of its result."""
    contracted, batch = dot.params["dimension_numbers"]
    left = list(range(len(dot.inputs[0].shape)))
    paired = dict(zip((*contracted[1], *batch[1]), (*contracted[0], *batch[0])))
    right = [paired.get(axis, len(left) + axis) for axis in range(len(dot.inputs[1].shape))]
    result = [*batch[0], *(label for label in left + right if label not in paired.values())]
    return (left, right, result) if side else (right, left, result)

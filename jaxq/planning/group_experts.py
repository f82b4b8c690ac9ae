"""Give every mixture of experts one form: a product of rows sorted by expert, the whole table, and group sizes.

`lax.ragged_dot` has that form already. A dot with `table[ids]` is rewritten, so that no expert is copied per token.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.devices import replicated
from jaxq.graph.gathers import Gathered, fills, gathered, indexed_axes
from jaxq.graph.import_jaxpr import inline, jaxpr_of
from jaxq.graph.moves import View
from jaxq.graph.nodes import Graph, Node, Product, Value
from jaxq.graph.origins import Origin
from jaxq.kernels.tiles import clipped_sizes
from jaxq.ops.dot_lowering import free_axes
from jaxq.ops.expert_axes import ExpertAxes
from jaxq.ops.ragged import without_spare_rows
from jaxq.planning.context import Context
from jaxq.planning.reasons import Reason
from jaxq.planning.recipe import rule_for


class _Mixture(NamedTuple):
    table: Value
    rewrite: Callable[[], list[Node]]
    replaced: tuple[Node, ...] = ()  # The nodes that made the product's operand.


def group_experts(graph: Graph, origins: Mapping[Value, Origin], context: Context) -> Graph:
    """Rewrite the products of the experts that will be held as codes."""
    chosen: dict[Node, _Mixture] = {}
    for product, path, found in _mixtures(graph, origins, context):
        if _why_float(path, context) is None:
            chosen.setdefault(product, found)
    graph = graph.rewritten(lambda node: chosen[node].rewrite() if node in chosen else [node])
    replaced = {node for found in chosen.values() for node in found.replaced}
    while replaced:
        read = {*graph.outputs, *(value for node in graph.nodes for value in node.reads())}
        unread = {node for node in replaced if read.isdisjoint(node.outputs)}
        graph, replaced = _without(graph, unread), replaced - unread if unread else set()
    return graph


def float_experts(graph: Graph, origins: Mapping[Value, Origin], context: Context) -> dict[str, Reason]:
    """Tells, by path, why the experts that `group_experts` left alone stay in float, unless a rule is the reason."""
    reasons = {path: _why_float(path, context) for _, path, _ in _mixtures(graph, origins, context)}
    return {path: reason for path, reason in reasons.items() if reason and reason is not Reason.RULE}


def _without(graph: Graph, nodes: set[Node]) -> Graph:
    return graph.rewritten(lambda node: [] if node in nodes else [node])


def _mixtures(graph: Graph, origins: Mapping[Value, Origin], context: Context) -> Iterator[tuple[Node, str, _Mixture]]:
    """Each product that can be read as a mixture of experts, with the path of its table."""
    makers = {value: node for node in graph.walk() for value in node.outputs}
    for node in graph.walk(into_opaque=False):
        if not isinstance(node, Product) or node.experts is not None:
            continue
        if all(value.is_float and 0 not in value.shape for value in (*node.inputs[:2], *node.outputs)):
            for found in _ragged(node), *(_gather_and_dot(node, side, makers, origins) for side in (1, 0)):
                if found and isinstance(view := origins.get(found.table), View) and view.path not in context.state:
                    yield node, view.path, found


def _why_float(path: str, context: Context) -> Reason | None:
    if path in context.prequantized:
        return None
    if (chosen := rule_for(context.recipe, path, path)[1]) is None:
        return Reason.RULE
    if (context.recipe.experts if chosen.experts is None else chosen.experts) is False:
        return Reason.EXPERTS_OFF
    if context.recipe.full_integer:
        return Reason.EXPERTS_IN_FULL_INTEGER
    return Reason.NOT_STORED if path in context.stored.left_out else None


def _traced(fn: Callable[..., Any], inputs: list[Value], nodes: list[Node]) -> list[Value]:
    """Append the nodes of `fn(*inputs)`, and return its results."""
    return inline(jaxpr_of(fn, *inputs), inputs, nodes)


@functools.cache
def _ragged_dot_primitive() -> Any:
    """Finds the primitive by tracing, because JAX does not export it."""
    floats, sizes = jax.ShapeDtypeStruct((1, 1), jnp.float32), jax.ShapeDtypeStruct((1,), jnp.int32)
    return jax.make_jaxpr(lax.ragged_dot)(floats, floats.update(shape=(1, 1, 1)), sizes).eqns[-1].primitive


def _product(old: Node, inputs: list[Value], result: Value, axes: ExpertAxes) -> Node:
    equation = {"primitive": _ragged_dot_primitive(), "params": {"precision": old.params["precision"]}}
    return old.recast(Product, inputs=inputs, outputs=[result], experts=axes, **equation)


def _ragged(product: Node) -> _Mixture | None:
    if product.name != "ragged_dot_general" or product.params["group_offset"] is not None:
        return None
    (x, table, sizes), numbers = product.inputs, product.params["ragged_dot_dimension_numbers"]
    (x_contracted, contracted), (batch, _) = (map(tuple, pair) for pair in numbers.dot_dimension_numbers)
    ragged, experts = tuple(numbers.lhs_ragged_dimensions), tuple(numbers.rhs_group_dimensions)
    if batch or not experts or len(sizes.shape) != 1 or free_axes(len(x.shape), x_contracted, ()) != ragged:
        return None

    def before(x: Array, sizes: Array) -> tuple[Array, Array]:
        """Clears the rows that belong to no expert. They may hold anything, which must not count in a range."""
        x = x.transpose(*ragged, *x_contracted)
        sizes = clipped_sizes(replicated(sizes), x.shape[0])
        return without_spare_rows(x, sizes), sizes

    def rewrite() -> list[Node]:
        nodes: list[Node] = []
        rows, clipped = _traced(before, [x, sizes], nodes)
        axes = ExpertAxes(experts, contracted, free_axes(len(table.shape), contracted, experts))
        return [*nodes, _product(product, [rows, table, clipped], product.outputs[0], axes)]

    return _Mixture(table, rewrite)


def _gather_and_dot(
    product: Node, side: int, makers: Mapping[Value, Node], origins: Mapping[Value, Origin]
) -> _Mixture | None:
    """Matches a dot of an activation with `table[ids]`.

    Looked-up rows that are multiplied by a weight are not experts. They are an activation themselves.
    """
    if product.name != "dot_general" or isinstance(origins.get(product.inputs[1 - side]), View):
        return None
    if (found := gathered(product.inputs[side], makers)) is None:
        return None
    contracted, batch = (tuple(pair[side]) for pair in product.params["dimension_numbers"])
    free = free_axes(len(found.axes), contracted, batch)
    if [any(found.axes[i] is not None for i in part) for part in (contracted, free, batch)] != [True, True, False]:
        return None
    return _Mixture(found.lookup.inputs[0], lambda: _sorted_by_expert(product, side, found), found.nodes)


def _sorted_by_expert(product: Node, side: int, found: Gathered) -> list[Node]:
    """Rewrites the dot as a product of experts, with a row for each pair of a token and one of its experts."""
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
        if fills(found.lookup):  # There are two selects, because with one a NaN fill would reach every gradient.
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
    return [dataclasses.replace(node, outputs=[out]) if node.outputs == [last] else node for node in nodes]


def _labels(dot: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """A dot as an einsum: labels for the axes of its other operand, of the one on `side`, and of its result."""
    contracted, batch = dot.params["dimension_numbers"]
    left = list(range(len(dot.inputs[0].shape)))
    paired = dict(zip((*contracted[1], *batch[1]), (*contracted[0], *batch[0])))
    right = [paired.get(axis, len(left) + axis) for axis in range(len(dot.inputs[1].shape))]
    result = [*batch[0], *(label for label in left + right if label not in paired.values())]
    return (left, right, result) if side else (right, left, result)

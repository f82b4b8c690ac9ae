"""Carry a batch's padding from the first argument to the values that calibration observes.

The masks are values of the graph, made by "padding" nodes, so whatever evaluates the graph computes them too.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.granularity import Shape
from jaxq.kernels.devices import replicated
from jaxq.model.graph import CONTROL_FLOW, Binding, Graph, Node, Passing, Value
from jaxq.model.passes.padding_rules import ALIGNING, FIRST_INDEX, RULES, WINDOWED, CannotFollow

# A mask; the name of the op through which it could not be followed; or None for a value with no padding.
Mask: TypeAlias = Value | str | None

_CALLS = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")


class Padding(NamedTuple):
    masks: Mapping[Value, Mask] = {}  # each is computed ahead of its value, unless a loop or a branch gives that
    copies: Mapping[Value, Value] = {}  # with NaN at padding, and computed right after the value


def follow_padding(graph: Graph, marked: Sequence[Value], observed: Collection[Value]) -> tuple[Graph, Padding]:
    """The graph's last input is true at padding, and lies over the leading axes of the `marked` inputs."""
    padding, nodes = graph.inputs[-1], list[Node]()
    follower = _Follower(set(observed), math.prod(padding.shape))
    for value in marked:
        shape = padding.shape + (1,) * (len(value.shape) - len(padding.shape))
        follower.masks[value] = _add(nodes, lambda mask, shape=shape: replicated(mask).reshape(shape), padding)
    return follower.region(graph, nodes), Padding(follower.masks, follower.copies)


def _mask(shape: Sequence[int]) -> Value:
    return Value(jax.ShapeDtypeStruct(tuple(shape), bool))


def _add_all(nodes: list[Node], fn: Callable[..., list[Any]], inputs: Sequence[Value]) -> list[Value | None]:
    """Values for the masks that `fn` returns. One that it only hands on needs no node."""
    places: list[int | None] = []

    def new_masks(*arrays: Array) -> list[Array]:
        results, given = fn(*arrays), {id(x): i for i, x in enumerate(arrays)}
        new = {id(x): x for x in results if x is not None and id(x) not in given}
        numbers = given | {key: i for i, key in enumerate(new, len(arrays))}
        places[:] = [numbers.get(id(x)) for x in results]
        return list(new.values())

    shapes = jax.eval_shape(new_masks, *(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs))
    if outputs := [_mask(like.shape) for like in shapes]:
        nodes.append(Node("padding", list(inputs), outputs, {"fn": new_masks}))
    return [None if place is None else [*inputs, *outputs][place] for place in places]


def _add(nodes: list[Node], fn: Callable[..., Array], *inputs: Value) -> Value:
    (result,) = _add_all(nodes, lambda *arrays: [fn(*arrays)], inputs)
    assert result is not None
    return result


def _sized(nodes: list[Node], mask: Mask, shape: Shape) -> Value:
    if isinstance(mask, Value):
        return mask if mask.shape == shape else _add(nodes, lambda mask: jnp.broadcast_to(mask, shape), mask)
    return _add(nodes, lambda: jnp.zeros(shape, bool))


def _joint(masks: Sequence[Mask | Shape]) -> Shape | str | None:
    """The shape that holds any of `masks`, unless one of them was lost."""
    shapes = [mask.shape if isinstance(mask, Value) else mask for mask in masks if isinstance(mask, Value | tuple)]
    return next((mask for mask in masks if isinstance(mask, str)), np.broadcast_shapes(*shapes) if shapes else None)


def _with_nan(mask: Array, x: Array) -> list[Array]:
    return [jnp.where(mask, np.nan, x)]


def _reads_any(nodes: Sequence[Node], values: Collection[Value]) -> bool:
    return any(value in values for node in nodes for value in node.inputs)


@dataclasses.dataclass
class _Follower:
    """It changes no node or region, so that it can go over a loop's body again."""

    observed: set[Value]
    rows: int
    masks: dict[Value, Mask] = dataclasses.field(default_factory=dict)
    copies: dict[Value, Value] = dataclasses.field(default_factory=dict)
    unpadded: dict[Value, Value] = dataclasses.field(default_factory=dict)  # the operand of each `pad`

    def region(self, region: Graph, first: Sequence[Node] = ()) -> Graph:
        nodes = list(first)
        self.copy(region.inputs, nodes)
        for node in region.nodes:
            self.node(node, nodes, nodes)
            self.copy(node.outputs, nodes)
        return Graph(list(region.inputs), nodes, list(region.outputs), list(region.bindings))

    def copy(self, values: Sequence[Value], nodes: list[Node]) -> None:
        for value in filter(self.observed.__contains__, values):
            self.copies.pop(value, None)
            if isinstance(mask := self.masks.get(value), Value) and value.is_float:
                self.copies[value] = Value(value.aval)
                nodes.append(Node("padding", [mask, value], [self.copies[value]], {"fn": _with_nan}))

    def node(self, node: Node, ahead: list[Node], nodes: list[Node]) -> None:
        """Add what takes the node's place to `nodes`, and what makes its masks beforehand to `ahead`."""
        if node.op in CONTROL_FLOW:
            nodes.extend(self.loop(node, ahead) if node.op in ("scan", "while") else [self.branches(node)])
        elif node.regions and (node.primitive is None or node.name in _CALLS):
            nodes.append(self.layer(node, ahead))
        else:
            self.masks.update(zip(node.outputs, self.primitive(node, ahead), strict=True))
            nodes.append(node)

    def primitive(self, node: Node, nodes: list[Node]) -> Sequence[Mask]:
        masks, rule, count = [self.masks.get(value) for value in node.inputs], RULES.get(node.name), len(node.outputs)
        known = list(dict.fromkeys(mask for mask in masks if isinstance(mask, Value)))
        lost = next((mask for mask in masks if isinstance(mask, str)), None)
        if not known or (lost and rule not in ALIGNING):
            return [lost] * count
        if rule is None:
            return [node.name] * count
        if node.name == "pad" and all(min(each) >= 0 == each[2] for each in node.params["padding_config"]):
            self.unpadded[node.outputs[0]] = node.inputs[0]
        elif node.op == "quantizer" and node.inputs[0] in self.unpadded:
            self.unpadded[node.outputs[0]] = self.unpadded[node.inputs[0]]
        inner = self.masks.get(source) if (source := self.unpadded.get(node.inputs[0])) else None
        if rule in WINDOWED and len(known) == 1 and isinstance(inner, Value):  # as if it were the window's own padding
            masks[0] = known[0] = inner

        def results(*arrays: Array) -> list[Any]:
            given: dict[Mask, Array] = dict(zip(known, arrays))
            found = rule(node, [given.get(mask) for mask in masks], [replicated(x) for x in arrays[len(known) :]])
            return found if isinstance(found, list) else [found] * count

        try:
            found = _add_all(nodes, results, known + node.inputs[FIRST_INDEX.get(node.name, len(masks)) :])
        except CannotFollow:
            return [node.name] * count
        return [lost if lost and (mask is None or math.prod(mask.shape) < self.rows) else mask for mask in found]

    def layer(self, node: Node, nodes: list[Node]) -> Node:
        """A recognised layer or a call. Its masks are made ahead of it, where the nodes after it can read them."""
        body, ahead, inside = node.regions[0], list[Node](), list[Node]()
        given = [None if i is None else node.inputs[i] for i, _ in body.bindings]
        self.masks.update((value, outer and self.masks.get(outer)) for value, outer in zip(body.inputs, given))
        for inner in body.nodes:
            self.node(inner, ahead, inside)
            self.copy([value for value in inner.outputs if value not in node.outputs], inside)
        hidden = {*body.inputs, *(value for inner in inside for value in inner.outputs)}
        masks = [self.masks.get(value) for value in body.outputs]
        if None in given or len(masks) != len(node.outputs) or _reads_any(ahead, hidden) or hidden.intersection(masks):
            lost = node.name if any(map(self.masks.get, node.inputs)) else None
            self.masks.update(dict.fromkeys([*hidden, *node.outputs], lost))
            self.copy(list(hidden), [])
            return node
        nodes += ahead
        self.masks.update(zip(node.outputs, masks))
        return node if node.primitive else dataclasses.replace(node, regions=(Graph([], inside, body.outputs),))

    def branches(self, node: Node) -> Node:
        """A `cond`, or a `checkpoint` as its one branch."""
        regions, outputs = tuple(map(self.region, node.regions)), list(node.outputs)
        for i, value in enumerate(node.outputs):
            masks = [self.masks.get(region.outputs[i]) for region in regions]
            if not isinstance(shape := _joint(masks), tuple):
                self.masks[value] = shape
                continue
            for region, mask in zip(regions, masks):
                region.outputs.append(_sized(region.nodes, mask, shape))
            outputs.append(_mask(shape))
            self.masks[value] = outputs[-1]
        return dataclasses.replace(node, outputs=outputs, regions=regions)

    def loop(self, node: Node, nodes: list[Node]) -> list[Node]:
        body, first, over_rows = node.regions[-1], list[Node](), False
        count = sum(passing is Passing.CARRIED for _, passing in body.bindings)
        for value, outer in zip(body.inputs, node.inputs):
            self.masks[value] = self.masks.get(outer)
        for value in body.inputs[count:]:
            if isinstance(mask := self.masks[value], Value):
                over_rows |= mask.shape[0] > 1
                self.masks[value] = _add(
                    first, lambda m, i: jnp.asarray(m)[i % len(m)], mask, node.attributes["counter"]
                )
        if over_rows:
            return self.recurrence(node, first, count)
        loop = self.carrying(node, nodes, first, count)
        return [self.stacking(loop, body.outputs[count:], node.outputs[count:])]

    def carrying(self, node: Node, nodes: list[Node], first: list[Node], count: int) -> Node:
        """A loop that carries a mask for each value that it carries, as one over layers does."""
        body, starts = node.regions[-1], [self.masks.get(value) for value in node.inputs[:count]]
        shapes, last = [_joint([mask]) for mask in starts], None
        if node.op == "while" and node.regions[0].outputs[0].shape:  # under vmap, rows stop one by one
            shapes = [node.name] * count if any(map(self.masks.get, node.reads())) else shapes
        while shapes != last:
            for values in body.inputs, node.outputs:
                self.masks.update(zip(values, (_mask(s) if isinstance(s, tuple) else s for s in shapes)))
            new, last = self.region(body, first), shapes
            shapes = [_joint([shape, self.masks.get(value)]) for shape, value in zip(shapes, body.outputs)]
        carried = {i: shape for i, shape in enumerate(shapes) if isinstance(shape, tuple)}

        def with_masks(values: list[Value], masks: Sequence[Any]) -> list[Value]:
            return [*values[:count], *masks, *values[count:]]

        ends = [_sized(new.nodes, self.masks.get(body.outputs[i]), shape) for i, shape in carried.items()]
        new.inputs = with_masks(body.inputs, [self.masks[body.inputs[i]] for i in carried])
        new.outputs = with_masks(body.outputs, ends)
        kinds = [Passing.CARRIED] * len(carried) + [passing for _, passing in body.bindings]
        new.bindings = [Binding(*pair) for pair in enumerate(kinds)]
        conditions = [
            Graph(with_masks(test.inputs, list(map(_mask, carried.values()))), test.nodes, test.outputs, new.bindings)
            for test in node.regions[:-1]
        ]
        return dataclasses.replace(
            node,
            inputs=with_masks(node.inputs, [_sized(nodes, starts[i], shape) for i, shape in carried.items()]),
            outputs=with_masks(node.outputs, [self.masks[node.outputs[i]] for i in carried]),
            regions=(*conditions, new),
        )

    def recurrence(self, node: Node, first: list[Node], count: int) -> list[Node]:
        """A scan over the padded axis. Its state is padding at the steps that are, and not for ever after."""
        (body,) = node.regions
        early, hidden = list(first), set(body.inputs)
        for inner in self.region(body).nodes:  # the masks that a step alone gives its new state
            if inner.op == "padding" and not _reads_any([inner], hidden):
                early.append(inner)
            else:
                hidden.update(inner.outputs)
        masks = [self.masks.get(value) for value in body.outputs[:count]]
        self.masks.update(zip(body.inputs, ["scan" if mask in hidden else mask for mask in masks]))
        scan = dataclasses.replace(node, regions=(self.region(body, early),))
        nodes = [self.stacking(scan, body.outputs, node.outputs)]
        for value in node.outputs[:count]:  # the last state is real if any step was
            if isinstance(mask := self.masks[value], Value):
                self.masks[value] = _add(nodes, lambda mask: mask.all(0), mask)
        return nodes

    def stacking(self, scan: Node, steps: Sequence[Value], results: Sequence[Value]) -> Node:
        """`scan`, which also stacks the masks of these values of its body."""
        outputs = list(scan.outputs)
        for step, result in zip(steps, results, strict=True):
            mask = self.masks.get(step)
            if isinstance(mask, Value):
                scan.regions[0].outputs.append(mask)
                outputs.append(mask := _mask((scan.attributes["length"], *mask.shape)))
            self.masks[result] = mask
        return dataclasses.replace(scan, outputs=outputs)

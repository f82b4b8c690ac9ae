"""Carry a batch's padding from the first argument to the values that calibration observes.

The masks are values of the graph, made by `MaskNode`s, so whatever evaluates the graph computes them too.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.collect.batches import arrays_in_first_argument
from jaxq.collect.padding_rules import ALIGNING, FIRST_INDEX, RULES, WINDOWED, CannotFollow
from jaxq.core.devices import replicated
from jaxq.core.granularity import Shape
from jaxq.core.warn import listed, warn
from jaxq.graph.dependence import depending_on
from jaxq.graph.nodes import Alias, Binding, ControlFlow, Graph, Group, Node, Passing, Scan, ShardMap, Value, While
from jaxq.graph.trees import Partitioned
from jaxq.planning.program import Padding, Program

# This is a value's mask, or the name of the op at which the mask was lost, or None if the value has no padding.
Mask: TypeAlias = Value | str | None

_CALLS = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MaskNode(Node):
    """Computes masks, or a copy of a value that has NaN at padding."""

    kind_name = "padding"

    fn: Callable[..., Sequence[Any]]

    def compute(self, *inputs: Any) -> list[Any]:
        return list(self.fn(*inputs))


def with_padding(program: Program, call: Partitioned) -> Program:
    """Adds the masks to the program, if the call is a batch that marks any padding."""
    if not call.structure.padding:
        return program
    names = {value: grid.name for grid in program.grids for value in grid.observed}
    names |= {site.input: site.name for site in program.sites}
    marked = program.arguments[: arrays_in_first_argument(call)]
    graph, padding = follow_padding(program.graph, marked, [*names, *program.graph.outputs])
    data = depending_on(program.graph, program.arguments)
    _warn_if_lost({name: padding.masks.get(value) for value, name in names.items() if value in data})
    return dataclasses.replace(program, graph=graph, padding=padding)


def _warn_if_lost(masks: dict[str, Mask]) -> None:
    for op in dict.fromkeys(mask for mask in masks.values() if not isinstance(mask, Value)):
        cause = f"it cannot be followed through {op}" if op else "their input does not come from the first argument"
        warn(
            f"Any padding counts as data at {listed([name for name, mask in masks.items() if mask == op])}, because "
            f"{cause}. If padding reaches these sites, calibrate on batches that have none."
        )


def follow_padding(graph: Graph, marked: Sequence[Value], observed: Collection[Value]) -> tuple[Graph, Padding]:
    """Returns the graph with its mask nodes, and the masks and NaN copies of its values.

    The graph's last input is true at padding, and lies over the leading axes of the `marked` inputs.
    """
    padding, nodes = graph.inputs[-1], list[Node]()
    follower = _Follower(set(observed), math.prod(padding.shape))
    for value in marked:
        shape = padding.shape + (1,) * (len(value.shape) - len(padding.shape))
        follower.masks[value] = _append_mask(nodes, lambda mask, shape=shape: replicated(mask).reshape(shape), padding)
    return follower.region(graph, nodes), Padding(follower.masks, follower.copies)


def _mask(shape: Sequence[int]) -> Value:
    return Value(jax.ShapeDtypeStruct(tuple(shape), bool))


def _append_masks(nodes: list[Node], fn: Callable[..., list[Any]], inputs: Sequence[Value]) -> list[Value | None]:
    """Appends a node for the masks that `fn` computes, and returns their values.

    A mask that `fn` returns unchanged keeps its value, and needs no node.
    """
    places: list[int | None] = []

    def new_masks(*arrays: Array) -> list[Array]:
        results, given = fn(*arrays), {id(x): i for i, x in enumerate(arrays)}
        new = {id(x): x for x in results if x is not None and id(x) not in given}
        numbers = given | {key: i for i, key in enumerate(new, len(arrays))}
        places[:] = [numbers.get(id(x)) for x in results]
        return list(new.values())

    shapes = jax.eval_shape(new_masks, *(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs))
    if outputs := [_mask(like.shape) for like in shapes]:
        nodes.append(MaskNode(list(inputs), outputs, fn=new_masks))
    return [None if place is None else [*inputs, *outputs][place] for place in places]


def _append_mask(nodes: list[Node], fn: Callable[..., Array], *inputs: Value) -> Value:
    (result,) = _append_masks(nodes, lambda *arrays: [fn(*arrays)], inputs)
    assert result is not None
    return result


def _broadcast_mask(nodes: list[Node], mask: Mask, shape: Shape) -> Value:
    """Returns the mask broadcast to `shape`, or an all-false mask if there is none."""
    if isinstance(mask, Value):
        return mask if mask.shape == shape else _append_mask(nodes, lambda mask: jnp.broadcast_to(mask, shape), mask)
    return _append_mask(nodes, lambda: jnp.zeros(shape, bool))


def _joint_shape(masks: Sequence[Mask | Shape]) -> Shape | str | None:
    """Returns the shape that `masks` broadcast to, or the op's name if one was lost, or None if there are none."""
    shapes = [mask.shape if isinstance(mask, Value) else mask for mask in masks if isinstance(mask, Value | tuple)]
    return next((mask for mask in masks if isinstance(mask, str)), np.broadcast_shapes(*shapes) if shapes else None)


def _with_nan(mask: Array, x: Array) -> list[Array]:
    return [jnp.where(mask, np.nan, x)]


def _reads_any(nodes: Sequence[Node], values: Collection[Value]) -> bool:
    return any(value in values for node in nodes for value in node.inputs)


@dataclasses.dataclass
class _Follower:
    """Follows masks through a graph.

    It appends only to the regions that it has made itself, so it can go over a loop's body more than once.
    """

    observed: set[Value]
    rows: int
    masks: dict[Value, Mask] = dataclasses.field(default_factory=dict)
    copies: dict[Value, Value] = dataclasses.field(default_factory=dict)
    unpadded: dict[Value, Value] = dataclasses.field(default_factory=dict)  # This maps each `pad` to its operand.

    def region(self, region: Graph, first: Sequence[Node] = ()) -> Graph:
        nodes = list(first)
        self.copy(region.inputs, nodes)
        for node in region.nodes:
            self.node(node, nodes, nodes)
            self.copy(node.outputs, nodes)
        return Graph(list(region.inputs), nodes, list(region.outputs), list(region.bindings))

    def copy(self, values: Sequence[Value], nodes: list[Node]) -> None:
        """Appends, for each observed value that has a mask, a node that copies it with NaN at padding."""
        for value in filter(self.observed.__contains__, values):
            self.copies.pop(value, None)
            if isinstance(mask := self.masks.get(value), Value) and value.is_float:
                self.copies[value] = Value(value.aval)
                nodes.append(MaskNode([mask, value], [self.copies[value]], fn=_with_nan))

    def node(self, node: Node, ahead: list[Node], nodes: list[Node]) -> None:
        """Appends the node's replacement to `nodes`, and the nodes that must compute its masks first to `ahead`."""
        if isinstance(node, ShardMap):  # A mask is not split with its value, so it is lost here.
            lost = [node.name if self.masks.get(value) else None for value in node.inputs]
            self.masks.update(zip(node.regions[0].inputs, lost))
        if isinstance(node, ControlFlow):
            nodes.extend(self.loop(node, ahead) if isinstance(node, Scan | While) else [self.branches(node)])
        elif isinstance(node, Group) or (node.regions and node.name in _CALLS):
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
        if node.name == "pad" and all(min(ends) >= 0 and not gap for *ends, gap in node.params["padding_config"]):
            self.unpadded[node.outputs[0]] = node.inputs[0]
        elif isinstance(node, Alias) and node.inputs[0] in self.unpadded:
            self.unpadded[node.outputs[0]] = self.unpadded[node.inputs[0]]
        inner = self.masks.get(source) if (source := self.unpadded.get(node.inputs[0])) else None
        # Treat an explicit `pad` before a convolution or a pool as the window's own padding.
        if rule in WINDOWED and len(known) == 1 and isinstance(inner, Value):
            masks[0] = known[0] = inner

        def results(*arrays: Array) -> list[Any]:
            given: dict[Mask, Array] = dict(zip(known, arrays))
            found = rule(node, [given.get(mask) for mask in masks], [replicated(x) for x in arrays[len(known) :]])
            return found if isinstance(found, list) else [found] * count

        try:
            found = _append_masks(nodes, results, known + node.inputs[FIRST_INDEX.get(node.name, len(masks)) :])
        except CannotFollow:
            return [node.name] * count
        return [lost if lost and (mask is None or math.prod(mask.shape) < self.rows) else mask for mask in found]

    def layer(self, node: Node, nodes: list[Node]) -> Node:
        """Follows a recognised layer or a call. Its masks are made before it, where later nodes can read them."""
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
        """Follows a `cond`, or a `checkpoint`, which is treated as a `cond` with one branch."""
        regions, outputs = tuple(map(self.region, node.regions)), list(node.outputs)
        for i, value in enumerate(node.outputs):
            masks = [self.masks.get(region.outputs[i]) for region in regions]
            if not isinstance(shape := _joint_shape(masks), tuple):
                self.masks[value] = shape
                continue
            for region, mask in zip(regions, masks):
                region.outputs.append(_broadcast_mask(region.nodes, mask, shape))
            outputs.append(_mask(shape))
            self.masks[value] = outputs[-1]
        return dataclasses.replace(node, outputs=outputs, regions=regions)

    def loop(self, node: ControlFlow, nodes: list[Node]) -> list[Node]:
        body, count, first, over_rows = node.regions[-1], node.carried, list[Node](), False
        for value, outer in zip(body.inputs, node.inputs):
            self.masks[value] = self.masks.get(outer)
        for value in body.inputs[count:]:
            if isinstance(mask := self.masks[value], Value) and isinstance(node, Scan):
                over_rows |= mask.shape[0] > 1
                self.masks[value] = _append_mask(first, lambda m, i: jnp.asarray(m)[i % len(m)], mask, node.counter)
        if over_rows:
            return self.recurrence(node, first, count)
        loop = self.carrying(node, nodes, first, count)
        return [self.stacking(loop, body.outputs[count:], node.outputs[count:])]

    def carrying(self, node: Node, nodes: list[Node], first: list[Node], count: int) -> Node:
        """Makes a loop, such as one over layers, carry a mask for each value that it carries."""
        body, starts = node.regions[-1], [self.masks.get(value) for value in node.inputs[:count]]
        shapes, last = [_joint_shape([mask]) for mask in starts], None
        # Under vmap each row stops at its own step, so the masks are lost.
        if isinstance(node, While) and node.regions[0].outputs[0].shape:
            shapes = [node.name] * count if any(map(self.masks.get, node.reads())) else shapes
        while shapes != last:
            for values in body.inputs, node.outputs:
                self.masks.update(zip(values, (_mask(s) if isinstance(s, tuple) else s for s in shapes)))
            new, last = self.region(body, first), shapes
            shapes = [_joint_shape([shape, self.masks.get(value)]) for shape, value in zip(shapes, body.outputs)]
        carried = {i: shape for i, shape in enumerate(shapes) if isinstance(shape, tuple)}

        def with_masks(values: list[Value], masks: Sequence[Any]) -> list[Value]:
            return [*values[:count], *masks, *values[count:]]

        ends = [_broadcast_mask(new.nodes, self.masks.get(body.outputs[i]), shape) for i, shape in carried.items()]
        inputs = with_masks(body.inputs, [self.masks[body.inputs[i]] for i in carried])
        kinds = [Passing.CARRIED] * len(carried) + [passing for _, passing in body.bindings]
        new = Graph(inputs, new.nodes, with_masks(body.outputs, ends), [Binding(*pair) for pair in enumerate(kinds)])
        conditions = [
            Graph(with_masks(test.inputs, list(map(_mask, carried.values()))), test.nodes, test.outputs, new.bindings)
            for test in node.regions[:-1]
        ]
        return dataclasses.replace(
            node,
            inputs=with_masks(node.inputs, [_broadcast_mask(nodes, starts[i], shape) for i, shape in carried.items()]),
            outputs=with_masks(node.outputs, [self.masks[node.outputs[i]] for i in carried]),
            regions=(*conditions, new),
        )

    def recurrence(self, node: Node, first: list[Node], count: int) -> list[Node]:
        """Follows a scan over the padded axis. Its state counts as padding at padded steps only, not after them."""
        (body,) = node.regions
        early, hidden = list(first), set(body.inputs)
        for inner in self.region(body).nodes:  # Keep the masks that follow from the step's inputs alone.
            if isinstance(inner, MaskNode) and not _reads_any([inner], hidden):
                early.append(inner)
            else:
                hidden.update(inner.outputs)
        masks = [self.masks.get(value) for value in body.outputs[:count]]
        self.masks.update(zip(body.inputs, ["scan" if mask in hidden else mask for mask in masks]))
        scan = dataclasses.replace(node, regions=(self.region(body, early),))
        nodes = [self.stacking(scan, body.outputs, node.outputs)]
        for value in node.outputs[:count]:  # The final state is padding only if every step was.
            if isinstance(mask := self.masks[value], Value):
                self.masks[value] = _append_mask(nodes, lambda mask: mask.all(0), mask)
        return nodes

    def stacking(self, scan: Node, steps: Sequence[Value], results: Sequence[Value]) -> Node:
        """Returns `scan` with extra outputs that stack the masks of `steps`, which are values of its body."""
        outputs = list(scan.outputs)
        for step, result in zip(steps, results, strict=True):
            mask = self.masks.get(step)
            if isinstance(mask, Value) and isinstance(scan, Scan):
                scan.regions[0].outputs.append(mask)
                outputs.append(mask := _mask((scan.length, *mask.shape)))
            self.masks[result] = mask
        return dataclasses.replace(scan, outputs=outputs)

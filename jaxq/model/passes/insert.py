"""Make quantization explicit: a new graph in which weights and sites' activations are codes.

A weight stays codes through shape ops, scans and lookups for as long as its scales can follow. Wherever they cannot,
and for every other reader, there is a "dequantize" node. Nothing is left to decide when the graph runs.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from jaxq.core.qtensor import QTensor, grid_of, stored_codes, unflatten_qtensor
from jaxq.model.graph import Binding, Graph, Node, Passing, Value
from jaxq.model.moves import Move
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import describe
from jaxq.model.sites import Site
from jaxq.ops.shape import batched, reshaped_granularity
from jaxq.ops.sharding import sharding_problem


class QuantizedGraph(NamedTuple):
    graph: Graph
    codes: dict[Value, Value]  # for each float value that is held as codes, the value of those
    grids: dict[str, Value]  # by site, the calibrated grid of its activation
    in_float: list[InFloat]  # the sites that get their weight as floats

    def inputs(self, weights: Mapping[Value, QTensor], grids: Mapping[str, Any]) -> dict[Value, Any]:
        """The quantized inputs, for `evaluate`."""
        return {self.codes[v]: q for v, q in weights.items()} | {v: grids[name] for name, v in self.grids.items()}


def insert_conversions(graph: Graph, weights: Mapping[Value, QTensor], beside_float: bool = False) -> QuantizedGraph:
    """Only the shapes and types of `weights` are read.

    With `beside_float` the model stays in float, and each site's quantized form is its product's region.
    """
    inserter = _Inserter(beside_float)
    for value, q in weights.items():
        leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in (stored_codes(q), *q._leaves)]
        inserter.hold(value, unflatten_qtensor(q._static, leaves))
    return QuantizedGraph(inserter.region(graph), inserter.codes, inserter.grids, inserter.in_float)


@dataclasses.dataclass
class _Inserter:
    beside_float: bool
    codes: dict[Value, Value] = dataclasses.field(default_factory=dict)
    shapes: dict[Value, QTensor] = dataclasses.field(default_factory=dict)  # what those hold, with no data
    grids: dict[str, Value] = dataclasses.field(default_factory=dict)
    stopped_by: dict[Value, str] = dataclasses.field(default_factory=dict)  # the op that a weight's scales did not pass
    in_float: list[InFloat] = dataclasses.field(default_factory=list)

    def hold(self, value: Value, like: QTensor) -> Value:
        self.codes[value], self.shapes[value] = (
            Value(value.aval, quantized=f"{like.dtype} {grid_of(like).describe()}"),
            like,
        )
        return self.codes[value]

    def floats(self, value: Value, nodes: list[Node], reader: Node | None = None, force: bool = False) -> Value:
        if value not in self.codes or (self.beside_float and not force):
            return value
        nodes.append(Node("dequantize", [self.codes[value]], [Value(value.aval)], context=reader and reader.context))
        return nodes[-1].outputs[0]

    def region(self, region: Graph) -> Graph:
        nodes: list[Node] = []
        for node in region.nodes:
            on_codes = node.op == "move" and self.move(node, nodes)
            if node.op == "product" and "site" in node.attributes:
                self.site(node, nodes)
            elif node.op == "lookup" and not self.beside_float and _reads_rows(node, self.shapes.get(node.inputs[0])):
                inputs = [self.codes[node.inputs[0]], node.inputs[1]]
                nodes.append(dataclasses.replace(node, op="lookup_codes", inputs=inputs))
            elif node.regions and node.op != "opaque":
                self.control_flow(node, nodes)
            elif self.beside_float or not on_codes:
                nodes.append(dataclasses.replace(node, inputs=[self.floats(v, nodes, node) for v in node.inputs]))
        return Graph(region.inputs, nodes, [self.floats(value, nodes) for value in region.outputs], region.bindings)

    def move(self, node: Node, nodes: list[Node]) -> bool:
        """Repeat a shape op on the codes, if its operand has any and their scales can follow."""
        source, *starts = node.inputs
        if (like := self.shapes.get(source)) is not None and _can_be_placed(node, like):
            moved = [_after(moves, like) for moves in node.attributes["moves"]]
            if all(result is not None for result in moved):
                outputs = [self.hold(value, result) for value, result in zip(node.outputs, moved) if result is not None]
                nodes.append(
                    dataclasses.replace(node, op="move_codes", inputs=[self.codes[source], *starts], outputs=outputs)
                )
                return True
        self.stopped_by |= dict.fromkeys(node.outputs, self.stopped_by.get(source, node.name))
        return False

    def control_flow(self, node: Node, nodes: list[Node]) -> None:
        """A scan slices a stack of weights as codes."""
        body, stacks = node.regions[-1], {}
        for value, (operand, passing) in zip(body.inputs, body.bindings):
            outer = node.inputs[operand or 0]
            if passing is Passing.SLICED and outer in self.shapes and self.shapes[outer].shape == outer.shape:
                stacks[value] = Value(outer.aval, quantized=self.codes[outer].quantized)
                nodes.append(Node("batched", [self.codes[outer]], [stacks[value]], context=node.context))
                stack = jax.eval_shape(batched, self.shapes[outer])
                self.hold(value, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack))
            elif outer in self.stopped_by:
                self.stopped_by[value] = self.stopped_by[outer]
        regions = tuple(map(self.region, node.regions))
        if stacks:
            # Carried inputs come first, so the codes can go last.
            kept = [i for i, value in enumerate(body.inputs) if self.beside_float or value not in stacks]
            regions[0].inputs = [body.inputs[i] for i in kept] + [self.codes[value] for value in stacks]
            passing_of = [body.bindings[i].passing for i in kept] + [Passing.SLICED] * len(stacks)
            regions[0].bindings = [Binding(*pair) for pair in enumerate(passing_of)]
            inputs = [self.floats(node.inputs[i], nodes, node) for i in kept] + list(stacks.values())
        else:
            inputs = [self.floats(value, nodes, node) for value in node.inputs]
        nodes.append(dataclasses.replace(node, inputs=inputs, regions=regions))

    def site(self, product: Node, nodes: list[Node]) -> None:
        site: Site = product.attributes["site"]
        weight, x, own = product.inputs[site.side], site.input, []
        if site.activations is not None:
            if site.is_static:
                self.grids[site.name] = Value(None, quantized="grid")
            grid = [self.grids[site.name], *site.layer] if site.is_static else []
            x = Value(x.aval, quantized=describe(site.activations, "tensor"))
            own.append(Node("quantize", [site.input, *grid], [x], {"site": site}, context=product.context))
        if weight in self.shapes and self.shapes[weight].shape == weight.shape:
            weight = self.codes[weight]
        else:
            self.in_float.append(InFloat(site.name, Reason.DEQUANTIZED, (self.stopped_by.get(weight, "reshape"),)))
            weight = self.floats(weight, own, product, force=True)
        own.append(dataclasses.replace(product, op="quantized_product", inputs=list(site.operands(weight, x))))
        nodes += (
            [dataclasses.replace(product, regions=(Graph([], own, product.outputs),))] if self.beside_float else own
        )


def _after(moves: tuple[Move, ...], like: QTensor) -> QTensor | None:
    """The shapes of a tensor after `moves`, or None if they would scatter the values that share a scale."""
    for move in moves:
        grid, shape = grid_of(like), move.after if move.kind == "reshape" else move.before
        if shape != like.shape and reshaped_granularity(like.shape, grid.counts, grid.blocks, shape) is None:
            return None
        like = jax.eval_shape(_from_the_origin(move), like)
    return like


def _from_the_origin(move: Move) -> Callable[[QTensor], QTensor]:
    return lambda q: move.apply(q, [0] * len(move.before))


def placement_of(node: Node) -> NamedSharding | None:
    place = node.params.get({"reshard": "dst_sharding", "sharding_constraint": "sharding"}.get(node.name, ""))
    return place if isinstance(place, NamedSharding) else None


def _can_be_placed(node: Node, like: QTensor) -> bool:
    if (place := placement_of(node)) is None:
        return True
    changes_mesh = node.name == "reshard" and not place.mesh.explicit_axes  # which only an array can
    return not changes_mesh and sharding_problem(like, place.mesh, place.spec) is None


def _reads_rows(lookup: Node, table: QTensor | None) -> bool:
    """Whether a gather is an embedding lookup in a table of codes."""
    (stored, indices), (out,), numbers = lookup.inputs, lookup.outputs, lookup.params["dimension_numbers"]
    return (
        table is not None
        and table.shape == stored.shape
        and not out.aval.sharding.mesh.explicit_axes  # there only the equation itself knows where its rows go
        and numbers.start_index_map == (0,)
        and tuple(lookup.params["slice_sizes"]) == (1, *stored.shape[1:])
        and numbers.offset_dims == tuple(range(len(indices.shape) - 1, len(out.shape)))
    )

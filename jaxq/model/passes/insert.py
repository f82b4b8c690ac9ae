"""Make quantization explicit: a new graph in which weights and sites' activations are codes.

A weight stays codes through shape ops, scans and lookups for as long as its scales can follow. Wherever they cannot,
and for every other reader, there is a "dequantize" node. In a full-integer model the values between the integer ops are
codes as well. Nothing is left to decide when the graph runs.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from jaxq.core.qtensor import QTensor, as_sorted, describe_grid, grid_of, stored_codes, unflatten_qtensor
from jaxq.model.graph import Binding, Graph, Node, Passing, Value
from jaxq.model.integer_ops import Dataflow, IntegerOp, Layers, SharedGrid, bias_key, smoothing_key
from jaxq.model.moves import Move
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import describe
from jaxq.model.sites import Site
from jaxq.ops.shape import batched, reshaped_granularity
from jaxq.ops.sharding import sharding_problem


class QuantizedGraph(NamedTuple):
    graph: Graph
    codes: dict[Value, Value]  # for each float value that is held as codes, the value of those
    grids: dict[str, Value]  # the calibrated grids, by their keys in `qmodel`
    vectors: dict[str, Value]  # folded biases and smoothing's multipliers, likewise
    in_float: list[InFloat]  # the sites that get their weight as floats

    def inputs(self, weights: Mapping[Value, QTensor], qmodel: Any) -> dict[Value, Any]:
        """The quantized inputs, for `evaluate`."""
        found: dict[Value, Any] = {self.codes[value]: q for value, q in weights.items()}
        found |= {value: qmodel["activations"][key] for key, value in self.grids.items()}
        return found | {value: qmodel["params"][key] for key, value in self.vectors.items()}


def insert_conversions(
    graph: Graph, flow: Dataflow, weights: Mapping[Value, QTensor], beside_float: bool = False
) -> QuantizedGraph:
    """Only the shapes and types of `weights` are read.

    With `beside_float` the model stays in float, and each site's quantized form is the last region of its node.
    """
    inserter = _Inserter(flow, beside_float)
    for value, q in weights.items():
        leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in (stored_codes(q), *q._leaves)]
        inserter.hold(value, unflatten_qtensor(q._static, leaves))
    return QuantizedGraph(inserter.region(graph), inserter.codes, inserter.grids, inserter.vectors, inserter.in_float)


@dataclasses.dataclass
class _Inserter:
    flow: Dataflow
    beside_float: bool
    codes: dict[Value, Value] = dataclasses.field(default_factory=dict)
    shapes: dict[Value, QTensor] = dataclasses.field(default_factory=dict)  # what those hold, with no data
    grids: dict[str, Value] = dataclasses.field(default_factory=dict)
    vectors: dict[str, Value] = dataclasses.field(default_factory=dict)
    stopped_by: dict[Value, str] = dataclasses.field(default_factory=dict)  # the op that a weight's scales did not pass
    in_float: list[InFloat] = dataclasses.field(default_factory=list)

    def hold(self, value: Value, like: QTensor) -> Value:
        self.codes[value], self.shapes[value] = (
            Value(value.aval, quantized=f"{like.dtype} {describe_grid(like)}"),
            like,
        )
        return self.codes[value]

    def floats(self, value: Value, nodes: list[Node], reader: Node | None = None, force: bool = False) -> Value:
        is_needed_unrounded = value in self.flow.entries and value in self.flow.unrounded
        if value not in self.codes or is_needed_unrounded or (self.beside_float and not force):
            return value
        nodes.append(Node("dequantize", [self.codes[value]], [Value(value.aval)], context=reader and reader.context))
        return nodes[-1].outputs[0]

    def crossing(self, value: Value, nodes: list[Node], reader: Node | None = None) -> Value:
        """A value as it enters or leaves a region: as floats, and unrounded if it was floats."""
        return value if value in self.flow.entries else self.floats(value, nodes, reader)

    def region(self, region: Graph) -> Graph:
        nodes: list[Node] = []
        self.enter(region.inputs, nodes)
        for node in region.nodes:
            on_codes = node.op == "move" and self.move(node, nodes)
            if node.op == "product" and "site" in node.attributes:
                self.site(node, nodes)
            elif node.op == "integer_group":
                self.integer_group(node, nodes)
            elif node.op == "lookup" and not self.beside_float and _reads_rows(node, self.shapes.get(node.inputs[0])):
                inputs = [self.codes[node.inputs[0]], node.inputs[1]]
                nodes.append(dataclasses.replace(node, op="lookup_codes", inputs=inputs))
            elif node.regions and node.op != "opaque":
                self.control_flow(node, nodes)
            elif self.beside_float or not on_codes:
                nodes.append(dataclasses.replace(node, inputs=[self.floats(v, nodes, node) for v in node.inputs]))
            self.enter(node.outputs, nodes)
        return Graph(region.inputs, nodes, [self.crossing(value, nodes) for value in region.outputs], region.bindings)

    def enter(self, values: list[Value], nodes: list[Node]) -> None:
        """Quantize those of `values` that go from floats into the integer ops."""
        for value in () if self.beside_float else filter(self.flow.entries.__contains__, values):
            self.codes[value] = self.quantize(value, nodes)

    def quantize(self, value: Value, nodes: list[Node]) -> Value:
        grid = self.flow.grids[value]
        inputs = [value, self.grid(grid, nodes)]
        nodes.append(Node("quantize_shared", inputs, [_on_grid(value, grid)], {"grid": grid}))
        return nodes[-1].outputs[0]

    def grid(self, grid: SharedGrid, nodes: list[Node]) -> Value:
        return _of_layer(self.grids.setdefault(grid.name, Value(None, quantized="grid")), grid.layers, nodes)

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
            inputs = [self.crossing(node.inputs[i], nodes, node) for i in kept] + list(stacks.values())
        else:
            inputs = [self.crossing(value, nodes, node) for value in node.inputs]
        nodes.append(dataclasses.replace(node, inputs=inputs, regions=regions))

    def site(self, product: Node, nodes: list[Node]) -> None:
        site, own = product.attributes["site"], list[Node]()
        operands = site.operands(self.weight(site, own), self.own_activation(site, site.input, own))
        own.append(dataclasses.replace(product, op="quantized_product", inputs=[*operands, *site.routing]))
        nodes += (
            [dataclasses.replace(product, regions=(Graph([], own, product.outputs),))] if self.beside_float else own
        )

    def own_activation(self, site: Site, x: Value, nodes: list[Node]) -> Value:
        if site.smoothing:
            stored = self.vectors.setdefault(smoothing_key(site.smoothing), Value(None, quantized="vector"))
            inputs = [x, _of_layer(stored, Layers(site.layer, site.stack), nodes)]
            nodes.append(Node("smooth", inputs, [x := Value(x.aval)], {"site": site}, context=site.product.context))
        if site.activations is None:
            return x
        if site.is_static:
            self.grids[site.name] = Value(None, quantized="grid")
        grid = [self.grids[site.name], *site.layer] if site.is_static else []
        codes = Value(x.aval, quantized=describe(site.activations, "tensor"))
        nodes.append(Node("quantize", [x, *grid], [codes], {"site": site}, context=site.product.context))
        return codes

    def weight(self, site: Site, nodes: list[Node]) -> Value:
        weight = site.product.inputs[site.side]
        if weight in self.shapes and self.shapes[weight].shape == weight.shape:
            return self.codes[weight]
        self.in_float.append(InFloat(site.name, Reason.DEQUANTIZED, (self.stopped_by.get(weight, "reshape"),)))
        return self.floats(weight, nodes, site.product, force=True)

    def integer_group(self, group: Node, nodes: list[Node]) -> None:
        op: IntegerOp = group.attributes["op"]
        if not self.beside_float:
            results = self.integer_op(op, [self.codes[value] for value in op.operands], nodes)
            self.codes |= {value: codes for value, codes in zip(op.outputs, results) if codes.quantized}
            return
        own: list[Node] = []
        if op.name:
            (result,) = self.integer_op(op, [self.quantize(value, own) for value in op.operands], own)
            own += [Node("dequantize", [result], op.outputs)] if result.quantized else []
        nodes.append(dataclasses.replace(group, regions=(*group.regions, Graph([], own, op.outputs))))

    def integer_op(self, op: IntegerOp, operands: list[Value], nodes: list[Node]) -> list[Value]:
        """The node's inputs are its operands, the others, the bias if any, and the grid if any."""
        main, grid = op.site.product if op.site else op.nodes[0], self.flow.grids.get(op.outputs[0])
        grid = grid if op.grid or op.keeps_grid else None
        if op.site:
            x = (
                operands[0]
                if operands
                else self.own_activation(op.site, self.floats(op.nodes[0].inputs[0], nodes), nodes)
            )
            operands = list(op.site.operands(self.weight(op.site, nodes), x))
        inputs = [*operands, *op.others]
        if op.site and op.fold and op.fold.layout.shifts:
            bias = self.vectors[bias_key(op.name)] = Value(None, quantized="bias")
            inputs.append(_of_layer(bias, Layers(op.site.layer, op.site.stack), nodes))
        inputs += [self.grid(op.grid, nodes)] if op.grid else []

        def add(node: Node, kind: str, inputs: list[Value], like: list[Value], op: IntegerOp) -> None:
            outputs = [_on_grid(value, grid) if grid else Value(value.aval) for value in like]
            attributes = {"op": op, "site": op.site}
            nodes.append(
                dataclasses.replace(node, op=kind, inputs=inputs, outputs=outputs, attributes=attributes, regions=())
            )

        add(main, "quantized_product" if op.kind == "product" else "integer", inputs, op.results, op)
        for move in op.moves:
            add(move, "integer" if grid else "move", nodes[-1].outputs, move.outputs, IntegerOp("move", [move], [], []))
        if grid is None:
            nodes[-1].outputs = op.outputs
        return nodes[-1].outputs


def _on_grid(value: Value, grid: SharedGrid) -> Value:
    return Value(value.aval, quantized=describe(grid.spec, "tensor"))


def _of_layer(stored: Value, layers: Layers, nodes: list[Node]) -> Value:
    if not layers.counters:
        return stored
    nodes.append(Node("pick", [stored, *layers.counters], [Value(None, quantized=stored.quantized)]))
    return nodes[-1].outputs[0]


def _after(moves: tuple[Move, ...], like: QTensor) -> QTensor | None:
    """The shapes of a tensor after `moves`, or None if they would scatter the values that share a scale."""
    for move in moves:
        grid, shape = grid_of(as_sorted(like)), move.after if move.kind == "reshape" else move.before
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

"""Make quantization explicit: a new graph in which weights and sites' activations are codes.

A weight stays codes through shape ops, scans and lookups for as long as its scales can follow. Wherever they cannot,
and for every other reader, there is a `Dequantize` node. In a full-integer model the values between the integer ops are
codes as well. Nothing is left to decide when the graph runs.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jaxq.core.description import describe_grid
from jaxq.core.qtensor import QTensor, stored_codes, stored_grid, unflatten_qtensor
from jaxq.graph.moves import Move, View
from jaxq.graph.nodes import (
    Binding,
    Checkpoint,
    ControlFlow,
    Graph,
    Group,
    Lookup,
    Node,
    Passing,
    Scan,
    ShapeOp,
    ShardMap,
    Value,
)
from jaxq.graph.origins import Origin
from jaxq.ops.shape import batched, reshaped_granularity
from jaxq.ops.sharding import sharding_problem
from jaxq.planning.activation_grids import ActivationGrid, Layers
from jaxq.planning.integer.ops import Dataflow, IntegerGroup, IntegerOp, bias_key
from jaxq.planning.program import Program
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import describe
from jaxq.planning.sites import Site, SiteProduct
from jaxq.runtime.parts import Parts
from jaxq.runtime.quantized_nodes import (
    Dequantize,
    GatherCodes,
    IntegerNode,
    LookupCodes,
    MoveCodes,
    PickStored,
    Quantize,
    QuantizedProduct,
    ReadyToScan,
    TransformInput,
    placement_of,
)
from jaxq.runtime.shards import gathered_shapes, shard_shapes
from jaxq.runtime.transform_vectors import vector_key


class QuantizedGraph(NamedTuple):
    """The graph, and its inputs by their keys in `Parts`."""

    graph: Graph
    floats: dict[str, Value]  # All the parameters.
    codes: dict[str, Value]  # The parameters that are held as codes.
    grids: dict[str, Value]
    biases: dict[str, Value]
    vectors: dict[str, Value]
    in_float: list[InFloat]  # The sites that get their weight as floats.

    def inputs(self, parts: Parts) -> dict[Value, Any]:
        found = {
            value: parts.params[key] for own in (self.floats, self.codes, self.biases) for key, value in own.items()
        }
        found |= {value: parts.activations[key] for key, value in self.grids.items()}
        return found | {value: parts.vectors[key] for key, value in self.vectors.items()}


def insert_conversions(program: Program, params: Mapping[str, Any], beside_float: bool = False) -> QuantizedGraph:
    """Builds the quantized graph. The QTensors of `params` are the weights, and only their shapes and types are read.

    With `beside_float` the model stays in float, and each site's quantized form is the last region of its node.
    """
    inserter, codes = _Inserter(program.flow, program.origins, beside_float), {}
    for path, value in program.parameters.items():
        if isinstance(q := params.get(path), QTensor):
            leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in (stored_codes(q), *q._leaves)]
            codes[path] = inserter.hold(value, unflatten_qtensor(q._static, leaves))
    graph = inserter.region(program.graph)
    return QuantizedGraph(
        graph, program.parameters, codes, inserter.grids, inserter.biases, inserter.vectors, inserter.in_float
    )


@dataclasses.dataclass
class _Inserter:
    """Rewrites a graph. Its methods append what they make to `nodes`, and most return the value of the result."""

    flow: Dataflow
    origins: Mapping[Value, Origin]
    beside_float: bool
    # This maps a float value to the value that holds its codes.
    codes: dict[Value, Value] = dataclasses.field(default_factory=dict)
    # This maps a weight that is held as codes to a QTensor that has shapes but no data.
    shapes: dict[Value, QTensor] = dataclasses.field(default_factory=dict)
    grids: dict[str, Value] = dataclasses.field(default_factory=dict)
    biases: dict[str, Value] = dataclasses.field(default_factory=dict)
    vectors: dict[str, Value] = dataclasses.field(default_factory=dict)
    # For a weight that is no longer codes, the name of the shape op that its scales could not follow.
    stopped_by: dict[Value, str] = dataclasses.field(default_factory=dict)
    in_float: list[InFloat] = dataclasses.field(default_factory=list)

    def hold(self, value: Value, like: QTensor) -> Value:
        """Records that `value` is held as codes with the shapes of `like`."""
        self.shapes[value] = like
        self.codes[value] = Value(value.aval, held_as=f"{like.dtype} {describe_grid(like)}")
        return self.codes[value]

    def floats(self, value: Value, nodes: list[Node], reader: Node | None = None, force: bool = False) -> Value:
        is_needed_unrounded = value in self.flow.entries and value in self.flow.unrounded
        if value not in self.codes or is_needed_unrounded or (self.beside_float and not force):
            return value
        nodes.append(Dequantize([self.codes[value]], [Value(value.aval)], context=reader and reader.context))
        return nodes[-1].outputs[0]

    def crossing(self, value: Value, nodes: list[Node], reader: Node | None = None) -> Value:
        """Returns a value as floats, to enter or leave a region. One that was quantized from floats goes unrounded."""
        return value if value in self.flow.entries else self.floats(value, nodes, reader)

    def region(self, region: Graph) -> Graph:
        nodes: list[Node] = []
        self.enter(region.inputs, nodes)
        for node in region.nodes:
            on_codes = isinstance(node, ShapeOp) and self.move(node, nodes)
            if isinstance(node, SiteProduct):
                self.site(node, nodes)
            elif isinstance(node, IntegerGroup):
                self.integer_group(node, nodes)
            elif (
                isinstance(node, Lookup)
                and not self.beside_float
                and _reads_rows(node, self.shapes.get(node.inputs[0]))
            ):
                nodes.append(node.recast(LookupCodes, inputs=[self.codes[node.inputs[0]], node.inputs[1]]))
            elif isinstance(node, ShardMap):
                self.shard_map(node, nodes)
            elif isinstance(node, ControlFlow | Group):
                self.with_regions(node, nodes)
            elif self.beside_float or not on_codes:
                nodes.append(dataclasses.replace(node, inputs=[self.floats(v, nodes, node) for v in node.inputs]))
            self.enter(node.outputs, nodes)
        return Graph(region.inputs, nodes, [self.crossing(value, nodes) for value in region.outputs], region.bindings)

    def enter(self, values: list[Value], nodes: list[Node]) -> None:
        """Quantize those of `values` that go from floats into the integer ops."""
        for value in () if self.beside_float else filter(self.flow.entries.__contains__, values):
            self.codes[value] = self.quantize(value, self.flow.grids[value], nodes)

    def quantize(self, x: Value, grid: ActivationGrid, nodes: list[Node], site: Site | None = None) -> Value:
        inputs = [x] if grid.spec.dynamic else [x, self.stored_grid(grid, nodes)]
        nodes.append(Quantize(inputs, [_on_grid(x, grid)], grid=grid, site=site, context=site and site.product.context))
        return nodes[-1].outputs[0]

    def stored_grid(self, grid: ActivationGrid, nodes: list[Node]) -> Value:
        return _of_layer(self.grids.setdefault(grid.name, Value(None, held_as="grid")), grid.layers, nodes)

    def move(self, node: ShapeOp, nodes: list[Node]) -> bool:
        """Repeat a shape op on the codes, if its operand has any and their scales can follow."""
        source, *starts = node.inputs
        like, joined = self.shapes.get(source), node.outputs[0]
        if gather := next((move for move in node.moves[0] if move.kind == "gather"), None):
            if like is not None and like.shape == source.shape and isinstance(self.origins.get(joined), View):
                axis = gather.detail[0]
                codes = self.hold(joined, gathered_shapes(like, axis, gather.after[axis] // gather.before[axis]))
                nodes.append(node.recast(GatherCodes, inputs=[self.codes[source]], outputs=[codes]))
                return True
        elif like is not None and _can_be_placed(node, like):
            moved = [_shapes_after(moves, like) for moves in node.moves]
            if all(result is not None for result in moved):
                outputs = [self.hold(value, result) for value, result in zip(node.outputs, moved) if result is not None]
                nodes.append(node.recast(MoveCodes, inputs=[self.codes[source], *starts], outputs=outputs))
                return True
        self.stopped_by |= dict.fromkeys(node.outputs, self.stopped_by.get(source, node.name))
        return False

    def with_regions(self, node: Node, nodes: list[Node]) -> None:
        """Rewrites control flow or a layer. A scan slices a stack of weights as codes."""
        body, stacks = node.regions[-1], {}
        for value, (operand, passing) in zip(body.inputs, body.bindings):
            outer = node.inputs[operand or 0]
            if passing is Passing.SLICED and outer in self.shapes and self.shapes[outer].shape == outer.shape:
                stacks[value] = Value(outer.aval, held_as=self.codes[outer].held_as)
                nodes.append(ReadyToScan([self.codes[outer]], [stacks[value]], context=node.context))
                stack = jax.eval_shape(batched, self.shapes[outer])
                self.hold(value, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack))
            elif outer in self.stopped_by:
                self.stopped_by[value] = self.stopped_by[outer]
        regions = tuple(map(self.region, node.regions))
        if stacks:
            # Carried inputs come first, so the codes can go last.
            kept = [i for i, value in enumerate(body.inputs) if self.beside_float or value not in stacks]
            inner = [body.inputs[i] for i in kept] + [self.codes[value] for value in stacks]
            passings = [body.bindings[i].passing for i in kept] + [Passing.SLICED] * len(stacks)
            regions = (
                dataclasses.replace(regions[0], inputs=inner, bindings=[Binding(*x) for x in enumerate(passings)]),
            )
            inputs = [self.crossing(node.inputs[i], nodes, node) for i in kept] + list(stacks.values())
        else:
            inputs = [self.crossing(value, nodes, node) for value in node.inputs]
        if isinstance(node, Scan) and _is_cheaper_to_recompute(regions[0]):
            node = dataclasses.replace(node, recomputes=True)
        nodes.append(dataclasses.replace(node, inputs=inputs, regions=regions))

    def shard_map(self, node: ShardMap, nodes: list[Node]) -> None:
        """Rewrites a `shard_map`, which splits a weight as codes if each device gets whole blocks and bytes."""
        (body,), passed = node.regions, []
        for outer, inner, spec in zip(node.inputs, body.inputs, node.in_specs):
            like = self.shapes.get(outer)
            part = shard_shapes(like, node.mesh, spec) if like is not None and like.shape == outer.shape else None
            if part is not None:
                passed.append((self.codes[outer], self.hold(inner, part), spec))
            if part is None or self.beside_float:
                passed.append((self.crossing(outer, nodes, node), inner, spec))
                self.stopped_by[inner] = self.stopped_by.get(outer, node.name)
        outers, inners, specs = ([each[i] for each in passed] for i in range(3))
        bindings = [Binding(i, Passing.SHARDED) for i in range(len(passed))]
        region = dataclasses.replace(self.region(body), inputs=inners, bindings=bindings)
        nodes.append(dataclasses.replace(node, inputs=outers, regions=(region,), in_specs=tuple(specs)))

    def site(self, product: SiteProduct, nodes: list[Node]) -> None:
        site, own = product.site, list[Node]()
        operands = site.operands(self.weight(site, own), self.own_activation(site, site.input, own))
        own.append(product.recast(QuantizedProduct, inputs=[*operands, *site.routing]))
        nodes += (
            [dataclasses.replace(product, regions=(Graph([], own, product.outputs),))] if self.beside_float else own
        )

    def own_activation(self, site: Site, x: Value, nodes: list[Node]) -> Value:
        """Transforms and quantizes the input of a site to which no integer op hands codes."""
        for name in site.transforms:
            stored = self.vectors.setdefault(vector_key(site.input_name, name), Value(None, held_as="vector"))
            inputs, x = [x, _of_layer(stored, site.layers, nodes)], Value(x.aval)
            nodes.append(TransformInput(inputs, [x], site=site, transform=name, context=site.product.context))
        return x if site.grid is None else self.quantize(x, site.grid, nodes, site)

    def weight(self, site: Site, nodes: list[Node]) -> Value:
        weight = site.product.inputs[site.side]
        if weight in self.shapes and self.shapes[weight].shape == weight.shape:
            return self.codes[weight]
        self.in_float.append(InFloat(site.name, Reason.DEQUANTIZED, (self.stopped_by.get(weight, "reshape"),)))
        return self.floats(weight, nodes, site.product, force=True)

    def integer_group(self, group: IntegerGroup, nodes: list[Node]) -> None:
        op = group.op
        if not self.beside_float:
            results = self.integer_op(op, [self.codes[value] for value in op.operands], nodes)
            self.codes |= {value: codes for value, codes in zip(op.outputs, results) if codes.held_as}
            return
        own: list[Node] = []
        if op.name:
            (result,) = self.integer_op(op, [self.quantize(x, self.flow.grids[x], own) for x in op.operands], own)
            own += [Dequantize([result], op.outputs)] if result.held_as else []
        nodes.append(dataclasses.replace(group, regions=(*group.regions, Graph([], own, op.outputs))))

    def integer_op(self, op: IntegerOp, operands: list[Value], nodes: list[Node]) -> list[Value]:
        grid = self.flow.grids.get(op.outputs[0]) if op.grid or op.keeps_grid else None
        if site := op.site:
            x = operands[0] if operands else self.own_activation(site, self.floats(op.nodes[0].inputs[0], nodes), nodes)
            operands = list(site.operands(self.weight(site, nodes), x))
        inputs = [*operands, *op.others]
        if site and op.fold and op.fold.layout.shifts:
            bias = self.biases[bias_key(op.name)] = Value(None, held_as="bias")
            inputs.append(_of_layer(bias, site.layers, nodes))
        inputs += [self.stored_grid(op.grid, nodes)] if op.grid else []

        def outputs(like: list[Value]) -> list[Value]:
            return [_on_grid(value, grid) if grid else Value(value.aval) for value in like]

        fields: dict[str, Any] = {"inputs": inputs, "outputs": outputs(op.results), "regions": (), "op": op}
        if op.kind == "product":
            nodes.append((site.product if site else op.nodes[0]).recast(QuantizedProduct, site=site, **fields))
        else:
            nodes.append(op.nodes[0].recast(IntegerNode, **fields))
        for move in op.moves:
            moved = dataclasses.replace(move, inputs=nodes[-1].outputs, outputs=outputs(move.outputs))
            nodes.append(moved.recast(IntegerNode, op=IntegerOp("move", [move], [], [])) if grid else moved)
        if grid is None:
            nodes[-1] = dataclasses.replace(nodes[-1], outputs=op.outputs)
        return nodes[-1].outputs


def _is_cheaper_to_recompute(body: Graph) -> bool:
    """Whether the backward pass of a scan should run each step again, and not save what it needs.

    It would save several floats for each value that is rounded, and a float copy for each step of a weight that the
    steps share, as in a recurrent cell. A product with a quantized backward pass saves only codes.
    """
    nodes = list(body.walk())
    is_recomputed = any(isinstance(node, Checkpoint) or (isinstance(node, Scan) and node.recomputes) for node in nodes)
    if is_recomputed or any(node.has_effects for node in nodes):
        return False
    sites = [node.site for node in body.find(QuantizedProduct) if node.site and not node.site.recipe.gradients]
    return bool(body.find(IntegerNode)) or any(site.activations or not site.layers.counters for site in sites)


def _on_grid(value: Value, grid: ActivationGrid) -> Value:
    return Value(value.aval, held_as=describe(grid.spec, "tensor"))


def _of_layer(stored: Value, layers: Layers, nodes: list[Node]) -> Value:
    if not layers.counters:
        return stored
    nodes.append(PickStored([stored, *layers.counters], [Value(None, held_as=stored.held_as)]))
    return nodes[-1].outputs[0]


def _shapes_after(moves: tuple[Move, ...], like: QTensor) -> QTensor | None:
    """The shapes of a tensor after `moves`, or None if they would scatter the values that share a scale."""
    for move in moves:
        grid, shape = stored_grid(like), move.after if move.kind == "reshape" else move.before
        if shape != like.shape and reshaped_granularity(like.shape, grid.counts, grid.blocks, shape) is None:
            return None
        like = jax.eval_shape(_from_the_origin(move), like)
    return like


def _from_the_origin(move: Move) -> Callable[[QTensor], QTensor]:
    return lambda q: move.apply(q, [0] * len(move.before))


def _can_be_placed(node: Node, like: QTensor) -> bool:
    if (place := placement_of(node)) is None:
        return True
    # Only a plain array can move to another mesh.
    changes_mesh = node.name == "reshard" and not place.mesh.explicit_axes
    return not changes_mesh and sharding_problem(like, place.mesh, place.spec) is None


def _reads_rows(lookup: Node, table: QTensor | None) -> bool:
    """Whether a gather is an embedding lookup in a table of codes."""
    (stored, indices), (out,), numbers = lookup.inputs, lookup.outputs, lookup.params["dimension_numbers"]
    return (
        table is not None
        and table.shape == stored.shape
        # On an explicit mesh, only the original gather knows how its result is sharded.
        and not out.aval.sharding.mesh.explicit_axes
        and numbers.start_index_map == (0,)
        and tuple(lookup.params["slice_sizes"]) == (1, *stored.shape[1:])
        and numbers.offset_dims == tuple(range(len(indices.shape) - 1, len(out.shape)))
    )

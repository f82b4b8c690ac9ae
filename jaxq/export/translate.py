"""Walking a model's graph: what is known at export is computed in JAX, and the rest is written as ONNX nodes."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from jaxq.core.sizes import is_symbolic
from jaxq.export import control_flow, elementwise, indexing, layers, products, reductions, shapes, sites
from jaxq.export.builder import Unsupported
from jaxq.export.qdq import QDQ
from jaxq.export.tensor import (
    Tensor,
    Writer,
    array_of,
    broadcast_to,
    common_shape,
    computed_as,
    constant,
    has_onnx_type,
)
from jaxq.model import lowering
from jaxq.model.graph import Graph, Node, Value, live_nodes
from jaxq.model.passes.import_jaxpr import import_jaxpr

# By the primitive's name. Each is `(writer, node, *inputs)`, and gives a tensor or a list of them.
PRIMITIVES = elementwise.OPS | indexing.OPS | products.OPS | reductions.OPS | shapes.OPS
_CALLS = "custom_jvp_call", "custom_vjp_call"
# With jax_enable_x64, a float32 model has these on float64 too, as in `where(mask, 0.0, -1e9)`.
_TAKE_FLOAT64 = {*shapes.VIEWS, "add", "convert_element_type", "div", "mul", "neg", "select_n", "sub"}
_SMALL = 2**14  # values. A larger constant is stored only in the place of others that are as large


class Translator(Writer):
    def __init__(self, quantizers: QDQ) -> None:
        super().__init__(quantizers)
        self.values: dict[Value, Any] = {}  # tensors, and what `quantizers` makes of them

    def __getitem__(self, value: Value) -> Any:
        if value.constant is None:
            return self.values[value]
        is_key = not isinstance(value.dtype, np.dtype)
        return constant(value.constant if is_key else np.asarray(value.constant, value.dtype))

    def run(self, nodes: list[Node], given: Mapping[Value, Any], outputs: list[Value]) -> list[Any]:
        """Write those of `nodes` that `outputs` need."""
        self.values |= given
        live = live_nodes(graph := Graph([], nodes, outputs))
        for node in nodes:
            if node not in live or (not node.outputs and _only_prints(node)):
                continue
            try:
                results = self._results(node, live[node], graph)
            except Unsupported as error:
                error.op = error.op or node.name
                if not (place := _place(node)):
                    raise  # the node around this one may have a line
                raise NotImplementedError(error.at(place)) from None
            self.values.update(zip(itertools.compress(node.outputs, live[node]), results, strict=True))
        return [self[value] for value in outputs]

    def call(self, fn: Callable[..., Any], *inputs: Tensor) -> Any:
        like = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*like)
        graph = import_jaxpr(jaxpr)
        return jax.tree.unflatten(
            jax.tree.structure(result), self.run(graph.nodes, dict(zip(graph.inputs, inputs)), graph.outputs)
        )

    def layer(self, counters: tuple[Value, ...]) -> str:
        return "".join(f"[{self[counter].data}]" for counter in counters)

    def _results(self, node: Node, wanted: list[bool], graph: Graph) -> list[Any]:
        inputs = [self[value] for value in node.inputs]
        if (site := node.attributes.get("site")) is not None:
            self.scope = site.name + self.layer(site.layer)
        elif (op := node.attributes.get("op")) is not None and op.name:
            self.scope = op.name + self.layer(op.layers.counters)
        if node.op in control_flow.OPS:
            return control_flow.OPS[node.op](self, node, inputs, wanted)
        if node.op in sites.OPS:
            _refuse_float64(node)
            results = sites.OPS[node.op](self, node, *inputs)
        elif node.primitive is None:  # a recognised layer
            results = layers.own_op(self, node, inputs, graph) or self.run(node.regions[0].nodes, {}, node.outputs)
        else:
            results = self._primitive(node, inputs)
        return results if isinstance(results, list) else [results]

    def _primitive(self, node: Node, inputs: list[Tensor]) -> Any:
        if node.name == "platform_index":  # the branch that is meant for any platform, or else for the CPU
            platforms = node.params["platforms"]
            return constant(np.int32(max(range(len(platforms)), key=lambda i: _preference(platforms[i]))))
        if (folded := _folded(node, inputs)) is not None:
            return folded
        if node.name in _CALLS or (node.name == "cond" and node.params.get("branches_platforms")):
            body = node.regions[0] if node.name in _CALLS else node.regions[int(inputs.pop(0).data)]
            return self.run(body.nodes, dict(zip(body.inputs, inputs, strict=True)), body.outputs)
        if (flow := control_flow.opened(self, node)) is not None:
            return control_flow.OPS[flow.op](self, flow, [self[x] for x in flow.inputs], [True] * len(node.outputs))
        if node.name not in PRIMITIVES:
            raise Unsupported("jaxq has no translation of it. Write it with other ops, or move it out of fn.")
        for dtype in (computed_as(value.dtype) for value in (*node.inputs, *node.outputs)):
            if not has_onnx_type(dtype):
                raise Unsupported(f"ONNX does not compute with {dtype}. Use real floats, integers or booleans.")
        if node.name not in _TAKE_FLOAT64:
            _refuse_float64(node)
        if all(0 in out.shape for out in node.outputs):
            return [shapes.zeros(out.dtype, out.shape) for out in node.outputs]
        return PRIMITIVES[node.name](self, node, *inputs)


def _refuse_float64(node: Node) -> None:
    if any(value.aval is not None and value.dtype == np.float64 for value in (*node.inputs, *node.outputs)):
        raise Unsupported(
            "it computes in float64, for which ONNX has no quantized ops and ONNX Runtime lacks many others. Cast the "
            "parameters and the example to float32 before prepare, and use no float64 inside fn."
        )


def _preference(platforms: tuple[str, ...] | None) -> int:
    return 2 if platforms is None else int("cpu" in platforms)


def _only_prints(node: Node) -> bool:
    return not any(isinstance(value.aval, jax.ref.AbstractRef) for value in node.reads())


def _place(node: Node) -> str:
    """The user's line. An op inside one of JAX's own jitted functions has none, but its call has."""
    sources = site.product.sources if (site := node.attributes.get("site")) else node.sources
    return next((f", at {line}," for line in map(source_info_util.summarize, sources) if line), "")


def _folded(node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
    """The results of a primitive on constants, unless they would make the file much larger."""
    values = [*node.inputs, *node.outputs]
    if not all(x.is_constant for x in inputs) or not all(isinstance(v.aval, jax.core.ShapedArray) for v in values):
        return None
    is_plain = all(has_onnx_type(computed_as(value.dtype)) for value in values)
    if node.name in shapes.VIEWS and is_plain:
        return None
    is_elementwise = node.name in elementwise.OPS and is_plain  # so a broadcast can stay pending
    held = common_shape(*(x.held for x in inputs)) if is_elementwise else ()
    operands = [held if is_elementwise and x.ndim else x.shape for x in inputs]
    results = [held] if is_elementwise else [out.shape for out in node.outputs]
    inner = [value.shape for region in node.regions for part in region.walk() for value in part.outputs]
    if is_symbolic(*itertools.chain(*operands, *results, *inner)):
        return None
    grows = sum(map(math.prod, results)) > max(_SMALL, sum(math.prod(x.held) for x in inputs))
    if grows and is_plain and (node.name in PRIMITIVES or node.name in _CALLS):
        return None
    arrays = [
        np.broadcast_to(np.asarray(array_of(x), value.dtype), shape) if isinstance(x.data, np.ndarray) else x.data
        for x, value, shape in zip(inputs, node.inputs, operands)
    ]
    with node.in_context():
        computed = lowering.OPS["opaque"](node, *arrays)
    name = next((x.name for x in reversed(inputs) if x.name), "")
    if name and node.op != "move":
        name = f"{name.partition(':')[0]}:{node.name}"
    return [broadcast_to(constant(array, name), out.shape) for array, out in zip(computed, node.outputs)]

"""An ONNX graph under construction: its names, initializers, subgraphs, opset and symbolic lengths."""

import ast
import collections
import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from jaxq.core.granularity import Shape
from jaxq.core.sizes import is_symbolic
from jaxq.io.lowering.back_end import Unsupported

_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
# From opset 18 on, these take their axes as an input rather than as an attribute.
_AXES_BECOME_AN_INPUT = "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd"


def ir_shape(shape: Sequence[Any]) -> ir.Shape:
    return ir.Shape([str(n) if is_symbolic(n) else int(n) for n in shape])


def ir_type(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


class Builder:
    """Builds a graph whose nodes follow opset 13. Code that writes a newer op must call `require`."""

    def __init__(self) -> None:
        # `graph` is the graph or subgraph that is being written.
        self.graph = self._main = ir.Graph([], [], nodes=[], name="main")
        self.opset = 13
        self.scope = ""  # This prefixes the names of nodes.
        self._names: dict[str, int] = {}
        self._written: collections.ChainMap[Any, Sequence[ir.Value]] = collections.ChainMap()
        self._initializers: dict[Any, ir.Value] = {}
        # For each symbolic length, an input and its axis that have it.
        self._symbols: dict[str, tuple[ir.Value, int]] = {}

    def require(self, opset: int) -> None:
        self.opset = max(self.opset, opset)

    def unique(self, name: str) -> str:
        found = name
        while found in self._names:
            self._names[name] += 1
            found = f"{name}_{self._names[name]}"
        self._names[found] = 1
        return found

    def input(self, name: str, dtype: Any, shape: Shape) -> ir.Value:
        value = ir.val(self.unique(name), ir_type(dtype), ir_shape(shape))
        self.graph.inputs.append(value)
        for axis, length in enumerate(shape if self.graph is self._main else ()):
            self._symbols.setdefault(str(length), (value, axis))
        return value

    def output(self, value: ir.Value, name: str | None = None) -> None:
        """Add an output to the current graph. `name` must have come from `unique`."""
        producer = value.producer()
        if producer is None or producer.graph is not self.graph or value.is_graph_output():
            (value,) = self.node("Identity", [value], [(value.dtype, value.shape)], shared=False)
        value.name = name or value.name
        self.graph.outputs.append(value)

    def constant(self, array: Any, name: str = "", shared: bool = True) -> ir.Value:
        """Add an initializer. Equal arrays are stored once, under the first name if `shared`, and else once per name.

        A subgraph holds its own initializers, since ONNX Runtime fails to fuse a weight from outside it.
        """
        array = np.asarray(array, order="C")
        digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
        key = self.graph.name, "" if shared else name, array.dtype, array.shape, digest
        if key not in self._initializers:
            value = ir.val(self.unique(name or "constant"), ir_type(array.dtype), ir_shape(array.shape))
            value.const_value = ir.Tensor(array, name=value.name)
            self.graph.register_initializer(value)
            self._initializers[key] = value
        return self._initializers[key]

    def node(
        self, op: str, inputs: Sequence[Any], types: Sequence[tuple[Any, Any]], shared: bool = True, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node and return its results. If `shared`, an equal node that was written earlier is reused.

        `types` has an ONNX type and shape for each result. A non-standard `op` starts with its domain and a dot.
        """
        # The axes in a jaxpr may be NumPy's integers, which onnx_ir does not take.
        attributes = jax.tree.map(lambda x: x.item() if isinstance(x, np.integer) else x, attributes)
        key = (op, *map(id, inputs), repr(attributes)) if shared else object()
        if key not in self._written:
            domain, _, op = op.rpartition(".")
            name = self.unique(f"{self.scope}/{op}" if self.scope else op)
            outputs = [ir.val(self.unique(f"{name}:{i}") if i else name, *pair) for i, pair in enumerate(types)]
            self.graph.append(ir.node(op, inputs, attributes, domain=domain, outputs=outputs, name=name))
            self._written[key] = outputs
        return self._written[key]

    def op(self, op: str, inputs: Sequence[Any], dtype: Any, shape: Sequence[Any], **attributes: Any) -> ir.Value:
        """Like `node`, for an op with one result, which is given by a NumPy type and a JAX shape."""
        return self.node(op, inputs, [(ir_type(dtype), ir_shape(shape))], **attributes)[0]

    @contextlib.contextmanager
    def subgraph(self, name: str) -> Iterator[ir.Graph]:
        outer = self.graph, self._written
        self.graph, self._written = ir.Graph([], [], nodes=[], name=self.unique(name)), self._written.new_child()
        try:
            yield self.graph
        finally:
            self.graph, self._written = outer

    @contextlib.contextmanager
    def beside(self, node: ir.Node) -> Iterator[None]:
        """Write new nodes into the graph that holds `node`, under its scope. `model` sorts the nodes afterwards."""
        assert isinstance(node.graph, ir.Graph)
        outer = self.graph, self._written, self.scope
        self.graph, self._written, self.scope = node.graph, collections.ChainMap(), str(node.name).rpartition("/")[0]
        try:
            yield
        finally:
            self.graph, self._written, self.scope = outer

    def nodes(self, *ops: str) -> list[ir.Node]:
        """The nodes of these types, including those inside loops and branches."""
        return [node for node in self._main.all_nodes() if node.op_type in ops]

    def remove_unused(self) -> None:
        self._main.sort()
        RemoveUnusedNodesPass()(ir.Model(self._main, ir_version=onnx.IR_VERSION))
        for graph in self._main.subgraphs():  # The pass does not remove the unused initializers of subgraphs.
            for name in [name for name, value in graph.initializers.items() if not value.uses()]:
                del graph.initializers[name]
        self._initializers = {key: value for key, value in self._initializers.items() if value.is_initializer()}

    def integers(self, lengths: Sequence[Any]) -> ir.Value:
        """An int64 vector, computed from the inputs' shapes if any of `lengths` is symbolic."""
        if not is_symbolic(*lengths):
            return self.constant(np.array(lengths, np.int64))
        parts = [self._length(ast.parse(str(n).replace("^", "**"), mode="eval").body) for n in lengths]
        return parts[0] if len(parts) == 1 else self.op("Concat", parts, np.int64, [len(parts)], axis=0)

    def _length(self, term: ast.expr) -> ir.Value:
        """Compute a symbolic length from its parsed text, which is the only form of it that JAX makes public."""

        def op(name: str, *inputs: ir.Value) -> ir.Value:
            return self.op(name, inputs, np.int64, [1])

        match term:
            case ast.Constant(number):
                return self.integers([number])
            case ast.Name(name) if name in self._symbols:
                value, axis = self._symbols[name]
                return op(
                    "Gather", self.op("Shape", [value], np.int64, [len(value.shape or ())]), self.integers([axis])
                )
            case ast.UnaryOp(ast.USub(), operand):
                return op("Neg", self._length(operand))
            case ast.BinOp(left, operator, right):
                return op(_ARITHMETIC[type(operator)], self._length(left), self._length(right))
            # Div rounds towards zero, so subtract the remainder first.
            case ast.Call(ast.Name("floordiv"), [left, right]):
                a, b = self._length(left), self._length(right)
                return op("Div", op("Sub", a, op("Mod", a, b)), b)
            case ast.Call(ast.Name("mod" | "max" | "min" as name), operands):
                return op(name.capitalize(), *map(self._length, operands))
        raise Unsupported(f"no argument has an axis of length {ast.unparse(term)}. Give that axis a symbol of its own.")

    def model(self) -> ir.Model:
        for node in self._main.all_nodes() if self.opset >= 18 else ():
            if node.op_type in _AXES_BECOME_AN_INPUT:
                node.resize_inputs(2)
                node.replace_input_with(1, self.integers(node.attributes.pop("axes").as_ints()))
        self.remove_unused()
        self._main.opset_imports.update({node.domain: 1 for node in self._main.all_nodes()} | {"": self.opset})
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)])
        return ir.Model(self._main, ir_version=version, producer_name="jaxq")

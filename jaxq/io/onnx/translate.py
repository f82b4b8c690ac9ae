"""The ONNX back end with its table of ops."""

from typing import ClassVar

import numpy as np

from jaxq.graph.nodes import ControlFlow, Graph, Layer, Node
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.tensor import Tensor
from jaxq.io.lowering.views import VIEWS
from jaxq.io.onnx import control_flow, elementwise, indexing, layers, products, reductions, shapes, sites
from jaxq.io.onnx.writer import Writer

# With jax_enable_x64, even a float32 model applies these ops to float64, as in `where(mask, 0.0, -1e9)`.
_TAKE_FLOAT64 = {*VIEWS, *shapes.FROM_SHAPES, "add", "convert_element_type", "div", "mul", "neg", "select_n", "sub"}


class OnnxTranslator(Writer):
    ops: ClassVar = {**elementwise.OPS, **indexing.OPS, **products.OPS, **reductions.OPS, **shapes.OPS, **sites.OPS}
    elementwise_ops = elementwise.OPS.keys()
    free_ops = VIEWS.keys() | shapes.FROM_SHAPES.keys()

    def write_control_flow(self, node: ControlFlow, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        return control_flow.write(self, node, inputs, wanted)

    def write_layer(self, node: Layer, inputs: list[Tensor], graph: Graph) -> Tensor | None:
        return layers.own_op(self, node, inputs, graph)

    def check_types(self, node: Node) -> None:
        has_float64 = any(
            value.aval is not None and value.dtype == np.float64 for value in (*node.inputs, *node.outputs)
        )
        if has_float64 and (type(node) in self.ops or node.name not in _TAKE_FLOAT64):
            raise Unsupported(
                "it computes in float64, for which ONNX has no quantized ops and ONNX Runtime lacks many others. Cast "
                "the parameters and the example to float32 before prepare, and use no float64 inside fn."
            )

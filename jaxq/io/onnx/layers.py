"""Recognised layers as ONNX's own ops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxq.graph.nodes import Graph, Layer, Node, Product, ShapeOp
from jaxq.graph.numpy_probe import slope_below_zero
from jaxq.io.lowering.tensor import Tensor, scalar
from jaxq.io.onnx.reductions import pool, softmax
from jaxq.io.onnx.writer import Writer, elementwise
from jaxq.planning.sites import SiteInput
from jaxq.runtime.quantized_nodes import Quantize, QuantizedProduct, TransformInput

# Each entry has the ONNX op, the opset that it needs, its constant operands and its attributes.
_ACTIVATIONS: dict[str, tuple[str, int, tuple[float, ...], dict[str, Any]]] = {
    "relu": ("Relu", 13, (), {}),
    "relu6": ("Clip", 13, (0, 6), {}),
    "hardtanh": ("Clip", 13, (-1, 1), {}),
    "selu": ("Selu", 13, (), {}),
    "softplus": ("Softplus", 13, (), {}),
    "mish": ("Mish", 18, (), {}),
    "elu": ("Elu", 13, (), {}),
    "sigmoid": ("Sigmoid", 13, (), {}),
    "tanh": ("Tanh", 13, (), {}),
    "hardsigmoid": ("HardSigmoid", 13, (), {"alpha": 1 / 6, "beta": 0.5}),
    "hardswish": ("HardSwish", 14, (), {}),
    "gelu": ("Gelu", 20, (), {}),
    "gelu_tanh": ("Gelu", 20, (), {"approximate": "tanh"}),
}
# ONNX Runtime's ops for these have an absolute error of about 1e-7, so small results have few correct digits.
_LOSE_SMALL_RESULTS: dict[str, Callable[..., Any]] = {
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
}
_FINEST_STEP = 1e-5  # On a grid with this step, that error is a hundredth of a step.


def on_a_grid(b: Writer, name: str, x: Tensor, step: float) -> Tensor:
    """Write an activation whose result will be rounded to multiples of `step`. A step of zero means no rounding."""
    if name in _LOSE_SMALL_RESULTS and step < _FINEST_STEP and not b.quantizers.keeps_layers:
        return b.call(_LOSE_SMALL_RESULTS[name], x)
    return _activation(b, name, x)


def _activation(b: Writer, name: str, x: Tensor) -> Tensor:
    """Write an activation function, given the name under which it was recognised."""
    if name == "silu":
        return elementwise(b, "Mul", x, elementwise(b, "Sigmoid", x))
    op, opset, operands, attributes = _ACTIVATIONS[name]
    b.require(opset)
    return elementwise(b, op, x, *(scalar(number, x.dtype) for number in operands), **attributes)


def _is_all_float32(node: Node) -> bool:
    """Whether the layer computes only in float32.

    A layer is recognised by its values on samples, and in half precision a similar function could give the same ones.
    """
    values = [value for inner in node.regions[0].walk() for value in (*inner.inputs, *inner.outputs)]
    return all(value.dtype == np.float32 for value in values if value.is_float)


def _feeds_only_products(node: Node, graph: Graph) -> bool:
    """Whether only products and their quantizers read the node's result, perhaps after a gate or a reshape."""
    reached = set(node.outputs)
    for reader in graph.nodes[graph.nodes.index(node) + 1 :]:
        if reached.isdisjoint(reader.reads()) or isinstance(reader, Product | QuantizedProduct | Quantize | SiteInput):
            continue
        if not isinstance(reader, ShapeOp | TransformInput) and (reader.primitive is None or reader.name != "mul"):
            return False
        reached.update(reader.outputs)
    return reached.isdisjoint(graph.outputs)


def own_op(b: Writer, node: Layer, inputs: list[Tensor], graph: Graph) -> Tensor | None:
    """Write a layer of `graph` as ONNX's own op, or return None if it is better written as its primitives."""
    if node.kind == "avg_pool" and node.outputs[0].dtype != np.float64:
        return pool(b, "AveragePool", inputs[0], node.regions[0].nodes[0].params) if len(inputs) == 1 else None
    if [x.shape for x in inputs] != [node.outputs[0].shape] or not _is_all_float32(node):
        return None
    (x,) = inputs
    # The error in the small results of silu and gelu is negligible once a product sums them with the larger ones.
    is_harmless = b.quantizers.keeps_layers or (node.kind in ("silu", "gelu") and _feeds_only_products(node, graph))
    if node.kind in _LOSE_SMALL_RESULTS and not is_harmless:
        return None
    if node.kind in (*_ACTIVATIONS, "silu"):
        return _activation(b, node.kind, x)
    if node.kind == "leaky_relu":
        return elementwise(b, "LeakyRelu", x, alpha=slope_below_zero(node))
    sums = [part for part in node.regions[0].walk() if part.name == "reduce_sum"]
    if node.kind == "softmax" and [(part.inputs[0].shape, len(part.params["axes"])) for part in sums] == [(x.shape, 1)]:
        return softmax(b, x, *sums[0].params["axes"])
    return None

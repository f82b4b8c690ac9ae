"""Recognised layers as ONNX's own ops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxq.export.reductions import pool, softmax
from jaxq.export.tensor import Tensor, Writer, elementwise, scalar
from jaxq.model.graph import Graph, Node
from jaxq.model.passes.probe import slope_below_zero

# The op, the opset that has it, its further operands and its attributes.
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
# ONNX Runtime's ops for these are right to about 1e-7 whatever the result, so a small one has few correct digits.
_LOSE_SMALL_RESULTS: dict[str, Callable[..., Any]] = {
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
}
_FINEST_STEP = 1e-5  # of a grid on which that error is a hundredth of a step


def on_a_grid(b: Writer, name: str, x: Tensor, step: float) -> Tensor:
    """An activation whose result is rounded to multiples of `step`, or not at all if that is zero."""
    if name in _LOSE_SMALL_RESULTS and step < _FINEST_STEP and not b.quantizers.keeps_layers:
        return b.call(_LOSE_SMALL_RESULTS[name], x)
    return _activation(b, name, x)


def _activation(b: Writer, name: str, x: Tensor) -> Tensor:
    """An activation function, by the name that `recognise` gives it."""
    if name == "silu":
        return elementwise(b, "Mul", x, elementwise(b, "Sigmoid", x))
    op, opset, operands, attributes = _ACTIVATIONS[name]
    b.require(opset)
    return elementwise(b, op, x, *(scalar(number, x.dtype) for number in operands), **attributes)


def _is_exactly_that(node: Node) -> bool:
    """A layer is recognised by its values on samples, which in half precision leave room for others like it."""
    values = [value for inner in node.regions[0].walk() for value in (*inner.inputs, *inner.outputs)]
    return all(value.dtype == np.float32 for value in values if value.is_float)


def _feeds_only_products(node: Node, graph: Graph) -> bool:
    """Whether all that reads the node's result, perhaps after a gate or a reshape, is a product or its quantizer."""
    reached = set(node.outputs)
    for reader in graph.nodes[graph.nodes.index(node) + 1 :]:
        if reached.isdisjoint(reader.reads()) or reader.op.endswith("product") or reader.op.startswith("quantize"):
            continue
        if reader.op not in ("move", "smooth") and (reader.primitive is None or reader.name != "mul"):
            return False
        reached.update(reader.outputs)
    return reached.isdisjoint(graph.outputs)


def own_op(b: Writer, node: Node, inputs: list[Tensor], graph: Graph) -> Tensor | None:
    """None for a layer of `graph` that is better written as the primitives that it was made of."""
    if node.op == "avg_pool" and node.outputs[0].dtype != np.float64:
        return pool(b, "AveragePool", inputs[0], node.regions[0].nodes[0].params) if len(inputs) == 1 else None
    if [x.shape for x in inputs] != [node.outputs[0].shape] or not _is_exactly_that(node):
        return None
    (x,) = inputs
    # The small results of silu and gelu are the ones that a sum of their results can do without.
    is_harmless = b.quantizers.keeps_layers or (node.op in ("silu", "gelu") and _feeds_only_products(node, graph))
    if node.op in _LOSE_SMALL_RESULTS and not is_harmless:
        return None
    if node.op in (*_ACTIVATIONS, "silu"):
        return _activation(b, node.op, x)
    if node.op == "leaky_relu":
        return elementwise(b, "LeakyRelu", x, alpha=slope_below_zero(node))
    sums = [part for part in node.regions[0].walk() if part.name == "reduce_sum"]
    if node.op == "softmax" and [(part.inputs[0].shape, len(part.params["axes"])) for part in sums] == [(x.shape, 1)]:
        return softmax(b, x, *sums[0].params["axes"])
    return None

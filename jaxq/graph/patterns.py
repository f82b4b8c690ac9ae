"""Layers that JAX writes as a run of primitives. They are found by structure and by value, never by a function's name.

A pattern looks at the start of a run of nodes, and yields a length and a name for each way in which it matches.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.graph.nodes import Graph, Node, Opaque, ShapeOp, Value
from jaxq.graph.numpy_probe import KINKS, erf, evaluate, is_literal, samples, sigmoid

Matches: TypeAlias = Iterator[tuple[int, str]]


class Surroundings(NamedTuple):
    activations: set[Value]  # These values depend on the model's arguments.
    products: set[Value]  # These are the results of dots and convolutions.


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "hardtanh": lambda x: x.clip(-1, 1),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x.clip(max=0))),
    "selu": lambda x: 1.050700987355 * np.where(x > 0, x, 1.673263242354 * np.expm1(x.clip(max=0))),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * sigmoid(x),
    "hardsigmoid": lambda x: (x + 3).clip(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
_BRANCHING = ("lt", "le", "gt", "ge", "eq", "ne", "max", "min", "clamp", "abs")


@functools.lru_cache(maxsize=64)
def _known_functions(shape: Shape) -> list[tuple[str, np.ndarray]]:
    """Returns each known function's name with its results on the samples."""
    x = samples(shape)
    known = [(name, fn(x)) for name, fn in ACTIVATIONS.items()]
    for axis in (axis for axis, n in enumerate(shape, 1) if n > 1):
        powers = np.exp(x - x.max(axis, keepdims=True))
        known.append(("softmax", powers / powers.sum(axis, keepdims=True)))
    return known


def function_of_one_value(run: list[Node], around: Surroundings) -> Matches:
    """Matches an activation function or a softmax by its values on samples, whichever primitives compute it.

    Smooth formulas that agree on many samples are the same function. So the samples only have to show every branch.
    """
    source = next((value for node in run for value in node.inputs if value in around.activations), None)
    if source is None or not source.is_float or run[0].name == "stop_gradient":
        return
    x = samples(source.shape)
    values, matched = {source: x}, None
    for length, (node, y) in enumerate(zip(run, evaluate(run, values)), 1):
        # A `stop_gradient` after a layer is an op of its own, so that the layer keeps its integer form.
        if node.name == "stop_gradient" and node.inputs[0] is matched:
            return
        if not x.size or not all(_shows_in_samples(inner, values, x) for inner in Graph([], [node], []).walk()):
            return
        if y.shape != x.shape:
            continue
        slope = y.flat[x.argmin()] / x.min()
        leaky = [("leaky_relu", np.maximum(x, slope * x))] if 1e-3 < slope < 0.9 else []
        known = _known_functions(x.shape[1:]) + leaky
        error, name = min((np.max(abs(y - wanted) / (abs(x) + abs(wanted))), name) for name, wanted in known)
        # Constants were rounded to the model's float type.
        if error < (1e-5 if source.dtype.itemsize >= 4 else 4e-3):
            matched = node.outputs[0]
            yield length, name


def _shows_in_samples(node: Node, values: dict[Value, np.ndarray], x: np.ndarray) -> bool:
    """Whether the samples can reveal what a node does.

    They cannot reveal a tiny or a huge constant, or a branch that is taken only between two samples.
    """
    sizes = [abs(float(value.constant)) for value in node.inputs if is_literal(value)]
    if not all(size in (0, math.inf) or 1e-3 < size < 10 for size in sizes):
        return False
    if node.name not in _BRANCHING or math.inf in sizes or len(set(node.inputs)) < len(node.inputs):
        return True
    if node.name in ("eq", "ne") or not all(value in values for value in node.inputs):
        return False
    operands = [
        values[value].reshape(values[value].shape + (1,) * (x.ndim - values[value].ndim)) for value in node.inputs
    ]
    if not all(operand.ndim == x.ndim and np.less_equal(operand.shape, x.shape).all() for operand in operands):
        return False  # The run has grown past the shape of its source, so it is not a function of one value.
    pairs = itertools.pairwise([*operands, np.zeros(())] if node.name == "abs" else operands)
    return all(_switches_at_kinks(np.broadcast_to(a > b, x.shape), x) for a, b in pairs)


def _switches_at_kinks(taken: np.ndarray, x: np.ndarray) -> bool:
    """Whether a branch is taken on some of the intervals between the known kinks, and never on the others."""
    intervals = np.searchsorted(KINKS, x)
    return bool(taken.any() and not taken.all()) and set(intervals[taken]).isdisjoint(intervals[~taken])


def pool(run: list[Node], around: Surroundings) -> Matches:
    if run[0].name == "reduce_window_max":
        yield 1, "max_pool"
    if [node.name for node in run[:2]] == ["reduce_window_sum", "div"] and run[1].inputs[0] is run[0].outputs[0]:
        divisor = run[1].inputs[1]
        if not divisor.shape and divisor.constant == math.prod(run[0].params["window_dimensions"]):
            yield 2, "avg_pool"


def per_channel_affine(run: list[Node], around: Surroundings) -> Matches:
    """Matches a product's bias, or a scale and a shift per channel, as a batch norm has in inference."""
    x, op = None, "bias"
    for length, node in enumerate(run, 1):
        activations = [value for value in node.inputs if value in around.activations]
        if not activations and isinstance(node, Opaque | ShapeOp) and not node.regions:
            continue  # This is work on the parameters, such as a variance's square root.
        if node.name not in ("add", "sub", "mul", "div") or len(activations) != 1:
            return
        (found,), (other,) = activations, [value for value in node.inputs if value not in activations]
        follows = found in around.products if x is None else found is x
        if not follows or sum(n != 1 for n in other.shape) > 1 or (node.name == "div" and other is node.inputs[0]):
            return
        is_shift = node.name == "add" or (node.name == "sub" and found is node.inputs[0])
        x, op = node.outputs[0], op if is_shift else "scale_shift"
        yield length, op


PATTERNS = function_of_one_value, pool, per_channel_affine

"""Running a few nodes on samples in NumPy, to see what function they are. Nothing is compiled."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxq.core.granularity import Shape
from jaxq.graph.nodes import Node, ShapeOp, Value

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "expm1", "log", "log1p", "sqrt", "square", "tanh")},
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, neg=np.negative, pow=np.power),  # noqa: C408
    **dict(lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal, max=np.maximum, min=np.minimum),  # noqa: C408
    "ne": np.not_equal,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "logistic": sigmoid,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


# These appear in the derivatives that JAX writes.
_IN_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "add_any": np.add,
    "and": np.logical_and,
    "eq": np.equal,
    "one_minus_square": lambda x: 1 - x * x,
}

KINKS = np.array([-3.0, -1, 0, 1, 3, 6])  # The known activation functions change their formula here.


def samples(shape: Shape) -> np.ndarray:
    """Returns values of many magnitudes, and on both sides of each kink. The first axis counts the samples."""
    return _samples(tuple(n if n in (0, 1) else 2 for n in shape))


@functools.lru_cache(maxsize=64)
def _samples(shape: Shape) -> np.ndarray:
    sizes = np.geomspace(0.01, 200, 48).reshape(-1, *(1,) * len(shape))
    beside_kinks = np.concatenate([KINKS + side * (1e-3 + 1e-2 * abs(KINKS)) for side in (-1, 1)])
    constant = np.multiply.outer(beside_kinks, np.ones(shape))
    return np.concatenate([sizes * np.random.default_rng(0).normal(size=(len(sizes), *shape)), constant])


def is_literal(value: Value) -> bool:
    return value.constant is not None and not value.shape and not isinstance(value.constant, jax.Array)


def evaluate(nodes: list[Node], samples: dict[Value, np.ndarray]) -> Iterator[np.ndarray]:
    """Yields each node's result, up to the first that cannot be computed from `samples` and scalar constants.

    Arrays have a leading axis of samples. Their other axes may be shorter than the model's.
    """
    for node in nodes:
        for value in node.inputs:
            if is_literal(value):
                samples[value] = np.asarray(value.constant, float).reshape(1)
        if len(node.outputs) != 1 or not all(value in samples for value in node.inputs):
            return
        with np.errstate(all="ignore"):
            result = _result(node, samples)
        if result is None:
            return
        samples[node.outputs[0]] = result
        yield result


def slope_below_zero(layer: Node) -> float:
    """Returns the negative slope of a recognised leaky relu."""
    (x,) = layer.inputs
    *_, y = evaluate(layer.regions[0].nodes, {x: np.full((1,) * (1 + len(x.shape)), -1.0)})
    return -y.item()


def summed_axes(softmax: Node) -> tuple[int, ...]:
    return next(tuple(map(int, node.params["axes"])) for node in softmax.regions[0].walk() if node.name == "reduce_sum")


def _result(node: Node, samples: dict[Value, np.ndarray]) -> np.ndarray | None:
    inputs = [samples[value] for value in node.inputs]
    name, params, rank = node.name, node.params, len(getattr(node.outputs[0].aval, "shape", ()))
    if (formula := ELEMENTWISE.get(name) or _IN_DERIVATIVES.get(name)) is not None:
        return formula(*(x.reshape(x.shape + (1,) * (1 + rank - x.ndim)) for x in inputs)).astype(float)
    if name == "integer_pow":
        return inputs[0] ** params["y"]
    if name in ("reduce_max", "reduce_sum"):
        axes = tuple(axis + 1 for axis in params["axes"])
        return inputs[0].max(axes, initial=-np.inf) if name == "reduce_max" else inputs[0].sum(axes)
    if name == "broadcast_in_dim":
        lengths = dict(zip(params["broadcast_dimensions"], inputs[0].shape[1:]))
        return inputs[0].reshape(len(inputs[0]), *(lengths.get(axis, 1) for axis in range(rank)))
    is_cast = name == "convert_element_type" and node.outputs[0].is_float
    if is_cast or name == "stop_gradient" or (isinstance(node, ShapeOp) and node.moves == [()]):
        return inputs[0]
    if name == "custom_jvp_call":  # `jax.nn.relu` is traced as this primitive.
        (body,) = node.regions
        samples.update(zip(body.inputs, inputs))
        list(evaluate(body.nodes, samples))
        return samples.get(body.outputs[0])
    return None

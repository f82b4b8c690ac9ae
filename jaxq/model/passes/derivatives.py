"""Whether a recognised layer has the derivative of its values, which is the one that its integer form would have.

`stop_gradient` and `custom_jvp` can give it another: a straight-through estimator, a reversed gradient or a surrogate.
"""

import jax
import numpy as np

from jaxq.model.evaluate import evaluate
from jaxq.model.graph import Graph, Node, Value, live_nodes
from jaxq.model.passes import probe
from jaxq.model.passes.import_jaxpr import import_jaxpr

_STEP = 1e-6  # of the finite differences, which are taken in float64


def has_own_derivative(layer: Node) -> bool:
    if layer.primitive is not None or not layer.regions:
        return False
    if "has_own_derivative" not in layer.attributes:
        may_differ = any(node.name in ("stop_gradient", "custom_jvp_call") for node in layer.regions[0].walk())
        layer.attributes["has_own_derivative"] = may_differ and not _matches_finite_differences(layer)
    return layer.attributes["has_own_derivative"]


def _matches_finite_differences(layer: Node) -> bool:
    (source,), (body,) = layer.inputs, layer.regions

    def tangent(x: jax.Array, direction: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: evaluate(body, {source: x})[0][0], (x,), (direction,))[1]

    with body.nodes[0].in_context():
        derivative = import_jaxpr(jax.make_jaxpr(tangent)(source.aval, source.aval))
    x = probe.samples(source.shape)
    direction = np.random.default_rng(0).uniform(-1, 1, x.shape)
    found = _output(derivative, dict(zip(derivative.inputs, (x, direction))))
    above, below = (_output(body, {source: x + step * direction}) for step in (_STEP, -_STEP))
    # A rule's constants were rounded to the model's float type.
    tolerance = 1e-4 if source.dtype.itemsize >= 4 else 2e-2
    return bool(np.all(abs(found - (above - below) / (2 * _STEP)) < tolerance))


def _output(graph: Graph, samples: dict[Value, np.ndarray]) -> np.ndarray:
    """NaN if the graph has an op that the probe does not know."""
    list(probe.evaluate(list(filter(live_nodes(graph).__contains__, graph.nodes)), samples))
    return samples.get(graph.outputs[0], np.array(np.nan))

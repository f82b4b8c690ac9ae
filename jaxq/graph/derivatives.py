"""Detecting a recognised layer whose derivative is not that of the function it computes.

`stop_gradient` and `custom_jvp` can give a layer a straight-through estimator, a reversed gradient or a surrogate. Its
integer form would have the ordinary derivative instead.
"""

import weakref

import jax
import numpy as np

from jaxq.graph import numpy_probe
from jaxq.graph.dependence import live_nodes
from jaxq.graph.evaluate import evaluate
from jaxq.graph.import_jaxpr import import_jaxpr, jaxpr_of
from jaxq.graph.nodes import Graph, Layer, Node, Value

_STEP = 1e-6  # This is the step of the finite differences, which are taken in float64.
_KNOWN = weakref.WeakKeyDictionary[Node, bool]()  # Several passes ask about each layer, and the answer takes a trace.


def has_own_derivative(layer: Node) -> bool:
    if not isinstance(layer, Layer):
        return False
    if layer not in _KNOWN:
        may_differ = any(node.name in ("stop_gradient", "custom_jvp_call") for node in layer.regions[0].walk())
        _KNOWN[layer] = may_differ and not _matches_finite_differences(layer)
    return _KNOWN[layer]


def _matches_finite_differences(layer: Node) -> bool:
    (source,), (body,) = layer.inputs, layer.regions

    def tangent(x: jax.Array, direction: jax.Array) -> jax.Array:
        with body.nodes[0].in_context():
            return jax.jvp(lambda x: evaluate(body, {source: x})[0][0], (x,), (direction,))[1]

    derivative = import_jaxpr(jaxpr_of(tangent, source, source))
    x = numpy_probe.samples(source.shape)
    direction = np.random.default_rng(0).uniform(-1, 1, x.shape)
    found = _output(derivative, dict(zip(derivative.inputs, (x, direction))))
    above, below = (_output(body, {source: x + step * direction}) for step in (_STEP, -_STEP))
    # The constants of a custom derivative were rounded to the model's float type.
    tolerance = 1e-4 if source.dtype.itemsize >= 4 else 2e-2
    return bool(np.all(abs(found - (above - below) / (2 * _STEP)) < tolerance))


def _output(graph: Graph, samples: dict[Value, np.ndarray]) -> np.ndarray:
    """Returns the graph's output on `samples`, or NaN if the graph has an op that the probe does not know."""
    list(numpy_probe.evaluate(list(filter(live_nodes(graph).__contains__, graph.nodes)), samples))
    return samples.get(graph.outputs[0], np.array(np.nan))

"""A transform that jaxq has never heard of, and that mixes the inputs, works through every method and file."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import jaxq
from jaxq.methods.transform_method import TransformMethod
from tests.helpers import INT4, calibrated, decibels, minmax, normal, shipped

W, X = normal(0, 2, 16, 16, scale=0.25), normal(1, 64, 4) @ normal(2, 4, 16) + normal(3, 64, 16, scale=0.3)
DIRECTION = normal(4, 16) / np.linalg.norm(normal(4, 16))
MIRROR = np.eye(16) - 2 * np.outer(DIRECTION, DIRECTION)


class Reflection(TransformMethod):
    name, mixes_inputs = "test_reflection", True

    def fit(self, sites, calibration):
        return {site.name: {"normal": np.broadcast_to(DIRECTION, (*site.layers.stack, 16))} for site in sites}

    def vectors(self, entry):
        return entry["normal"], entry["normal"]

    def on_input(self, x, vector, axis):
        return x - 2 * vector * (vector * x).sum(axis, keepdims=True)

    on_weight = on_input


class Reflected(jaxq.Recipe):
    @property
    def transforms(self):
        return (("test_reflection", True), *super().transforms)


def layers(w, x):
    return lax.scan(lambda x, w: (x @ w.T, None), x, w)[0]


def test_it_changes_the_input_and_the_weight_together():
    plan, qstate = calibrated(lambda w, x: x @ w, W[0], X, recipe=Reflected())
    assert decibels(minmax(X @ MIRROR) @ minmax(MIRROR @ W[0], 0), shipped(plan, W[0], qstate, X)) > 60
    q = plan.convert(W[0], qstate)["params"]["params"]
    assert decibels(MIRROR @ minmax(MIRROR @ W[0], 0), jaxq.dequantize(q)) > 100
    assert decibels(X @ jaxq.dequantize(q), X @ q) > 100
    with pytest.raises(TypeError, match="no value has a code of its own"):
        jaxq.relu(q)


@pytest.mark.slow
@pytest.mark.parametrize("smooth", [False, 0.5])
def test_it_trains_is_rounded_by_gptq_and_ships(smooth, tmp_path):
    plan, qstate = calibrated(layers, W, X, recipe=Reflected(INT4, smooth=smooth))
    exact, nearest = layers(W, X), shipped(plan, W, qstate, X)
    assert plan.report(W, qstate, X).output_sqnr == pytest.approx(decibels(exact, nearest), abs=0.01)
    gradients = [
        jax.grad(lambda w, fn=fn: jnp.sum(fn(w) ** 2))(W)
        for fn in (lambda w: layers(w, X), lambda w: plan.apply(w, qstate, X))
    ]
    assert decibels(*gradients) > 10
    for sequential in False, True:
        rounded = plan.gptq(W, qstate, [X], sequential=sequential)
        assert decibels(exact, shipped(plan, rounded, qstate, X)) > decibels(exact, nearest) + 3

    jaxq.save(tmp_path / "model", plan.convert(W, qstate))
    qmodel = jaxq.load(tmp_path / "model")
    assert decibels(W, jaxq.dequantize(qmodel["params"]["params"])) > 15
    np.testing.assert_array_equal(plan.infer(qmodel, X), nearest)
    jaxq.onnx.save(tmp_path / "model.onnx", plan, qmodel, X)
    assert decibels(nearest, onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})[0]) > 50

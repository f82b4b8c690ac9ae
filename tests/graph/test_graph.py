"""What the plan says that it runs. Fake quantization gives the same values, so they cannot show this."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import INT4, calibrated, graph_ops, minmax, normal, shipped

W, X = normal(0, 4, 4), normal(1, 3, 4)


def float_arrays(plan, params, *args):
    """The shapes of the float32 arrays that the compiled model computes."""
    qmodel = jax.eval_shape(lambda: plan.convert(params, plan.calibrate(params, [args])))
    return set(re.findall(r"f32\[([\d,]*)\]", jax.jit(plan.infer).lower(qmodel, *args).compile().as_text()))


def test_a_weight_stays_codes_through_shape_ops_and_scans():
    def fn(w, x):
        return lax.scan(lambda x, layer: (x @ layer.astype(x.dtype).reshape(2, 4, 4)[1].T, None), x, w[::-1])[0]

    plan = jaxq.prepare(fn, normal(0, 3, 8, 4), X)
    assert "dequantize" not in graph_ops(plan) and "dot_general" not in graph_ops(plan)
    assert re.search(r"qint8\[4, 4\] per channel on axis 1 = transpose", plan.graph())


def test_the_compiled_model_has_no_float_copy_of_a_moved_weight_or_a_table():
    def fn(p, ids):
        return p["table"][ids] @ p["w"].reshape(24, 40).T, p["table"][ids] @ p["table"].T[:, :2]

    params, ids = {"table": normal(0, 50, 40), "w": normal(1, 6, 4, 40)}, np.int32([1, 2, 3])
    plan = jaxq.prepare(fn, params, ids)
    assert "dequantize" not in graph_ops(plan)
    assert not float_arrays(plan, params, ids) & {"50,40", "40,50", "24,40", "40,24", "6,4,40"}


def test_any_other_reader_gets_a_dequantize_node():
    assert graph_ops(jaxq.prepare(lambda w, x: (x @ w, jnp.sin(w)), W, X))[-2:] == ["dequantize", "sin"]


@pytest.mark.slow
def test_a_site_whose_scales_cannot_reach_it_is_listed_as_float():
    def fn(w, x):
        return x @ w.T, x @ w.reshape(6, 4)[:4], x @ w.reshape(4, 6)

    w = normal(0, 6, 4)
    plan, qstate = calibrated(fn, w, X, recipe=jaxq.Recipe(INT4, None))
    assert plan.sites == ("params", "params#2") and graph_ops(plan).count("dequantize") == 1
    assert "params#3: its weight is dequantized first, as the scales cannot follow its reshape" in repr(plan)
    assert [site for site, _ in plan.report(w, qstate, X).skipped] == ["params#3"]
    np.testing.assert_allclose(shipped(plan, w, qstate, X)[2], fn(minmax(w, 1, 7), X)[2], atol=1e-5)


def test_a_float_product_has_its_reason():
    plan = jaxq.prepare(lambda w, x: (x @ w) @ x.T, W, X)
    assert re.search(r"= dot_general\(.*# in float: neither operand", plan.graph())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (jax.nn.relu, ["relu"]),
        (lambda x: jnp.where(x > 0, x, 0), ["relu"]),
        (lambda x: jnp.clip(x, 0, 6), ["relu6"]),
        (jax.nn.leaky_relu, ["leaky_relu"]),
        (jax.nn.hard_swish, ["hardswish"]),
        (lambda x: x / (1 + jnp.exp(-x)), ["silu"]),
        (jax.nn.gelu, ["gelu_tanh"]),
        (lambda x: jax.nn.gelu(x, approximate=False), ["gelu"]),
        (lambda x: jax.nn.softmax(x, 0), ["softmax"]),
        (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID"), ["max_pool"]),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 2), "VALID") / 2, ["avg_pool"]),
        (lambda x: jnp.maximum(x, 0.1), ["max"]),
        (lambda x: jnp.maximum(x, 1e-6), ["max"]),
        (lambda x: jnp.minimum(jax.nn.relu(x), 1e4), ["relu", "min"]),
        (lambda x: jnp.minimum(jax.nn.relu(x), 50), ["relu", "min"]),
        (lambda x: ((gate := jax.nn.sigmoid(x)) * x, gate), ["sigmoid", "mul"]),
    ],
)
def test_layers_are_recognised_by_their_values(layer, expected, dtype):
    assert graph_ops(jaxq.prepare(lambda w, x: layer(x @ w), W.astype(dtype), X.astype(dtype)))[2:] == expected


def test_a_bias_and_a_batch_norm_are_recognised():
    def fn(p, x):
        x = jax.nn.relu(x @ p["a"] + p["bias"]) @ p["b"]
        return ((x - p["mean"]) * lax.rsqrt(p["var"] + 1e-5) + p["bias"]) @ p["a"] + x[0]

    params = {"a": W, "b": W.T, "bias": X[0], "mean": X[1], "var": abs(X[2])}
    named = [op for op in graph_ops(jaxq.prepare(fn, params, X)) if op in ("bias", "relu", "scale_shift", "add", "mul")]
    assert named == ["bias", "relu", "scale_shift", "add"]


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_scan3"])
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="they are still in the making")
def test_sites_are_found_in_jaxs_next_scan_and_checkpoint(flag):
    def fn(w, x):
        return lax.scan(lambda x, w: (jax.checkpoint(jnp.dot)(x, w), None), x, w)[0]

    w, before = normal(0, 2, 4, 4), jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        plan, qstate = calibrated(fn, w, X, recipe=jaxq.Recipe(INT4, None))
        found = shipped(plan, w, qstate, X)
        assert jax.config.values[flag] and "quantized_dot_general" in plan.graph()
    finally:
        jax.config.update(flag, before)
    np.testing.assert_allclose(found, X @ minmax(w[0], 0, 7) @ minmax(w[1], 0, 7), atol=1e-5)

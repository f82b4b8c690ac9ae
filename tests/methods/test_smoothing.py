"""Smoothing, ranges weighted by the activations, and the warning about outliers."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import INT4, calibrated, decibels, minmax, normal, shipped

GAINS = np.where(np.arange(16) % 8 == 3, np.float32(40), 1)
W, X = normal(0, 16, 8) / np.sqrt(GAINS)[:, None], normal(1, 64, 16) * GAINS
slow = pytest.mark.slow


def dense(w, x):
    return x @ w


def test_smoothquant_as_in_its_paper():
    plan, qstate = calibrated(dense, W, X, recipe=jaxq.Recipe(smooth=0.6))
    scale = abs(X).max(0) ** 0.6 / abs(W).max(1) ** 0.4
    assert decibels(minmax(X / scale) @ minmax(W * scale[:, None], 0), shipped(plan, W, qstate, X)) > 60
    assert "smoothing(x, params/smoothing)" in plan.graph()


def conv(w, x):
    x = x.reshape(4, 4, 4, 16)
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 16 // w.shape[2])


MODELS = {
    "transposed": (lambda w, x: w @ x.T, W.T),
    "two axes": (lambda w, x: jnp.einsum("tab,bna->tn", x.reshape(-1, 2, 8), w), W.reshape(2, 8, 8).transpose(1, 2, 0)),
    "batched": (lambda w, x: jnp.einsum("htk,hkn->htn", x.reshape(2, 32, 16), w), np.stack([W, -2 * W])),
    "used twice": (lambda w, x: x @ w + x[::-1] @ w, W),
    "split": (lambda w, x: x @ w[:, :4] + x[:, ::-1] @ w[:, 4:], np.hstack([W[:, :4], W[::-1, 4:]])),
    "scan": (lambda w, x: lax.scan(lambda x, w: (x[:, ::-1], x @ w), x, w)[1], np.stack([W, W[::-1]])),
    "conv": (conv, normal(2, 3, 3, 16, 6) / np.sqrt(GAINS)[:, None]),
    "grouped conv": (conv, normal(2, 3, 3, 4, 8) / np.repeat(np.sqrt(GAINS).reshape(4, 4).T, 2, 1)),
}


def scattered(w, x):
    return x @ w.reshape(8, 16).T


LAYOUTS = MODELS | {
    "reshaped": (lambda w, x: x @ w.reshape(16, 8), W.reshape(2, 8, 8)),
    "flat": (scattered, W.T.ravel()),
    "partly read": (lambda w, x: x[:, 3:12] @ w[3:12, ::2], W),
    "unrolled": (lambda w, x: x @ w[0] + x[:, ::-1] @ w[1], np.stack([W, W[::-1]])),
}


@pytest.mark.parametrize("name", [name if name == "split" else pytest.param(name, marks=slow) for name in LAYOUTS])
def test_a_smoothed_weight_stands_for_the_models_own(name):
    fn, w = LAYOUTS[name]
    plan, qstate = calibrated(fn, w, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint16), None, smooth=0.5))
    (q,) = plan.convert(w, qstate)["params"].values()
    assert "with smoothing" in repr(q)
    assert decibels(w, jaxq.dequantize(q).reshape(w.shape)) > 70
    assert decibels(fn(w, X), shipped(plan, w, qstate, X)) > 70


@pytest.fixture(scope="module")
def smoothed_stack():
    fn, w = MODELS["scan"]
    plan, qstate = calibrated(fn, w, X, recipe=jaxq.Recipe(INT4, None, smooth=0.5))
    return plan.convert(w, qstate)["params"]["params"]


@pytest.mark.parametrize(
    "move", [lambda x: x[1].T, lambda x: x[:, 2:9], lambda x: x.reshape(2, 4, 4, 8), lambda x: x[np.array([1, 0])]]
)
def test_shape_ops_keep_the_vector(move, smoothed_stack):
    q = move(smoothed_stack)
    assert "with smoothing" in repr(q) and q.nbytes < 2 * q.size + 300
    np.testing.assert_array_equal(jaxq.dequantize(q), move(np.asarray(jaxq.dequantize(smoothed_stack))))


@slow
def test_ops_read_a_smoothed_weights_own_values(smoothed_stack):
    q, w = smoothed_stack[0], np.asarray(jaxq.dequantize(smoothed_stack[0]))
    np.testing.assert_allclose((q.int_repr - q.zero_point) * q.scale, w, rtol=1e-6)
    codes = jaxq.quantize(X)
    pairs = [
        (X @ q, X @ w),
        (q.T @ X.T, w.T @ X.T),
        (X[:, :8] @ q.T, X[:, :8] @ w.T),
        (codes @ q, jaxq.dequantize(codes) @ w),
        (jaxq.dequantize(jaxq.relu(jaxq.unpack(q))), np.maximum(w, 0)),
        (jaxq.dequantize(jaxq.concatenate([q, q])), np.concatenate([w, w])),
        (lax.map(lambda q: X @ q, jaxq.batched(smoothed_stack))[0], X @ w),
        (jax.grad(lambda x: (x @ q).sum())(X), np.ones((64, 8)) @ w.T),
    ]
    for found, wanted in pairs:
        assert decibels(wanted, found) > 110


@slow
def test_a_smoothed_expansion_expands():
    plan, qstate = calibrated(
        dense, W, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=8, multiplier_bits=4), None, smooth=0.5)
    )
    q = plan.convert(W, qstate)["params"]["params"]
    assert jaxq.expand(q).dtype == jaxq.qint8
    assert decibels(jaxq.dequantize(q), jaxq.dequantize(jaxq.expand(q))) > 120


def test_no_writer_drops_the_vector(smoothed_stack, tmp_path):
    q, w = smoothed_stack[0].T, jaxq.dequantize(smoothed_stack[0].T)
    with pytest.raises(ValueError, match="no place for a smoothing vector"):
        jaxq.hf.save(tmp_path / "hf", {"model.layers.0.mlp.up_proj.weight": q}, {})
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.qnn.from_encoding(q.int_repr, jaxq.qnn.to_encoding(q))), w)
    with pytest.raises(ValueError, match="no place for a smoothing vector"):
        jaxq.aimet.save(tmp_path / "model.encodings", {"w": q})
    with pytest.raises(ValueError, match="no place for a smoothing vector"):
        jaxq.hf.share_scales({"mlp.up_proj.weight": q})
    jaxq.save(tmp_path / "model", q)
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda q: q))(q).serialize())
    for again in jaxq.load(tmp_path / "model"), pickle.loads(pickle.dumps(q)), exported.call(q):
        np.testing.assert_array_equal(jaxq.dequantize(again), w)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_the_search_helps_any_product(name):
    (fn, w), found = MODELS[name], []
    for smooth in False, True:
        plan, qstate = calibrated(fn, w, X, recipe=jaxq.Recipe(smooth=smooth))
        found.append(decibels(fn(w, X), shipped(plan, w, qstate, X)))
    assert found[1] > found[0] + 5
    assert decibels(fn(w, X), shipped(plan, plan.gptq(w, qstate, [X], sequential=True), qstate, X)) > found[1] - 0.5


@slow
@pytest.mark.parametrize(("method", "smooth"), [("weighted", False), ("mse", True), ("weighted", True)])
def test_weights_alone_gain_from_knowing_the_activations(method, smooth):
    w, found = normal(3, 16, 32), []
    for recipe in (
        jaxq.Recipe(jaxq.Spec(jaxq.qint4), None),
        jaxq.Recipe(jaxq.Spec(jaxq.qint4, method=method), None, smooth=smooth),
    ):
        plan, qstate = calibrated(dense, w, X, recipe=recipe)
        found.append(decibels(X @ w, shipped(plan, w, qstate, X)))
    assert found[1] > found[0] + 3


def test_a_weighted_range_is_near_the_best_of_a_fine_search():
    w, energy = normal(3, 16, 32), (X**2).sum(0)[:, None]
    plan, qstate = calibrated(dense, w, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint4, method="weighted"), None))
    scales = abs(w).max(0) / 7 * np.linspace(0.2, 1, 400)[:, None, None]
    best = (energy * (np.clip(np.rint(w / scales), -8, 7) * scales - w) ** 2).sum(1).min(0).sum()
    assert (energy * (jaxq.dequantize(plan.convert(w, qstate)["params"]["params"]) - w) ** 2).sum() < 1.5 * best


@slow
def test_a_smoothed_model_trains_reports_and_is_saved(tmp_path):
    plan, qstate = calibrated(dense, W, X, recipe=jaxq.Recipe(smooth=True))
    assert decibels(X.T @ np.ones((64, 8)), jax.grad(lambda w: plan.apply(w, qstate, X).sum())(W)) > 35
    (row,) = plan.report(W, qstate, X).rows
    assert row.sqnr == pytest.approx(decibels(X @ W, plan.apply(W, qstate, X)), abs=0.01)
    assert row.weights_clipped == row.activations_clipped == 0
    jaxq.save(path := tmp_path / "model", (qstate, plan.convert(W, qstate)))
    again, (qstate, qmodel) = pickle.loads(pickle.dumps(plan)), jaxq.load(path)
    np.testing.assert_array_equal(again.infer(qmodel, X), plan.apply(W, qstate, X))
    with pytest.raises(ValueError, match="smoothing/params"):
        jaxq.prepare(dense, W, X).convert(W, qstate)
    with pytest.raises(ValueError, match=r"'params/params' it has .* and smoothing"):
        jaxq.prepare(dense, W, X).infer(qmodel, X)


@pytest.mark.parametrize(
    "other",
    [lambda w: w[jnp.arange(2)], lambda w: w.sum(), lambda w: w, lambda w: X[:, :8] @ w.T, lambda w: X[:, 1:] @ w[1:]],
)
def test_a_weight_that_has_another_reader_is_not_smoothed(other):
    plan = jaxq.prepare(lambda w, x: (x @ w, other(w)), W, X, recipe=jaxq.Recipe(smooth=True))
    assert "smooth" not in plan.graph()


@slow
def test_a_tied_table_keeps_its_values_and_a_new_reader_is_refused():
    def fn(p, x, peek=False):
        return x @ p["w"] + p["w" if peek else "table"][jnp.arange(64) % 16]

    params = {"w": W, "table": W}
    plan, qstate = calibrated(fn, params, X, recipe=jaxq.Recipe(smooth=True))
    np.testing.assert_array_equal(plan.convert(params, qstate)["params"]["table"], W)
    with pytest.raises(ValueError, match="reads 'w' in a way"):
        plan.apply(params, qstate, X, peek=True)


@slow
def test_a_channel_that_was_dead_is_not_blown_up():
    plan, qstate = calibrated(
        dense, W, X * (np.arange(16) > 1) + 1e-20 * (np.arange(16) == 1), recipe=jaxq.Recipe(INT4, None, smooth=True)
    )
    assert decibels(X @ W, shipped(plan, W, qstate, X)) > 12


@slow
def test_calibration_names_a_range_that_is_mostly_an_outlier():
    def fn(w, x):
        return lax.scan(lambda x, w: (x.at[0, 5].set(5000), x @ w), x, w)[1]

    w, x = normal(0, 2, 16, 8), normal(1, 256, 16)
    with pytest.warns(
        jaxq.QuantizationWarning, match=r"one outlier.* at params\[1\] \([5-8],\d+ times\)\. Pass smooth"
    ):
        calibrated(fn, w, x)
    plan, qstate = calibrated(fn, w, x, recipe=jaxq.Recipe(rules=[("params[1]", jaxq.Recipe(activations=None))]))
    assert decibels(fn(w, x)[:, 1:], shipped(plan, w, qstate, x)[:, 1:]) > 35


def test_bad_recipes():
    for smooth in 0, 1.0, "awq":
        with pytest.raises(ValueError, match="smooth must be"):
            jaxq.Recipe(smooth=smooth)
    with pytest.raises(ValueError, match="only one of the two"):
        jaxq.Recipe(smooth=True, full_integer=True)
    with pytest.raises(ValueError, match="cannot be weighted"):
        jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, method="weighted"))
    recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint4, method="weighted"), None, experts=True)
    assert eval(repr(both := dataclasses.replace(recipe, smooth=0.5))) == both
    with pytest.raises(ValueError, match="batches is empty"):
        jaxq.prepare(dense, W, X, recipe=recipe).calibrate(W)


@pytest.mark.parametrize("where", ["before the scan", "in the scan"])
@pytest.mark.one_quick_case
def test_a_weight_behind_stop_gradient_gives_its_vector_no_gradient(where):
    """Smoothing does not change the float result, so the gradient through the input alone would be all error."""

    def fn(w, x):
        if where == "before the scan":
            return jax.lax.map(lambda layer: x @ layer.T, jax.lax.stop_gradient(w))
        return jax.lax.map(lambda layer: x @ jax.lax.stop_gradient(layer).T, w)

    w, x = normal(0, 2, 3, 4), normal(1, 5, 4)
    plan, qstate = calibrated(fn, w, x, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint16), None, smooth=0.5))
    of_qstate, of_x = jax.grad(lambda qstate, x: plan.apply(w, qstate, x).sum(), (0, 1))(qstate, x)
    np.testing.assert_array_equal(of_qstate["smoothing"]["params"]["log_scale"], np.zeros((2, 4)))
    np.testing.assert_allclose(of_x, np.broadcast_to(w.sum((0, 1)), x.shape), atol=1e-3)

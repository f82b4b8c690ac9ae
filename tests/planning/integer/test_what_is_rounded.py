"""A full-integer plan rounds only what its readers can take. The oracle is the float model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import jaxq
from tests.helpers import FULL, calibrated, decibels, graph_ops, normal, shipped

WIDE = jaxq.Recipe(jaxq.Spec(jaxq.qint16), jaxq.Spec(jaxq.qint16), full_integer=True)
W, X = normal(0, 4, 4), normal(1, 6, 4)
stop = lax.stop_gradient


def cases(table, quick):
    """Only the one named `quick` is part of `make test`."""
    return [pytest.param(x, id=name, marks=() if name == quick else pytest.mark.slow) for name, x in table.items()]


def assert_gradients_match(fn, params, x, recipe=WIDE):
    plan = jaxq.prepare(fn, params, x, recipe=recipe)
    qstate = plan.calibrate(params, [(x,), (1.1 * x,)])
    wanted = jax.jit(jax.grad(lambda p: fn(p, x).sum()))(params)
    found = jax.jit(jax.grad(lambda p: plan.apply(p, qstate, x).sum()))(params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=2e-3 * abs(b).max()), found, wanted)


@jax.custom_jvp
def relu_with_a_surrogate(x):
    return jnp.maximum(x, 0)


relu_with_a_surrogate.defjvp(lambda x, t: (relu_with_a_surrogate(*x), t[0] * jax.nn.sigmoid(x[0])))

DERIVATIVES = {
    "stopped": lambda z: stop(jax.nn.relu(z)),
    "stopped before": lambda z: jnp.tanh(stop(z)),
    "straight through": lambda z: z + stop(jax.nn.relu(z) - z),
    "reversed": lambda z: jax.nn.relu(2 * stop(z) - z),
    "half stopped": lambda z: z * stop(jax.nn.sigmoid(z)),
    "surrogate": relu_with_a_surrogate,
    "root": lambda z: jnp.sqrt(jax.nn.softplus(4 * z) + 1e-6),
}


@pytest.mark.parametrize("layer", cases(DERIVATIVES, "straight through"))
def test_a_layer_keeps_its_derivative(layer):
    assert_gradients_match(lambda p, x: layer(x @ p["a"]) @ p["b"], {"a": W, "b": W.T}, X)


def test_a_layer_behind_stop_gradient_stays_on_codes():
    plan = jaxq.prepare(lambda p, x: stop(jax.nn.relu(x @ p[0])) @ p[1], [W, W.T], X, recipe=FULL)
    assert "In float" not in repr(plan) and graph_ops(plan).count("quantize") == 1


@pytest.mark.slow
def test_a_factor_that_is_folded_into_a_frozen_weight_still_trains():
    assert_gradients_match(lambda p, x: x @ stop(p["w"]) * p["gain"], {"w": W, "gain": X[0]}, X)


@pytest.mark.parametrize(
    "layer",
    [
        lambda z: jnp.where(abs(z - 2) < 0.002, 0, jax.nn.relu(z)),
        lambda z: jnp.where(z * z * z * z * z * z > 9 * 9, jax.nn.relu(z), 0 * z),
        lambda z: jnp.where(z == 2, 0, jax.nn.relu(z)),
    ],
)
def test_a_branch_that_no_sample_shows_is_not_overlooked(layer):
    assert "select_n" in graph_ops(jaxq.prepare(lambda w, x: layer(x @ w), W, X, recipe=FULL))


def gates(z):
    top = lax.top_k(jax.nn.sigmoid(z - 12), 2)[0]
    return top / top.sum(-1, keepdims=True)


READERS = {
    "maximum": lambda z: (z, jnp.maximum(z, 20.0)),
    "minimum": lambda z: (z, jnp.minimum(z, -20.0)),
    "log2": lambda z: jnp.log2(jax.nn.softmax(z)),
    "xlogy": lambda z: special.xlogy(2.0, jax.nn.softmax(z)),
    "logit": lambda z: special.logit(jax.nn.sigmoid(z)),
    "square": lambda z: jnp.log(z**2),
    "sum": lambda z: jnp.log(jax.nn.softmax(z)[:, :2].sum(-1)),
    "top_k": lambda z: jnp.log(lax.top_k(jax.nn.softmax(z), 4)[0]),
    "checkpoint": lambda z: jax.checkpoint(jnp.log)(jax.nn.softmax(z)),
    "gates": gates,
    "picked by a dot": lambda z: jnp.log(jnp.einsum("bc,bc->b", jax.nn.softmax(z), jax.nn.softmax(-z))),
}


@pytest.mark.parametrize("reader", cases(READERS, "log2"))
def test_readers_get_values_that_they_can_take(reader):
    def fn(w, x):
        return reader(x @ w)

    # The input and the weight are on their grids, so that only the rounding of later values can show.
    w, x = np.diag(np.float32([1, 1, 1, 0.001])), np.float32([[1, 255, 100, 32], [255, 1, 2, 64]]) / 32
    plan, qstate = calibrated(fn, w, x, recipe=FULL)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.02), shipped(plan, w, qstate, x), fn(w, x))


@pytest.mark.slow
def test_a_value_that_a_product_rounds_reaches_a_logarithm_unrounded():
    def fn(p, x):
        shares = lax.scan(lambda x, w: (jax.nn.softmax(3 * x @ w), None), x, p["a"])[0]
        return jnp.log(shares), shares @ p["b"]

    params = {"a": W[None], "b": W}
    plan, qstate = calibrated(fn, params, X, recipe=FULL)
    assert decibels(fn(params, X)[0], shipped(plan, params, qstate, X)[0]) > 35


PAD = np.float32([0, 0, 0, 1])
MASKS = {
    "computed": lambda p, z: z - PAD * jnp.float32(10) ** 9,
    "small": lambda p, z: z - 1000 * PAD,
    "in params": lambda p, z: z + p["mask"],
    "infinite, in params": lambda p, z: z + p["infinite"],
    "before a sum": lambda p, z: (z + p["mask"] + z[::-1]) / 2,
    "selected": lambda p, z: jnp.where(PAD > 0, -1000, z),
    "selected, and no mask": lambda p, z: jnp.where(PAD > 0, 1, z),
}


@pytest.mark.parametrize("mask", cases(MASKS, "in params"))
def test_a_mask_of_any_size_leaves_the_scores_their_detail(mask):
    def fn(p, x):
        return jax.nn.softmax(mask(p, x @ p["w"]))

    params = {"w": W, "mask": -1e9 * PAD, "infinite": np.where(PAD, -np.inf, PAD)}
    plan, qstate = calibrated(
        fn, params, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint8, granularity="tensor"), full_integer=True)
    )
    np.testing.assert_allclose(shipped(plan, params, qstate, X), fn(params, X), atol=0.02)


@pytest.mark.slow
def test_a_mask_that_calibration_never_saw_still_masks():
    def fn(p, x):
        return jax.nn.softmax(x @ p[0] + jnp.where(x @ p[1] > 0.5, -1e9, jnp.sin(x @ p[1])) / 2)

    params, x = [W / 8, np.diag(np.float32([0, 0, 0, 1]))], np.float32([[2, 0, -1, -2], [0, 0, 0, 2]])
    plan = jaxq.prepare(fn, params, x, recipe=jaxq.Recipe(full_integer=True, rules=[("1", None)]))
    assert plan.apply(params, plan.calibrate(params, [x[:1]]), x)[1, 3] == 0


def detector(size):
    return lambda p, x: jnp.concatenate([size * jax.nn.sigmoid(x @ p["box"]), jax.nn.sigmoid(x @ p["class"])], -1)


@pytest.mark.parametrize(("size", "dtype"), [(2, jaxq.qint8), (64, jaxq.qint16), (640, None)])
@pytest.mark.slow
def test_parts_of_very_different_size_keep_their_detail(size, dtype):
    fn, params = detector(size), {"box": W, "class": W.T}
    plan, qstate = calibrated(fn, params, X, recipe=FULL)
    assert decibels(fn(params, X)[:, 4:], shipped(plan, params, qstate, X)[:, 4:]) > 35
    grid = plan.convert(params, qstate)["activations"].get("class/concatenate/output")
    assert (grid and grid.dtype) == dtype
    assert any("no grid" in reason for _, reason in plan.report(params, qstate, X).skipped) == (dtype is None)


@pytest.mark.slow
def test_a_small_slice_of_a_product_keeps_its_detail():
    def fn(w, x):
        boxes, scores = jnp.split(x @ w, 2, -1)
        return boxes, scores

    w = W * np.float32([500, 500, 1, 1])
    plan, qstate = calibrated(fn, w, X, recipe=FULL)
    assert decibels(fn(w, X)[1], shipped(plan, w, qstate, X)[1]) > 35


@pytest.mark.slow
def test_values_that_are_mostly_an_outlier_get_16_bits():
    def fn(p, x):
        return x @ p["a"] @ p["b"]

    params, x = {"a": normal(0, 4, 256), "b": normal(1, 256, 4)}, X
    params["a"][:, 0], params["b"][0] = 500, 0
    plan, qstate = calibrated(fn, params, x, recipe=FULL)
    assert plan.convert(params, qstate)["activations"]["a/output"].dtype == jaxq.qint16
    assert decibels(fn(params, x), shipped(plan, params, qstate, x)) > 35


@pytest.mark.slow
def test_calibration_under_jit_tells_of_a_grid_that_it_cannot_mend():
    plan = jaxq.prepare(detector(640), params := {"box": W, "class": W.T}, X, recipe=FULL)
    with pytest.warns(jaxq.QuantizationWarning, match="class/concatenate/output erase"):
        jax.block_until_ready(jax.jit(lambda params: plan.calibrate(params, [X]))(params))
        jax.effects_barrier()


@pytest.mark.parametrize(
    ("factors", "is_folded"),
    [
        (lambda g, h: (g[:, None], g[None, :]), False),
        (lambda g, h: (g[:, None] * h, g * h[:, None]), False),
        (lambda g, h: (g[:, None], g.reshape(1, 2, 1)), True),
    ],
)
@pytest.mark.slow
def test_a_shared_weight_is_folded_only_with_one_factor(factors, is_folded):
    def fn(p, x):
        return jnp.stack([jnp.einsum("bc,chd->bhd", x, p["w"]) * factor for factor in factors(p["g"], p["h"])])

    params = {"w": W.reshape(4, 2, 2), "g": np.float32([1, -3]), "h": np.float32([2, 0.5])}
    plan, qstate = calibrated(fn, params, X, recipe=WIDE)
    assert decibels(fn(params, X), shipped(plan, params, qstate, X)) > 70
    assert ("mul" not in graph_ops(plan)) == is_folded


def test_a_long_chain_of_constants_is_planned():
    """Each step reads the last one twice, so following every path would take 2 to the 400 steps."""

    def fn(p, x):
        root, gain = jnp.float32(1), p["gain"]
        for _ in range(400):
            root, gain = (root + 2 / root) / 2, (gain + 2 / gain) / 2
        return x @ p["w"] * root * gain

    assert graph_ops(jaxq.prepare(fn, {"w": W, "gain": abs(X[0])}, X, recipe=FULL))[-2:] == [
        "quantized_dot_general",
        "dequantize",
    ]


def test_both_ends_of_an_affine_range_keep_their_gradient():
    """The zero point of a range from -a to a is a tie, which leaves one end half a step past the last code."""
    w = np.float32([[-1], [1]]) * np.linspace(0.1, 3, 64, dtype=np.float32)
    recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint8, symmetric=False), None)
    assert_gradients_match(lambda w, x: x @ w, w, np.ones((1, 2), np.float32), recipe)


def test_a_cast_to_float8_still_rounds():
    def model(w, x):
        return (x @ w).astype(jnp.float8_e4m3fn).astype(jnp.float32) @ w.T

    plan, qstate = calibrated(model, W, X, recipe=WIDE)
    assert decibels(model(W, X), shipped(plan, W, qstate, X)) > 70


def generator(p, key):
    h = jax.nn.relu(jax.random.normal(key, (64, 4)) @ p["first"])
    return h + h @ p["second"]


@pytest.mark.slow
def test_a_model_that_draws_its_own_input_runs_on_codes():
    params, key = {"first": W, "second": W.T.copy()}, jax.random.key(0)
    plan, qstate = calibrated(generator, params, key, recipe=FULL)
    assert plan.sites == ("first", "second", "second/add")
    assert decibels(generator(params, key), shipped(plan, params, qstate, key)) > 30

    # Format version 2 gave such a model the grids of a recipe that is not full-integer.
    usual, stored = calibrated(generator, params, key)
    np.testing.assert_array_equal(shipped(plan, params, stored, key), usual.apply(params, stored, key))

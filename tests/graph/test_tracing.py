"""Weights behind shape ops, loops and calls. The oracle is the float model on weights rounded in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import INT4, calibrated, minmax, mostly_float, normal, shipped

WEIGHT_ONLY = jaxq.Recipe(INT4, None)
X = normal(0, 3, 4)


def scanned(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]


def nested_scans(w, x):
    return lax.scan(lambda x, w: (jax.checkpoint(scanned)(w, x), x), x, w, reverse=True)[1].sum(0)


def in_while(w, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]


def in_mapped_while(w, x):
    def row(x, count):
        return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]

    return jax.vmap(row)(x, jnp.arange(3))


# The function, its weight's shape, and the axes along which that shares a scale.
CASES = {
    "transpose": (lambda w, x: x @ w.T, (6, 4), 1),
    "on the left": (lambda w, x: jax.vmap(lambda row: w @ row)(x), (6, 4), 1),
    "heads": (lambda w, x: jnp.einsum("bd,dhk->bhk", x, w.reshape(4, 2, 3)), (4, 6), 0),
    "merged heads": (lambda w, x: x @ w.reshape(4, 6), (2, 2, 6), (0, 1)),
    "split": (lambda w, x: sum(x @ part for part in jnp.split(w, 2, axis=1)), (4, 6), 0),
    "reversed": (lambda w, x: x @ w[::-1, ::2], (4, 6), 0),
    "indexed stack": (lambda w, x: x @ w[0] @ w[1], (2, 4, 4), 1),
    "unstack": (lambda w, x: sum(x @ layer for layer in jnp.unstack(w)), (2, 4, 4), 1),
    "experts": (lambda w, x: jnp.einsum("ek,ekn->en", x, w), (3, 4, 2), 1),
    "vector": (lambda w, x: x @ w, (4,), 0),
    "jit": (lambda w, x: jax.jit(jnp.dot)(x, jax.jit(jnp.transpose)(w)), (6, 4), 1),
    "stop_gradient": (lambda w, x: x @ lax.stop_gradient(w), (4, 6), 0),
    "both ways": (lambda w, x: x @ w @ w.T + w.sum(), (4, 6), 0),
    "scan": (scanned, (3, 4, 4), 1),
    "nested scans": (nested_scans, (2, 2, 4, 4), 2),
    "recurrent": (lambda w, x: lax.scan(lambda c, r: ((c[0] @ w + r, c[0]), None), (x[0], x[1]), x)[0][0], (4, 4), 0),
    "fori_loop": (lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x), (3, 4, 4), 1),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x), (4, 4), 0),
    "while": (in_while, (4, 4), 0),
    "mapped while": (in_mapped_while, (4, 4), 0),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_quick_case
def test_the_weight_is_found_with_its_channels(name):
    fn, shape, shared = CASES[name]
    w = normal(1, *shape)
    plan, qstate = calibrated(fn, w, X, recipe=WEIGHT_ONLY)
    assert "In float" not in repr(plan)
    np.testing.assert_allclose(plan.infer(plan.convert(w, qstate), X), jax.jit(fn)(minmax(w, shared, 7), X), atol=2e-5)


@pytest.mark.parametrize("name", ["nested scans", "stop_gradient", "both ways", "fori_loop"])
@pytest.mark.one_quick_case
def test_gradients_cross_with_no_flag(name):
    fn, shape, shared = CASES[name]
    w = normal(1, *shape)
    plan, qstate = calibrated(fn, w, X, recipe=WEIGHT_ONLY)
    found = jax.jit(jax.grad(lambda w: plan.apply(w, qstate, X).sum()))(w)
    np.testing.assert_allclose(found, jax.jit(jax.grad(lambda w: fn(w, X).sum()))(minmax(w, shared, 7)), atol=1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: x @ jnp.concatenate([w[0], w[1].T], 1).astype(jnp.bfloat16).astype(x.dtype),
        lambda w, x: jnp.concatenate([w[0].T, w[1]]) @ x.T,
        lambda w, x: jnp.einsum("hk,hkn->hn", x[:1], jnp.concatenate([w[0][None], w[1].T[None]], -1)),
    ],
)
@pytest.mark.slow
def test_concatenated_weights_are_a_site_each(fn):
    w = [normal(1, 4, 5), normal(2, 2, 4)]
    plan, qstate = calibrated(fn, w, X, recipe=WEIGHT_ONLY)
    assert repr(plan) == "Plan of 2 sites: 0, 1"
    coarse = [minmax(w[0], 0, 7), minmax(w[1], 1, 7)]
    np.testing.assert_allclose(shipped(plan, w, qstate, X), fn(coarse, X), atol=2e-2)
    found = jax.grad(lambda w: plan.apply(w, qstate, X).sum())(w)
    for grad, expected in zip(found, jax.grad(lambda w: fn(w, X).sum())(coarse)):
        np.testing.assert_allclose(grad, expected, atol=2e-2)


@pytest.mark.parametrize("example", [1, 3])
@mostly_float
def test_learned_queries_are_no_weight_at_any_batch_size(example):
    def fn(p, x):
        return jnp.broadcast_to(p["queries"], (len(x), 9, 4)) @ p["w"] + x[:, None]

    params = {"queries": normal(1, 9, 4), "w": normal(2, 4, 4)}
    plan, qstate = calibrated(fn, params, X[:example], recipe=WEIGHT_ONLY)
    for x in X[:1], X:
        expected = fn(params | {"w": minmax(params["w"], 0, 7)}, x)
        np.testing.assert_allclose(shipped(plan, params, qstate, x), expected, atol=1e-5)


@mostly_float
def test_a_broadcast_weight_does_not_change_sides_with_the_batch():
    def fn(w, x):
        return x[:, None] @ jnp.broadcast_to(w, (len(x), 4, 4))

    w = normal(1, 4, 4)
    plan, qstate = calibrated(fn, w, X)
    np.testing.assert_allclose(plan.apply(w, qstate, X[:1]), fn(w, X[:1]), atol=1e-5)
    plan, qstate = calibrated(fn, w, X[:1])
    with pytest.raises(ValueError, match="batch of more than one"):
        plan.apply(w, qstate, X)


def test_a_missing_use_lends_no_other_its_grid():
    def towers(w, *inputs):
        return [x @ w for x in inputs if x is not None]

    w = normal(1, 4, 4)
    plan, qstate = calibrated(towers, w, X / 100, X)
    with pytest.raises(ValueError, match="cannot be told apart"):
        plan.apply(w, qstate, None, X)
    plan, qstate = calibrated(towers, w, X / 100, X, recipe=WEIGHT_ONLY)
    np.testing.assert_allclose(plan.apply(w, qstate, None, X)[0], X @ minmax(w, 0, 7), atol=1e-5)


def test_a_flat_parameter_is_stored_as_its_matrix():
    w = normal(1, 24)
    plan, qstate = calibrated(lambda w, x: x @ w.reshape(4, 6), w, X, recipe=WEIGHT_ONLY)
    np.testing.assert_allclose(shipped(plan, w, qstate, X), X @ minmax(w.reshape(4, 6), 0, 7), atol=1e-5)


def test_stacked_layers_get_a_grid_each():
    w = normal(1, 3, 4, 4) * np.float32([0.01, 1, 3])[:, None, None]
    spec = jaxq.Spec(jaxq.qint8, granularity="tensor", symmetric=True)
    plan, qstate = calibrated(scanned, w, X, recipe=jaxq.Recipe(spec, spec))
    exact = expected = X
    for layer in w:
        scale = abs(exact).max() / 127
        codes = np.clip(np.rint(expected / scale), -128, 127)
        expected = np.tanh(codes * scale @ minmax(layer))
        exact = np.tanh(exact @ layer)
    np.testing.assert_allclose(shipped(plan, w, qstate, X), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["while", "cond"])
def test_activations_are_observed_inside(name):
    w = 3 * normal(1, 4, 4)
    _, qstate = calibrated(CASES[name][0], w, X)
    peak = abs(X @ w if name == "while" else X).max()
    assert np.exp(qstate["activations"]["params"]["log_scale"]) == pytest.approx(peak / 127, 1e-5)


def test_a_tied_embedding_is_one_tensor():
    def fn(table, ids):
        rows = jnp.take(table, ids, axis=0)
        return rows, (table[ids] + table[ids[0, 0]]) @ table.T

    table, ids = normal(1, 10, 4), np.int32([[3, -1, 10], [0, 9, -11]])
    plan, qstate = calibrated(fn, table, ids, recipe=WEIGHT_ONLY)
    assert list(plan.convert(table, qstate)["params"]) == ["params"]
    for found, expected in zip(shipped(plan, table, qstate, ids), fn(jnp.asarray(minmax(table, 1, 7)), ids)):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_a_row_out_of_range_gets_no_gradient():
    def fn(table, ids):
        return (table[ids] @ table.T)[:, 0].sum()

    table, ids = normal(1, 4, 4), np.int32([1, 9])
    plan, qstate = calibrated(fn, table, ids, recipe=WEIGHT_ONLY)
    expected = jax.grad(fn)(jnp.asarray(minmax(table, 1, 7)), ids)
    np.testing.assert_allclose(jax.grad(plan.apply)(table, qstate, ids), expected, atol=1e-5)


def test_custom_derivatives_survive():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, grad: (-grad,))
    w = normal(1, 4, 4)
    plan, qstate = calibrated(lambda w, x: jax.nn.relu(reversed_gradient(x)) @ w, w, X, recipe=WEIGHT_ONLY)
    x = X * (X > 0)
    found = jax.grad(lambda x: plan.apply(w, qstate, x).sum())(x)
    np.testing.assert_allclose(found, -minmax(w, 0, 7).sum(1) * (x > 0), atol=1e-6)


def test_checkpoint_keeps_its_policy():
    def policy(primitive, *_, **__):
        asked.append(primitive)
        return False

    asked, w = [], normal(1, 4, 4)
    plan, qstate = calibrated(jax.checkpoint(jnp.dot, policy=policy), w, X.T, recipe=WEIGHT_ONLY)
    jax.eval_shape(jax.grad(lambda w: plan.apply(w, qstate, X.T).sum()), w)
    assert asked


@mostly_float
def test_every_product_left_in_float_is_named():
    @jax.custom_jvp
    def sealed(x, w):
        return x @ w

    sealed.defjvp(lambda primals, tangents: (sealed(*primals), tangents[0]))

    def fn(p, x):
        x = sealed(x @ p["plain"], p["sealed"]) @ (p["scaled"] * p["gain"])
        x += (p["rows"] @ p["plain"])[:3]
        return x @ x.T + p["table"][jnp.arange(3), :3]

    params = dict.fromkeys(["plain", "sealed", "scaled", "gain", "rows", "table"], normal(1, 4, 4))
    plan, qstate = calibrated(fn, params, X, recipe=WEIGHT_ONLY)
    reasons = dict(plan.report(params, qstate, X).skipped)
    assert plan.sites == ("plain", "plain#2") and len(reasons) == 6
    assert "computed from it" in reasons["gain"] and "multiplied by plain" in reasons["rows"]
    assert "custom_jvp" in reasons["sealed"] and "by mul" in reasons["scaled (computed)"]
    assert "looked up" in reasons["table"] and "neither operand" in reasons["(dot_general)"]


@mostly_float
def test_concatenated_weights_keep_every_cast():
    def fn(w, x):
        return x @ jnp.concatenate(w, 1).astype(jnp.int32).astype(x.dtype)

    w = [normal(1, 4, 5, scale=3), normal(2, 4, 2, scale=3)]
    plan, qstate = calibrated(fn, w, X, recipe=WEIGHT_ONLY)
    np.testing.assert_allclose(plan.apply(w, qstate, X), X @ np.trunc(np.concatenate(w, 1)), atol=1e-5)

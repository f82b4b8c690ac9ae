"""Mixtures of experts, and looked-up tables. The oracle is the float model on weights rounded in NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import INT4, calibrated, decibels, minmax, normal, shipped

W, X = normal(0, 4, 16, 6) * np.float32([1, 10, 0.1, 3])[:, None, None], normal(1, 12, 16)
IDS = np.int32(np.random.default_rng(2).integers(0, 4, (12, 2)))
EXPERTS = jaxq.Recipe(INT4, None)
slow = pytest.mark.slow


def ragged(w, x, ids):
    order = jnp.argsort(ids[:, 0])
    return lax.ragged_dot(x[order], w, jnp.bincount(ids[:, 0], length=len(w)))[jnp.argsort(order)]


def top_k(w, x, _):
    gates, ids = lax.top_k(jax.nn.softmax(x[:, :4]), 2)
    return jnp.einsum("tk,tkn->tn", gates, jnp.einsum("td,tkdn->tkn", x, w[ids]))


MODELS = {
    "ragged": ragged,
    "top-k": top_k,
    "indexed": lambda w, x, ids: jnp.einsum("td,tdn->tn", x, w[ids[:, 0]]),
    "take": lambda w, x, ids: jnp.einsum("td,tkdn->tkn", x, jnp.take(w, ids, axis=0)),
    "out of range": lambda w, x, ids: jnp.einsum("td,tkdn->tkn", x, jnp.take(w, ids + 1, axis=0)),
    "summed over k": lambda w, x, ids: jnp.einsum("tkd,tkdn->tn", jnp.stack([x, -2 * x], 1), w[ids]),
    "vmap": lambda w, x, ids: jax.vmap(lambda x, i: x @ w[i])(x, ids[:, 0]),
    "transposed": lambda w, x, ids: (w.swapaxes(1, 2)[ids[:, 0]] @ x[..., None])[..., 0],
    "split": lambda w, x, ids: sum(jnp.einsum("td,tdn->tn", x, half) for half in jnp.split(w[ids[:, 0]], 2, -1)),
    "batched": lambda w, x, ids: jnp.einsum("btd,btkdn->btkn", x.reshape(3, 4, 16), w[ids.reshape(3, 4, 2)]),
}


@pytest.mark.parametrize("name", [x if x in ("ragged", "top-k") else pytest.param(x, marks=slow) for x in MODELS])
@pytest.mark.one_quick_case
def test_each_expert_has_its_own_grid(name):
    fn = MODELS[name]
    plan, qstate = calibrated(fn, W, X, IDS, recipe=EXPERTS)
    assert "= quantized_ragged_dot" in plan.graph() and "dequantize" not in plan.graph()
    np.testing.assert_allclose(shipped(plan, W, qstate, X, IDS), jax.jit(fn)(minmax(W, 1, 7), X, IDS), atol=2e-4)


@slow
@pytest.mark.parametrize("name", ["ragged", "top-k"])
def test_gradients(name):
    plan, qstate = calibrated(fn := MODELS[name], W, X, IDS, recipe=EXPERTS)
    found = jax.grad(lambda w, x: jnp.sin(plan.apply(w, qstate, x, IDS)).sum(), (0, 1))(W, X)
    wanted = jax.grad(lambda w, x: jnp.sin(fn(w, x, IDS)).sum(), (0, 1))(minmax(W, 1, 7), X)
    assert min(map(decibels, wanted, found)) > 60


@slow
@pytest.mark.parametrize(
    "activations", [jaxq.Spec(jaxq.qint8), jaxq.Spec(jaxq.qint8, granularity="token", dynamic=True)]
)
def test_a_scanned_stack_of_experts_with_quantized_activations(activations):
    def fn(stack, x):
        return lax.scan(lambda x, w: (x + top_k(w, x, None), None), x, stack)[0]

    stack = normal(3, 2, 4, 16, 16, scale=0.1)
    plan, qstate = calibrated(fn, stack, X, recipe=jaxq.Recipe(activations=activations, smooth=True))
    stack_on_grid = plan.gptq(stack, qstate, [X], sequential=True)
    assert decibels(fn(stack, X), shipped(plan, stack_on_grid, qstate, X)) > 35
    assert [row.site for row in plan.report(stack, qstate, X).rows] == ["params[0]", "params[1]"]


@slow
@pytest.mark.parametrize("name", ["ragged", "indexed"])
def test_gptq_has_a_hessian_for_each_expert(name):
    """Each expert's tokens lie in a plane of their own, and the last expert gets none."""
    fn, ids = MODELS[name], np.int32(np.arange(300) % 3)[:, None]
    x = np.einsum("tr,trd->td", normal(4, 300, 2), normal(5, 3, 2, 16)[ids[:, 0]])
    plan, qstate = calibrated(fn, W, x, ids, recipe=EXPERTS)
    with pytest.warns(jaxq.QuantizationWarning, match="No token reached expert 3 of params, so"):
        found = plan.gptq(W, qstate, [(x, ids)])
    np.testing.assert_allclose(found[3], minmax(W, 1, 7)[3], atol=1e-5)
    for expert in range(3):
        alone, its_qstate = calibrated(lambda w, x: x @ w, W[expert], x, recipe=jaxq.Recipe(INT4, None))
        np.testing.assert_allclose(found[expert], alone.gptq(W[expert], its_qstate, [x[expert::3]]), atol=1e-5)


@slow
@pytest.mark.parametrize("name", ["ragged", "top-k"])
@pytest.mark.parametrize("tokens", [1, 64])
def test_no_float_copy_of_all_the_experts_is_made(name, tokens):
    w, x, ids = jax.ShapeDtypeStruct((32, 512, 512), jnp.float32), jnp.zeros((tokens, 512)), jnp.zeros((tokens, 2), int)
    plan = jaxq.prepare(
        MODELS[name], w, x, ids, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=64), None, experts=True)
    )
    qmodel = jax.eval_shape(lambda w: plan.convert(w, plan.calibrate(w)), w)
    assert jax.jit(plan.infer).lower(qmodel, x, ids).compile().memory_analysis().temp_size_in_bytes < 4 * w.size / 8


@pytest.mark.parametrize("name", ["ragged", "indexed"])
@pytest.mark.parametrize(
    "options, reason",
    [
        ({}, None),
        ({"experts": True}, None),
        ({"experts": False, "rules": [("w", jaxq.Recipe(experts=True))]}, None),
        ({"experts": False}, "experts=False"),
        ({"experts": False, "rules": [("*", jaxq.Recipe(INT4))]}, "experts=False"),
        ({"rules": [("*", jaxq.Recipe(experts=False))]}, "experts=False"),
        ({"rules": [("w", None)]}, "the rule 'w'"),
        ({"full_integer": True}, "no integer form of routing"),
    ],
)
def test_experts_follow_the_recipe_unless_it_says_otherwise(name, options, reason):
    def fn(p, x, ids):
        return MODELS[name](p["w"], x @ p["a"], ids)

    plan = jaxq.prepare(fn, {"w": W[:, :, :2], "a": X.T @ X}, X, IDS, recipe=jaxq.Recipe(**options))
    assert ("w" in plan.sites) == (reason is None) and eval(repr(plan.recipe)) == plan.recipe
    assert reason is None or re.search(f"In float: w: .*{reason}", repr(plan))


def test_a_rule_for_experts_that_stay_in_float_says_why():
    def fn(p, x, ids):
        return MODELS["indexed"](p["w"], x @ p["a"], ids)

    recipe = jaxq.Recipe(rules=[("w", jaxq.Recipe(INT4))], full_integer=True)
    with pytest.raises(ValueError, match="'w' stays in float: it is a table of experts"):
        jaxq.prepare(fn, {"w": W[:, :, :2], "a": X.T @ X}, X, IDS, recipe=recipe)


def embedded(params, tokens):
    return params["table"][tokens] @ params["w"]


def test_a_rule_quantizes_a_table_that_is_only_looked_up():
    params, tokens, int8 = {"table": X, "w": W[0]}, np.int32([3, 0, 11]), jaxq.Recipe(activations=None)
    rules = [("table", jaxq.Recipe(INT4))]
    plan, qstate = calibrated(embedded, params, tokens, recipe=jaxq.Recipe(activations=None, rules=rules))
    np.testing.assert_allclose(shipped(plan, params, qstate, tokens), minmax(X, 1, 7)[tokens] @ minmax(W[0], 0), 1e-4)
    assert plan.sites == ("table", "w")
    assert jaxq.prepare(embedded, params, tokens, recipe=jaxq.Recipe(rules=[("*", int8)])).sites == ("table", "w")


def test_a_glob_that_matches_both_keys_of_a_tied_table_keeps_them_tied():
    def fn(p, tokens):
        return p["table"][tokens] @ p["head"].T

    params, tokens = {"table": X, "head": X}, np.int32([3, 0])
    for glob, sites in ("*", ("head",)), ("table", ("table", "head")):
        assert jaxq.prepare(fn, params, tokens, recipe=jaxq.Recipe(rules=[(glob, EXPERTS)])).sites == sites


def test_a_table_whose_scales_would_be_scattered_stays_in_float():
    def fn(p, tokens):
        return p["table"].T.reshape(6, 16)[tokens] @ p["w"]

    plan = jaxq.prepare(fn, {"table": X[:, :8], "w": W[0]}, IDS, recipe=jaxq.Recipe(rules=[("*", EXPERTS)]))
    assert plan.sites == ("w",) and "table: a reshape scatters" in repr(plan)


@slow
def test_a_table_has_a_row_in_the_report_and_is_rounded_by_gptq():
    params, tokens = {"table": X, "w": W[0]}, np.arange(12)
    plan, qstate = calibrated(embedded, params, tokens, recipe=jaxq.Recipe(rules=[("table", jaxq.Recipe(INT4))]))
    assert plan.report(params, qstate, tokens).rows[0].sqnr == pytest.approx(decibels(X, minmax(X, 1, 7)), abs=0.01)
    np.testing.assert_allclose(
        plan.gptq(params, qstate, [tokens], sequential=True)["table"], minmax(X, 1, 7), atol=1e-6
    )


@slow
@pytest.mark.parametrize("name", ["ragged", "top-k", "take", "summed over k", "vmap"])
def test_padding_counts_in_no_experts_range_or_hessian(name):
    x, ids, padding = normal(6, 64, 16), np.int32(np.arange(128) % 7 % 4).reshape(64, 2), np.arange(64) >= 48
    plan = jaxq.prepare(MODELS[name], W, x, ids, recipe=jaxq.Recipe(INT4, experts=True))

    def calibration(batch):
        qstate = plan.calibrate(W, [batch])
        return qstate, plan.gptq(W, qstate, [batch])

    found = calibration(jaxq.Batch(np.where(padding[:, None], 50 * x, x), ids, padding=padding))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, calibration((x[:48], ids[:48])))

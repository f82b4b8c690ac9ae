"""GPTQ a layer at a time, the codes that it ships, and the one call for language models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from benchmarks import workloads
from examples import smollm2
from jaxq.core.qtensor import without_transforms
from jaxq.methods.gptq import method as gptq
from jaxq.methods.gptq import round_layer as rounding
from tests.helpers import INT4, calibrated, decibels, normal, shipped

PARAMS = {"up": normal(0, 4, 16, 24, scale=0.25), "down": normal(1, 4, 24, 16, scale=0.2), "bias": normal(2, 4, 16)}
X = normal(3, 256, 6) @ normal(4, 6, 16, scale=0.4) + normal(5, 256, 16, scale=0.1)
WEIGHT_ONLY, slow = jaxq.Recipe(INT4, None), pytest.mark.slow


def block(x, w):
    return x + (jax.nn.gelu(x @ w["up"]) @ w["down"] + w["bias"]), x.sum(-1)


def unrolled(params, x):
    for i in range(4):
        x, _ = block(x, {name: stack[i] for name, stack in params.items()})
    return x


def nested(params, x):
    pairs = jax.tree.map(lambda stack: stack.reshape(2, 2, *stack.shape[1:]), params)
    return lax.scan(lambda x, pair: lax.scan(block, x, pair), x, pairs)[0]


def stacked_results(params, x):
    x, sums = lax.scan(block, x, params, reverse=True)
    return x + jnp.tile(sums.T, 4) @ params["up"][0, :, :16] / 9


MODELS = {
    "scan": lambda params, x: lax.scan(block, x, params)[0],
    "unrolled": unrolled,
    "checkpoint": lambda params, x: lax.scan(jax.checkpoint(block), x, params)[0],
    "nested": nested,
    "stacked results": stacked_results,
    "in a loop": lambda params, x: lax.fori_loop(0, 2, lambda _, x: lax.scan(block, x, params)[0] / 2, x),
    "in a branch": lambda params, x: lax.cond(x[0, 0] < 9, lambda: lax.scan(block, x, params)[0], lambda: x),
}


@slow
@pytest.mark.parametrize("name", MODELS)
def test_going_a_layer_at_a_time_changes_nothing(name, monkeypatch):
    plan, qstate = calibrated(MODELS[name], PARAMS, X, recipe=WEIGHT_ONLY)
    batches = [X[:200], X[200:]]
    whole = plan.gptq(PARAMS, qstate, batches)
    monkeypatch.setattr(gptq, "_HESSIAN_BYTES_AT_ONCE", 0)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), plan.gptq(PARAMS, qstate, batches), whole)


@slow
@pytest.mark.parametrize("name", ["scan", "unrolled", "checkpoint", "nested"])
def test_later_layers_make_up_for_earlier_ones(name):
    fn, unseen = MODELS[name], X[192:]
    plan, qstate = calibrated(fn, PARAMS, X, recipe=WEIGHT_ONLY)
    plain, sequential = (plan.gptq(PARAMS, qstate, [X[:192]], sequential=flag) for flag in (False, True))
    exact, *found = (jax.jit(fn)(params, unseen) for params in (PARAMS, plain, sequential))
    assert decibels(exact, found[1]) > decibels(exact, found[0]) + 1.5


@pytest.mark.slow
def test_the_correction_is_a_ridge_regression_onto_the_float_models_sums():
    """The second weight has so fine a grid that only the correction moves it."""

    def fn(p, x):
        hidden = jnp.tanh(x @ p["a"])
        return hidden + hidden @ p["b"]

    params, fine = (
        {"a": normal(6, 16, 16, scale=0.3), "b": normal(7, 16, 16)},
        jaxq.Recipe(jaxq.Spec(jaxq.qint16), None),
    )
    plan, qstate = calibrated(fn, params, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint2), None, rules=[("b", fine)]))
    qstate["weights"]["b"]["log_scale"] += 1
    found = plan.gptq(params, qstate, [X], sequential=True)
    hidden = np.tanh(np.float64(X) @ found["a"])
    energy, missing = (hidden**2).sum(0), fn(params, X) - hidden - hidden @ params["b"]
    step = np.linalg.solve(hidden.T @ hidden + np.diag(0.1 * (energy + 0.01 * energy.mean())), hidden.T @ missing)
    np.testing.assert_allclose(found["b"], params["b"] + step, atol=1e-3)


@slow
def test_a_full_integer_model_takes_it():
    plan, qstate = calibrated(fn := MODELS["scan"], PARAMS, X, recipe=jaxq.Recipe(INT4, full_integer=True))
    found = [shipped(plan, plan.gptq(PARAMS, qstate, [X], sequential=flag), qstate, X) for flag in (False, True)]
    assert decibels(fn(PARAMS, X), found[1]) > decibels(fn(PARAMS, X), found[0])


@slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "recipe", [jaxq.Recipe(jaxq.Spec(jaxq.quint8), None), jaxq.Recipe(activations=None, smooth=0.5)]
)
def test_gptqs_codes_are_the_ones_that_ship(dtype, recipe, monkeypatch):
    solved, unfolded = [], rounding._unfolded

    def recorded(values, *others):
        jax.debug.callback(solved.append, values)
        return unfolded(values, *others)

    monkeypatch.setattr(rounding, "_unfolded", recorded)
    w, x = jnp.asarray(normal(8, 16, 200) + 3, dtype), jnp.asarray(X, dtype)
    plan, qstate = calibrated(lambda w, x: x @ w, w, x, recipe=recipe)
    moved = plan.gptq(w, qstate, [x])
    jax.effects_barrier()
    assert moved.dtype == dtype
    codes = without_transforms(plan.convert(moved, qstate)["params"]["params"])
    np.testing.assert_allclose(jaxq.dequantize(codes), solved[-1], 1e-6)


@slow
@pytest.mark.parametrize("sequential", [False, True])
def test_pruned_zeros_can_be_kept(sequential):
    fn, params = MODELS["scan"], PARAMS | {"up": PARAMS["up"] * (np.arange(16) % 4 < 2)[:, None]}
    plan, qstate = calibrated(fn, params, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.quint4), None))
    kept, free = (plan.gptq(params, qstate, [X], sequential=sequential, keep_zeros=flag) for flag in (True, False))
    assert not kept["up"][params["up"] == 0].any()
    assert free["up"][params["up"] == 0].any()
    assert decibels(fn(params, X), fn(kept, X)) > decibels(fn(params, X), plan.apply(params, qstate, X)) + 2


@slow
def test_the_callers_arrays_survive_and_a_models_own_keyword_reaches_it():
    w = jnp.asarray(PARAMS["up"][0])
    plan, qstate = calibrated(lambda w, x, sequential=False: (x * sequential) @ w, w, X, recipe=WEIGHT_ONLY)
    assert not np.allclose(plan.gptq(w, qstate, [X], sequential=True), plan.gptq(w, qstate, [X]))
    np.testing.assert_array_equal(w, PARAMS["up"][0])


@slow
@pytest.mark.parametrize("recipe", [[], [jaxq.Recipe()]], ids=["int4", "static"])
def test_the_one_call(recipe):
    tiny, rng = workloads.Llama(smollm2.Config(3, 2, 16, 100), 64, 96, 50, tied=True), np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.normal(0, 0.15, x.shape).astype(x.dtype), workloads.llama_params(tiny, "float32")
    )
    fn, windows = (
        functools.partial(smollm2.llama, config=tiny.config, scored=slice(1, None)),
        rng.integers(1, 50, (9, 64)),
    )
    plan, qmodel = jaxq.quantize_language_model(fn, params, list(windows[1:]), *recipe)

    plain = jaxq.prepare(fn, params, windows[0], recipe=recipe[0] if recipe else jaxq.Recipe(plan.recipe.weights, None))
    nearest = plain.convert(params, plain.calibrate(params, list(windows[1:])))
    exact, found = fn(params, windows[0])[0], plan.infer(qmodel, windows[0])[0]
    assert decibels(exact, found) > decibels(exact, plain.infer(nearest, windows[0])[0]) + (1 if recipe else 2)
    # Smoothing and the embedding's rule can gain that much alone, so GPTQ is also held to a gain over its own plan.
    without_gptq = plan.convert(params, plan.calibrate(params, list(windows[1:])))
    assert decibels(exact, found) > decibels(exact, plan.infer(without_gptq, windows[0])[0]) + (0.5 if recipe else 2)
    assert qmodel["params"]["embed_tokens"].dtype == jaxq.qint8
    assert plan.recipe.weights.method == ("minmax" if recipe else "signed")
    again = jaxq.prepare(fn, jax.eval_shape(lambda: params), windows[0], recipe=eval(repr(plan.recipe)))
    np.testing.assert_array_equal(again.infer(qmodel, windows[0])[0], found)


def stacked(params, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w["up"]) @ w["down"] * w["gain"], None), x, params)[0]


def stack_with_a_loud_layer():
    gains = np.float32([0.1, 0.1, 1, 0.1, 0.1, 0.1])
    return {"up": normal(0, 6, 64, 96, scale=0.1), "down": normal(1, 6, 96, 64, scale=0.1), "gain": gains}


@slow
def test_the_one_call_does_what_the_recipe_and_the_target_say(tmp_path):
    w, x = normal(0, 32, 64), normal(1, 64, 64)

    def converted(*recipe, **options):
        plan, qmodel = jaxq.quantize_language_model(lambda w, x: x @ w.T, w, [x], *recipe, **options)
        assert decibels(x @ w.T, plan.infer(qmodel, x)) > 20
        return plan, qmodel, repr(qmodel["params"]["params"])

    assert "smoothing" in converted(jaxq.Recipe(INT4, None))[2]
    assert "smoothing" not in converted(jaxq.Recipe(smooth=False))[2]
    plan, qmodel, shown = converted(target="onnx")
    assert "qint4" in shown and "rotation" in shown
    jaxq.onnx.save(tmp_path / "model.onnx", plan, qmodel, x)
    q = converted(target="hf")[1]["params"]["params"]
    jaxq.hf.save(tmp_path, {"proj.weight": q}, {})
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.hf.load(tmp_path)["proj.weight"]), jaxq.dequantize(q))


@slow
def test_what_the_one_call_makes_for_hf_can_be_saved(tmp_path):
    def model(p, tokens):
        return stacked(p["layers"], p["table"][tokens]) @ p["table"].T

    params = {"layers": stack_with_a_loud_layer(), "table": normal(2, 50, 64)}
    stored = jaxq.quantize_language_model(model, params, [np.arange(50)], target="hf", max_bytes=75_000)[1]["params"]
    assert stored.keys() == {"table", "layers/up", "layers/down", "layers/gain"}
    tensors = {
        "model.embed_tokens.weight": stored["table"],
        "model.layers.0.mlp.up_proj.weight": stored["layers/up"][0].T,
    }
    jaxq.hf.save(tmp_path, tensors, {"tie_word_embeddings": True})


@slow
def test_the_one_call_spends_a_size_on_the_layer_that_matters():
    params, x = stack_with_a_loud_layer(), normal(2, 256, 64)

    def converted(**options):
        plan, qmodel = jaxq.quantize_language_model(stacked, params, [x], **options)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(qmodel))
        return plan.recipe, size, decibels(stacked(params, x), plan.infer(qmodel, x))

    _, least, plain = converted()
    recipe, size, mixed = converted(max_bytes=least + 15_000)
    assert sorted(glob for glob, _ in recipe.rules) == ["down[2]", "up[2]"]
    assert least < size <= least + 15_000 and mixed > plain + 6
    with pytest.raises(ValueError, match=f"takes {least:,} bytes"):
        converted(max_bytes=least - 1)


@slow
def test_the_one_call_exempts_the_worst_outliers_and_names_the_rest():
    """Three layers have one token that is huge in every channel, which smoothing cannot help."""
    gains = np.ones((20, 256, 1), np.float32)
    gains[[3, 11, 17], 0, 0] = 1e4, 1e3, 1e5

    def fn(w, x):
        return lax.map(lambda layer: (x * layer[1]) @ layer[0], (w, gains))

    with pytest.warns(jaxq.QuantizationWarning, match=r"at params\[11\] \([\d,]+ times\)\. "):
        plan, _ = jaxq.quantize_language_model(fn, normal(0, 20, 16, 4), [normal(1, 256, 16)], jaxq.Recipe())
    weight_only = jaxq.Recipe(activations=None, smooth=True)
    assert plan.recipe.rules == (("params[17]", weight_only), ("params[3]", weight_only))


@slow
def test_the_one_call_ties_an_embedding_under_two_keys_though_it_smooths():
    def fn(params, tokens):
        return params["table"][tokens] @ params["head"].T

    table, tokens = normal(0, 20, 16), np.arange(20)
    params = {"table": table, "head": table}
    plan, qmodel = jaxq.quantize_language_model(fn, params, [tokens], jaxq.Recipe(INT4))
    assert {path: q.dtype for path, q in qmodel["params"].items()} == {"table": jaxq.qint8, "head": jaxq.qint8}
    assert decibels(fn(params, tokens), plan.infer(qmodel, tokens)) > 35
    again = jaxq.prepare(fn, jax.eval_shape(lambda: params), tokens, recipe=plan.recipe)
    np.testing.assert_array_equal(again.infer(qmodel, tokens), plan.infer(qmodel, tokens))


@slow
def test_padding_changes_nothing_for_a_stack_with_a_rule_for_one_layer():
    recipe = jaxq.Recipe(INT4, None, rules=[("down[0]", None)])
    plan, qstate = calibrated(MODELS["scan"], PARAMS, X, recipe=recipe)
    batches = X[:192], jaxq.Batch(X, padding=np.arange(256) >= 192)
    cut, padded = (plan.gptq(PARAMS, qstate, [batch], sequential=True) for batch in batches)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), padded, cut)

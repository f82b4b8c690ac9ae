"""Rules for one layer of a scanned stack. The oracle is the same model unrolled, with a parameter for each layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import FULL, INT4, calibrated, decibels, normal, shipped

STACK, X = {"down": normal(0, 3, 8, 8, scale=0.4)}, normal(1, 32, 8)
LAYERS = {f"down[{i}]": w for i, w in enumerate(STACK["down"])}
WEIGHT_ONLY, slow = jaxq.Recipe(activations=None), pytest.mark.slow


def scanned(params, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(x) @ w.T, None), x, params["down"])[0]


def unrolled(params, x):
    for w in params.values():
        x = x + jnp.tanh(x) @ w.T
    return x


RECIPES = {
    "other activations": jaxq.Recipe(rules=[("down[1]", WEIGHT_ONLY)]),
    "other weights": jaxq.Recipe(INT4, rules=[("down[2]", jaxq.Recipe()), ("down[0]", None)]),
    "one layer alone": jaxq.Recipe(rules=[("down[1]", jaxq.Recipe(INT4)), ("*", None)]),
    "calibrated alone": jaxq.Recipe(activations=None, rules=[("down[0]", jaxq.Recipe())]),
    "shadowed": jaxq.Recipe(rules=[("down*", WEIGHT_ONLY), ("down[1]", None)]),
    "smoothed": jaxq.Recipe(
        smooth=True, rules=[("down[0]", jaxq.Recipe()), ("down[1]", jaxq.Recipe(activations=None, smooth=True))]
    ),
}


@slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_is_quantized_as_if_the_model_were_unrolled(name):
    results = []
    for fn, params in (scanned, STACK), (unrolled, LAYERS):
        plan, qstate = calibrated(fn, params, X, recipe=RECIPES[name])
        gradient = jax.grad(lambda p, plan=plan, qstate=qstate: plan.apply(p, qstate, X).sum())(params)
        rounded = (plan.gptq(params, qstate, [X], sequential=sequential) for sequential in (False, True))
        rows = {row.site: row.sqnr for row in plan.report(params, qstate, X).rows}
        outputs = [shipped(plan, each, qstate, X) for each in (params, *rounded)]
        results.append((sorted(rows), [*outputs, np.ravel(jax.tree.leaves(gradient)), [rows[k] for k in sorted(rows)]]))
    (names, found), (wanted_names, wanted) = results
    assert names == wanted_names
    assert min(map(decibels, wanted, found)) > 70


def test_a_layer_shares_its_stacks_codes_unless_its_weights_differ():
    def stored(recipe):
        plan = jaxq.prepare(scanned, STACK, X, recipe=recipe)
        qmodel = jax.eval_shape(lambda: plan.convert(STACK, plan.calibrate(STACK, [X])))
        return plan.sites, {path: str(x.dtype) for path, x in qmodel["params"].items()}

    assert stored(jaxq.Recipe(rules=[("d*[1]", WEIGHT_ONLY)])) == (("down", "down[1]"), {"down": "qint8"})
    assert stored(RECIPES["other weights"])[1] == {"down": "qint4", "down[0]": "float32", "down[2]": "qint8"}


@slow
def test_a_layer_stored_apart_keeps_its_casts_and_stays_frozen():
    def fn(params, x):
        frozen = lax.stop_gradient(params["down"]).astype(jnp.bfloat16)
        return scanned({"down": frozen}, x)

    x = jnp.asarray(X, jnp.bfloat16)
    plan, qstate = calibrated(fn, STACK, x, recipe=RECIPES["other weights"])
    assert shipped(plan, STACK, qstate, x).dtype == jnp.bfloat16
    assert not jax.grad(lambda p: plan.apply(p, qstate, x).sum())(STACK)["down"].any()


@slow
def test_nested_scans_and_the_search():
    def fn(params, x):
        return lax.scan(lambda x, w: (scanned({"down": w}, x), None), x, params["down"])[0]

    params, recipe = {"down": normal(0, 2, 3, 8, 8, scale=0.2)}, jaxq.Recipe(INT4, rules=[("down[1, 2]", None)])
    plan, qstate = calibrated(fn, params, X, recipe=recipe)
    assert [entry.site for entry in plan.report(params, qstate, X).skipped] == ["down[1, 2]"]
    assert plan.search(params, [X], 10**6).rules == (("down[1, 2]", None), ("down", jaxq.Recipe()))


def test_brackets_that_match_a_character_are_no_index():
    recipe = jaxq.Recipe(rules=[("*[1]", None)])
    plan = jaxq.prepare(lambda p, x: scanned(p, x) @ p["w1"], STACK | {"w1": X[:8]}, X, recipe=recipe)
    assert plan.sites == ("down",)


def test_bad_rules():
    for glob in "down[3]", "down[0, 0]", "up[0]":
        with pytest.raises(ValueError, match=r"(?s)matches no site.*down, or a layer of its \[3\]"):
            jaxq.prepare(scanned, STACK, X, recipe=jaxq.Recipe(rules=[(glob, None)]))
    with pytest.raises(ValueError, match="same ops in every layer"):
        jaxq.prepare(scanned, STACK, X, recipe=jaxq.Recipe(full_integer=True, rules=[("down[0]", FULL)]))

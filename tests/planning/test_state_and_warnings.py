"""Models with state, and the calls that get a warning. Every other test fails on one."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import jaxq
from jaxq import QuantizationWarning
from tests.helpers import INT4, calibrated, minmax, normal, shipped

W, KEYS, X = normal(0, 8, 8), normal(1, 16, 8), normal(2, 3, 8)
WEIGHT_ONLY = jaxq.Recipe(INT4, None)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX


@pytest.mark.parametrize("collection", ["cache", "memory"])
def test_a_linen_collection_is_no_weight(collection):
    class Attend(nn.Module):
        @nn.compact
        def __call__(self, x):
            keys = self.variable(collection, "keys", jnp.zeros, KEYS.shape)
            scores = nn.Dense(8, use_bias=False)(x) @ keys.value.T
            keys.value = keys.value.at[:3].set(x)
            return scores

    def fn(variables, x):
        return Attend().apply(variables, x, mutable=[collection])

    variables = {"params": {"Dense_0": {"kernel": W}}, collection: {"keys": jnp.asarray(KEYS)}}
    plan, qstate = calibrated(fn, variables, X, recipe=WEIGHT_ONLY)
    assert plan.sites == ("params/Dense_0/kernel",) and f"{collection}/keys: it is state" in repr(plan)
    np.testing.assert_allclose(shipped(plan, variables, qstate, X)[0], X @ minmax(W, 0, 7) @ KEYS.T, atol=1e-4)


def test_an_nnx_cache_is_no_weight_though_it_is_the_larger(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.keys, self.w = nnx.Cache(jnp.asarray(KEYS)), nnx.Param(jnp.asarray(W))

    model = Model()
    plan, qstate = calibrated(lambda m, x: x @ (m.keys[...] @ m.w[...]).T, model, X, recipe=WEIGHT_ONLY)
    assert plan.sites == ("w/value",)
    np.testing.assert_allclose(shipped(plan, model, qstate, X), X @ (KEYS @ minmax(W, 0, 7)).T, atol=1e-4)


def test_equinox_state_is_no_weight():
    class Model(eqx.Module):
        w: jax.Array
        keys: eqx.nn.StateIndex

    params = eqx.nn.make_with_state(Model)(jnp.asarray(W), eqx.nn.StateIndex(jnp.asarray(KEYS)))
    assert jaxq.prepare(lambda p, x: x @ p[0].w @ p[1].get(p[0].keys).T, params, X).sites == ("0/w",)


def test_a_rule_may_leave_state_in_float():
    def fn(p, x):
        return x @ p["params"]["w"] @ p["cache"]["keys"].T

    variables = {"params": {"w": W}, "cache": {"keys": KEYS}}
    assert jaxq.prepare(fn, variables, X, recipe=jaxq.Recipe(rules=[("cache/*", None)])).sites == ("params/w",)


@pytest.mark.parametrize("layer", ["norm", "dropout"])
@pytest.mark.one_quick_case
def test_state_that_is_not_returned_gets_a_warning_whose_advice_works(nnx, layer):
    rngs = nnx.Rngs(0)
    last = nnx.BatchNorm(8, momentum=0, rngs=rngs) if layer == "norm" else nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), last)
    with pytest.warns(QuantizationWarning, match="does not return.*layers/1/(mean|rngs/count)") as caught:
        jaxq.prepare(lambda model, x: model(x), model, X)
    assert caught[0].filename == __file__

    plan, qstate = calibrated(lambda model, x: (model(x), model), model, X)
    first, moved = plan.apply(model, qstate, X)
    if layer == "norm":
        np.testing.assert_allclose(moved.layers[1].mean[...], model.layers[0](X).mean(0), atol=0.05)
    else:
        assert ((plan.apply(moved, qstate, X)[0] == 0) != (first == 0)).any()
    model.eval()
    jaxq.prepare(lambda model, x: model(x), model, X)


@pytest.mark.slow
def test_a_module_that_went_through_nnx_transforms_comes_back_with_its_float_weights(nnx):
    def fn(layers, x):
        step = nnx.remat(lambda x, layer: layer(x))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, layers), layers

    layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))
    assert "dequantize" not in jaxq.prepare(lambda *args: fn(*args)[0], layers, X).graph()
    plan, qstate = calibrated(fn, layers, X, recipe=WEIGHT_ONLY)
    np.testing.assert_array_equal(plan.apply(layers, qstate, X)[1].kernel[...], layers.kernel[...])


def test_carries_that_swap_are_not_taken_as_handed_back():
    def fn(w, a, b):
        (a, b), stacked = jax.lax.scan(lambda pair, _: (pair[::-1], (pair[0], pair[0] @ w)), (a, b), length=2)
        return a, b, stacked[0]

    plan, qstate = calibrated(fn, W, X, -X, recipe=WEIGHT_ONLY)
    jax.tree.map(np.testing.assert_array_equal, plan.apply(W, qstate, X, -X), (X, -X, np.stack([X, -X])))


def test_an_argument_that_is_changed_in_place_gets_the_warning():
    def fn(w, x, cache):
        cache["last"] = x
        return x @ w

    with pytest.warns(QuantizationWarning, match="does not return.*cache/last"):
        jaxq.prepare(fn, W, X, {"last": 0 * X})


def test_a_flag_that_is_left_out_gets_one_warning():
    def fn(w, x, train=True, width=8):
        return (x @ w)[:, :width] * (1 + train)

    for args, kwargs in ((), {"train": False, "width": 8}), ((False,), {}):
        plan = jaxq.prepare(fn, W, X, *args, recipe=WEIGHT_ONLY, **kwargs)
        qmodel = plan.convert(W, plan.calibrate(W))
        np.testing.assert_allclose(plan.infer(qmodel, X, train=False), X @ minmax(W, 0, 7), atol=1e-5)
        with pytest.warns(QuantizationWarning, match="prepared with train=False, but this call leaves train out"):
            plan.infer(qmodel, X)
        plan.infer(qmodel, X[:1])


def test_a_python_number_that_keeps_changing_gets_one_warning():
    plan, qstate = calibrated(lambda w, x, position: x[position] @ w, W, KEYS, 0, recipe=WEIGHT_ONLY)
    qmodel = plan.convert(W, qstate)
    with pytest.warns(QuantizationWarning, match="position is a Python int") as caught:
        for position in range(5):
            plan.infer(qmodel, KEYS, position)
    assert len(caught) == 1 and caught[0].filename == __file__
    for position in range(8):
        found = plan.infer(qmodel, KEYS, jnp.asarray(position))
        np.testing.assert_allclose(found, KEYS[position] @ minmax(W, 0, 7), atol=1e-5)


def test_sites_that_saw_only_zeros_are_listed():
    def fn(p, x):
        return (
            lax.scan(lambda _, layer: (None, (x * layer[1]) @ layer[0]), None, (p["experts"], jnp.arange(2)))[1]
            @ p["w"]
        )

    with pytest.warns(QuantizationWarning, match=r"a guess: experts\[0\]\. "):
        calibrated(fn, {"experts": normal(3, 2, 8, 8), "w": W}, X)


def test_a_quantized_cache_is_updated_with_tree_map():
    def fn(w, x, cache, position):
        row = jaxq.quantize(x @ w, axis=0)
        row = jaxq.batched(row)
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, position, 0), cache, row)

    cache, x = jaxq.batched(jaxq.quantize(jnp.zeros((3, 8)), axis=0)), X[:1]
    plan, qstate = calibrated(fn, W, x, cache, jnp.int32(0), recipe=WEIGHT_ONLY)
    qmodel = plan.convert(W, qstate)
    for i in range(3):
        cache = plan.infer(qmodel, X[i : i + 1], cache, jnp.int32(i))
    np.testing.assert_allclose(jaxq.dequantize(cache), minmax(X @ minmax(W, 0, 7), 1), atol=1e-5)
    assert len(jaxq.differentiable(jax.tree.leaves)(cache)) == 3  # and no float copy

    found = jax.grad(lambda x: jaxq.dequantize(plan.apply(W, qstate, x, cache, jnp.int32(1))).sum())(x)
    np.testing.assert_allclose(found[0], minmax(W, 0, 7).sum(1), atol=1e-5)


def in_custom_rule(w, x):
    product = jax.custom_jvp(lambda x, w: x @ w)
    product.defjvp(lambda primals, tangents: jax.jvp(jnp.matmul, primals, tangents))
    return product(x, w)


def in_pallas(w, x):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


@pytest.mark.parametrize(
    "layer, reason",
    [
        (in_custom_rule, "inside custom_jvp"),
        (in_pallas, "inside pallas_call"),
        (lambda w, x: x @ jnp.tanh(w), "computed, by tanh"),
        (lambda w, x: w[x.argmax(1)], "looked up"),
    ],
    ids=["custom rule", "pallas", "computed", "table"],
)
def test_a_model_that_stays_mostly_in_float_gets_a_warning_whose_advice_works(layer, reason):
    def fn(p, x):
        return layer(p["large"], x) @ p["head"]

    params = {"large": W, "head": W[:, :2]}
    with pytest.warns(QuantizationWarning, match=f"(?s)80% of the weights stay in float.*'large', None.*{reason}"):
        jaxq.prepare(fn, params, X)
    assert jaxq.prepare(fn, params, X, recipe=jaxq.Recipe(rules=[("large", None)])).sites == ("head",)
    assert jaxq.prepare(fn, params | {"head": KEYS.T}, X).sites == ("head",)

"""Training shows NaN where the float model does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import FULL, calibrated, normal

PARAMS, X = {"kernel": normal(0, 2, 4, 4), "w": normal(1, 4, 4), "bias": normal(2, 4)}, normal(3, 3, 6, 4)
RECIPES = [
    FULL,
    pytest.param(jaxq.Recipe(), marks=pytest.mark.slow),
    pytest.param(jaxq.Recipe(activations=None), marks=pytest.mark.slow),
    pytest.param(jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True)), marks=pytest.mark.slow),
]


def model(p, x):
    y = lax.conv_general_dilated(x, p["kernel"], (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    y = jax.nn.relu(y + p["bias"])
    return jnp.einsum("oc,btc->obt", p["w"], jnp.concatenate([jnp.tanh(y), y[:, :1]], 1))


def with_value(x, value):
    x = x.copy()
    x.flat[9 % x.size] = value
    return x


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_diverged_run_shows(recipe):
    plan, qstate = calibrated(model, PARAMS, X, recipe=recipe)
    step = jax.jit(jax.value_and_grad(lambda *args: ((y := plan.apply(*args)).sum(), y), has_aux=True))
    (_, sound), gradients = step(PARAMS, qstate, X)
    assert all(np.isfinite(leaf).all() for leaf in (sound, *gradients.values()))

    (_, found), gradients = step(PARAMS, qstate, x := with_value(X, np.nan))
    np.testing.assert_array_equal(np.isnan(found), np.isnan(model(PARAMS, x)))
    assert np.isnan(gradients["w"]).any() and np.isnan(found).mean() < 0.1
    x[0, 0] = np.inf
    np.testing.assert_array_equal(np.isfinite(step(PARAMS, qstate, x)[0][1]), np.isfinite(model(PARAMS, x)))

    for name in PARAMS:
        (loss, _), gradients = step(PARAMS | {name: with_value(PARAMS[name], np.nan)}, qstate, X)
        assert np.isnan(loss) and np.isnan(gradients["w"]).any(), name
    broken = qstate | {"weights": jax.tree.map(lambda leaf: leaf * np.nan, qstate["weights"])}
    assert np.isnan(step(PARAMS, broken, X)[0][0])


@pytest.mark.parametrize("recipe", RECIPES[:2])
@pytest.mark.slow
def test_nan_that_the_model_masks_out_stays_out(recipe):
    def fn(w, x):
        y = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]
        return jnp.where(np.arange(6)[:, None] != 2, y, 0)

    plan, qstate = calibrated(fn, PARAMS["kernel"], X, recipe=recipe)
    found, wanted = (plan.apply(PARAMS["kernel"], qstate, x) for x in (with_value(X, np.nan), X))
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
def test_nan_that_the_model_makes_shows_in_the_gradients():
    def fn(p, x):
        return jnp.sqrt(x @ p["a"]) @ p["b"]

    params = {"a": abs(PARAMS["w"]), "b": PARAMS["w"]}
    plan, qstate = calibrated(fn, params, abs(X), recipe=jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True)))
    assert np.isnan(jax.grad(lambda p: plan.apply(p, qstate, -abs(X)).sum())(params)["a"]).all()


@pytest.mark.slow
def test_nan_on_one_device_of_a_shard_map():
    plan, qstate = calibrated(jnp.matmul, PARAMS["w"], PARAMS["w"])
    mesh, x = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), with_value(normal(4, 4, 8), np.nan)
    columns = jax.P(None, "data")
    found = jax.shard_map(plan.apply, mesh=mesh, in_specs=(jax.P(), jax.P(), columns), out_specs=columns)
    np.testing.assert_array_equal(np.isnan(jax.jit(found)(PARAMS["w"], qstate, x)), np.isnan(PARAMS["w"] @ x))


@pytest.mark.slow
def test_nan_beside_a_weight_that_is_quantized_already():
    params, x = {"w": jaxq.quantize(PARAMS["w"], axis=1)}, X[0]
    plan, qstate = calibrated(lambda p, x: x @ p["w"], params, x)
    assert np.isfinite(plan.apply(params, qstate, x)).all()
    assert np.isnan(plan.apply(params, qstate, with_value(x, np.nan))).any()

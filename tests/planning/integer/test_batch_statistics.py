"""Training a full-integer model whose batch norms update their statistics, and converting it for evaluation."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxq
from tests.helpers import calibrated, decibels, normal, shipped

X = normal(0, 32, 6, 6, 4) * 3 + 1
FULL_INTEGER = jaxq.Recipe(full_integer=True)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        def normed(x):
            return nn.BatchNorm(use_running_average=not train, momentum=0.0)(nn.Conv(4, (3, 3))(x))

        y = nn.relu(normed(x))
        return nn.Dense(3)(nn.relu(y + normed(y)).mean((1, 2)))


def linen():
    def training(variables, x):
        y, statistics = Linen().apply(variables, x, True, mutable=["batch_stats"])
        return y, variables | statistics

    return jax.jit(Linen().init, static_argnums=2)(jax.random.key(0), X, False), training, evaluation_of_linen


def evaluation_of_linen(variables):
    return variables, lambda variables, x: Linen().apply(variables, x, False)


def in_nnx():
    def evaluation(model):
        (model := nnx.clone(model)).eval()
        return model, lambda model, x: model(x)

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.0, rngs=rngs), nnx.relu
    return nnx.Sequential(*layers, nnx.Linear(8, 3, rngs=rngs)), lambda model, x: (model(x), model), evaluation


class Equinox(eqx.Module):
    layers: tuple

    def __init__(self, mode):
        keys = jax.random.split(jax.random.key(0))
        norm = eqx.nn.BatchNorm(8, "batch", momentum=0.0, mode=mode)
        self.layers = eqx.nn.Conv2d(6, 8, 3, key=keys[0]), norm, eqx.nn.Linear(64, 3, key=keys[1])

    def __call__(self, x, state):
        x, state = self.layers[1](self.layers[0](x), state)
        return self.layers[2](jax.nn.relu(x).ravel()), state


def in_equinox(mode):
    def training(both, x):
        y, state = jax.vmap(both[0], (0, None), (0, None), axis_name="batch")(x, both[1])
        return y, (both[0], state)

    def evaluation(both):
        return eqx.nn.inference_mode(both), lambda both, x: training(both, x)[0]

    return eqx.nn.make_with_state(Equinox)(mode), training, evaluation


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "make",
    [linen, in_nnx, lambda: in_equinox("batch"), lambda: in_equinox("ema")],
    ids=["Linen", "NNX", "Equinox", "Equinox with ema"],
)
def test_the_qstate_of_training_converts_in_the_plan_for_evaluation(make):
    """With a momentum of zero the running statistics are those of the batch, so the two modes compute the same."""
    params, training, evaluation = make()
    recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint4), full_integer=True)
    plan, qstate = calibrated(training, params, X, recipe=recipe)
    trained, updated = plan.apply(params, qstate, X)
    frozen, fn = evaluation(updated)
    for_evaluation = jaxq.prepare(fn, frozen, X, recipe=recipe)
    found = shipped(for_evaluation, frozen, qstate, X)
    # The modes share their codes, so they agree far better than 4-bit weights agree with floats.
    assert decibels(trained, found) > 35 > decibels(training(params, X)[0], found) > 8
    assert any(name.endswith("/normalized") for name in qstate["activations"])
    assert qstate["activations"].keys() == for_evaluation.convert(frozen, qstate)["activations"].keys()
    assert "In float" not in repr(for_evaluation)


def normed(params, x, train):
    y = x @ params["w"]
    mean, variance = (y.mean(0), y.var(0)) if train else (params["mean"], params["variance"])
    y = jax.nn.relu((y - mean) / jnp.sqrt(variance + 1e-5) * params["gamma"] + params["beta"])
    return y @ params["head"], {"mean": mean, "variance": variance}


def plain_model(gamma):
    ones = np.ones(8, np.float32)
    params = {"w": normal(1, 6, 8), "head": normal(2, 8, 3), "gamma": np.float32(gamma) * ones, "beta": ones / 2}
    return params | {"mean": 0 * ones, "variance": ones}, normal(3, 64, 6)


def in_training(params, x):
    return normed(params, x, True)


def in_evaluation(params, x):
    return normed(params, x, False)[0]


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "weights",
    [
        jaxq.Spec(jaxq.quint4),
        jaxq.Spec(jaxq.qint8),
        jaxq.Spec(jaxq.QType(3, narrow=True), block_size=2),
        jaxq.Spec(jaxq.QType(1)),
    ],
    ids=["affine", "int8", "blocks", "binary"],
)
def test_folding_keeps_the_codes_for_any_gamma(weights):
    params, x = plain_model([3, -2, 0.01, 0, 1, -1, 40, 0.5])
    recipe = jaxq.Recipe(weights, full_integer=True)
    plan, qstate = calibrated(in_training, params, x, recipe=recipe)
    unfolded = jaxq.dequantize(plan.convert(params, qstate)["params"]["w"])
    params |= plan.apply(params, qstate, x)[1]
    folded = jaxq.dequantize(
        jaxq.prepare(in_evaluation, params, x, recipe=recipe).convert(params, qstate)["params"]["w"]
    )
    factor = params["gamma"] / np.sqrt(params["variance"] + 1e-5)
    np.testing.assert_allclose(folded, unfolded * factor, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_gamma_learns_from_zero(frozen):
    params, x = plain_model(0)
    plan, qstate = calibrated(in_training, params | {"gamma": np.ones(8, np.float32)}, x, recipe=FULL_INTEGER)
    fn = in_evaluation if frozen else lambda params, x: in_training(params, x)[0]
    plan = jaxq.prepare(fn, params, x, recipe=FULL_INTEGER) if frozen else plan

    def loss(run, gamma):
        return (jax.tree.leaves(run(params | {"gamma": gamma}))[0] * normal(4, 64, 3)).sum()

    found = jax.grad(loss, 1)(lambda params: plan.apply(params, qstate, x), params["gamma"])
    assert decibels(jax.grad(loss, 1)(lambda params: fn(params, x), params["gamma"]), found) > 30


@pytest.mark.slow
def test_a_network_trained_from_scratch_ships_as_it_trained():
    params, x = plain_model(1)
    labels, recipe = (x @ normal(5, 6, 3)).argmax(1), jaxq.Recipe(jaxq.Spec(jaxq.qint4), full_integer=True)
    (plan, qstate), optimizer = calibrated(in_training, params, x, recipe=recipe), optax.adam(3e-2)

    @jax.jit
    def step(trained, state):
        def loss(trained):
            logits, statistics = plan.apply(*trained, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

        gradients, statistics = jax.grad(loss, has_aux=True)(trained)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(trained, updates), state, statistics

    trained, state = (params, qstate), optimizer.init((params, qstate))
    for _ in range(150):
        trained, state, statistics = step(trained, state)
    params, qstate = trained[0] | statistics, trained[1]
    logits = shipped(jaxq.prepare(in_evaluation, params, x, recipe=recipe), params, qstate, x)
    assert (logits.argmax(1) == labels).mean() > 0.95


def test_a_qstate_for_frozen_statistics_is_refused_in_training():
    params, x = plain_model(1)
    _, qstate = calibrated(in_evaluation, params, x, recipe=FULL_INTEGER)
    with pytest.raises(ValueError, match=r"'w' for frozen batch statistics.*Calibrate with this plan"):
        jaxq.prepare(in_training, params, x, recipe=FULL_INTEGER).apply(params, qstate, x)


@pytest.mark.slow
def test_a_stored_qstate_that_rounds_ahead_of_the_norm_still_does():
    """A plan makes such a qstate if the norm gives out no statistics, and earlier releases made it for every norm."""
    params, x = plain_model(1)
    without_statistics, qstate = calibrated(lambda *args: in_training(*args)[0], params, x, recipe=FULL_INTEGER)
    assert {"w/output", "head/input"} <= qstate["activations"].keys()
    found = shipped(jaxq.prepare(in_training, params, x, recipe=FULL_INTEGER), params, qstate, x)[0]
    np.testing.assert_array_equal(found, without_statistics.apply(params, qstate, x))


@pytest.mark.slow
def test_weights_with_one_scale_are_refused_at_conversion():
    params, x = plain_model(1)
    recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint8, granularity="tensor"), full_integer=True)
    _, qstate = calibrated(in_training, params, x, recipe=recipe)
    with pytest.raises(ValueError, match=r"qstate does not fit.*a scale for each channel"):
        jaxq.prepare(in_evaluation, params, x, recipe=recipe).convert(params, qstate)

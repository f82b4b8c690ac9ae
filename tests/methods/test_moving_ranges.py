"""Activations' ranges as moving averages, and quantization that begins late."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.helpers import calibrated, normal

W, X = normal(0, 8, 4), normal(1, 32, 8)


def product(w, x):
    return x @ w


def ends(plan, qstate):
    """The lowest and the highest value of the input's grid."""
    (grid,) = (grid for name, grid in plan.convert(W, qstate)["activations"].items() if "output" not in name)
    return (np.float64([-128, 127]) - np.asarray(grid.zero_point)) * np.asarray(grid.scale)


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "recipe, x",
    [(jaxq.Recipe(full_integer=True), X), (jaxq.Recipe(), abs(X)), (jaxq.Recipe(), X)],
    ids=["affine", "one-sided", "symmetric"],
)
def test_each_end_follows_a_moving_average(recipe, x):
    plan, qstate = calibrated(product, W, x, recipe=recipe)
    update = jax.jit(lambda qstate, x: plan.update_ranges(W, qstate, x, momentum=0.9))

    def extremes(x):
        is_symmetric = not recipe.full_integer and x.min() < 0
        return abs(x).max() * np.float64([-128 / 127, 1]) if is_symmetric else np.float64([min(x.min(), 0), x.max()])

    expected, start = extremes(x), qstate
    for step in range(20):
        qstate = update(qstate, batch := x * (1 + step / 10) + step / 5)
        expected = 0.9 * expected + 0.1 * extremes(
            batch if x.min() >= 0 or batch.min() < 0 else np.r_[batch.ravel(), -1e-9]
        )
    np.testing.assert_allclose(ends(plan, qstate), expected, atol=np.ptp(expected) / 255)
    jax.tree.map(np.testing.assert_array_equal, qstate["weights"], start["weights"])


@pytest.mark.slow
def test_a_one_sided_range_opens_for_negative_values_and_bad_batches_change_nothing():
    plan, qstate = calibrated(product, W, abs(X))
    for useless in np.zeros_like(X), np.full_like(X, np.nan):
        jax.tree.map(np.testing.assert_array_equal, plan.update_ranges(W, qstate, useless), qstate)
    np.testing.assert_allclose(ends(plan, plan.update_ranges(W, qstate, X)), [-abs(X).max(), abs(X).max()], rtol=0.01)
    padded = jaxq.Batch(np.r_[abs(X), 100 * X], padding=np.arange(64) >= 32)
    np.testing.assert_allclose(
        ends(plan, plan.update_ranges(W, qstate, padded, momentum=0)), ends(plan, qstate), rtol=1e-5
    )
    with pytest.raises(ValueError, match="momentum must lie between 0 and 1"):
        plan.update_ranges(W, qstate, X, momentum=99)


@pytest.mark.slow
def test_ranges_are_those_of_the_rounded_weights():
    plan, qstate = calibrated(product, W, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint2), full_integer=True))
    qmodel = plan.convert(W, plan.update_ranges(W, qstate, X, momentum=0))
    y = X @ np.asarray(jaxq.dequantize(qmodel["params"]["params"]))
    np.testing.assert_allclose(qmodel["activations"]["params/output"].scale, np.ptp(y) / 255, rtol=1e-5)


@pytest.mark.slow
def test_quantization_can_begin_late_with_one_compilation():
    (plan, qstate), traces = calibrated(product, W, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint2))), []

    def loss(forward, w):
        return jnp.square(forward(w)).sum()

    @jax.jit
    def gradient(step):
        traces.append(step)
        return jax.grad(loss, 1)(lambda w: jax.lax.cond(step < 10, lambda: X @ w, lambda: plan.apply(w, qstate, X)), W)

    np.testing.assert_allclose(gradient(9), 2 * X.T @ X @ W, rtol=1e-4)
    np.testing.assert_allclose(gradient(10), jax.grad(loss, 1)(lambda w: plan.apply(w, qstate, X), W), rtol=1e-4)
    assert len(traces) == 1

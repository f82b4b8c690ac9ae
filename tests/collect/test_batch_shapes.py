"""Batches of many lengths. The oracle is a plan for single rows, which sees the same values."""

import jax
import numpy as np
import pytest

import jaxq
from tests.helpers import INT4, normal

W = normal(0, 8, 4)


def from_rows(rows):
    plan = jaxq.prepare(lambda w, x: x @ w, W, rows, recipe=jaxq.Recipe(INT4))
    qstate = plan.calibrate(W, [rows])
    return qstate, plan.gptq(W, qstate, [rows])


def assert_same(plan, batches, rows):
    qstate = plan.calibrate(W, iter(batches))
    found = qstate, plan.gptq(W, qstate, batches)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, from_rows(rows))


@pytest.mark.slow
def test_each_length_is_run_as_it_is():
    """Zeros at the end would change the maximum of the last batch, and of no earlier one."""
    batches = [np.ones((1, n, 1), np.float32) for n in range(1, 6)] + [np.full((1, 6, 1), -5, np.float32)]
    params = dict.fromkeys("ab", np.ones((1, 1), np.float32))
    plan = jaxq.prepare(lambda p, x: (x @ p["a"]).max(1) @ p["b"], params, batches[0])
    qmodel = plan.convert(params, plan.calibrate(params, batches))
    np.testing.assert_allclose(plan.infer(qmodel, batches[-1]), [[-5]], rtol=1e-5)


@pytest.mark.slow
def test_batches_that_the_caller_pads_share_a_program():
    traces = []

    def fn(w, x):
        traces.append(x.shape)
        return (1 + x.cumsum(0)) @ w

    sequences = [normal(n, n, 8) for n in range(9, 17)]
    batches = [jaxq.Batch(np.pad(x, [(0, 16 - len(x)), (0, 0)]), padding=np.arange(16) >= len(x)) for x in sequences]
    plan = jaxq.prepare(fn, W, sequences[0], recipe=jaxq.Recipe(INT4))
    assert_same(plan, batches, np.concatenate([1 + x.cumsum(0) for x in sequences]))
    assert len(traces) == 2  # One is by prepare, and calibrate and gptq share the other.


@pytest.mark.slow
def test_many_shapes_get_a_warning(monkeypatch):
    monkeypatch.setattr("jaxq.collect.batches._MANY_SHAPES", 3)
    batches = [normal(n, n, 8) for n in (3, 4, 5)]
    plan = jaxq.prepare(lambda w, x: x @ w, W, batches[0], recipe=jaxq.Recipe(INT4))
    with pytest.warns(jaxq.QuantizationWarning, match="many shapes"):
        assert_same(plan, batches, np.concatenate(batches))

"""Batches of many lengths. The oracle is a plan for single rows, which sees the same values."""

import jax
import numpy as np
import pytest

import jaxq
from jaxq.model import buckets
from tests.model.helpers import INT4, normal

W = normal(0, 8, 4)
SEQUENCES = [normal(n, 2, n, 8) for n in np.random.default_rng(0).permutation(np.arange(9, 33))]
pytestmark = pytest.mark.slow


def causal(x, mask=None):
    return 1 + x.cumsum(1)


def masked(x, mask):
    return x - x.mean(1, where=mask[..., None], keepdims=True) + 9


def counting(inner, traces):
    def fn(w, x, mask):
        traces.append(x.shape)
        return inner(x, mask) @ w

    return fn


def from_rows(rows):
    plan = jaxq.prepare(lambda w, x: x @ w, W, rows, recipe=jaxq.Recipe(INT4))
    qstate = plan.calibrate(W, [rows])
    return qstate, plan.gptq(W, qstate, [rows])


def assert_same(plan, batches, rows):
    qstate = plan.calibrate(W, iter(batches))
    found = qstate, plan.gptq(W, qstate, batches)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, from_rows(rows))


@pytest.mark.parametrize("inner", [causal, masked])
@pytest.mark.parametrize("marked", [False, True])
def test_many_lengths_compile_a_few_programs(inner, marked):
    traces, masks = [], [np.arange(x.shape[1]) < np.array([[99], [7 if marked else 99]]) for x in SEQUENCES]
    plan = jaxq.prepare(counting(inner, traces), W, SEQUENCES[0], masks[0], recipe=jaxq.Recipe(INT4))
    batches = [jaxq.Batch(x, mask=mask, padding=~mask if marked else None) for x, mask in zip(SEQUENCES, masks)]
    rows = [inner(x, mask)[mask] for x, mask in zip(SEQUENCES, masks)]
    assert_same(plan, batches, np.concatenate(rows))
    assert len(set(traces)) <= 10


def test_a_model_that_sees_the_padding_gets_none(monkeypatch):
    def inner(x, mask):
        return x - x.mean(1, keepdims=True) + x[:, -1:]

    monkeypatch.setattr(buckets, "_MANY_SHAPES", 7)
    plan = jaxq.prepare(counting(inner, []), W, SEQUENCES[0], None, recipe=jaxq.Recipe(INT4))
    rows = np.concatenate([inner(x, None).reshape(-1, 8) for x in SEQUENCES[:8]])
    with pytest.warns(jaxq.QuantizationWarning, match="many shapes"):
        assert_same(plan, [(x, None) for x in SEQUENCES[:8]], rows)


def test_padding_that_is_harmless_along_one_axis_is_tried_along_the_other():
    """The fifth batch fills its bucket's length, and so shows only that more sequences change nothing."""

    def inner(x, mask):
        return x - x.mean(1, keepdims=True)

    batches = [9 + normal(i, *shape, 8) for i, shape in enumerate([(1, 3), (2, 4), (1, 5), (2, 6), (3, 16), (4, 9)])]
    plan = jaxq.prepare(counting(inner, []), W, batches[0], None, recipe=jaxq.Recipe(INT4))
    assert_same(plan, [(x, None) for x in batches], np.concatenate([inner(x, None).reshape(-1, 8) for x in batches]))


def test_many_lengths_under_jit():
    batches = [normal(n, n, 8) for n in (3, 4, 5, 6, 9)]
    plan = jaxq.prepare(lambda w, x: x @ w, W, batches[0], recipe=jaxq.Recipe(INT4))
    found, wanted = jax.jit(lambda w: plan.calibrate(w, batches))(W), plan.calibrate(W, [np.concatenate(batches)])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)


def test_many_lengths_with_a_key_for_each_row():
    def noisy(x, keys):
        return x + jax.vmap(jax.random.uniform)(keys)[:, None]

    batches = [(normal(n, n, 8), jax.random.split(jax.random.key(n), n)) for n in (3, 4, 5, 6, 9)]
    plan = jaxq.prepare(counting(noisy, []), W, *batches[0], recipe=jaxq.Recipe(INT4))
    assert_same(plan, batches, np.concatenate([noisy(*batch) for batch in batches]))

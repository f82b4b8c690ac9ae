"""The report against NumPy, and GPTQ against nearest rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.core import progress
from jaxq.methods.gptq import method as gptq
from tests.helpers import INT4, calibrated, decibels, minmax, normal, rounded

WEIGHT_ONLY = jaxq.Recipe(INT4, None)


def scanned(w, x):
    return lax.scan(lambda x, w: (x @ w, None), x, w)[0]


def test_the_numbers_of_a_row():
    name = "<b>&"
    w, x = normal(0, 16, 8), normal(1, 32, 16)
    plan, qstate = calibrated(lambda p, x: jnp.tanh(x @ p[name]), {name: w}, x, recipe=jaxq.Recipe(INT4))
    report = plan.report({name: w}, qstate, 2 * x)
    (row,) = report.rows
    scale = abs(x).max() / 127
    exact, found = 2 * x @ w, rounded(2 * x, scale) @ minmax(w, 0, 7)
    assert row[:5] == (name, "qint4 per channel", "qint8 per tensor", 16 * 8 // 2 + 8 * 4 + 4, 0)
    assert row.activations_clipped == pytest.approx((abs(np.rint(2 * x / scale) + 0.5) > 128).mean())
    assert row.sqnr == pytest.approx(decibels(exact, found), abs=0.01)
    assert [row.output_sqnr, report.output_sqnr] == pytest.approx([decibels(np.tanh(exact), np.tanh(found))] * 2, 1e-3)
    assert (report.bytes, report.float_bytes) == (row.bytes + 8, w.nbytes)
    assert name in repr(report) and name not in report._repr_html_() and "&lt;b&gt;&amp;" in report._repr_html_()


@pytest.mark.slow
def test_the_worst_site_is_judged_at_the_output():
    params, x = {"faint": normal(0, 8, 8), "loud": normal(1, 8, 8)}, normal(2, 16, 8)
    recipe = jaxq.Recipe(INT4, None, [("faint", jaxq.Recipe(jaxq.Spec(jaxq.qint2), None))])
    plan, qstate = calibrated(lambda p, x: x @ p["faint"] / 100 + x @ p["loud"], params, x, recipe=recipe)
    report = plan.report(params, qstate, x)
    assert report.rows[0].sqnr < report.rows[1].sqnr and report.rows[0].weights_clipped > 0
    assert report.worst.site == "loud"


@pytest.mark.slow
def test_a_site_that_makes_a_nan_is_the_worst():
    def fn(p, x):
        hidden = x @ p["a"]
        return hidden / jnp.linalg.norm(hidden, axis=1, keepdims=True) @ p["b"]

    params, x = {"a": normal(0, 8, 8), "b": normal(1, 8, 8)}, normal(2, 2, 8) * np.float32([[1], [1e4]])
    plan, qstate = calibrated(fn, params, x)
    worst = plan.report(params, qstate, x).worst
    assert (worst.site, worst.output_sqnr) == ("a", -np.inf)


def test_each_stacked_layer_has_a_row():
    w, x = np.float32([np.eye(8), normal(0, 8, 8), np.eye(8)]), normal(1, 16, 8)
    plan, qstate = calibrated(scanned, w, x, recipe=WEIGHT_ONLY)
    report = plan.report(w, qstate, x)
    assert [row.site for row in report.rows] == ["params[0]", "params[1]", "params[2]"]
    assert report.worst == report.rows[1]
    assert report.worst.output_sqnr == pytest.approx(decibels(x @ w[1], x @ minmax(w[1], 0, 7)), abs=0.01)


def conv(w, x):
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), feature_group_count=2)


@pytest.mark.parametrize(
    ("fn", "shape", "spec"),
    [
        (lambda w, x: x @ w.T, (8, 16), jaxq.Spec(jaxq.quint4, block_size=6)),
        (lambda w, x: jnp.concatenate([x @ w[0], x[::-1] @ w[0], x @ w[1]]), (2, 16, 16), INT4),
        (scanned, (2, 16, 16), INT4),
        (conv, (3, 8, 4), INT4),
    ],
    ids=["transposed affine blocks", "shared and sliced", "scan", "grouped conv"],
)
@pytest.mark.one_quick_case
def test_gptq_beats_nearest_rounding_and_lands_on_the_grid(fn, shape, spec, monkeypatch):
    monkeypatch.setattr(gptq, "_HESSIAN_BYTES_AT_ONCE", 1)
    w, x = normal(0, *shape), normal(1, 8, 10, 3) @ normal(2, 3, 16)  # of rank 3, so the Hessian is singular
    plan, qstate = calibrated(fn, w, x, recipe=jaxq.Recipe(spec, None))
    moved = plan.gptq(w, qstate, ((half,) for half in np.split(x, 2)))
    np.testing.assert_array_equal(jaxq.dequantize(plan.convert(moved, qstate)["params"]["params"]), moved)
    nearest = jaxq.dequantize(plan.convert(w, qstate)["params"]["params"])
    exact, found, plain = (jax.jit(fn)(weights, x) for weights in (w, moved, nearest))
    assert decibels(exact, found) > decibels(exact, plain) + 5


def test_gptq_says_what_it_cannot_do():
    w, x = normal(0, 2, 4, 4), normal(1, 3, 4)
    plan, qstate = calibrated(lambda w, x, i: x @ w[i], w, x, jnp.int32(0), recipe=WEIGHT_ONLY)
    with pytest.warns(UserWarning, match="rounds it to nearest"):
        np.testing.assert_allclose(plan.gptq(w, qstate, [(x, jnp.int32(0))]), minmax(w, 1, 7), atol=1e-6)
    with pytest.raises(ValueError, match="batches is empty"):
        plan.gptq(w, qstate, [])


def test_long_work_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    calibrated(jax.numpy.dot, normal(0, 4, 4), normal(1, 4))
    assert "Calibrating" in capsys.readouterr().err


@pytest.mark.parametrize("across", ["batches", "uses"])
def test_gptq_adds_up_every_hessian(across):
    """Each half of the data has a subspace of its own, so a Hessian from one half fails the other."""

    def fn(w, *inputs):
        return [x @ w for x in inputs]

    w, halves = normal(0, 16, 8), [normal(seed, 20, 2) @ normal(seed + 1, 2, 16) for seed in (1, 3)]
    batches = [(half,) for half in halves] if across == "batches" else [tuple(halves)]
    plan, qstate = calibrated(fn, w, *batches[0], recipe=WEIGHT_ONLY)
    moved = plan.gptq(w, qstate, batches)
    for x in halves:
        assert decibels(x @ w, x @ moved) > decibels(x @ w, x @ minmax(w, 0, 7)) + 3

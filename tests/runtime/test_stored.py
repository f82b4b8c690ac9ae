"""A stored model decides its own sites. The oracle is the plan whose rules ask for those sites alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.helpers import INT4, calibrated, minmax, normal, shipped
from tests.io.onnx.helpers import assert_runs_as_infer

PARAMS, X = {"a": normal(0, 6, 5), "b": normal(1, 5, 4), "c": normal(2, 4, 3)}, normal(3, 7, 6)
FEWER = jaxq.Recipe(rules=[("b", None), ("c", jaxq.Recipe(activations=None))])


def model(p, x):
    return jnp.tanh(x @ p["a"]) @ p["b"] @ p["c"]


def test_what_is_stored_in_float_stays_in_float():
    plan, (old, qstate) = jaxq.prepare(model, PARAMS, X), calibrated(model, PARAMS, X, recipe=FEWER)
    wanted = np.tanh(minmax(X) @ minmax(PARAMS["a"], 0)) @ PARAMS["b"] @ minmax(PARAMS["c"], 0)
    np.testing.assert_allclose(found := shipped(plan, PARAMS, qstate, X), wanted, atol=1e-5)
    np.testing.assert_array_equal(jax.jit(plan.infer)(old.convert(PARAMS, qstate), X), found)
    assert plan.sites == ("a", "b", "c")


def test_the_model_is_prepared_again_once_and_only_if_it_differs():
    traces = []

    def fn(p, x):
        traces.append(x.shape)
        return model(p, x)

    (plan, own), (_, other) = calibrated(fn, PARAMS, X), calibrated(model, PARAMS, X, recipe=FEWER)
    for qstate, expected in (own, 0), (other, 1), (other, 0):
        traces.clear()
        plan.convert(PARAMS, qstate)
        assert len(traces) == expected


@pytest.mark.slow
def test_the_report_gptq_and_export_follow_the_stored_model(tmp_path):
    plan, (old, qstate) = jaxq.prepare(model, PARAMS, X), calibrated(model, PARAMS, X, recipe=FEWER)
    report = plan.report(PARAMS, qstate, X)
    assert [(row.site, row.activations) for row in report.rows] == [("a", "qint8 per tensor"), ("c", "float")]
    assert report.skipped == (("b", "the stored model has it in float"),)
    jax.tree.map(np.testing.assert_array_equal, plan.gptq(PARAMS, qstate, [X]), old.gptq(PARAMS, qstate, [X]))
    jaxq.onnx.save(tmp_path / "model.onnx", plan, qmodel := old.convert(PARAMS, qstate), X)
    assert_runs_as_infer(tmp_path / "model.onnx", old, qmodel, X)


def test_other_types_and_trees_with_nothing_quantized_are_refused():
    plan = jaxq.prepare(model, PARAMS, X)
    other, qstate = calibrated(model, PARAMS, X, recipe=jaxq.Recipe(INT4, rules=FEWER.rules))
    with pytest.raises(ValueError, match=r"qstate does not fit.*'weights/a'.*qint4"):
        plan.convert(PARAMS, qstate)
    with pytest.raises(ValueError, match=r"qmodel does not fit.*'params/a'.*qint4"):
        plan.infer(other.convert(PARAMS, qstate), X)
    with pytest.raises(ValueError, match="qstate does not fit"):
        plan.apply(PARAMS, {"weights": {}, "activations": {}}, X)
    with pytest.raises(ValueError, match="qmodel does not fit"):
        plan.infer({"params": PARAMS, "activations": {}}, X)


def test_a_stored_table_keeps_the_type_of_the_rule_that_made_it():
    def fn(p, tokens):
        return p["a"][tokens] @ p["b"]

    int4, int8, tokens = jaxq.Recipe(INT4, None), jaxq.Recipe(activations=None), np.int32([5, 0])
    qstate = calibrated(fn, PARAMS, tokens, recipe=jaxq.Recipe(rules=[("a", int4), ("b", int8)]))[1]
    plan = jaxq.prepare(fn, PARAMS, tokens, recipe=jaxq.Recipe(rules=[("*", int8), ("a", int4)]))
    wanted = minmax(PARAMS["a"], 1, 7)[tokens] @ minmax(PARAMS["b"], 0)
    np.testing.assert_allclose(shipped(plan, PARAMS, qstate, tokens), wanted, atol=1e-5)

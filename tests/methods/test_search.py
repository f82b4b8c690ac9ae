"""A report by the user's own metric, and the search for mixed widths."""

import jax
import numpy as np
import pytest

import jaxq
from tests.helpers import INT4, calibrated, minmax, normal

X, LOW = normal(9, 64, 16), jaxq.Recipe(INT4, None)
PARAMS = {"loud": normal(0, 16, 16, scale=30), "quiet": normal(1, 16, 16), "large": normal(2, 16, 64, scale=18)}


def heads(p, x):
    return {name: x @ w for name, w in p.items()}


def quiet_error(exact, found):
    return -np.abs(exact["quiet"] - found["quiet"]).mean()


def size(recipe, fn=heads, params=PARAMS):
    plan, qstate = calibrated(fn, params, X, recipe=recipe)
    return sum(leaf.nbytes for leaf in jax.tree.leaves(plan.convert(params, qstate)))


@pytest.mark.slow
def test_the_report_scores_each_site_by_the_users_metric():
    plan, qstate = calibrated(heads, PARAMS, X, recipe=LOW)
    report = plan.report(PARAMS, qstate, X, metric=quiet_error)
    wanted = -np.abs(X @ PARAMS["quiet"] - X @ minmax(PARAMS["quiet"], 0, 7)).mean()
    assert report.metrics == pytest.approx({"loud": 0, "large": 0, "quiet": wanted}, rel=1e-4)
    assert (report.metric, report.float_metric) == pytest.approx((wanted, 0), rel=1e-4)
    assert report.worst.site == "quiet" != plan.report(PARAMS, qstate, X).worst.site
    assert f"{wanted:.4g}" in repr(report) and "<th" in report._repr_html_().partition("metric</th>")[0]
    with pytest.raises(ValueError, match="one number"):
        plan.report(PARAMS, qstate, X, metric=lambda exact, found: found["quiet"])


@pytest.mark.slow
def test_a_models_own_metric_argument_still_reaches_it():
    plan, qstate = calibrated(lambda w, x, metric=None: x @ w if metric is None else metric(x @ w), X[:16], X)
    report = plan.report(X[:16], qstate, X, metric=lambda y: y + 1000)
    assert report.metric is None and report.output_sqnr > 70


@pytest.mark.slow
def test_the_budget_goes_to_what_hurts_most_for_its_size(capsys):
    plan, smallest = jaxq.prepare(heads, PARAMS, X, recipe=LOW), size(LOW)

    def raised(room, **options):
        recipe = plan.search(PARAMS, [(X[:32],), (X[32:],)], smallest + room, **options)
        assert size(recipe) <= smallest + room and eval(capsys.readouterr().out) == recipe
        return {path for path, _ in recipe.rules}

    assert raised(130) == {"loud"}  # eight bits cost 128 bytes more for each small weight, and 512 for the large one
    assert raised(700) == {"loud", "large"}
    assert raised(130, metric=quiet_error) == {"quiet"}
    with pytest.raises(ValueError, match=f"takes {smallest:,} bytes"):
        plan.search(PARAMS, [(X,)], smallest - 1)


@pytest.mark.slow
def test_a_search_keeps_each_sites_activations_and_the_other_rules():
    def fn(p, x):
        return jax.nn.relu(x @ p["loud"] + 1) @ p["loud"] @ p["quiet"] @ p["large"]

    rules = [("loud#2", jaxq.Recipe(jaxq.Spec(jaxq.qint2), jaxq.Spec(jaxq.qint16))), ("large", None)]
    low = jaxq.Recipe(jaxq.Spec(jaxq.qint2), rules=rules, full_integer=True)
    recipe = jaxq.prepare(fn, PARAMS, X, recipe=low).search(PARAMS, [(X,)], 10**6, wider=[INT4, jaxq.Spec(jaxq.qint8)])
    plan, qstate = calibrated(fn, PARAMS, X, recipe=recipe)
    found = [(row.weights[:5], row.activations.split()[0]) for row in plan.report(PARAMS, qstate, X).rows]
    assert found == [("qint8", "qint8"), ("qint8", "qint16"), ("qint8", "qint16")]


@pytest.mark.parametrize(
    "spec",
    [
        jaxq.Spec(jaxq.quint8),
        jaxq.Spec(jaxq.qint4, block_size=32, multiplier_bits=4, method="mse"),
        jaxq.Spec(jaxq.QType(3, signed=False, narrow=True), granularity="tensor", symmetric=False, percentile=99),
    ],
)
def test_a_recipe_prints_as_the_call_that_makes_it(spec):
    recipe = jaxq.Recipe(spec, rules=[("it's[0]", None), ("*", jaxq.Recipe(spec, None))], full_integer=True)
    assert eval(repr(recipe)) == recipe

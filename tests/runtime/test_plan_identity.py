"""A plan belongs to one model: in its compiled programs, its memory and its tensors."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.runtime import validation
from tests.helpers import INT4, calibrated, minmax, normal, shipped

W, X, IDS = normal(0, 4, 4), normal(1, 8, 4), np.int32([2, 0])
WEIGHT_ONLY = jaxq.Recipe(INT4, None)


class Net:
    def __init__(self):
        self.act, self.shift, self.axis = jax.nn.relu, np.zeros(4, np.float32), 0

    def apply(self, w, x):
        return jnp.flip(self.act(x @ w) + self.shift, self.axis)


@pytest.mark.parametrize(
    "change", [{"act": jnp.tanh}, {"shift": X[0]}, {"axis": 1}], ids=lambda change: next(iter(change))
)
@pytest.mark.slow
def test_a_new_plan_runs_the_new_model(change):
    net, outer = Net(), jax.jit(jaxq.Plan.infer)
    for _ in range(2):
        plan, qstate = calibrated(net.apply, W, X, recipe=WEIGHT_ONLY)
        for found in shipped(plan, W, qstate, X), outer(plan, plan.convert(W, qstate), X):
            np.testing.assert_allclose(found, net.apply(minmax(W, 0, 7), X), atol=1e-5)
        vars(net).update(change)


@pytest.mark.slow
def test_a_deleted_plan_frees_what_its_function_closes_over():
    def use():
        table = jnp.asarray(normal(2, 8, 4))
        plan, qstate = calibrated(lambda w, x: jax.nn.relu(x @ w + table), W, X)
        shipped(plan, W, qstate, X), plan.report(W, qstate, X), plan.gptq(W, qstate, [(X,)])
        return weakref.ref(table)

    table = use()
    gc.collect()
    assert table() is None


def test_a_plan_that_has_run_can_be_pickled():
    plan, qstate = calibrated(dense, W, X)
    expected = plan.apply(W, qstate, X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(plan)).apply(W, qstate, X), expected)


def test_checks_run_once_per_signature(monkeypatch):
    plan, qstate = calibrated(lambda w, x: x @ w, W, X)
    qmodel, checked = plan.convert(W, qstate), []
    monkeypatch.setattr(validation, "_compare", lambda name, *_: checked.append(name))
    for _ in range(3):
        plan.infer(qmodel, X), plan.apply(W, qstate, X)
    assert sorted(checked) == ["params", "qmodel", "qstate"]


def tied(p, ids):
    return p["embed"][ids] @ p["head"].T


@pytest.mark.slow
def test_one_array_under_two_keys_is_one_tensor(tmp_path):
    params = {"embed": W, "head": W, "unused": W}
    plan, qstate = calibrated(tied, params, IDS, recipe=WEIGHT_ONLY)
    qmodel, coarse = plan.convert(params, qstate), minmax(W, 1, 7)
    assert qmodel["params"]["embed"] is qmodel["params"]["head"] is qmodel["params"]["unused"]
    assert list(qstate["weights"]) == ["head"] and plan.report(params, qstate, IDS).bytes == 8 + 16 + 4
    np.testing.assert_allclose(found := shipped(plan, params, qstate, IDS), coarse[IDS] @ coarse.T, atol=1e-5)
    moved = plan.gptq(params, qstate, [(IDS,)])
    assert moved["embed"] is moved["head"]

    jaxq.save(tmp_path / "model", qmodel)
    from_shapes = jaxq.prepare(tied, jax.eval_shape(lambda: params), IDS, recipe=WEIGHT_ONLY)
    np.testing.assert_array_equal(from_shapes.infer(jaxq.load(tmp_path / "model"), IDS), found)


def test_tied_arrays_that_drift_apart_keep_their_own_values():
    plan, qstate = calibrated(tied, {"embed": W, "head": W}, IDS, recipe=WEIGHT_ONLY)
    apart, coarse = {"embed": -W, "head": W}, minmax(W, 1, 7)
    np.testing.assert_allclose(shipped(plan, apart, qstate, IDS), -coarse[IDS] @ coarse.T, atol=1e-5)
    with pytest.warns(jaxq.QuantizationWarning, match="embed was the same array as head"):
        plan.calibrate(apart)


def test_one_layer_under_two_names_is_stored_once():
    params = {"a": W, "b": W}
    plan, qstate = calibrated(lambda p, x: x @ p["a"] @ p["b"], params, X)
    stored = plan.convert(params, qstate)["params"]
    assert stored["a"] is stored["b"]
    qstate["weights"]["b"]["log_scale"] += 1
    assert not np.array_equal(*(q.int_repr for q in plan.convert(params, qstate)["params"].values()))


def test_an_affine_qstate_is_refused_by_a_symmetric_plan():
    def recipe(**options):
        return jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, **options))

    plan = jaxq.prepare(dense, W, X, recipe=recipe(symmetric=True))
    for options in {"symmetric": False}, {}:
        with pytest.raises(ValueError, match="symmetric=True"):
            plan.convert(W, calibrated(dense, W, abs(X), recipe=recipe(**options))[1])


def dense(w, x):
    return x @ w


@pytest.mark.parametrize("recipe", [jaxq.Recipe(), WEIGHT_ONLY], ids=["static", "weight-only"])
@pytest.mark.slow
def test_inside_shard_map_with_the_batch_sharded(recipe):
    def fn(p, x):
        x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w.T), None), x, p["stack"])[0]
        return x @ jnp.concatenate(p["parts"], 1)

    def run(params, qstate, qmodel, x):
        grads = jax.grad(lambda *trained: plan.apply(*trained, x).sum(), (0, 1))(params, qstate)
        return plan.infer(qmodel, x), grads

    params, x = {"stack": normal(2, 2, 4, 4), "parts": [W, W.T]}, normal(3, 2 * jax.device_count(), 4)
    plan, qstate = calibrated(fn, params, x, recipe=recipe)
    args = params, qstate, plan.convert(params, qstate), x
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(run, mesh=mesh, in_specs=(*[jax.P()] * 3, jax.P("data")), out_specs=(jax.P("data"), jax.P()))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), jax.jit(mapped)(*args), jax.jit(run)(*args))

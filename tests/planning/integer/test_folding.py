"""Batch norms and biases in a full-integer model. The oracles are NumPy and each framework's float model."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import FULL, calibrated, decibels, filled, graph_ops, normal, shipped

KEY, X = jax.random.key(0), normal(9, 32, 6)
WIDE = jaxq.Recipe(jaxq.Spec(jaxq.qint16), jaxq.Spec(jaxq.qint16), full_integer=True)


def layer(seed=0, *stack):
    vectors = {name: normal(seed + i, *stack, 6) for i, name in enumerate(("b", "gamma", "beta", "mean"), 1)}
    return vectors | {"w": normal(seed, *stack, 6, 6, scale=0.4), "var": 0.5 + abs(normal(seed + 5, *stack, 6))}


def norm(p, y):
    return (y - p["mean"]) * lax.rsqrt(p["var"] + 1e-5) * p["gamma"] + p["beta"]


def dense_norm(p, x):
    return norm(p, x @ p["w"] + p["b"])


def folded(p):
    factor = np.float64(p["gamma"]) / np.sqrt(p["var"] + 1e-5)
    return p["w"] * factor[..., None, :], (p["b"] - p["mean"]) * factor + p["beta"]


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
@pytest.mark.one_quick_case
def test_codes_equal_those_of_integer_arithmetic_in_numpy(granularity):
    p = layer() | {"gamma": np.float32([1.5, -0.7, 0, -2, 1e-12, 0.3])}
    recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint8, granularity=granularity), full_integer=True)
    plan, qstate = calibrated(lambda p, x: jax.nn.relu(dense_norm(p, x)), p, X, recipe=recipe)
    qmodel, (weights, bias) = plan.convert(p, qstate), folded(p)
    w, b = qmodel["params"]["w"], qmodel["params"]["w/bias"]
    into, out = qmodel["activations"]["w/input"], qmodel["activations"]["w/output"]

    assert graph_ops(plan) == ["quantize", "quantized_dot_general", "dequantize"] and b.dtype == jaxq.qint32
    np.testing.assert_array_equal(w.int_repr, np.rint(weights / w.scale))
    np.testing.assert_array_equal(b.scale, np.broadcast_to(np.ravel(into.scale * w.scale), 6))
    np.testing.assert_allclose(b.int_repr, bias / b.scale, rtol=1e-6, atol=0.51)
    assert abs(np.asarray(b.int_repr)).max() <= 2**30 + 256 and out.zero_point == -128

    codes = np.clip(np.rint(X / into.scale) + into.zero_point, -128, 127).astype(np.int64)
    sums = (codes - int(into.zero_point)) @ np.int64(w.int_repr) + np.int64(b.int_repr)
    wanted = np.clip(np.rint(sums * np.float64(b.scale) / float(out.scale)), 0, 255)
    found = shipped(plan, p, qstate, X)
    np.testing.assert_array_equal(np.rint(found / out.scale), wanted)
    assert decibels(np.maximum(X @ weights + bias, 0), found) > 30


@pytest.mark.slow
def test_a_bias_that_would_overflow_widens_its_channels_scale_alone():
    p = {"w": normal(0, 6, 3) * np.float32([1, 1e-9, 1]), "b": np.float32([1, 3, -2])}
    plan, qstate = calibrated(lambda p, x: x @ p["w"] + p["b"], p, X, recipe=FULL)
    stored = plan.convert(p, qstate)["params"]
    np.testing.assert_allclose(jaxq.dequantize(stored["w/bias"]), p["b"], atol=1e-3)
    widening = np.ravel(stored["w"].scale) / (abs(p["w"]).max(0) / 127)
    assert widening[1] > 100 and np.allclose(widening[::2], 1)
    np.testing.assert_allclose(shipped(plan, p, qstate, X)[:, 1], 3, atol=0.05)


def linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.BatchNorm(True)(nn.Conv(4, (3, 3))(x)))
            x = nn.relu(x + nn.BatchNorm(True)(nn.Conv(4, (3, 3), use_bias=False, feature_group_count=2)(x)))
            return nn.DenseGeneral((2, 3))(nn.avg_pool(x, (2, 2)).mean((1, 2)))

    x = normal(0, 4, 5, 5, 3)
    return Net().apply, filled(jax.eval_shape(Net().init, KEY, x)), x


def flax_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.Conv(4, 4, (3, 3), rngs=rngs)
            self.norm, self.head = nnx.BatchNorm(4, use_running_average=True, rngs=rngs), nnx.Linear(4, 6, rngs=rngs)

        def __call__(self, x):
            x = nnx.relu(self.norm(self.a(x)))
            x = nnx.relu(x + nnx.remat(lambda conv, x: conv(x))(self.b, x))
            return self.head(nnx.avg_pool(x, (2, 2)).mean((1, 2)))

    return Net.__call__, filled(nnx.eval_shape(lambda: Net(nnx.Rngs(0)))), normal(0, 4, 5, 5, 3)


def equinox():
    class Net(eqx.Module):
        layers: list

        def __init__(self):
            convs = [eqx.nn.Conv2d(n, 4, 3, padding=1, key=KEY) for n in (3, 4)]
            self.layers = [
                *convs,
                eqx.nn.BatchNorm(4, "batch", inference=True, mode="ema"),
                eqx.nn.Linear(4, 6, key=KEY),
            ]

        def __call__(self, x, state):
            a, b, batch_norm, head = self.layers
            x = jax.nn.relu(batch_norm(a(x), state)[0])
            return head(eqx.nn.AvgPool2d(2)(jax.nn.relu(x + b(x))).mean((1, 2)))

    model, state = eqx.nn.make_with_state(Net)()
    state = state.set(model.layers[2].ema_state_index, (jnp.asarray(normal(1, 4)), 1 + abs(jnp.asarray(normal(2, 4)))))
    return lambda p, x: jax.vmap(p[0], (0, None), axis_name="batch")(x, p[1]), (model, state), normal(0, 4, 3, 5, 5)


@pytest.mark.parametrize("build", [linen, flax_nnx, equinox])
@pytest.mark.slow
def test_unchanged_models_are_all_integer_and_train_through_the_fold(build):
    fn, params, x = build()
    plan, qstate = calibrated(fn, params, x, recipe=FULL)
    assert "In float" not in repr(plan) and "rsqrt" not in plan.graph()
    assert [name.rpartition("/")[2] for name in plan.sites][2:5] == ["add", "avg_pool", "mean"]
    assert decibels(fn(params, x[:1]), shipped(plan, params, qstate, x[:1])) > 28

    def gradients(forward):
        loss = eqx.filter_grad(lambda params: ((y := forward(params)) * normal(5, *y.shape)).sum())
        found = jax.tree.leaves_with_path(eqx.filter_jit(loss)(params))
        is_state = [any(word in str(keys) for word in ("mean", "var", "SequenceKey(idx=1), F")) for keys, _ in found]
        return [np.concatenate([np.ravel(g) for (_, g), s in zip(found, is_state) if s == side]) for side in (0, 1)]

    wider = jax.tree.map(lambda leaf: leaf + 0.05, qstate)  # so that no peak clips and loses its gradient
    (exact, _), (found, of_statistics) = gradients(lambda p: fn(p, x)), gradients(lambda p: plan.apply(p, wider, x))
    assert decibels(exact, found) > 15 and not of_statistics.any()


@pytest.mark.slow
def test_gradients_of_gamma_and_the_scales():
    p = layer() | {"gamma": np.float32([1.5, -0.7, 0, -2, 1, 0.3])}
    plan, qstate = calibrated(dense_norm, p, X, recipe=WIDE)
    qstate, weights = jax.tree.map(lambda leaf: leaf + 0.01, qstate), normal(3, 32, 6)
    exact = jax.grad(lambda p: (dense_norm(p, X) * weights).sum())(p)
    found, of_grids = jax.jit(jax.grad(lambda *both: (plan.apply(*both, X) * weights).sum(), (0, 1)))(p, qstate)
    for name in "w", "b", "gamma", "beta":
        np.testing.assert_allclose(found[name], exact[name], atol=3e-3)
    assert all(entry["log_scale"].any() for group in of_grids.values() for entry in group.values())


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, x: lax.scan(lambda x, p: (jax.nn.relu(x + dense_norm(p, x)), None), x, p)[0],
        lambda p, x: dense_norm(jax.tree.map(lambda a: a[1], p), dense_norm(jax.tree.map(lambda a: a[0], p), x)),
    ],
    ids=["scanned", "indexed"],
)
@pytest.mark.slow
def test_stacked_layers_are_folded_each_with_its_own_statistics(fn):
    p = layer(0, 2)
    plan, qstate = calibrated(fn, p, X, recipe=FULL)
    w = plan.convert(p, qstate)["params"]["w"]
    assert "In float" not in repr(plan)
    np.testing.assert_array_equal(w.int_repr, np.rint(folded(p)[0] / w.scale))
    assert decibels(fn(p, X), shipped(plan, p, qstate, X)) > 28


@pytest.mark.parametrize(
    ("fn", "folds"),
    [
        (lambda p, x: (dense_norm(p, x), dense_norm(p, 2 * x)), True),
        (lambda p, x: (dense_norm(p, x), x @ p["w"]), False),
        (lambda p, x: (dense_norm(p, x), norm(p | {"gamma": p["beta"]}, x @ p["w"] + p["b"])), False),
        (lambda p, x: (dense_norm(p, x), p["w"]), False),
        (lambda p, x: (dense_norm(p, x), p["w"][jnp.int32(x[:, 0] > 0)]), False),
        (lambda p, x: (norm(p, y := x @ p["w"]), y), False),
        (lambda p, x: (norm(p, (x @ p["w"])[:6].T),), False),
    ],
    ids=["twice alike", "once without", "two norms", "returned", "looked up", "result read twice", "across tokens"],
)
@pytest.mark.slow
def test_a_factor_is_folded_only_if_no_other_reader_would_see_it(fn, folds):
    plan, qstate = calibrated(fn, layer(), X, recipe=FULL)
    assert ("cannot be folded" not in repr(plan)) == folds
    for exact, found in zip(fn(layer(), X), plan.infer(plan.convert(layer(), qstate), X)):
        assert decibels(exact, found) > 30


@pytest.mark.slow
def test_a_tied_table_keeps_its_own_values_beside_a_folded_weight():
    def fn(p, ids):
        return (p["table"][ids] @ p["head"].T) * 8

    table, ids = jnp.asarray(normal(0, 5, 4)), np.int32([1, 4, 2])
    p = {"table": table, "head": table}
    plan, qstate = calibrated(fn, p, ids, recipe=FULL)
    assert decibels(fn(p, ids), shipped(plan, p, qstate, ids)) > 30


@pytest.mark.slow
def test_state_that_changes_is_not_folded():
    def fn(p, x):
        return x @ p["w"] + p["offset"], {"offset": p["offset"] + 1}

    p = {"w": layer()["w"], "offset": np.zeros(6, np.float32)}
    plan, qstate = calibrated(fn, p, X, recipe=FULL)
    qmodel = plan.convert(p, qstate)
    first, state = plan.infer(qmodel, X)
    qmodel["params"] |= state
    np.testing.assert_allclose(plan.infer(qmodel, X)[0], first + 1, atol=1e-6)


@pytest.mark.slow
def test_a_call_that_would_fold_something_else_is_refused():
    def fn(p, x, temperature=2.0, train=False):
        y = x @ p["w"]
        return norm(p | ({"mean": y.mean(0)} if train else {}), y) / temperature

    plan, qstate = calibrated(fn, layer(), X, recipe=FULL)
    with pytest.raises(ValueError, match=r"differs at 'w'.*Python numbers"):
        plan.infer(plan.convert(layer(), qstate), X, temperature=1.0)
    with pytest.raises(ValueError, match=r"prepare a plan for this call\. A qstate from training with batch norm fits"):
        plan.apply(layer(), qstate, X, train=True)
    with pytest.raises(ValueError, match="folded into/w/0 holds NaN"):
        plan.convert(layer() | {"var": -layer()["var"]}, qstate)


@pytest.mark.slow
def test_gptq_rounds_the_folded_weights():
    p = layer() | {"gamma": np.float32([1.5, -0.7, 0, -2, 1, 0.3])}
    x = X @ normal(4, 6, 6)[:, :1] + 0.2 * X  # inputs that can make up for each other
    recipe = jaxq.Recipe(jaxq.Spec(jaxq.QType(3), granularity="tensor"), full_integer=True)
    plan, qstate = calibrated(dense_norm, p, x, recipe=recipe)
    rounded = plan.gptq(p, qstate, [(x,)])
    np.testing.assert_allclose(
        folded(rounded)[0], jaxq.dequantize(plan.convert(rounded, qstate)["params"]["w"]), atol=1e-5
    )
    nearest, compensated = (decibels(dense_norm(p, x), shipped(plan, each, qstate, x)) for each in (p, rounded))
    assert compensated > nearest + 2


@pytest.mark.slow
def test_it_is_saved_and_runs_from_shapes_alone(tmp_path):
    plan, qstate = calibrated(dense_norm, layer(), X, recipe=FULL)
    jaxq.save(tmp_path / "model", plan.convert(layer(), qstate))
    fresh = jaxq.prepare(dense_norm, jax.eval_shape(layer), jax.ShapeDtypeStruct((1, 6), jnp.float32), recipe=FULL)
    np.testing.assert_array_equal(fresh.infer(jaxq.load(tmp_path / "model"), X), plan.apply(layer(), qstate, X))
    with pytest.raises(ValueError, match="qmodel does not fit"):
        jaxq.prepare(dense_norm, layer(), X).infer(jaxq.load(tmp_path / "model"), X)


@pytest.mark.parametrize("full_integer", [False, True])
@pytest.mark.slow
def test_a_spec_asks_for_a_blockwise_expansion(full_integer):
    def fn(p, x):
        return x @ p["w"] + p["b"]

    p = {"w": normal(0, 6, 4) * np.geomspace(1, 0.1, 6, dtype=np.float32)[:, None], "b": normal(1, 4)}
    spec = jaxq.Spec(jaxq.qint4, block_size=2, multiplier_bits=4, method="minmax")
    plan, qstate = calibrated(fn, p, X, recipe=jaxq.Recipe(spec, full_integer=full_integer))
    qmodel = plan.convert(p, qstate)
    blocks = abs(p["w"]).reshape(3, 2, 4).max(1) / 7
    channel = blocks.max(0) / 16
    steps = np.repeat(np.clip(np.rint(blocks / channel), 1, 16) * channel, 2, 0)
    expanded = jaxq.expand(qmodel["params"]["w"])
    np.testing.assert_allclose(expanded.scale[0], channel, 1e-5)
    np.testing.assert_allclose(jaxq.dequantize(expanded), np.clip(np.rint(p["w"] / steps), -8, 7) * steps, 1e-5)
    if full_integer:
        np.testing.assert_allclose(
            qmodel["params"]["w/bias"].scale, channel * qmodel["activations"]["w/input"].scale, 1e-5
        )
    assert decibels(fn(p, X), shipped(plan, plan.gptq(p, qstate, [(X,)]), qstate, X)) > 20
    learned = jax.grad(lambda qstate: (plan.apply(p, qstate, X) ** 2).sum())(qstate)["weights"]["w"]["log_scale"]
    assert learned.shape == (3, 4) and learned.all()

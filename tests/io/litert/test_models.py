"""Whole models: how they train, what the file holds, and what is refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxq
from benchmarks.litert_models import InvertedResidual, KeywordSpotter
from jaxq.io.litert import floats
from jaxq.planning import litert_limits
from tests.helpers import FULL, calibrated, decibels, filled, normal, shipped
from tests.io.litert.helpers import FLOAT_EDGES, float_operators, loaded, operators, recipe, run

W, X = normal(0, 8, 8, scale=0.4), normal(1, 5, 8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def saved(path, fn, params, *args, recipe=recipe(), **options):  # noqa: B008
    plan, qstate = calibrated(fn, params, *args, recipe=recipe)
    jaxq.litert.save(path, plan, qmodel := plan.convert(params, qstate), *args, **options)
    return plan.infer(qmodel, *args)


@pytest.mark.slow
@pytest.mark.parametrize("activations", [jaxq.qint8, jaxq.qint16], ids=str)
@pytest.mark.parametrize("module, shape", [(InvertedResidual(), (8, 10, 10, 24)), (KeywordSpotter(), (8, 49, 10))])
def test_a_trained_network_has_the_same_codes(module, shape, activations, path):
    x = normal(0, *shape)
    params = jax.jit(module.init)(jax.random.key(0), x)
    plan, qstate = calibrated(module.apply, params, x, recipe=recipe(jaxq.qint4, activations))
    state, optimizer = (plan.gptq(params, qstate, [x]), qstate), optax.adam(1e-2)
    loss = jax.jit(jax.value_and_grad(lambda state: jnp.square(plan.apply(*state, x)[:, 0] - 1).mean()))
    moments, losses = optimizer.init(state), []
    for _ in range(30):
        value, gradients = loss(state)
        updates, moments = optimizer.update(gradients, moments)
        (params, qstate), losses = optax.apply_updates(state, updates), [*losses, value]
        state = params, plan.update_ranges(params, qstate, x, momentum=0.5)
    assert losses[-1] < 0.8 * losses[0]
    jaxq.litert.save(path, plan, plan.convert(*state), x)
    np.testing.assert_array_equal(run(loaded(path), x), shipped(plan, *state, x))
    assert float_operators(path) == list(FLOAT_EDGES)


@pytest.mark.slow
@pytest.mark.parametrize("gradients", [None, jaxq.Spec(jaxq.qint8)], ids=["float", "int8"])
def test_gradients_are_those_of_the_usual_arithmetic(gradients):
    def model(p, x):
        h = jax.nn.relu(lax.conv_general_dilated(x, p["k"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")) + p["b"])
        return jax.nn.hard_swish(h + x).mean(1) @ p["w"]

    params, x, found = {"k": normal(0, 3, 8, 8, scale=0.3), "b": normal(1, 8), "w": W}, normal(2, 16, 6, 8), []
    for target in None, "litert":
        own = jaxq.Recipe(jaxq.Spec(jaxq.qint4), full_integer=True, gradients=gradients, target=target)
        plan, qstate = calibrated(model, params, x, recipe=own)
        found.append(jax.grad(lambda *state, plan=plan: jnp.sin(plan.apply(*state, x)).sum(), (0, 1))(params, qstate))
    for name in params:
        assert decibels(found[0][0][name], found[1][0][name]) > 25
    assert all(entry["log_scale"] != 0 for entry in found[1][1]["activations"].values())


def test_sums_past_the_integers_of_float32_are_exact(path):
    """Each sum is near 2**27, and the bias cancels it."""
    rng = np.random.default_rng(0)
    w, x = rng.uniform(0.98, 1, (4096, 8)).astype(np.float32), rng.uniform(0.98, 1, (64, 4096)).astype(np.float32)
    expected = saved(path, lambda p, x: x @ p["w"] + p["b"], {"w": w, "b": -(x @ w).mean(0)}, x)
    np.testing.assert_array_equal(run(loaded(path), x), expected)
    assert len(np.unique(expected)) > 10  # They have not saturated.


@pytest.mark.slow
def test_a_small_encoder_has_only_its_norms_and_masks_in_float(path):
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x, mask = nn.Embed(20, 16, name="table")(ids), (ids != 0)[:, None, None]
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.RMSNorm()(x))))
            return nn.Dense(3)(x[:, 0])

    ids = np.random.default_rng(0).integers(0, 20, (32, 6), np.int32)
    params = filled(jax.eval_shape(Encoder().init, jax.random.key(0), ids))
    expected = saved(path, Encoder().apply, params, ids, recipe=recipe(rules=[("params/table/*", jaxq.Recipe())]))
    assert (run(loaded(path), ids) == expected).mean() > 0.9 and decibels(expected, run(loaded(path, False), ids)) > 25
    assert not {"CONV_2D", "BATCH_MATMUL", "GELU"} & set(float_operators(path))


@pytest.mark.slow
def test_a_softmax_over_many_nearly_equal_scores(path):
    x = normal(0, 1, 700, 8) / 9 + np.float32(np.arange(700) < 3)[:, None]
    expected = saved(path, lambda w, x: jax.nn.softmax(x @ w, 1), W, x)
    np.testing.assert_array_equal(run(loaded(path), x), expected)
    assert expected.max() > 0


@pytest.mark.slow
def test_a_recurrent_network_is_unrolled(path):
    def model(p, x):
        return lax.scan(lambda h, x: (jnp.tanh(x @ p[0] + h @ p[1]), None), x[0], x[1:])[0] @ p[2]

    x = normal(2, 4, 5, 8)
    np.testing.assert_array_equal(saved(path, model, [W, W.T, W[::-1]], x), run(loaded(path), x))


def test_inputs_that_are_sliced_and_joined_can_be_codes(path):
    expected = saved(path, lambda w, x, y: jnp.concatenate([x[:, :3], y[:, 3:]], 1) @ w, W, X, -X, codes=True)
    ends = (interpreter := loaded(path)).get_input_details()[0], interpreter.get_output_details()[0]
    (scale, zero_point), (out_scale, out_zero_point) = (details["quantization"] for details in ends)
    codes = run(interpreter, *(np.rint(x / scale + zero_point).clip(-128, 127) for x in (X, -X)))
    np.testing.assert_array_equal((np.float32(codes) - out_zero_point) * np.float32(out_scale), expected)
    with pytest.raises(ValueError, match="codes=True needs one grid for 'x'"):
        saved(path, lambda w, x: jnp.concatenate([x[:, :3], jnp.ones((5, 5))], 1) @ w, W, X, codes=True)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 257, 256, 8), (1, 65_537, 1, 8)])
def test_a_mean_that_could_overflow_is_refused(shape):
    def model(w, x):
        return (x @ w).mean((1, 2))

    large, wide = jax.ShapeDtypeStruct(shape, np.float32), recipe(activations=jaxq.qint16)
    with pytest.raises(ValueError, match=r"test_models.py.* could overflow"):
        jaxq.prepare(model, W, large, recipe=wide)
    plan, qstate = calibrated(model, W, X.reshape(1, 5, 1, 8), recipe=wide)
    with pytest.raises(ValueError, match=r"'params/mean'.* could overflow"):
        jax.eval_shape(plan.apply, W, qstate, large)


def test_codes_in_and_out_under_the_names_that_were_asked_for(path):
    names = {"input_names": ["audio"], "output_names": ["scores"]}
    expected = saved(path, lambda w, x: jax.nn.relu(x @ w).T, W, X, codes=True, **names)
    runner = loaded(path).get_signature_runner()
    ends = runner.get_input_details()["audio"], runner.get_output_details()["scores"]
    (scale, zero_point), (out_scale, out_zero_point) = (details["quantization"] for details in ends)
    codes = runner(audio=np.int8(np.rint(X / scale + zero_point).clip(-128, 127)))["scores"]
    np.testing.assert_array_equal((np.float32(codes) - out_zero_point) * np.float32(out_scale), expected)
    assert not float_operators(path)
    with pytest.raises(ValueError, match="codes=True needs one grid for 'x'"):
        saved(path, lambda w, x: jnp.sin(x) @ w, W, X, codes=True)
    with pytest.raises(ValueError, match=r"input_names must be 1 different names, in the place of \['x'\]"):
        saved(path, lambda w, x: x @ w, W, X, input_names=["a", "b"])


@pytest.mark.slow
def test_4_bit_weights_take_half_the_bytes_and_8_bit_ones_leave_out_the_lowest_code(path):
    w, x = normal(0, 255, 255), normal(1, 2, 255)
    for dtype, size in (jaxq.qint4, w.size / 2), (jaxq.qint8, w.size):
        own = jaxq.Recipe(jaxq.Spec(dtype, method="tight"), full_integer=True, target="litert")
        np.testing.assert_array_equal(saved(path, lambda w, x: x @ w, w, x, recipe=own), run(loaded(path), x))
        assert size < path.stat().st_size < size + 10_000 and eval(repr(own)) == own
    interpreter = loaded(path)
    (index,) = (each["index"] for each in interpreter.get_tensor_details() if each["shape"].prod() == w.size)
    assert interpreter.get_tensor(index).min() == -127


@pytest.mark.slow
def test_dead_channels_and_a_relu_that_is_fused(path):
    params = {"w": W * (np.arange(8) > 1), "b": np.float32([0, 0.7, 0, 0, -50, 0, 0, 0])}
    own = jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, symmetric=True), full_integer=True, target="litert")
    expected = saved(path, lambda p, x: jax.nn.relu(x @ p["w"] + p["b"]), params, X, recipe=own)
    np.testing.assert_array_equal(run(loaded(path), X), expected)
    assert decibels(expected, run(loaded(path, False), X)) > 35
    assert {name for name, _ in operators(path)} == {*FLOAT_EDGES, "RESHAPE", "CONV_2D"}


@pytest.mark.slow
def test_batch_norm_and_dropout_train_and_a_mesh_gives_the_same_codes():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.relu(nn.BatchNorm(use_running_average=not training)(nn.Conv(8, 3)(x)))
            return nn.Dense(8, bias_init=nn.initializers.ones)(nn.Dropout(0.5, deterministic=not training)(x))

    def training(variables, x, key):
        return Net().apply(variables, x, True, mutable="batch_stats", rngs=key)

    x, key = normal(0, 8, 6, 4), jax.random.key(0)
    variables = Net().init(key, x, False)
    plan, qstate = calibrated(training, variables, x, key, recipe=recipe())
    found, _ = plan.apply(variables, qstate, x, key)
    assert decibels(training(variables, x, key)[0], found) > 25

    plan, qstate = calibrated(lambda variables, x: Net().apply(variables, x, False), variables, x, recipe=recipe())
    split = jax.device_put(x, jax.NamedSharding(jax.make_mesh((2,), ("batch",)), jax.P("batch")))
    np.testing.assert_array_equal(plan.apply(variables, qstate, split), plan.apply(variables, qstate, x))


@pytest.mark.slow
def test_the_same_codes_come_in_64_bit_mode_and_from_an_export_for_every_platform(path):
    def model(p, x):
        h = jax.nn.hard_swish(lax.conv(x, p["k"], (1,), "SAME"))
        return jax.nn.softmax(jnp.tanh(h + x).mean(2) @ p["w"])

    params, x = {"k": normal(0, 8, 8, 3, scale=0.3), "w": W}, normal(2, 16, 8, 6)
    plan, qstate = calibrated(model, params, x, recipe=recipe(rules=[("w", recipe(jaxq.qint4, jaxq.qint16))]))
    qmodel = plan.convert(plan.gptq(params, qstate, [x], sequential=True), qstate)
    with jax.enable_x64():
        jaxq.litert.save(path, plan, qmodel, x)
        expected = run(loaded(path), x)
        np.testing.assert_array_equal(plan.infer(qmodel, x), expected)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 6"), np.float32)
    exported = jax.export.export(jax.jit(plan.infer), platforms=["cpu", "cuda", "tpu"])(qmodel, any_batch)
    np.testing.assert_array_equal(exported.call(qmodel, x[:5]), expected[:5])
    assert plan.report(params, qstate, x).output_sqnr > 20


@pytest.mark.parametrize(
    "options, message",
    [
        ({"full_integer": False}, "Pass full_integer=True too"),
        ({"target": "tflite"}, "target must be 'litert' or None"),
        ({"activations": jaxq.Spec(jaxq.quint8)}, "activations are qint8 or qint16"),
        ({"weights": jaxq.Spec(jaxq.qint16)}, "at most 8 bits"),
        ({"weights": jaxq.Spec(jaxq.qint4, block_size=4)}, "no blocks"),
        ({"weights": jaxq.Spec(jaxq.qint8, symmetric=False)}, "signed and symmetric"),
        ({"rules": [("*", jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True)))]}, "one calibrated scale"),
        ({"target": None, "rules": [("*", recipe())]}, "only a rule has it"),
    ],
)
def test_a_recipe_that_it_cannot_run_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.Recipe(**{"full_integer": True, "target": "litert"} | options)


@pytest.mark.parametrize(
    "after, message",
    [
        (lambda h: jnp.sort(h), "sort, at .*test_models.py:\\d+.*no translation"),
        (lambda h: lax.while_loop(lambda h: h.sum() < 9, jnp.exp, h), "while, at"),
        (lambda h: jax.image.resize(h, (5, 16), "linear"), r"add the rule \('params/resize', None\)"),
        (lambda h: lax.reduce_window(h, -np.inf, lax.max, (1, 2), (1, 1), "VALID", None, (1, 2)), "no dilation"),
        (lambda h: jnp.pad(h.reshape(5, 1, 1, 2, 2, 2), 1), "up to five axes"),
        (lambda h: h * (h.argmax(1, keepdims=True) & 1), "no bitwise ops"),
        (lambda h: h * lax.div(h.astype(np.uint32), np.uint32(3)), "Cast the operands to int32"),
        (lambda h: lax.conv(h.reshape(5, 1, 2, 2, 2), jnp.ones((1,) * 5), (1, 1, 1), "SAME"), "one or two spatial"),
    ],
)
def test_prepare_refuses_an_op_that_it_cannot_run(after, message):
    with pytest.raises(ValueError, match=f"LiteRT cannot run .*{message}"):
        jaxq.prepare(lambda w, x: after(x @ w), W, X, recipe=recipe())


def test_prepare_knows_the_primitives_that_are_written():
    assert set(litert_limits.PRIMITIVES.split()) == floats.OPS.keys()


def test_what_save_refuses_leaves_an_earlier_file_as_it_was(path):
    path.write_bytes(b"earlier")
    with pytest.raises(NotImplementedError, match=r"Cannot write .*test_models.py:\d+.* in LiteRT: .*dropout"):
        saved(
            path, lambda w, x: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, (5, 8)), x @ w / 0.5, 0) @ w, W, X
        )
    with pytest.raises(ValueError, match="example is empty"):
        plan, qstate = calibrated(lambda w, x: x @ w, W, X, recipe=recipe())
        jaxq.litert.save(path, plan, plan.convert(W, qstate), X[:0])
    with pytest.raises(ValueError, match="does not have LiteRT's arithmetic"):
        saved(path, lambda w, x: x @ w, W, X, recipe=FULL)
    assert path.read_bytes() == b"earlier"

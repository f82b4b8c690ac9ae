"""A plan's values and gradients on plain functions, against fake quantization in NumPy."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxq
from jaxq import Recipe, Spec
from jaxq.runtime.reproducible_exp import exp
from tests.helpers import INT4, calibrated, minmax, normal, rounded, shipped

W, X = normal(0, 12, 6), normal(1, 5, 12)
MLP = {"hidden": W, "bias": normal(2, 6), "out": normal(3, 6, 2)}


def dense(w, x):
    return x @ w


def mlp(params, x):
    return jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["out"]


def in_blocks(x, axis, **options):
    return np.concatenate([minmax(part, axis, **options) for part in np.split(x, [8], axis)], axis)


def affine(x):
    scale = np.ptp(x) / 255
    zero_point = np.rint(-x.min() / scale)
    return rounded(x, scale, -zero_point, 255 - zero_point)


@pytest.mark.parametrize(
    ("recipe", "x", "w"),
    [
        (Recipe(), minmax(X), minmax(W, 0)),
        (Recipe(Spec(jaxq.qint8, granularity="tensor"), Spec(jaxq.quint8)), affine(X), minmax(W)),
        (Recipe(INT4, Spec(jaxq.qint8, granularity="token", dynamic=True)), minmax(X, 1), minmax(W, 0, 7)),
        (Recipe(activations=Spec(jaxq.qint8, granularity="channel")), minmax(X, 0), minmax(W, 0)),
        (Recipe(Spec(jaxq.qint4, block_size=8, method="minmax"), None), X, in_blocks(W, 0, qmax=7)),
        (
            Recipe(activations=Spec(jaxq.qint8, granularity="token", block_size=8, dynamic=True)),
            in_blocks(X, 1),
            minmax(W, 0),
        ),
    ],
    ids=["static", "affine", "per token", "per channel", "weight-only blocks", "token blocks"],
)
def test_recipes(recipe, x, w):
    plan, qstate = calibrated(dense, W, X, recipe=recipe)
    np.testing.assert_allclose(shipped(plan, W, qstate, X), x @ w, atol=2e-5)


@pytest.mark.slow
def test_an_activation_after_relu_gets_all_the_codes_at_any_batch_size():
    plan = jaxq.prepare(mlp, MLP, X[:1])
    qstate = plan.calibrate(MLP, ((part,) for part in (X[:2], X[:0], X[2:])))
    scale = np.maximum(X @ W + MLP["bias"], 0).max() / 255
    expected = rounded(np.maximum(minmax(X) @ minmax(W, 0) + MLP["bias"], 0), scale, 0, 255) @ minmax(MLP["out"], 0)
    for size in 5, 1, 0:
        np.testing.assert_allclose(plan.apply(MLP, qstate, X[:size]), expected[:size], atol=2e-5)


def test_closing_over_the_state_changes_no_bit():
    plan, qstate = calibrated(mlp, MLP, X)
    found = jax.jit(lambda x: plan.apply(MLP, qstate, x))(X)
    np.testing.assert_array_equal(found, jax.jit(jaxq.Plan.infer)(plan, plan.convert(MLP, qstate), X))
    logs = np.linspace(-42, 21, 4001, dtype=np.float32)
    np.testing.assert_allclose(jax.jit(exp)(logs), np.exp(np.float64(logs)), 3e-7)
    np.testing.assert_array_equal(jax.jit(lambda: exp(logs))(), jax.jit(exp)(logs))


def test_a_weight_that_is_handed_on_stays_float():
    plan, qstate = calibrated(lambda w, x: (x @ w, w), W, X, recipe=Recipe(INT4))
    np.testing.assert_array_equal(plan.apply(W, qstate, X)[1], W)


def test_a_weakly_typed_weight_gives_one_result_type():
    w, x = jnp.full((12, 6), 0.3), jnp.asarray(X, jnp.bfloat16)
    plan, qstate = calibrated(dense, w, x)
    assert plan.apply(w, qstate, x).dtype == shipped(plan, w, qstate, x).dtype


@pytest.mark.slow
def test_grouped_strided_convolution_with_channels_first():
    def fn(kernel, x):
        return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", rhs_dilation=(1, 2), feature_group_count=2)

    kernel, x = normal(0, 6, 2, 3, 3), normal(1, 2, 4, 7, 7)
    plan, qstate = calibrated(fn, kernel, x)
    np.testing.assert_allclose(shipped(plan, kernel, qstate, x), fn(minmax(kernel, (1, 2, 3)), minmax(x)), atol=2e-5)


def test_gradients_are_straight_through_with_learned_step_sizes():
    plan, qstate = calibrated(dense, W, X, recipe=Recipe(INT4, INT4))
    qstate = jax.tree.map(lambda leaf: leaf - 0.5, qstate)  # so that some values clip
    qstate["weights"]["params"][str(INT4.dtype)] = None  # and go on clipping, as a range that does not follow
    cotangent = normal(4, 5, 6)
    found = jax.grad(lambda *given: (plan.apply(*given) * cotangent).sum(), (0, 1, 2))(W, qstate, X)
    w_scale, x_scale = (np.exp(qstate[kind]["params"]["log_scale"]) for kind in ("weights", "activations"))
    w, x = rounded(W, w_scale, -8, 7), rounded(X, x_scale, -8, 7)
    for kind, exact, coarse, scale, arriving, grad, shared in (
        ("weights", W, w, w_scale, x.T @ cotangent, found[0], 0),
        ("activations", X, x, x_scale, cotangent @ w.T, found[2], None),
    ):
        inside = abs(np.rint(exact / scale) + 0.5) < 8
        assert 0 < inside.mean() < 1
        np.testing.assert_allclose(grad, arriving * inside, atol=1e-5)
        expected = (arriving * (coarse - exact * inside)).sum(shared)
        np.testing.assert_allclose(found[1][kind]["params"]["log_scale"].squeeze(), expected, atol=1e-4)


@pytest.mark.slow
def test_a_layer_of_zeros_learns_and_so_do_the_scales():
    def fn(params, x):
        return jnp.tanh(x @ params["hidden"]) @ params["out"]

    params, x = {"hidden": 0 * W, "out": MLP["out"] / 2}, normal(5, 64, 12)
    target, optimizer = fn({**params, "hidden": W / 4}, x), optax.adamw(2e-2)
    with pytest.warns(jaxq.QuantizationWarning, match="only zeros"):
        plan, qstate = calibrated(fn, params, x, recipe=Recipe(activations=Spec(jaxq.quint8)))

    def step(carry, _):
        loss, grads = jax.value_and_grad(lambda both: ((plan.apply(*both, x) - target) ** 2).mean())(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss

    ((_, learned), _), losses = lax.scan(step, ((params, qstate), optimizer.init((params, qstate))), length=100)
    assert losses[-1] < losses[0] / 10
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), learned["weights"], qstate["weights"])))


def test_the_converted_model_is_packed_and_has_no_float_copy():
    w, x = normal(0, 256, 256), normal(1, 1, 256)
    plan, qstate = calibrated(dense, w, x, recipe=Recipe(INT4))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(plan.convert(w, qstate))) < w.size / 2 + 1100
    memory = jax.jit(plan.convert).lower(w, qstate).compile().memory_analysis()
    assert memory.temp_size_in_bytes < w.nbytes / 2


@pytest.mark.slow
def test_a_new_process_needs_only_shapes_and_the_file(tmp_path):
    plan, qstate = calibrated(mlp, MLP, X, recipe=Recipe(INT4))
    jaxq.save(tmp_path / "model.safetensors", plan.convert(MLP, qstate))
    script = """if True:
        import sys, jax, jaxq
        from tests.runtime.test_plan import INT4, MLP, X, mlp
        plan = jaxq.prepare(mlp, jax.eval_shape(lambda: MLP), X, recipe=jaxq.Recipe(INT4))
        print(plan.infer(jaxq.load(sys.argv[1]), X).tolist())"""
    root = __file__.rsplit("tests", 1)[0]
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "model.safetensors"], capture_output=True, cwd=root)
    assert done.stdout.decode().strip() == str(plan.apply(MLP, qstate, X).tolist()), done.stderr.decode()


def test_sharded_batches():
    x = normal(6, 2 * jax.device_count(), 12)
    plan, qstate = calibrated(mlp, MLP, x)
    expected = plan.apply(MLP, qstate, x)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))
    np.testing.assert_allclose(plan.apply(MLP, plan.calibrate(MLP, [(sharded,)]), sharded), expected, atol=1e-5)


@pytest.mark.slow
def test_weights_sharded_on_an_explicit_mesh():
    def fn(w, x):
        hidden = x @ jax.sharding.reshard(w, jax.P()) + w.at[jnp.arange(5)].get(out_sharding=jax.P())
        return jnp.dot(jax.sharding.reshard(hidden, jax.P(None, "x")), w.T, out_sharding=jax.P())

    w = normal(0, 12, 2 * jax.device_count())
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",), axis_types=(AxisType.Explicit,))):
        sharded = jax.device_put(w, jax.P(None, "x"))
        plan, qstate = calibrated(fn, sharded, X, recipe=Recipe(INT4, None))
        found = shipped(plan, sharded, qstate, X)
        assert jax.typeof(plan.gptq(sharded, qstate, [(X,)])) == jax.typeof(sharded)
    np.testing.assert_allclose(found, (X @ minmax(w, 0, 7) + minmax(w, 0, 7)[:5]) @ minmax(w, 0, 7).T, atol=1e-4)


def test_rules_and_equal_plans():
    recipe = Recipe(rules=[("out", None), ("*", Recipe(INT4, None))])
    plan, qstate = calibrated(mlp, MLP, X, recipe=recipe)
    assert plan.sites == ("hidden",) and "out: the rule 'out'" in repr(plan)
    np.testing.assert_allclose(plan.apply(MLP, qstate, X), mlp(MLP | {"hidden": minmax(W, 0, 7)}, X), atol=1e-5)
    assert len({plan, jaxq.prepare(mlp, MLP, X, recipe=recipe), jaxq.prepare(mlp, MLP, X)}) == 2
    with pytest.raises(ValueError, match=r"(?s)'head/\*' matches no site.*hidden.*out"):
        jaxq.prepare(mlp, MLP, X, recipe=Recipe(rules=[("head/*", None)]))
    with pytest.raises(ValueError, match="stored once"):
        jaxq.prepare(lambda w, x: x @ w + x @ w, W, X, recipe=Recipe(rules=[("*#2", None)]))


def test_misuse_of_a_plan():
    def fn(params, x, deep=False):
        return mlp(params, x) if deep else x @ params["hidden"]

    plan, qstate = calibrated(fn, MLP, X)
    other, other_state = calibrated(fn, MLP, X, recipe=Recipe(INT4), deep=True)
    for error, message, call in (
        (ValueError, "reaches the site 'out'", lambda: plan.apply(MLP, qstate, X, deep=True)),
        (ValueError, "no finite value.*hidden", lambda: plan.calibrate(MLP, [])),
        (TypeError, "batches must be", lambda: plan.calibrate(MLP, X)),
        (TypeError, "qstate must be", lambda: plan.apply(MLP, X)),
        (ValueError, "qstate does not fit.*qint4", lambda: plan.apply(MLP, other_state, X)),
        (ValueError, "qstate does not fit.*out", lambda: plan.apply(MLP, calibrated(mlp, MLP, X)[1], X)),
        (ValueError, "params/hidden holds NaN", lambda: plan.convert(MLP | {"hidden": W * np.nan}, qstate)),
        (ValueError, "qstate/.* holds NaN", lambda: plan.convert(MLP, jax.tree.map(lambda x: x * np.nan, qstate))),
        (ValueError, "params does not fit.*hidden", lambda: plan.apply(MLP | {"hidden": W.T}, qstate, X)),
        (ValueError, "float type", lambda: plan.convert(jax.tree.map(np.float16, MLP), qstate)),
        (TypeError, "qmodel must be", lambda: plan.infer(MLP, X)),
        (ValueError, "qmodel does not fit.*qint4", lambda: plan.infer(other.convert(MLP, other_state), X)),
        (ValueError, "nothing to quantize", lambda: jaxq.prepare(lambda _, x: x @ W, MLP, X)),
        (TypeError, "recipe=recipe", lambda: jaxq.prepare(fn, MLP, X, Recipe())),
        (TypeError, "holds a set", lambda: jaxq.prepare(fn, MLP, X, {1})),
        (ValueError, "dynamic=True", lambda: Spec(jaxq.qint8, granularity="token")),
        (ValueError, "16 bits", lambda: Spec(jaxq.qint32)),
        (TypeError, "must be a Spec", lambda: Recipe(jaxq.qint4)),
        (TypeError, "pairs of a glob", lambda: Recipe(rules=("out", None))),
    ):
        with pytest.raises(error, match=message):
            call()


def test_an_activations_method_sets_its_range():
    x = normal(5, 400, 12)
    spec = Spec(jaxq.qint8, method="percentile", percentile=90)
    _, qstate = calibrated(dense, W, x, recipe=Recipe(activations=spec))
    assert np.exp(qstate["activations"]["params"]["log_scale"]) * 127 == pytest.approx(np.percentile(abs(x), 90), 0.02)


def test_a_transposed_convolution():
    def fn(kernel, x):
        return lax.conv_transpose(x, kernel, (2,), "SAME")

    kernel, x = normal(0, 3, 4, 5), normal(1, 2, 6, 4)
    plan, qstate = calibrated(fn, kernel, x)
    np.testing.assert_allclose(shipped(plan, kernel, qstate, x), fn(minmax(kernel, (0, 1)), minmax(x)), atol=2e-5)


@pytest.mark.parametrize("kind", ["dot", "blocks", "convolution"])
@pytest.mark.one_quick_case
def test_with_dynamic_activations_no_example_affects_another(kind):
    def conv(w, x):
        return lax.conv_general_dilated(x, w[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))

    spec, x = Spec(jaxq.qint8, dynamic=True, block_size=4 if kind == "blocks" else None), normal(7, 2, 3, 12)
    x[1, 0, 0] = 1000
    plan, qstate = calibrated(conv if kind == "convolution" else dense, W, x, recipe=Recipe(activations=spec))
    groups = x[0].reshape({"dot": (3, 12), "blocks": (9, 4), "convolution": (1, 36)}[kind])
    np.testing.assert_allclose(plan.apply(W, qstate, x)[0], minmax(groups, 1).reshape(3, 12) @ minmax(W, 0), atol=1e-4)
    for each in spec, Spec(jaxq.qint8, dynamic=True, granularity="tensor"):
        assert eval(repr(each)) == each


@pytest.mark.parametrize("subscripts", ["BTNH,NHD->BTD", "BTHK,HKD->BTD"])
def test_blocks_lie_along_the_weights_last_contracted_axis_whatever_the_letters(subscripts):
    w, x = normal(0, 2, 8, 3), normal(1, 1, 5, 2, 8)
    recipe = Recipe(Spec(jaxq.qint4, block_size=4, method="minmax"), Spec(jaxq.qint8, block_size=4, dynamic=True))
    plan, qstate = calibrated(lambda w, x: jnp.einsum(subscripts, x, w), w, x, recipe=recipe)
    assert qstate["weights"]["params"]["log_scale"].shape == (2, 2, 3)
    wanted = minmax(x.reshape(-1, 4), 1).reshape(5, 16) @ minmax(w.reshape(4, 4, 3), 1, 7).reshape(16, 3)
    np.testing.assert_allclose(plan.apply(w, qstate, x)[0], wanted, atol=1e-5)


@pytest.mark.parametrize("where", ["join", "product", "scan"])
@pytest.mark.one_quick_case
def test_concatenated_weights_are_sites_across_an_inner_call(where):
    def fn(parts, x):
        joined = (jax.jit(jnp.hstack) if where == "join" else jnp.hstack)(parts)
        if where == "scan":
            return lax.map(lambda row: row @ joined, x)
        return (jax.jit(dense) if where == "product" else dense)(joined, x)

    plan, qstate = calibrated(fn, parts := [W[:, :2], W[:, 2:]], X)
    assert plan.sites == ("0", "1")
    np.testing.assert_allclose(plan.apply(parts, qstate, X), minmax(X) @ minmax(W, 0), atol=1e-5)

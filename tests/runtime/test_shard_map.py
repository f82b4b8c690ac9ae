"""Products inside `shard_map` are sites, and sharded weights cross the devices as codes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxq
from tests.helpers import calibrated, decibels, normal, shipped

PARAMS = {"up": normal(0, 32, 64) / 4, "down": normal(1, 64, 32) / 4}
# Each device's rows have another range, so a range from one device alone would be wrong.
X = normal(2, 8, 32) * np.float32([1, 1, 3, 3, 0.5, 0.5, 2, 2])[:, None]
INT8 = jaxq.Spec(jaxq.qint8)


def mesh_of(kind):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def plain(params, x):
    return jax.nn.relu(x @ params["up"]) @ params["down"]


def gathered(params, x):
    return plain({name: lax.all_gather(w, "d", tiled=True) for name, w in params.items()}, x)


LAYOUTS = {
    "gathered weights": (gathered, {"up": P("d"), "down": P("d")}, P("d")),
    "split batch": (plain, {"up": P(), "down": P()}, P("d")),
    "split layers": (lambda *args: lax.psum(plain(*args), "d"), {"up": P(None, "d"), "down": P("d")}, P()),
}


def sharded(layout, mesh, check_vma=True):
    """Returns the model, and its parameters and input on the mesh."""
    body, specs, rows = LAYOUTS[layout]
    placed = jax.tree.map(lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec)), (PARAMS, X), (specs, rows))
    return jax.shard_map(body, mesh=mesh, in_specs=(specs, rows), out_specs=rows, check_vma=check_vma), *placed


def gradients(plan, params, qstate, x):
    return jax.jit(jax.grad(lambda *trained: (plan.apply(*trained, x) * normal(3, 8, 32)).sum(), (0, 1)))(
        params, qstate
    )


@pytest.mark.one_quick_case
@pytest.mark.parametrize("kind, check_vma", [(AxisType.Auto, True), (AxisType.Auto, False), (AxisType.Explicit, True)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_quantized_as_the_model_on_one_device_is(layout, kind, check_vma):
    alone, expected = calibrated(plain, PARAMS, X)
    exact, exact_gradients = alone.apply(PARAMS, expected, X), gradients(alone, PARAMS, expected, X)
    with jax.set_mesh(mesh := mesh_of(kind)):
        fn, params, x = sharded(layout, mesh, check_vma)
        plan, qstate = calibrated(fn, params, x)
        assert plan.sites == ("up", "down")
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), qstate, expected)
        assert decibels(exact, shipped(plan, params, qstate, x)) > 60
        for ours, theirs in zip(*map(jax.tree.leaves, (gradients(plan, params, qstate, x), exact_gradients))):
            np.testing.assert_allclose(ours, theirs, rtol=1e-2, atol=1e-2 * abs(np.asarray(theirs)).max())


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "recipe",
    [
        jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=8), None),
        jaxq.Recipe(jaxq.Spec(jaxq.quint4, block_size=4, scale_dtype=jnp.float16), jaxq.Spec(jaxq.qint8, dynamic=True)),
        jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, method="percentile")),
        jaxq.Recipe(full_integer=True),
    ],
    ids=["a block on each device", "affine blocks", "percentile", "full integer"],
)
def test_recipes_with_gathered_weights(recipe):
    alone, expected = calibrated(plain, PARAMS, X, recipe=recipe)
    fn, params, x = sharded("gathered weights", mesh_of(AxisType.Auto))
    plan, qstate = calibrated(fn, params, x, recipe=recipe)
    assert plan.sites == ("up", "down")
    assert decibels(alone.apply(PARAMS, expected, X), shipped(plan, params, qstate, x)) > 35


@pytest.mark.one_quick_case
@pytest.mark.parametrize("gradient_type", [INT8, None])
@pytest.mark.parametrize("by_hand", [True, False], ids=["shard_map", "left to XLA"])
def test_only_codes_are_gathered_in_training(by_hand, gradient_type):
    fn, params, _ = sharded("gathered weights", mesh := mesh_of(AxisType.Auto))
    x = jax.device_put(normal(2, 1024, 32), jax.NamedSharding(mesh, P("d")))
    plan, qstate = calibrated(fn if by_hand else plain, params, x, recipe=jaxq.Recipe(gradients=gradient_type))
    step = jax.jit(jax.grad(lambda params, qstate, x: jnp.square(plan.apply(params, qstate, x)).sum()))
    text = step.lower(params, qstate, x).compile().as_text()
    # The float model is compiled too, in a branch that runs only if an input holds NaN. Branches precede the entry.
    gathers = [line for line in text[text.index("\nENTRY") :].splitlines() if " all-gather(" in line]
    weights = {found for line in gathers for found in re.findall(r"= (\w+)\[(?:1,)?(?:32,64|64,32)\]", line)}
    # Left to itself, XLA gathers the operand of each product, which in a float backward pass is a float.
    assert weights == ({"s8"} if by_hand or gradient_type else {"s8", "f32"})


@pytest.mark.slow
def test_a_scanned_stack_is_gathered_a_layer_at_a_time():
    def layers(gather, stack, x):
        return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ gather(w)), None)), x, stack)[0]

    stack, mesh = normal(0, 3, 32, 32) / 6, mesh_of(AxisType.Auto)
    fn = jax.shard_map(
        lambda *args: layers(lambda w: lax.all_gather(w, "d", tiled=True), *args),
        mesh=mesh,
        in_specs=(P(None, "d"), P("d")),
        out_specs=P("d"),
    )
    (plan, qstate), (alone, expected) = (
        calibrated(fn, stack, X),
        calibrated(lambda *a: layers(lambda w: w, *a), stack, X),
    )
    assert re.search(r"qint8\[32, 32\].* = all_gather", plan.graph())
    assert decibels(alone.apply(stack, expected, X), shipped(plan, stack, qstate, X)) > 45
    assert decibels(gradients(alone, stack, expected, X)[0], gradients(plan, stack, qstate, X)[0]) > 35


@pytest.mark.slow
def test_experts_that_are_split_over_the_devices():
    def routed(experts, x):
        return jnp.einsum("td,tdn->tn", x, experts[jnp.arange(len(x)) % 2])

    experts = normal(0, 8, 32, 16)
    fn = jax.shard_map(routed, mesh=mesh_of(AxisType.Auto), in_specs=P("d"), out_specs=P("d"))
    plan, qstate = calibrated(fn, experts, X)
    assert plan.sites == ("params",) and 25 < decibels(fn(experts, X), shipped(plan, experts, qstate, X)) < 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, use, block_size",
    [(P("d"), lambda w: w, 16), (P(None, "d"), lambda w: lax.all_gather(w, "d", tiled=True), None)],
    ids=["a cut block", "gathered along another axis"],
)
def test_codes_that_cannot_be_split_or_joined_are_dequantized_first(spec, use, block_size):
    def body(w):
        return jnp.ones((2, len(use(w)))) @ use(w)

    def fn(params, x):
        return jax.shard_map(body, mesh=mesh_of(AxisType.Auto), in_specs=spec, out_specs=P("d"))(params["up"]), plain(
            params, x
        )

    plan, qstate = calibrated(fn, PARAMS, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint8, block_size=block_size), None))
    rounded = {name: jaxq.dequantize(q) for name, q in plan.convert(PARAMS, qstate)["params"].items()}
    assert "In float" in repr(plan)
    np.testing.assert_allclose(shipped(plan, PARAMS, qstate, X)[0], fn(rounded, X)[0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_methods_see_every_device(kind):
    def measured(fn, params, x):
        plan, qstate = calibrated(fn, params, x, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint4), None, smooth=0.5))
        sqnrs = [row.sqnr for row in plan.report(params, qstate, x).rows]
        return sqnrs, jax.device_get(plan.gptq(params, qstate, [(x,)])), jax.device_get(qstate["smoothing"])

    expected = measured(plain, PARAMS, X)
    with jax.set_mesh(mesh := mesh_of(kind)):
        sqnrs, rounded, smoothing = measured(*sharded("split batch", mesh))
    assert sqnrs == pytest.approx(expected[0], abs=0.1)
    assert all(np.isclose(rounded[name], expected[1][name], rtol=1e-4).mean() > 0.98 for name in PARAMS)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), smoothing, expected[2])


@pytest.mark.slow
def test_what_cannot_follow_a_shard_map_says_so(tmp_path):
    fn, params, x = sharded("split layers", mesh_of(AxisType.Auto))
    plan, qstate = calibrated(fn, params, x)
    with pytest.warns(jaxq.QuantizationWarning, match="cannot be followed through shard_map"):
        plan.calibrate(params, [jaxq.Batch(x, padding=np.arange(8) > 5)])
    with pytest.warns(jaxq.QuantizationWarning, match="split by shard_map, so GPTQ rounds it to nearest"):
        plan.gptq(params, qstate, [(x,)])
    with pytest.raises(NotImplementedError, match="without its shard_map"):
        jaxq.onnx.save(tmp_path / "model.onnx", plan, plan.convert(params, qstate), x)


def test_apply_runs_inside_a_shard_map_that_splits_the_batch_over_one_of_two_axes():
    w, x = normal(0, 8, 4), normal(1, 8, 8)
    plan, qstate = calibrated(lambda w, x: x @ w, w, x)
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    found = jax.jit(jax.shard_map(plan.apply, mesh=mesh, **specs))(w, qstate, x)
    np.testing.assert_array_equal(found, plan.apply(w, qstate, x))

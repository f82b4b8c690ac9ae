"""Training a plan: the quantized backward pass, and ranges that follow the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxq
from tests.float_types.helpers import E2M1, E4M3, E8M0
from tests.helpers import calibrated, decibels, minmax, normal, shipped

INT8 = jaxq.Spec(jaxq.qint8)
DYNAMIC = jaxq.Spec(jaxq.qint8, dynamic=True)


def two_layers(params, x):
    return jnp.tanh(x @ params["first"]) @ params["second"]


def scanned(params, x):
    return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, params["stack"])[0]


def convolved(params, x):
    y = lax.conv_general_dilated(x.reshape(4, 8, 16), params["kernel"], (1,), "SAME", None, None, ("NHC", "HIO", "NHC"))
    return jax.nn.relu(y) @ params["head"]


def routed(params, x):
    return jnp.einsum("td,tdn->tn", x, params["experts"][jnp.arange(len(x)) % 3])


def attended(params, x):
    return (x @ params["query"]) @ x.T


def gradients(fn, params, x, recipe):
    plan, qstate = calibrated(fn, params, x, recipe=recipe)
    value, pull = jax.vjp(lambda *trained: plan.apply(*trained, x), params, qstate)
    return value, pull(normal(9, *value.shape)), plan.infer(plan.convert(params, qstate), x)


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "fn, shapes, options",
    [
        (two_layers, {"first": (16, 24), "second": (24, 8)}, {"activations": DYNAMIC}),
        (scanned, {"stack": (2, 16, 16)}, {"weights": jaxq.Spec(jaxq.qint4)}),
        (convolved, {"kernel": (3, 16, 8), "head": (8, 12)}, {"full_integer": True}),
        (routed, {"experts": (3, 16, 8)}, {"activations": None}),
    ],
    ids=["dynamic", "scanned", "full integer", "experts"],
)
def test_only_the_gradients_change_and_scales_still_learn(fn, shapes, options):
    params, x = {name: normal(i, *shape) / 4 for i, (name, shape) in enumerate(shapes.items())}, normal(5, 32, 16)
    value, exact, _ = gradients(fn, params, x, jaxq.Recipe(**options))
    ours, found, inferred = gradients(fn, params, x, jaxq.Recipe(**options, gradients=INT8))
    assert (ours == value).all() and (ours == inferred).all()
    for name in params:
        assert 30 < decibels(exact[0][name], found[0][name]) < 60
        assert 25 < decibels(*(each[1]["weights"][name]["log_scale"] for each in (exact, found))) < 60


@pytest.mark.slow
def test_rules_choose_by_site():
    params, x = {"first": normal(0, 16, 24) / 4, "second": normal(1, 24, 8) / 4}, normal(5, 32, 16)
    recipe = jaxq.Recipe(gradients=INT8, rules=[("second", jaxq.Recipe())])
    assert eval(repr(recipe)) == recipe
    exact, found = (gradients(two_layers, params, x, each)[1][0] for each in (jaxq.Recipe(), recipe))
    assert decibels(exact["second"], found["second"]) > 100 and 30 < decibels(exact["first"], found["first"]) < 60


@pytest.mark.slow
def test_a_full_integer_product_of_two_activations_follows_the_rules_too():
    params, x = {"query": normal(0, 16, 16) / 4}, normal(5, 32, 16)
    recipe = jaxq.Recipe(full_integer=True, rules=[("query/dot_general", jaxq.Recipe(gradients=INT8))])
    exact, found = (gradients(attended, params, x, each)[1][0] for each in (jaxq.Recipe(full_integer=True), recipe))
    assert 30 < decibels(exact["query"], found["query"]) < 60


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "spec, start, size",
    [
        (INT8, 0.02, 0.3),
        (jaxq.Spec(jaxq.qint4), 0.02, 0.3),
        (jaxq.Spec(jaxq.qint4), 0.3, 0.3),
        (jaxq.Spec(jaxq.QType(3)), 0.02, 0.3),
        (jaxq.Spec(jaxq.qint4, block_size=8), 0.02, 0.3),
        (jaxq.Spec(E2M1), 0.02, 0.3),
        (INT8, 0, 0.003),
        (jaxq.Spec(jaxq.qint4), 0, 0.003),
    ],
    ids=["int8", "int4", "int4 of the right size", "int3", "int4 in blocks", "fp4", "int8 from zero", "int4 from zero"],
)
def test_weights_that_must_grow_many_times_over_reach_the_limit_of_their_type(spec, start, size):
    x, wanted = normal(0, 256, 64), normal(1, 64, 16) * size
    target, optimizer = x @ wanted, optax.adam(optax.cosine_decay_schedule(size / 30, 500))
    plan, qstate = calibrated(lambda w, x: x @ w, w := normal(2, 64, 16) * start, x, recipe=jaxq.Recipe(spec))

    def step(carry, _):
        gradient = jax.grad(lambda trained: ((plan.apply(*trained, x) - target) ** 2).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    train = jax.jit(lambda *start: lax.scan(step, (start, optimizer.init(start)), length=500)[0][0])
    # With few bits, weights flip between codes, so even a run that starts at the answer ends below calibration.
    limit = (
        minmax(x) @ minmax(wanted, 0) if spec == INT8 else plan.apply(*train(wanted, plan.calibrate(wanted, [x])), x)
    )
    assert decibels(target, shipped(plan, *train(w, qstate), x)) > decibels(target, limit) - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, least",
    [
        (jaxq.Spec(jaxq.quint8, symmetric=False), 40),
        (jaxq.Spec(jaxq.qint4, method="minmax", block_size=16, scale_dtype=jnp.float16), 18),
        (jaxq.Spec(E4M3), 29),
        (jaxq.Spec(jaxq.nf4, block_size=16), 18),
        (jaxq.Spec(E4M3, block_size=32, scale_dtype=E8M0), 27),
        (jaxq.Spec(E2M1, block_size=16, scale_dtype=E4M3), 17),
    ],
    ids=["affine", "half-precision blocks", "fp8", "nf4", "mxfp8", "nvfp4"],
)
def test_every_min_max_range_follows(spec, least):
    w, x = normal(0, 64, 32), np.eye(64, dtype=np.float32)
    plan, qstate = calibrated(lambda w, x: x @ w, w, x, recipe=jaxq.Recipe(spec, None))
    assert decibels(15 * w, shipped(plan, 15 * w, qstate, x)) > least
    assert (jax.grad(lambda w: plan.apply(w, qstate, x).sum())(15 * w) == 1).all()
    # GPTQ's result lies on the calibrated grid, and must not move it.
    rounded = plan.gptq(w, qstate, [(normal(1, 128, 64),)])
    np.testing.assert_allclose(shipped(plan, rounded, qstate, x), rounded, rtol=1e-5, atol=1e-6)
    with pytest.raises(ValueError, match=r"grown past its range.*Calibrate these params"):
        plan.gptq(15 * w, qstate, [(x,)])


def test_an_entry_that_does_not_follow_clips_as_when_it_was_stored():
    w, x = normal(0, 8, 4), np.eye(8, dtype=np.float32)
    plan, qstate = calibrated(lambda w, x: x @ w, w, x, recipe=jaxq.Recipe(activations=None))
    qstate["weights"]["params"]["qint8"] = None
    scale = abs(w).max(0) / 127
    np.testing.assert_allclose(shipped(plan, 2 * w, qstate, x), np.clip(2 * w, -128 * scale, 127 * scale), atol=0.02)


def blocks(params, x):
    return lax.scan(jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w["up"]) @ w["down"].T, None)), x, params)[0]


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "recipe",
    [
        jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=8), None),
        jaxq.Recipe(jaxq.Spec(jaxq.quint8, granularity="tensor"), DYNAMIC, smooth=True),
        jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=8, multiplier_bits=4), full_integer=True),
        jaxq.Recipe(jaxq.Spec(E2M1, block_size=16, scale_dtype=E8M0), None),
        jaxq.Recipe(jaxq.Spec(E2M1, block_size=16, scale_dtype=E4M3), None),
    ],
    ids=["int4", "smoothed", "expansion", "mxfp4", "nvfp4"],
)
def test_a_checkpoint_in_a_scan_changes_no_gradient(recipe):
    params, x = {"up": normal(0, 3, 16, 32) / 4, "down": normal(1, 3, 16, 32) / 4}, normal(2, 5, 16)
    plan, qstate = calibrated(blocks, params, x, recipe=recipe)
    shipped(plan, params, qstate, x)

    def gradient(plan):
        return jax.grad(lambda *trained: (plan.apply(*trained, x) * x).sum(), (0, 1))(params, qstate)

    # The reference rounds the whole stack before the scan, as for a model without a checkpoint.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxq.runtime.inference.read_under_checkpoints", lambda graph: set())
        early = gradient(jaxq.prepare(blocks, params, x, recipe=recipe))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), gradient(plan), early)


@pytest.mark.slow
def test_scratch_memory_does_not_grow_with_the_weights_of_a_checkpointed_scan():
    def scratch(layers):
        params = dict.fromkeys(("up", "down"), jax.ShapeDtypeStruct((layers, 128, 256), jnp.float32))
        plan = jaxq.prepare(blocks, params, x := normal(0, 8, 128), recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint4), None))
        gradient = jax.jit(jax.grad(lambda trained: plan.apply(*trained, x).sum()))
        compiled = gradient.lower((params, jax.eval_shape(plan.calibrate, params))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(36) - scratch(4) < 32 * 128 * 256  # That is half a byte for each added weight.


def recurrent(w, xs, watch=lambda h: None):
    def step(h, x):
        watch(h)
        return jnp.tanh(h @ w + x), None

    return lax.scan(step, xs[0], xs)[0]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [jaxq.Recipe(activations=None), jaxq.Recipe(full_integer=True)], ids=str)
def test_a_recurrent_cell_saves_only_its_state_for_each_step(recipe):
    w, xs = normal(0, 128, 128) / 12, normal(1, 36, 4, 128)
    plan, qstate = calibrated(recurrent, w, xs, recipe=recipe)
    gradient = jax.jit(jax.grad(lambda w, qstate, xs: plan.apply(w, qstate, xs).sum(), (0, 1)))
    short, long = (gradient.lower(w, qstate, xs[:steps]).compile() for steps in (4, 36))
    assert long.memory_analysis().temp_size_in_bytes - short.memory_analysis().temp_size_in_bytes < 2 * xs[4:].nbytes
    assert decibels(jax.grad(lambda w: recurrent(w, xs).sum())(w), long(w, qstate, xs)[0]) > 25


@pytest.mark.slow
def test_a_step_with_an_effect_is_not_run_again():
    w, xs, seen = normal(0, 8, 8), normal(1, 3, 4, 8), []
    plan, qstate = calibrated(lambda w, xs: recurrent(w, xs, lambda h: jax.debug.callback(seen.append, h)), w, xs)
    jax.effects_barrier()
    seen.clear()
    jax.block_until_ready(jax.grad(lambda w: plan.apply(w, qstate, xs).sum())(w))
    jax.effects_barrier()
    assert len(seen) == 3

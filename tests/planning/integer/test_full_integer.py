"""Ops that pass codes to each other. The oracle is the float op on the dequantized codes, rounded in NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxq
from tests.helpers import FULL, calibrated, decibels, filled, graph_ops, normal, shipped

W, X = normal(0, 4, 4), normal(1, 3, 6, 6, 4)
MASK = np.tril(np.ones((6, 4), bool), -1)  # its first row hides everything


def window(x, start, op, padding="VALID"):
    return lax.reduce_window(x, start, op, (1, 3, 2, 1), (1, 2, 2, 1), padding)


def resized(method, side, **options):
    return lambda y: jax.image.resize(y, (y.shape[0], side, 4, 4), method, **options)


LAYERS = {
    "add": lambda y: y + y[:, ::-1],
    "add, clamped": lambda y: jnp.clip(y + y[::-1], -1.5, 2),
    "sub": lambda y: jax.nn.relu(y - y[:, :1]),
    "mul": lambda y: y * y[..., :1],
    "affine": lambda y: 3 - y,
    "affine, divided": lambda y: y / -3,
    "clamp": jax.nn.relu,
    "clamp, six": jax.nn.relu6,
    "leaky_relu": lambda y: jax.nn.leaky_relu(y, 0.2),
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "tanh", "silu", "elu", "selu", "softplus", "mish")},
    "hardswish": jax.nn.hard_swish,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "gelu_tanh": jax.nn.gelu,
    "gelu": lambda y: jax.nn.gelu(y, approximate=False),
    "softmax": lambda y: jax.nn.softmax(y, 1),
    "softmax, masked": lambda y: jax.nn.softmax(jnp.where(MASK, y, -1e9)),
    "softmax, hidden": lambda y: jax.nn.softmax(jnp.where(~MASK, jnp.finfo(y.dtype).min, y)),
    "max_pool": lambda y: window(y, -jnp.inf, lax.max, "SAME"),
    "avg_pool": lambda y: window(y, 0.0, lax.add, "SAME") / 6,
    "avg_pool, of the pixels alone": lambda y: nn.avg_pool(y, (3, 3), padding="SAME", count_include_pad=False),
    "mean": lambda y: y.mean((1, 2), keepdims=True),
    "concatenate": lambda y: jnp.concatenate([y, y + y], 2)[:, :, :6],
    "join": lambda y: jnp.stack([y, y[::-1]], 1),
    "pad": lambda y: jnp.pad(y, ((0, 0), (1, 2), (0, 1), (0, 0))),
    "join, reflected": lambda y: jnp.pad(y, ((0, 0), (1, 2), (0, 1), (0, 0)), "reflect"),
    "resize": resized("linear", 15),
    "resize, smaller": resized("linear", 2),
    "resize, aliased": resized("linear", 2, antialias=False),
    "dot_general": lambda y: jnp.einsum("bhwc,bhvc->bhwv", y, y[::-1]),
    "": resized("nearest", 9),
    ", global max": lambda y: y.max((1, 2)),
}


def after_a_product(layer):
    return lambda w, x: (y := x @ w, layer(y))  # returned too, so that nothing is folded into the product


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_runs_on_codes(name):
    plan = jaxq.prepare(after_a_product(LAYERS[name]), W, X, recipe=FULL)
    ops = graph_ops(plan)
    assert "In float" not in repr(plan) and ops.count("quantize") == 1 and ops.count("dequantize") == 2
    assert not (kind := name.partition(",")[0]) or f"quantized_{kind}" in ops


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_each_layer_rounds_its_float_form_once(name):
    plan, qstate = calibrated(after_a_product(LAYERS[name]), W, X, recipe=FULL)
    qmodel = plan.convert(W, qstate)
    y, found = plan.infer(qmodel, X)
    grids = qmodel["activations"]
    grid = grids.get(f"{plan.sites[-1]}/output", grids["params/output"])
    scaled = np.float64(LAYERS[name](y)) / float(grid.scale)
    wanted = np.clip(scaled, -128 - int(grid.zero_point), 127 - int(grid.zero_point))
    assert abs(found / grid.scale - wanted).max() < 0.505
    np.testing.assert_allclose(found / grid.scale, np.rint(found / grid.scale), atol=1e-4)


def test_a_value_has_one_grid_whoever_reads_it():
    def fn(p, x):
        return x @ p["a"] + x.swapaxes(1, 2) @ p["b"] + x

    plan = jaxq.prepare(fn, {"a": W, "b": W}, X, recipe=FULL)
    assert graph_ops(plan).count("quantize") == 1 and plan.sites == ("a", "b", "b/add", "b/add#2")


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        (lambda y: jnp.sort(jnp.cumsum(y, 1)), "params/float: cumsum, sort: there is no integer form of this cumsum"),
        (jax.nn.standardize, "normalizes"),
        (jax.nn.log_softmax, "normalizes"),
        (lambda y: y * lax.rsqrt((y * y).mean(-1, keepdims=True)), "normalizes"),
        (lambda y: jax.nn.softmax(y + jnp.where(MASK | ~MASK[-1], 0, -1e9)), "add, softmax: add takes a mask"),
        (lambda y: jax.nn.softmax(y, where=MASK), "params/float"),
    ],
)
@pytest.mark.slow
def test_what_has_no_integer_form_runs_in_float_and_is_reported(layer, said):
    fn = after_a_product(layer)
    plan, qstate = calibrated(fn, W, X, recipe=FULL)
    y, found = shipped(plan, W, qstate, X)
    np.testing.assert_allclose(found, layer(y), atol=1e-5)
    ((site, reason),) = plan.report(W, qstate, X).skipped
    assert plan.sites == ("params",) and said in f"{site}: {reason}"


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: jnp.log(jax.nn.softmax(9 * (x @ w))),
        lambda w, x: jnp.log(jax.nn.relu(x @ w) + 1e-6),
        lambda w, x: 1 / jnp.maximum((x @ w)[:2], 1e-6),
        lambda w, x: jnp.log(jax.nn.softmax(3 * (x @ w))[..., 0]),
        lambda w, x: jnp.log(jnp.take_along_axis(jax.nn.softmax(3 * (x @ w)), x.argmax(-1, keepdims=True), -1)),
        lambda w, x: jnp.log(0.3 * jax.nn.sigmoid(2 * (x @ w)) + 0.7 * jax.nn.sigmoid(3 * (x @ w))),
        lambda w, x: jnp.log1p(-jax.nn.sigmoid(x @ w)),
        lambda w, x: jnp.log(1 - jax.nn.sigmoid(x @ w)),
    ],
)
@pytest.mark.slow
def test_what_guards_a_logarithm_or_a_division_is_not_rounded_away(fn):
    plan, qstate = calibrated(fn, W, X, recipe=FULL)
    assert np.isfinite(shipped(plan, W, qstate, X)).all()


def attend(w, x, bias):
    return x + jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", x @ w, x) / 9 + bias) @ x


def scanned(p, x, bias):
    return lax.scan(lambda x, _: (attend(p["b"], x, bias), None), x @ p["a"], length=2)[0]


MASKED_MODELS = {
    "two layers": lambda p, x, mask: attend(p["c"], attend(p["b"], x @ p["a"], mask), mask),
    "scanned": scanned,
    "beside a learned bias": lambda p, x, mask: attend(p["b"], x, (x @ p["a"])[..., :1] + mask),
    "from a layer": lambda p, x, _: attend(p["b"], x, jnp.where((x @ p["a"])[..., None, :, 0] > -3, 0, -1e9)),
    "on the classes": lambda p, x, _: jax.nn.softmax(x @ p["a"] + np.float32([0, 0, 0, -1e9])),
    "infinite": lambda p, x, _: jax.nn.softmax(x @ p["a"] + jnp.where(jnp.arange(4) < 3, 0, -jnp.inf)),
}


@pytest.mark.parametrize("name", MASKED_MODELS)
@pytest.mark.slow
def test_an_additive_mask_gets_no_grid(name):
    fn, mask = MASKED_MODELS[name], np.float32([[[[0, 0, 0, 0, -1e9, -1e9]]]])
    plan, qstate = calibrated(fn, THREE, X, mask, recipe=FULL)
    assert all(np.exp(entry["log_scale"]) < 10 for entry in qstate["activations"].values())
    assert decibels(fn(THREE, X, mask), plan.apply(THREE, qstate, X, mask)) > 20


def test_a_loops_state_is_no_mask():
    def step(w, state, x):
        cell = state[1] * jax.nn.sigmoid((x + state[0]) @ w)
        return (jnp.tanh(cell), cell), None

    plan = jaxq.prepare(lambda w, x: lax.scan(lambda *a: step(w, *a), (x[0], x[1]), x)[0], W, X, recipe=FULL)
    assert "params/mul" in plan.sites


def test_the_parts_of_a_concatenation_are_made_on_its_grid():
    def fn(p, x):
        return jnp.concatenate([jnp.tanh(x @ p["a"]), (x @ p["b"])[:, :1]], 1)

    _, qstate = calibrated(fn, THREE, X, recipe=FULL)
    assert qstate["activations"].keys() == {"a/input", "a/output", "b/concatenate/output"}
    scale = np.exp(qstate["activations"]["b/concatenate/output"]["log_scale"])
    np.testing.assert_allclose(scale, np.ptp(X @ THREE["b"]) / 255, 1e-5)


def residual(p, x):
    x = jax.nn.relu(x @ p["a"])
    return jax.nn.sigmoid(x + x @ p["b"]) @ p["c"]


THREE = {"a": W, "b": W.T, "c": -W}


def with_rules(*rules):
    return jaxq.prepare(residual, THREE, X, recipe=jaxq.Recipe(rules=rules, full_integer=True))


def test_rules_name_any_site():
    assert with_rules().sites == ("a", "b", "b/add", "b/sigmoid", "c")
    plan = with_rules(("*/sigmoid", None))
    assert "b/sigmoid: the rule '*/sigmoid'" in repr(plan)
    assert graph_ops(plan)[3:7] == ["quantized_add", "dequantize", "sigmoid", "quantize"]
    lines = with_rules(("b/add", jaxq.Recipe(activations=jaxq.Spec(jaxq.qint16)))).graph().splitlines()
    assert [line.split()[1].partition("[")[0] for line in lines if "# site" in line] == ["qint16"] * 3 + ["qint8"] * 2
    with pytest.raises(ValueError, match=r"(?s)matches no site.*b/sigmoid"):
        with_rules(("b/tanh", None))


@pytest.mark.parametrize(
    "rule",
    [
        None,
        jaxq.Recipe(activations=None),
        jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, granularity="token", dynamic=True)),
        jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, granularity="channel")),
        jaxq.Recipe(jaxq.Spec(jaxq.qint8, block_size=2), jaxq.Spec(jaxq.quint16)),
    ],
)
@pytest.mark.slow
def test_a_rule_may_take_a_product_out_of_the_dataflow(rule):
    def fn(p, x):
        return jax.nn.relu((jnp.tanh(x @ p["a"]) @ p["b"] + p["c"][0]) * p["c"][1]) @ p["a"].T

    plan, qstate = calibrated(fn, THREE, X, recipe=jaxq.Recipe(rules=[("b", rule)], full_integer=True))
    assert decibels(fn(THREE, X), shipped(plan, THREE, qstate, X)) > 24
    assert all(row.sqnr > 28 for row in plan.report(THREE, qstate, X).rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": None, "full_integer": True}, "one calibrated scale per tensor"),
        ({"activations": jaxq.Spec(jaxq.qint8, dynamic=True), "full_integer": True}, "one calibrated scale"),
        ({"rules": [("a", FULL)]}, "outer Recipe"),
    ],
)
def test_recipes_that_cannot_pass_codes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.Recipe(**options)


class Scanned(nn.Module):
    dtype: type = jnp.float32

    class Block(nn.Module):
        dtype: type
        train: bool

        @nn.compact
        def __call__(self, x, _):
            attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, dtype=self.dtype)
            mask = nn.make_causal_mask(x[..., 0])
            x += attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask, deterministic=not self.train)
            return x + nn.Dropout(0.5)(nn.Dense(8, dtype=self.dtype)(nn.gelu(x)), not self.train), None

    @nn.compact
    def __call__(self, ids, train=False):
        stack = nn.scan(self.Block, variable_axes={"params": 0}, split_rngs={"params": True, "dropout": True}, length=2)
        x, _ = stack(self.dtype, train)(nn.Embed(7, 8, dtype=self.dtype)(ids), None)
        return nn.Dense(5, dtype=self.dtype)(x)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_a_scanned_transformer(dtype):
    model, ids = Scanned(dtype), np.random.default_rng(0).integers(0, 7, (4, 6))
    params = filled(jax.eval_shape(model.init, jax.random.key(0), ids))
    plan, qstate = calibrated(model.apply, params, ids, recipe=FULL)
    assert [entry.split(": ")[-1][:15] for entry in repr(plan).splitlines()[1:]] == [
        "it is looked up",
        "this normalizes",
    ]
    assert graph_ops(plan).count("quantized_add") == 2 and "quantized_softmax" in graph_ops(plan)
    assert sum(entry["log_scale"].shape == (2,) for entry in qstate["activations"].values()) > 10
    found = shipped(plan, params, qstate, ids)
    assert found.dtype == dtype and decibels(model.apply(params, ids), found) > 24
    later = plan.apply(params, qstate, np.concatenate([ids[:, :3], ids[:, :3]], 1))
    np.testing.assert_array_equal(later[:, :3], found[:, :3])


@pytest.mark.slow
def test_dropout_changes_no_grid():
    model, ids = Scanned(), np.random.default_rng(0).integers(0, 7, (4, 6))
    params, training = filled(jax.eval_shape(model.init, jax.random.key(0), ids)), {"train": True}
    training["rngs"] = {"dropout": jax.random.key(1)}
    plan = jaxq.prepare(model.apply, params, ids, recipe=FULL)
    qstate = plan.calibrate(params, [(ids,)], **training)
    assert decibels(model.apply(params, ids, **training), plan.apply(params, qstate, ids, **training)) > 15


@pytest.mark.parametrize(
    "flow",
    [
        lambda step, x: lax.scan(lambda x, _: (step(x), None), x, length=3)[0],
        lambda step, x: lax.while_loop(lambda c: c[1] < 3, lambda c: (step(c[0]), c[1] + 1), (x, 0))[0],
        lambda step, x: lax.cond(x.size > 0, step, jnp.sin, x),
        lambda step, x: jax.checkpoint(step)(jax.checkpoint(step)(x)),
    ],
    ids=["scan", "while", "cond", "checkpoint"],
)
@pytest.mark.slow
def test_control_flow(flow):
    def fn(p, x):
        return flow(lambda x: jnp.tanh(x + x @ p["b"] / 4), x @ p["a"]) @ p["c"]

    plan, qstate = calibrated(fn, THREE, X, recipe=FULL)
    assert decibels(fn(THREE, X), shipped(plan, THREE, qstate, X)) > 25
    assert [row.site for row in plan.report(THREE, qstate, X).rows] == list(plan.sites)


@pytest.mark.slow
def test_it_takes_a_symbolic_batch():
    def fn(p, x):
        y = jax.nn.relu(
            lax.conv_general_dilated(x, p["a"][None, None], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            + p["c"][0]
        )
        return jax.nn.softmax(resized("linear", 8)(y).mean(1).reshape(-1, 4) @ p["b"] * 2)

    plan, qstate = calibrated(fn, THREE, X, recipe=FULL)
    qmodel, shape = plan.convert(THREE, qstate), export.symbolic_shape("batch, 6, 6, 4")
    exported = export.export(jax.jit(plan.infer))(qmodel, jax.ShapeDtypeStruct(shape, jnp.float32))
    np.testing.assert_array_equal(exported.call(qmodel, X[:2]), plan.infer(qmodel, X[:2]))

"""What ONNX Runtime does to a graph under its default options must leave `infer`'s values as they are."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import jaxq
from jaxq import QType, Recipe, Spec
from tests.helpers import FULL, decibels, normal
from tests.io.onnx.helpers import assert_close, assert_runs_as_infer, fused_ops, ops, run, saved

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def dense(w, x):
    return x @ w


def conv(x, w, **options):
    return lax.conv_general_dilated(x, w, (1, 1), [(0, 0)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def stored_types(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor).dtype for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(
    "recipe, kernels",
    [
        (FULL, {"QLinearMatMul": 2, "QLinearConv": 2}),
        slow(Recipe(), {"MatMulIntegerToFloat": 1}),
        slow(Recipe(Spec(QType(7)), full_integer=True), {"QLinearMatMul": 2, "QLinearConv": 2}),
        slow(Recipe(Spec(jaxq.qint8, symmetric=False), full_integer=True), {"QLinearMatMul": 2}),
        slow(Recipe(activations=Spec(jaxq.qint8, dynamic=True, granularity="tensor")), {"MatMulIntegerToFloat": 1}),
        slow(Recipe(activations=Spec(jaxq.qint8, dynamic=True, granularity="token")), {"MatMulIntegerToFloat": 1}),
    ],
    ids=["full-integer", "static", "7 bits", "affine", "dynamic", "per token"],
)
@pytest.mark.slow
def test_sums_of_large_codes_do_not_saturate(path, recipe, kernels):
    """On x86 without VNNI they would with signed bytes. Each pair of products here is beyond 16 bits."""

    def fn(p, x):
        products = x @ p["dense"], conv(x, p["conv"]), conv(x, p["depthwise"], feature_group_count=16)
        return *products, (products[0] @ products[0].swapaxes(2, 3) if recipe.full_integer else ())

    shapes = {"dense": (16, 8), "conv": (2, 2, 16, 8), "depthwise": (2, 2, 1, 16)}
    params = {name: 1 + normal(0, *shape, scale=0.05) * np.arange(shape[-1]) / 8 for name, shape in shapes.items()}
    params, x = jax.tree.map(np.float32, params), 1 + normal(1, 3, 3, 3, 16, scale=0.05)
    plan, qmodel = saved(path, fn, params, x, recipe=recipe)
    assert_runs_as_infer(path, plan, qmodel, x[:2])
    assert {op: fused_ops(path)[op] for op in kernels} == kernels


@pytest.mark.parametrize(
    "dtype, options, stored",
    [(jaxq.qint8, {}, np.uint8), (jaxq.qint8, {"signed_weights": True}, np.int8), slow(QType(7), {}, np.int8)],
)
def test_weights_stay_signed_if_they_are_narrow_or_on_request(path, dtype, options, stored):
    x = normal(1, 3, 8)
    plan, qmodel = saved(path, dense, normal(0, 8, 4), x, recipe=Recipe(Spec(dtype)), **options)
    assert stored_types(path)["params"] == stored and fused_ops(path)["MatMulIntegerToFloat"] == 1
    assert_close(run(path, x, optimize=False), plan.infer(qmodel, x))


UNEVEN = np.float32([[1000, 1], [0, 1]])  # one int8 scale for all of it leaves nothing of the second output
FLOAT_LAYERS = {
    "conv": lambda p, x: conv(x, p["float"][None, None]),
    "conv and bias": lambda p, x: jax.nn.relu(conv(x, p["float"][None, None]) + p["bias"]),
    "transposed conv": lambda p, x: conv(x, p["float"][None, None], lhs_dilation=(2, 2)),
    "gemm": lambda p, x: (x.reshape(-1, 2) @ p["float"] + p["bias"]).reshape(x.shape),
    "pooled conv": lambda p, x: conv(
        lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "VALID")[:, ::-1], p["float"][None, None]
    ),
}


@pytest.mark.parametrize("name", ["conv", *map(slow, list(FLOAT_LAYERS)[1:])])
def test_a_float_layer_between_integer_ones_stays_in_float(path, name):
    def fn(p, x):
        return conv(FLOAT_LAYERS[name](p, conv(x, p["first"])), p["last"])

    only_second = np.float32([[[[0, 0], [0, 1]]]])
    params = {"first": only_second, "float": UNEVEN, "bias": np.float32([0, 0.3]), "last": only_second.copy()}
    x = normal(0, 3, 4, 4, 2)
    plan, qmodel = saved(path, fn, params, x, recipe=Recipe(rules=[("float", None)], full_integer=True))
    assert decibels(fn(params, x), plan.infer(qmodel, x)) > 30
    assert_runs_as_infer(path, plan, qmodel, x[:2])
    assert fused_ops(path)["QLinearConv"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("between", [lambda y: y, lambda y: y * 1.0, lambda y: (y - 0.0) / 1.0])
def test_a_float_bias_is_not_rounded(path, between):
    def fn(p, x):
        return (between(x @ p["a"]) + p["bias"]) @ p["b"]

    params = {"a": normal(0, 4, 3) * np.float32([1, 1e-9, 1]), "bias": np.float32([1, 3, -2]), "b": normal(1, 3, 2)}
    plan, qmodel = saved(path, fn, params, x := normal(2, 5, 4), recipe=Recipe())
    assert_runs_as_infer(path, plan, qmodel, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "between",
    [lambda y: y * 1.0, lambda y: y + y[:, ::-1], lambda y: jnp.where(y > 0, y, 0.37), jax.nn.softmax, jax.nn.relu],
    ids=["nothing", "add", "where", "softmax", "relu"],
)
def test_float_ops_between_two_grids_stay_as_they_are(path, between):
    recipe = Recipe(rules=[("a", FULL), ("b", FULL), ("*", None)], full_integer=True)
    params, x = {"a": normal(0, 8, 8), "b": normal(1, 8, 8)}, normal(2, 20, 8)
    plan, qmodel = saved(path, lambda p, x: between(jnp.flip(x @ p["a"], 1)) @ p["b"], params, x, recipe=recipe)
    assert_runs_as_infer(path, plan, qmodel, x)
    assert {op for op in fused_ops(path) if op.startswith("QLinear")} == {"QLinearMatMul"}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [Recipe(), FULL], ids=["static", "full-integer"])
def test_a_clamp_of_tiny_values_is_kept(path, recipe):
    def fn(p, x):
        return jnp.clip(x @ p["a"], -1e-8, 2e-8) @ p["b"]

    params, x = {"a": normal(0, 4, 4, scale=1e-8), "b": normal(1, 4, 4, scale=1e8)}, normal(2, 20, 4)
    plan, qmodel = saved(path, fn, params, x, recipe=recipe)
    assert_runs_as_infer(path, plan, qmodel, 2 * x)


def minmax(dtype, **options):
    return Spec(dtype, method="minmax", **options)


@pytest.mark.parametrize(
    "weights, activations",
    [
        (minmax(jaxq.qint2, block_size=16), None),
        (minmax(jaxq.quint4, block_size=32), Spec(jaxq.qint8)),
        slow(minmax(jaxq.quint2, block_size=32), None),
        slow(minmax(jaxq.qint2), None),
        slow(minmax(QType(3), block_size=48, symmetric=False), None),
        slow(minmax(jaxq.qint4, block_size=512), None),
        slow(minmax(jaxq.quint4, granularity="tensor"), None),
        slow(minmax(jaxq.qint8), None),
        (minmax(jaxq.qint8), Spec(jaxq.qint16)),
        slow(minmax(QType(6), symmetric=False), Spec(jaxq.qint8, granularity="channel")),
        slow(minmax(jaxq.qint4), Spec(jaxq.qint8, dynamic=True, granularity="token", symmetric=False)),
    ],
    ids=str,
)
@pytest.mark.one_quick_case
def test_a_product_of_floats_and_codes_does_not_round_its_input(path, weights, activations):
    w, x = normal(0, 600, 10, scale=0.1) + 0.03, normal(1, 3, 600)
    plan, qmodel = saved(path, dense, w, x, recipe=Recipe(weights, activations))
    assert ops(path)["MatMulNBits"] == 1
    for rows in x, x[:1]:  # one row has a kernel of its own
        assert_runs_as_infer(path, plan, qmodel, rows)


@pytest.mark.parametrize("outputs", [10, slow(7), slow(12)])
def test_standard_ops_round_the_input_and_no_more(path, outputs):
    w, x = normal(0, 64, outputs), normal(1, 3, 64)
    plan, qmodel = saved(path, dense, w, x, recipe=Recipe(minmax(jaxq.qint2, block_size=16), None), standard_ops=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert decibels(plan.infer(qmodel, x), run(path, x)[0]) > 40  # what 8 bits give


@pytest.mark.slow
@pytest.mark.parametrize("signed_weights", [False, True])
@pytest.mark.parametrize("dtype", [jaxq.qint2, jaxq.qint4, jaxq.qint8], ids=str)
def test_a_tied_embedding_is_stored_once(path, dtype, signed_weights):
    table, tokens = normal(0, 301, 256, scale=0.1), np.int32([0, 300, 7])
    recipe = Recipe(minmax(dtype), None)
    plan, qmodel = saved(path, lambda w, i: w[i] @ w.T, table, tokens, recipe=recipe, signed_weights=signed_weights)
    assert_runs_as_infer(path, plan, qmodel, tokens)
    assert path.stat().st_size < 1.5 * table.size * dtype.bits / 8 and not fused_ops(path)["BitShift"]


@pytest.mark.slow
@pytest.mark.parametrize("granularity", ["tensor", "token"])
@pytest.mark.parametrize("formula", ["bhd,hdo->bo", "hdo,bhd->ob", "bhd,hdo->hbo", "hdo,bhd->bho"])
def test_dynamic_grids_in_any_layout(path, formula, granularity):
    def fn(w, x):
        return jnp.einsum(formula, *((x, w) if formula[0] == "b" else (w, x)))

    recipe = Recipe(activations=Spec(jaxq.qint8, dynamic=True, granularity=granularity))
    plan, qmodel = saved(path, fn, normal(0, 2, 8, 3), normal(1, 4, 2, 8), recipe=recipe)
    assert_runs_as_infer(path, plan, qmodel, normal(2, 5, 2, 8))
    assert not fused_ops(path)["MatMulNBits"]


def test_the_log_of_a_small_result_is_finite(path):
    def fn(w, x):
        return jnp.log(jax.nn.sigmoid(x @ w)), jnp.log(lax.erfc(x @ w * -0.3))

    saved(path, fn, np.ones((1, 1), np.float32), x := np.float32([[-20]]))
    assert_close(run(path, x), [np.float32([[-20]]), np.float32([[np.log(math.erfc(6))]])])


@pytest.mark.slow
def test_a_sigmoid_on_a_fine_grid(path):
    w, x = np.eye(4, dtype=np.float32), normal(0, 9, 4) - 20
    plan, qmodel = saved(path, lambda w, x: jax.nn.sigmoid(x @ w), w, x, recipe=FULL)
    assert_close(run(path, x), plan.infer(qmodel, x), tolerance=0, relative=1e-5)


@pytest.mark.slow
def test_gelu_and_silu_ahead_of_a_product_keep_their_fused_ops(path):
    def fn(w, x):
        return (jax.nn.silu(x) * x) @ w, jax.nn.gelu(x, False) @ w

    plan, qmodel = saved(path, fn, normal(0, 4, 4), x := normal(1, 3, 4, scale=4))
    assert_runs_as_infer(path, plan, qmodel, x)
    assert [ops(path)[op] for op in ("Gelu", "Sigmoid", "Exp")] == [1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("recipe", [Recipe(), FULL], ids=["static", "full-integer"])
def test_half_precision_models_with_quantized_activations(path, recipe, dtype):
    def fn(p, x):
        return jax.nn.gelu(conv(x, p["conv"]) + p["bias"]).mean((1, 2)) @ p["dense"]

    floats = {"conv": normal(0, 2, 2, 3, 4), "bias": normal(1, 4), "dense": normal(2, 4, 5)}, normal(3, 6, 3, 3, 3)
    params, x = jax.tree.map(dtype, floats)
    plan, qmodel = saved(path, fn, params, x, recipe=recipe)
    # bfloat16 has 8 bits, as the codes have, so `infer` is itself about one code from what float32 gives.
    assert decibels(np.float32(plan.infer(qmodel, x)), run(path, np.float32(x))[0]) > 35

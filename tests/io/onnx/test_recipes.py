"""Each kind of recipe in ONNX Runtime, with and without its optimizer, against `plan.infer`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import jaxq
from jaxq import QType, Recipe, Spec
from tests.helpers import normal
from tests.io.onnx.helpers import assert_close, assert_runs_as_infer, fused_ops, input_shapes, ops, run, saved

pytestmark = pytest.mark.slow

INT8, BLOCKS = Spec(jaxq.qint8), Spec(jaxq.qint4, block_size=16)
NUMBERS = "NHWC", "HWIO", "NHWC"


def minmax(dtype, **options):
    return Spec(dtype, method="minmax", **options)


def conv(x, w, **options):
    return lax.conv_general_dilated(x, w, (1, 1), [(1, 1)] * 2, dimension_numbers=NUMBERS, **options)


LAYOUTS = {
    "dense": ((20, 6), jnp.matmul),
    "turned": ((5, 20), functools.partial(jnp.einsum, "bhwi,oi->bohw")),
    "heads": ((4, 20, 7), functools.partial(jnp.einsum, "bhwc,wco->bho")),
    "experts": ((3, 20, 2), functools.partial(jnp.einsum, "bhwc,hco->bhwo")),
    "conv": ((3, 3, 20, 4), lambda x, w: conv(jax.nn.relu(x), w)),
    "up": ((2, 2, 10, 6), functools.partial(conv, lhs_dilation=(2, 2), feature_group_count=2)),
}
TOKEN = {"dynamic": True, "granularity": "token"}


@pytest.mark.parametrize(
    "recipe, layouts, opset",
    [
        (Recipe(), "experts up", 21),
        (Recipe(minmax(jaxq.quint8, granularity="tensor"), Spec(jaxq.qint8, symmetric=False)), "turned", 13),
        (Recipe(minmax(QType(3), symmetric=False), minmax(QType(6), granularity="channel")), "heads conv", 21),
        (Recipe(minmax(jaxq.qint2), minmax(QType(4, narrow=True), block_size=8)), "dense", 25),
        (Recipe(Spec(jaxq.qint16), Spec(QType(12, signed=False))), "dense", 21),
        (Recipe(INT8, Spec(jaxq.qint8, **TOKEN)), "dense conv", 21),
        (Recipe(INT8, Spec(jaxq.quint8, dynamic=True, granularity="tensor")), "turned", 13),
        (Recipe(BLOCKS, Spec(jaxq.qint4, **TOKEN, block_size=8, method="tight")), "dense", 21),
        (Recipe(minmax(jaxq.quint4, block_size=16), None), "heads conv", 21),
    ],
    ids=["default", "affine", "odd", "narrow", "wide", "per token", "dynamic", "dynamic blocks", "weight-only"],
)
def test_grids_on_products_of_many_layouts(path, recipe, layouts, opset):
    def fn(w, x):  # side by side, so that no code depends on the last bit of another product
        return [LAYOUTS[name][1](x, w[name]) for name in w]

    params = {name: normal(len(name), *LAYOUTS[name][0], scale=0.2) for name in layouts.split()}
    plan, qmodel = saved(path, fn, params, normal(0, 2, 3, 4, 20), recipe=recipe)
    assert set(plan.sites) == set(params) and input_shapes(path) == {"x": ["batch", 3, 4, 20]}
    assert onnx.load(path).opset_import[0].version == opset
    assert_runs_as_infer(path, plan, qmodel, normal(1, 1, 3, 4, 20, scale=3))  # so that it saturates


def test_blocks_of_bytes_stay_out_of_kernels_for_channels(path):
    def fn(w, x):  # square, so that scales along the wrong axis would fit
        return lax.conv(lax.conv(x, w[0], (1, 1), "SAME"), w[1], (1, 1), "SAME") @ w[2]

    params = [normal(i, *shape) for i, shape in enumerate([(8, 8, 1, 1), (8, 8, 1, 1), (8, 8)])]
    recipe = Recipe(Spec(jaxq.qint8, granularity="tensor", block_size=4))
    plan, qmodel = saved(path, fn, params, normal(3, 2, 8, 1, 8), recipe=recipe)
    assert_runs_as_infer(path, plan, qmodel, normal(4, 1, 8, 1, 8))


def test_a_dynamic_range_leaves_out_masks_and_takes_zeros(path):
    recipe = Recipe(activations=Spec(jaxq.qint8, dynamic=True, granularity="token", symmetric=False))
    plan, qmodel = saved(path, lambda w, x: x @ w, normal(0, 4, 3), normal(1, 2, 4), recipe=recipe)
    x = np.float32([[0, 0, 0, 0], [1, -np.inf, -2, 0.3], [1, 2, np.finfo("f4").min, 3], [-1, -2, -3, -5]])
    assert_runs_as_infer(path, plan, qmodel, x)


def test_a_range_that_needs_a_search_is_refused(path):
    recipe = Recipe(activations=Spec(jaxq.qint8, dynamic=True, method="mse"))
    with pytest.raises(NotImplementedError, match=r"test_recipes.py:\d+.*method='mse'.*Use method='minmax'"):
        saved(path, lambda w, x: x @ w, normal(0, 4, 3), normal(1, 2, 4), recipe=recipe)


@pytest.mark.parametrize("weights", [INT8, minmax(jaxq.qint4)], ids=["int8", "int4"])
def test_readers_of_one_value_share_its_codes_and_get_integer_kernels(path, weights):
    def fn(w, x):
        return [jax.nn.relu(x @ w[name] + 0.3) for name in "qkv"]

    params = {name: normal(i, 64, 64) for i, name in enumerate("qkv")}
    plan, qmodel = saved(path, fn, params, normal(0, 2, 64), recipe=Recipe(weights))
    assert_runs_as_infer(path, plan, qmodel, normal(1, 3, 64))
    assert (ops(path)["QuantizeLinear"], ops(path)["DequantizeLinear"]) == (1, 6)
    assert fused_ops(path)["MatMulIntegerToFloat"] == 3
    assert path.stat().st_size < 3 * 64 * 64 * weights.dtype.bits / 8 + 4000


def language_model(params, tokens):
    def layer(x, w):
        return x + jnp.tanh(jnp.einsum("bti,oi->bto", x, w["up"]) + w["bias"]) @ w["down"], x.mean()

    x, means = lax.scan(layer, params["embed"][tokens], params["layers"], reverse=True)
    return {"logits": x @ params["embed"].T, "means": means, "first": params["embed"][tokens[0, 0]]}


def language_params(width=40):
    shapes = {"up": (3, 32, width), "bias": (3, 32), "down": (3, 32, width)}
    layers = {name: normal(i, *shape, scale=0.2) for i, (name, shape) in enumerate(shapes.items())}
    return {"embed": normal(9, 50, width), "layers": layers}


TOKENS = np.int32([[0, 49, 7, -1], [3, 3, 70, 1], [5, 6, 7, 8]])


@pytest.mark.parametrize(
    "recipe",
    [Recipe(minmax(jaxq.quint4, block_size=16), None), Recipe()],
    ids=["weight-only", "static"],
)
def test_stacked_layers_and_a_tied_embedding(path, recipe):
    plan, qmodel = saved(path, language_model, language_params(), TOKENS[:2], recipe=recipe)
    assert_runs_as_infer(path, plan, qmodel, TOKENS)
    graph = onnx.load(path).graph
    assert {"layers/up[0]", "layers/up[2]", "layers/bias[1]", "embed"} <= {tensor.name for tensor in graph.initializer}
    assert any(node.name.startswith("layers/down[1]/MatMul") for node in graph.node)
    assert [output.name for output in graph.output] == ["first", "logits", "means"]
    assert [tensor.name for tensor in graph.initializer if 50 in tensor.dims and np.prod(tensor.dims) > 500] == [
        "embed"
    ]
    whole = [
        node for node in graph.node if node.op_type in ("DequantizeLinear", "MatMulNBits") and "embed" in node.input
    ]
    assert len(whole) == 1  # for the product alone
    if recipe.activations is None:
        assert fused_ops(path)["MatMulNBits"] == 7


def test_blockwise_expansion_has_quantized_scales(path):
    params = language_params(32)
    plan, qmodel = saved(path, language_model, params, TOKENS[:2], recipe=Recipe(BLOCKS, None))
    qmodel["params"]["embed"] = jaxq.pack(jaxq.quantize_blockwise_expansion(params["embed"], axis=0, block_size=16))
    jaxq.onnx.save(path, plan, qmodel, TOKENS[:2])
    assert_runs_as_infer(path, plan, qmodel, TOKENS)
    jaxq.onnx.save(path, plan, qmodel, TOKENS[:2], standard_ops=True)
    nodes = {node.output[0]: node for node in onnx.load(path).graph.node}
    (table,) = [node for node in nodes.values() if node.op_type == "DequantizeLinear" and node.input[0] == "embed"]
    scales = nodes[table.input[1]]
    assert (scales.op_type, scales.input[0]) == ("DequantizeLinear", "embed/multiplier")


def test_layers_picked_by_an_index(path):
    def fn(w, x, expert):
        x = lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ w["layers"][i]), x)
        return x @ w["experts"][expert].T, w["layers"].sum()

    params = {"layers": normal(0, 3, 20, 20, scale=0.2), "experts": normal(1, 4, 6, 20)}
    plan, qmodel = saved(path, fn, params, normal(2, 2, 20), np.int32(1), recipe=Recipe(BLOCKS, None))
    assert not ops(path)["Loop"]
    for expert in 2, 9:
        assert_runs_as_infer(path, plan, qmodel, normal(3, 5, 20), np.int32(expert))


def test_sites_inside_loops_and_branches(path):
    def fn(w, x):
        def step(h, row):
            return (jnp.tanh(h @ w["state"] + row),) * 2

        last, states = lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))
        last = lax.cond(x.sum() > 0, lambda: last @ w["branch"], lambda: last)
        return states, lax.while_loop(lambda s: s[1] < x.max(), lambda s: (s[0] @ w["loop"], s[1] + 1), (last, 0.0))

    params = {name: normal(i, 4, 4, scale=0.5) for i, name in enumerate(["state", "branch", "loop"])}
    plan, qmodel = saved(path, fn, params, normal(0, 2, 50, 4) + 0.5, recipe=Recipe())
    assert (ops(path)["Loop"], ops(path)["If"]) == (2, 1)
    for shift in -0.5, 0.5:
        assert_runs_as_infer(path, plan, qmodel, normal(1, 3, 50, 4) + shift)


def test_half_precision_is_computed_in_float32(path):
    def fn(w, x):
        return jax.nn.softmax(jax.nn.gelu(x @ w["kernel"]) * jnp.exp(w["gain"]))

    params = {"kernel": jnp.bfloat16(normal(0, 8, 4)), "gain": jnp.bfloat16(normal(1, 4))}
    x = jnp.bfloat16(normal(2, 3, 8))
    plan, qmodel = saved(path, fn, params, x[:2])
    assert_close(run(path, np.float32(x)), np.float32(plan.infer(qmodel, x)), tolerance=0.02)


def residual_stack(params, tokens):
    return lax.scan(lambda x, w: (x + jnp.tanh(x) @ w, None), params["table"][tokens], params["layers"])[0]


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(smooth=True, rules=[("layers[1]", Recipe(activations=None, smooth=True)), ("layers[2]", None)]),
        Recipe(rules=[("layers[0]", Recipe(BLOCKS, None, smooth=0.5)), ("*", None)]),
        Recipe(Spec(jaxq.qint4, block_size=16, scale_dtype=jnp.bfloat16), None, rules=[("table", Recipe(BLOCKS))]),
        Recipe(Spec(jaxq.qint4, block_size=16, scale_dtype=jnp.float16), None),
        Recipe(Spec(jaxq.qint8, scale_dtype=jnp.float16)),
    ],
    ids=["smoothed, with rules for layers", "one layer alone", "a table, bfloat16 scales", "float16", "per channel"],
)
def test_recipes_for_language_models(path, recipe):
    params, tokens = {"table": normal(0, 9, 32), "layers": normal(1, 3, 32, 32, scale=0.2)}, np.int32([[8, 0, 3, 5]])
    plan, qmodel = saved(path, residual_stack, params, tokens, recipe=recipe)
    assert_runs_as_infer(path, plan, qmodel, np.vstack([tokens, tokens[:, ::-1]]))


def test_experts_are_refused(path):
    with pytest.raises(NotImplementedError, match="experts of params: standard ONNX has no grouped"):
        saved(
            path,
            lambda w, x, n: lax.ragged_dot(x, w, n),
            normal(0, 2, 4, 4),
            normal(1, 3, 4),
            np.int32([1, 2]),
            recipe=Recipe(experts=True),
        )
    assert not path.exists()

"""Full-integer models in ONNX Runtime: its codes are ours, and its kernels are the integer ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.helpers import FULL, filled, normal
from tests.io.onnx.helpers import fused_ops, input_shapes, ops, run, saved
from tests.planning.integer import test_folding
from tests.planning.integer.test_full_integer import LAYERS, THREE, Scanned, W, X, after_a_product

pytestmark = pytest.mark.slow


def assert_same_codes(path, plan, qmodel, *args, share=0.999):
    """A code that differs at a tie may move those after it, but not far."""
    expected = jax.tree.leaves(plan.infer(qmodel, *args))
    for optimize in False, True:
        for found, wanted in zip(run(path, *args, optimize=optimize), expected, strict=True):
            wanted = np.float32(wanted)
            assert found.shape == wanted.shape and np.isclose(found, wanted, 1e-5, 1e-6).mean() >= share
            assert abs(found - wanted).max() <= 0.02 * np.ptp(wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_gives_our_codes(name, path):
    plan, qmodel = saved(path, after_a_product(LAYERS[name]), W, X, recipe=FULL)
    assert_same_codes(path, plan, qmodel, normal(2, 20, 6, 6, 4))


@pytest.mark.parametrize("build", [test_folding.linen, test_folding.flax_nnx, test_folding.equinox])
def test_each_frameworks_convolutions_and_adds_get_integer_kernels(build, path):
    fn, params, x = build()
    plan, qmodel = saved(path, fn, params, x, recipe=FULL)
    fused = fused_ops(path)
    assert [fused[op] for op in ("QLinearConv", "QLinearAdd", "QGemm", "Conv", "Add", "Relu")] == [2, 1, 1, 0, 0, 0]
    assert (
        ops(path)["Transpose"] == (build is not test_folding.equinox)
        and next(iter(input_shapes(path).values()))[0] == "batch"
    )
    assert_same_codes(path, plan, qmodel, normal(2, 9, *x.shape[1:]), share=0.95)


@pytest.mark.parametrize(
    "recipe",
    [
        jaxq.Recipe(jaxq.Spec(jaxq.qint4), full_integer=True),
        jaxq.Recipe(
            jaxq.Spec(jaxq.qint8, granularity="tensor"), jaxq.Spec(jaxq.qint8, symmetric=True), full_integer=True
        ),
        jaxq.Recipe(jaxq.Spec(jaxq.quint8), jaxq.Spec(jaxq.QType(6, narrow=True)), full_integer=True),
        jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=2), full_integer=True),
        jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=2, multiplier_bits=4), full_integer=True),
        jaxq.Recipe(activations=jaxq.Spec(jaxq.qint16), full_integer=True),
        jaxq.Recipe(rules=[("*Conv_1*", jaxq.Recipe(activations=None)), ("*Dense*", None)], full_integer=True),
    ],
    ids=["int4", "symmetric", "narrow", "blocks", "lpbq", "16 bits", "rules"],
)
def test_other_grids(recipe, path):
    fn, params, x = test_folding.linen()
    plan, qmodel = saved(path, fn, params, x, recipe=recipe)
    assert_same_codes(path, plan, qmodel, 1.5 * x, share=0.9 * (recipe.activations.dtype.bits <= 8))


def test_a_bias_at_the_end_of_its_range_does_not_wrap(path):
    p = {"w": normal(0, 4, 3) * np.float32([1, 1e-9, 0]), "b": np.float32([1, 3, -2])}
    plan, qmodel = saved(path, lambda p, x: x @ p["w"] + p["b"], p, X, recipe=FULL)
    assert fused_ops(path)["QGemm"] == 1
    assert_same_codes(path, plan, qmodel, X)


def test_a_scanned_transformer(path):
    ids = np.random.default_rng(0).integers(0, 7, (4, 6), np.int32)
    params = filled(jax.eval_shape(Scanned().init, jax.random.key(0), ids))
    plan, qmodel = saved(path, Scanned().apply, params, ids, recipe=FULL)
    fused = fused_ops(path)
    assert [fused[op] for op in ("QGemm", "QLinearMatMul", "QLinearAdd", "MatMul", "Gemm")] == [11, 4, 4, 0, 0]
    assert_same_codes(path, plan, qmodel, ids[:3], share=0.9)


def test_a_loop_over_time(path):
    def fn(p, x):
        return jax.lax.scan(lambda h, x: (jnp.tanh(x @ p["b"] + (h @ p["a"] + p["c"][0])), h), 0 * x[0], x)

    plan, qmodel = saved(path, fn, THREE, X, recipe=FULL)
    assert ops(path)["Loop"] == 1
    assert_same_codes(path, plan, qmodel, X, share=0.95)

"""A QTensor whose leaves went through a `tree.map` or an optimizer."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxq
from tests.kernels.operands import tensor

ONES = np.ones((2, 4, 4), np.float32)
# Each op, and what it is on floats.
OPS = {
    "relu": (jaxq.relu, lambda x: x.clip(0)),
    "hardtanh": (lambda q: jaxq.hardtanh(q, -0.5, 1), lambda x: x.clip(-0.5, 1)),
    "leaky_relu": (lambda q: jaxq.leaky_relu(q, 0.5), lambda x: np.maximum(x, x / 2)),
    "add": (lambda q: jaxq.add(q, jaxq.quantize(ONES, 0.5), 1 / 16, 100, out_dtype=jaxq.quint8), lambda x: x + 1),
    "add_relu": (lambda q: jaxq.add_relu(q, jaxq.quantize(ONES, 0.5), 1 / 16), lambda x: (x + 1).clip(0)),
    "requantize": (lambda q: jaxq.requantize(q, q.qparams), lambda x: x),
    "max_pool": (lambda q: jaxq.max_pool(q, 2), lambda x: np.maximum(x[:, ::2], x[:, 1::2])),
    "mean": (lambda q: jaxq.mean(q, 1), lambda x: x.mean(1)),
    "matmul": (lambda q: q @ q[0], lambda x: x @ x[0]),
    "weight-only": (lambda q: ONES @ q, lambda x: ONES @ x),
    "conv": (lambda q: jaxq.conv(q, q[:1]), lambda x: x @ x[0]),
    "elementwise": (lambda q: jaxq.elementwise(jnp.tanh, q), np.tanh),
    "pad": (lambda q: jaxq.pad(q, 1), lambda x: np.pad(x, 1)),
    "write": (lambda q: q.at[0, 0].set(q[1, 0]), lambda x: jnp.array(x).at[0, 0].set(x[1, 0])),
    "concatenate": (lambda q: jaxq.concatenate([q, q]), lambda x: np.concatenate([x, x])),
    "index": (lambda q: q[0], lambda x: x[0]),
}


def with_scale(q, scale):
    return jax.tree.map(lambda leaf: scale.reshape(leaf.shape) if leaf.dtype == np.float32 else leaf, q)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.one_quick_case
def test_every_op_agrees_on_the_value_whatever_the_scale(name):
    codes = np.random.default_rng(0).integers(0, 256, (2, 4, 4), np.uint8)
    q, (op, in_float) = jaxq.QTensor(codes, np.ones(4), [100, 120, 130, 140], axis=2), OPS[name]
    scale = np.float32([-1 / 32, 1 / 32, 0, -1 / 64])
    found = op(with_scale(q, scale))
    found = jaxq.dequantize(found) if isinstance(found, jaxq.QTensor) else found
    assert_allclose(found, in_float((codes - np.float32([100, 120, 130, 140])) * scale), atol=1 / 32)


@pytest.mark.parametrize("packed", [False, True])
def test_every_op_refuses_cast_or_averaged_codes(packed):
    q, _ = tensor(0, (2, 4, 4), jaxq.qint4, packed=packed)
    for edited in jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), q), optax.incremental_update(q, q, 0.5):
        for op in *(op for op, _ in OPS.values()), jaxq.dequantize, jaxq.to_onnx_bytes, lambda q: q.int_repr:
            with pytest.raises(TypeError, match="Leave QTensors out"):
                op(edited)


def test_a_cast_model_is_refused_with_a_recipe_that_works():
    params, x = {"w": np.float32([[-1], [2]]), "b": np.float32([0.5])}, np.float32([[-1, 2]])
    plan = jaxq.prepare(lambda p, x: x @ p["w"] + p["b"], params, x)
    qmodel = plan.convert(params, plan.calibrate(params, [(x,)]))
    with pytest.raises(TypeError) as caught:
        plan.infer(jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), qmodel), x)
    names = {"jax": jax, "jnp": jnp, "jaxq": jaxq, "tree": qmodel}
    exec(re.search("keep = .*", str(caught.value))[0], names)
    assert names["tree"]["params"]["b"].dtype == jnp.bfloat16
    assert_allclose(plan.infer(names["tree"], x), [[5.5]], atol=0.05)


def test_a_scale_in_half_precision_counts_as_its_value():
    q = with_scale(jaxq.QTensor(np.int8([-100, 77]), 1.0), jnp.bfloat16(0.3))
    scale = np.float32(jnp.bfloat16(0.3))
    assert_array_equal(
        jaxq.add(q, q, 0.007, out_dtype=jaxq.qint16).int_repr, np.rint(np.array([-200, 154]) * scale / 0.007)
    )
    assert q @ q == np.float32(100**2 + 77**2) * (scale * scale)
    kept = jaxq.leaky_relu(jaxq.relu6(q.at[:].set(np.float32([1, 4]))))
    assert jax.tree.leaves(kept)[1].dtype == jnp.bfloat16  # so it can be a loop's carry
    assert_allclose(jaxq.dequantize(kept), [1, 4], atol=0.02)


def test_a_negative_scale_under_a_shared_zero_point_has_no_qparams():
    q = jaxq.QTensor(np.uint8([1, 2]), np.ones(2), axis=0)
    assert jax.eval_shape(lambda: q).qparams.dtype == jaxq.quint8
    with pytest.raises(ValueError, match="negative scale"):
        with_scale(q, np.float32([1, -1])).qparams  # noqa: B018


@pytest.mark.slow
def test_a_blockwise_expansion_with_negative_scales_takes_writes():
    q = jaxq.quantize_blockwise_expansion(np.float32([[7, -3, 0.875, 0.25]] * 2), axis=0, block_size=2)
    q = with_scale(q, -jax.tree.leaves(q)[1])
    for written in q.at[0].set(q[0]), q.at[0, 2:].set(jaxq.dequantize(q)[0, 2:]):
        assert_array_equal(jaxq.dequantize(written), jaxq.dequantize(q))


def test_equinox_can_leave_a_tensor_frozen():
    model = {"w": jaxq.quantize(ONES[0], 0.5), "b": jnp.zeros(4)}
    trained, frozen = eqx.partition(model, eqx.is_inexact_array, is_leaf=lambda x: isinstance(x, jaxq.QTensor))

    def loss(trained):
        model = eqx.combine(trained, frozen, is_leaf=lambda x: isinstance(x, jaxq.QTensor))
        return (ONES[0] @ model["w"] + model["b"]).sum()

    assert jax.tree.map(lambda x: x.tolist(), jax.grad(loss)(trained)) == {"w": None, "b": [4] * 4}

"""Every op's gradient is that of float fake-quantization, under every transformation."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxq
from tests import oracle

f32 = np.float32
INT4 = jaxq.qint4
RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(2, 4, 6)).astype(f32) * 2  # a part of it saturates
WEIGHTS = RNG.normal(size=(4, 6)).astype(f32)
PARAMS = {
    "a": (f32(0.37), f32(1.2)),  # scale and zero point
    "b": (RNG.uniform(0.2, 0.5, 6).astype(f32), RNG.uniform(-2, 2, 6).astype(f32)),
    "out": (f32(0.291), f32(-2.3)),
    "factor": f32(0.713),
    "slopes": RNG.normal(size=6).astype(f32),
}


def quantized_ops(a, b, p):
    out, factor = p["out"], p["factor"]
    return {
        "add": jaxq.add(a, b, *out, alpha=factor),
        "add_relu": jaxq.add_relu(a, b, *out),
        "sub": jaxq.sub(p["slopes"], b, *out, alpha=factor),
        "mul": jaxq.mul(a, b, *out),
        "relu": jaxq.relu(a),
        "relu6": jaxq.relu6(b),
        "hardtanh": jaxq.hardtanh(a, -factor, 1.0),
        "leaky_relu": jaxq.leaky_relu(a, factor),
        "prelu": jaxq.prelu(b, jaxq.quantize(p["slopes"], factor / 4), *out),
        "requantize": jaxq.requantize(a, *out),
        "concatenate": jaxq.concatenate([a[..., :2], b[..., 2:]], -1),
        "reshape": a.reshape(-1)[::-1].reshape(a.shape[::-1]).T,
    }


def float_ops(a, b, p):
    def onto_out(x):
        return oracle.fake_quantize(x, *p["out"], INT4)

    def onto(name, x):  # a tensor's own zero point is an integer
        return oracle.fake_quantize(x, p[name][0], lax.stop_gradient(p[name][1]), INT4)

    def clip(x, low, high):
        return jnp.where(x <= low, low, jnp.where(x >= high, high, x))

    factor = p["factor"]
    return {
        "add": onto_out(a + factor * b),
        "add_relu": onto_out(jax.nn.relu(a + b)),
        "sub": onto_out(p["slopes"] - factor * b),
        "mul": onto_out(a * b),
        "relu": onto("a", jax.nn.relu(a)),
        "relu6": onto("b", jax.nn.relu6(b)),
        "hardtanh": onto("a", clip(a, -factor, 1.0)),
        "leaky_relu": onto("a", jax.nn.leaky_relu(a, factor)),
        "prelu": onto_out(jax.nn.leaky_relu(b, oracle.fake_quantize(p["slopes"], factor / 4, 0, jaxq.qint8))),
        "requantize": onto_out(a),
        "concatenate": jnp.concatenate([a[..., :2], b[..., 2:]], -1),
        "reshape": a.reshape(-1)[::-1].reshape(a.shape[::-1]).T,
    }


def with_operands(data, p):
    return jaxq.quantize(data[0], *p["a"], INT4), jaxq.quantize(data[1], *p["b"], INT4, axis=-1), p


def total(results):
    """Each op has a weight of its own, so that errors cannot cancel."""
    return sum((x * WEIGHTS).sum() * (1 + i / 7) for i, x in enumerate(jax.tree.leaves(results)))


def dequantized(results):
    return {name: jaxq.dequantize(q) for name, q in results.items()}


def float_loss(data, p):
    a, b = (oracle.fake_quantize(x, *p[name], INT4) for x, name in zip(data, "ab"))
    return total(jax.vmap(float_ops, (0, 0, None))(a, b, p))


@functools.cache
def expected():
    return jax.jit(jax.value_and_grad(float_loss, (0, 1)))(DATA, PARAMS)


def scanned(a, b, p):
    return lax.scan(lambda _, rows: (None, quantized_ops(*rows, p)), None, (jaxq.batched(a), jaxq.batched(b)))[1]


def mapped(a, b, p):
    return jax.vmap(quantized_ops, (0, 0, None))(jaxq.batched(a), jaxq.batched(b), p)


def sharded(a, b, p):
    mesh = jax.sharding.Mesh(jax.devices()[: 2 if jax.device_count() > 1 else 1], "rows")
    return jax.shard_map(
        lambda a, b, p: jax.vmap(quantized_ops, (0, 0, None))(a, b, p),
        mesh=mesh,
        in_specs=(P("rows"), P("rows"), P()),
        out_specs=P("rows"),
    )(jaxq.batched(a), jaxq.batched(b), p)


# QTensors go into each of these, and come out of it.
CROSSINGS = {
    "vmap": mapped,
    "jit": jax.jit(mapped),
    "scan": scanned,
    "cond": lambda a, b, p: lax.cond(
        p["factor"] > 0, mapped, lambda a, b, p: lax.stop_gradient(mapped(a, b, p)), a, b, p
    ),
    "checkpoint": jax.checkpoint(mapped),
    "shard_map": sharded,
}


def assert_matches_float(loss):
    found = jax.jit(jax.value_and_grad(loss, (0, 1)))(DATA, PARAMS)
    chex.assert_trees_all_close(found, expected(), rtol=2e-5, atol=2e-5)


@pytest.mark.slow
def test_plain_grad_needs_no_flag():
    assert all(np.any(leaf) for leaf in jax.tree.leaves(expected()))

    def row(data, p):
        return dequantized(quantized_ops(*with_operands(data, p)))

    assert_matches_float(lambda data, p: total(jax.vmap(row, (1, None))(data, p)))


@pytest.mark.parametrize("crossing", CROSSINGS)
@pytest.mark.slow
def test_gradients_cross_inside_differentiable(crossing):
    def loss(data, p):
        return total(dequantized(CROSSINGS[crossing](*with_operands(data, p))))

    assert_matches_float(jaxq.differentiable(loss))
    with pytest.raises(TypeError, match=r"jax.grad\(jaxq.differentiable\(loss\)\)"):
        jax.eval_shape(jax.grad(loss, (0, 1)), DATA, PARAMS)


@pytest.mark.parametrize("mode", ["x64", "strict"])
@pytest.mark.slow
def test_modes_of_jax_change_nothing(mode):
    def loss(data, p):
        results = mapped(*with_operands(data, p))
        assert {str(leaf.dtype) for leaf in jax.tree.leaves(lax.stop_gradient(results))} == {"int8", "int32", "float32"}
        return total(dequantized(results))

    expected()
    with jax.enable_x64(mode == "x64"), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("allow"):
        assert_matches_float(jaxq.differentiable(loss))


def test_the_estimator_value_by_value():
    x = f32([-9, -4.76, -4.74, 0.1, 3.24, 3.26, np.inf, -np.inf, np.nan])
    each = jax.vmap(jax.grad(lambda *args: jaxq.fake_quantize(*args, INT4), (0, 1, 2)), (0, None, None))
    to_x, to_scale, to_zero_point = jax.jit(each)(x, 0.5, 1.0)
    assert_array_equal(to_x, [0, 0, 1, 1, 1, 0, 0, 0, 0])
    assert_allclose(to_scale, [-9, -9, 0.48, -0.2, -0.48, 6, 6, -9, 0], rtol=1e-5)
    assert_array_equal(to_zero_point, [-0.5, -0.5, 0, 0, 0, -0.5, -0.5, -0.5, 0])


def test_gradients_on_a_bound():
    def slopes(x):
        q = jaxq.quantize(x, 0.5)
        return jnp.stack([jaxq.dequantize(op(q)) for op in (jaxq.relu, jaxq.relu6, jaxq.hardtanh, jaxq.leaky_relu)])

    found = jax.jit(jax.vmap(jax.jacrev(slopes), out_axes=1))(f32([-1, 0, 1, 6]))
    assert_allclose(found, [[0, 0, 1, 1], [0, 0, 1, 0], [0, 1, 0, 0], [0.01, 1, 1, 1]])


def test_the_scales_gradient_keeps_its_digits_at_16_bits():
    x, scale = np.random.default_rng(1).uniform(1, 3, 4096).astype(f32), f32(1e-4)
    error = (np.rint(x / scale) - x / scale).astype(np.float64).sum()

    def loss(scale):
        return jaxq.dequantize(jaxq.relu(jaxq.quantize(x, scale, 0, jnp.int16))).sum()

    assert_allclose(jax.jit(jax.grad(loss))(scale), error, rtol=1e-5)


def test_blocks_collect_their_own_gradients():
    def loss(fake_quantize, x, scale, zero_point):
        return (fake_quantize(x, scale, zero_point) * WEIGHTS).sum()

    def ours(*args):
        return jaxq.fake_quantize(*args, INT4, axis=0, block_size={1: 4})

    def theirs(x, *leaves):
        return oracle.fake_quantize(x, *(leaf[:, np.arange(6) // 4] for leaf in leaves), INT4)

    args = DATA[0], np.abs(WEIGHTS[:, :2]) + f32(0.1), WEIGHTS[:, 2:4]
    found, wanted = (jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)(f, *args) for f in (ours, theirs))
    chex.assert_trees_all_close(found, wanted, atol=1e-5)


def test_operators_and_frozen_codes():
    codes = np.int8([3, -4])

    def loss(x, scale, zero_point):
        frozen, q = jaxq.QTensor(codes, scale, zero_point), jaxq.quantize(x, 0.5)
        return (frozen * q + (2 - q) + (x + jaxq.QTensor(codes, scale)[::-1])).sum()

    def float_loss(x, scale, zero_point):
        return ((codes - zero_point) * scale * x + (2 - x) + (x + codes[::-1] * scale)).sum()

    found, wanted = (jax.jit(jax.grad(f, (0, 1, 2)))(f32([1, 2.5]), 0.25, 1.0) for f in (loss, float_loss))
    chex.assert_trees_all_close(found, wanted)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_gets_its_own_type_back(dtype):
    x = np.array([0.3, 100], dtype)
    with jax.numpy_dtype_promotion("strict"):
        to_x, to_scale = jax.jit(jax.grad(lambda x, s: (jaxq.quantize(x, s) + x).sum(), (0, 1)))(x, 0.25)
    assert_array_equal(to_x, np.array([2, 1], dtype), strict=True)
    assert_allclose(to_scale, 1 - float(x[0]) * 4 + 127, rtol=1e-6)


def test_minmax_grids_have_no_gradient():
    gradient = jax.jit(jax.grad(lambda x: (jaxq.fake_quantize(x) + jaxq.choose_qparams(x).scale).sum()))
    assert_array_equal(gradient(f32([0.3, -2, 1])), 1)
    assert_array_equal(gradient(f32([0, 0, 0])), 1)


def test_a_scale_of_zero_climbs_back():
    x = f32([0.3, -2, 1, 0])
    step = jax.jit(jax.value_and_grad(lambda scale, x: ((jaxq.fake_quantize(x, scale) - x) ** 2).sum(), (0, 1)))
    loss, (to_scale, to_x) = step(0.0, x)
    assert np.isfinite([loss, *to_x]).all()
    assert_allclose(to_scale, -2 * (0.3 * 127 + 2 * 128 + 127), rtol=1e-6)

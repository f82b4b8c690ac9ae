"""`elementwise` and `softmax`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxq
from jaxq import qint8, qint16, quint4, quint8
from tests import oracle
from tests.kernels.operands import floats, tensor

FUNCTIONS = {
    jax.nn.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    jnp.tanh: np.tanh,
    jax.nn.hard_swish: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    jax.nn.gelu: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    jax.nn.silu: lambda x: x / (1 + np.exp(-x)),
}


def assert_rounds(found, values, scale, zero_point=0):
    """The codes are those of `values`, unless one of those is within float32 error of a tie."""
    low, high = (oracle.to_codes(values / np.float32(scale) + e, zero_point, found.dtype) for e in (-1e-3, 1e-3))
    assert ((low <= found.int_repr) & (found.int_repr <= high)).all()


@pytest.mark.parametrize("fn", FUNCTIONS, ids=lambda fn: fn.__name__)
@pytest.mark.one_quick_case
def test_eight_bits_go_through_a_table(fn):
    def run(codes):
        return jaxq.elementwise(fn, jaxq.QTensor(codes, 0.043, 100), 0.021, 50)

    table = run(np.arange(256, dtype=np.uint8))
    assert_rounds(table, FUNCTIONS[fn](oracle.dequantize(np.arange(256), 0.043, 100).astype(float)), 0.021, 50)
    codes = np.random.default_rng(0).integers(256, size=(37, 129), dtype=np.uint8)
    assert_array_equal(jax.jit(jax.vmap(run))(codes).int_repr, np.asarray(table.int_repr)[codes])


@pytest.mark.parametrize(
    "grid", [{"dtype": qint16}, {"axis": 0}, {"dtype": quint4, "packed": True}, {"axis": 0, "block_size": {1: 4}}]
)
@pytest.mark.one_quick_case
def test_any_grid_in_and_out(grid):
    q, values = tensor(0, (3, 10), **grid)
    assert_allclose(jaxq.elementwise(jnp.tanh, q), np.tanh(values), rtol=1e-5)
    scale = np.float32([[0.01], [0.02], [0.005]])
    assert_rounds(jaxq.elementwise(jnp.tanh, q, jaxq.QParams(scale)), np.tanh(values), scale)


def test_nan_becomes_the_zero_point_and_infinity_saturates():
    found = jaxq.elementwise(jnp.log, jaxq.QTensor(np.int8([-1, 0, 1]), 1.0), 0.1, 3)
    assert found.int_repr.tolist() == [3, -128, 3]


@pytest.mark.parametrize(
    "fn",
    [
        jax.nn.softmax,
        lambda x: x - x.mean(),
        lambda x: x * np.arange(3),
        lambda x: x.cumsum(0),
        lambda x: x[::-1],
        lambda x: x - x[..., :1],
        lambda x: x / x.shape[-1],
        lambda x: x / x.size,
        lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    ],
)
def test_a_function_that_reads_other_values_is_refused(fn):
    with pytest.raises(ValueError, match="each value alone"):
        jaxq.elementwise(fn, tensor(0, (3, 3))[0], 0.1)


def test_a_function_may_look_values_up():
    q, values = tensor(0, (3, 3))
    found = jaxq.elementwise(lambda x: jnp.interp(x, jnp.array([-9.0, 0, 9]), jnp.array([1.0, 0, 2])), q)
    assert_allclose(found, np.interp(values, [-9, 0, 9], [1, 0, 2]), atol=1e-6)


@pytest.mark.parametrize("axis", [-1, 0, (0, 2)])
@pytest.mark.one_quick_case
def test_softmax(axis):
    q, values = tensor(0, (3, 4, 9), axis=1)
    mask = np.arange(9) < 7
    for where in None, mask:
        powers = np.exp(values) * (1 if where is None else where)
        expected = powers / np.maximum(powers.sum(axis, keepdims=True), 1e-30)
        assert_allclose(jaxq.softmax(q, axis, where=where), expected, rtol=1e-5)
        assert_rounds(jaxq.softmax(q, axis, 1 / 256, where=where, out_dtype=quint8), expected, 1 / 256)


def test_an_additive_mask_is_refused():
    with pytest.raises(ValueError, match="where must be booleans"):
        jaxq.softmax(tensor(0, (3,))[0], where=np.float32([0, 0, -1e9]))


@pytest.mark.parametrize("name", ["table", "direct", "softmax"])
@pytest.mark.one_quick_case
def test_gradients_are_those_of_fake_quantization(name):
    (x, _), (weights, _), dtype = floats(0, (4, 6)), floats(1, (4, 6)), qint16 if name == "direct" else qint8

    def loss(x, scale, out_scale, slope):
        q = jaxq.quantize(x, scale, dtype=dtype)
        if name == "softmax":
            return (jaxq.dequantize(jaxq.softmax(q, -1, out_scale)) * weights).sum()
        return (jaxq.dequantize(jaxq.elementwise(lambda x: jnp.tanh(slope * x), q, out_scale)) * weights).sum()

    def in_float(x, scale, out_scale, slope):
        x = oracle.fake_quantize(x, scale, 0, dtype)
        y = jax.nn.softmax(x) if name == "softmax" else jnp.tanh(slope * x)
        return (oracle.fake_quantize(y, out_scale, dtype.qmin if name == "softmax" else 0, dtype) * weights).sum()

    found, expected = (jax.jit(jax.grad(f, range(4)))(x, 0.012, 0.003, 0.7) for f in (loss, in_float))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-3), found, expected)

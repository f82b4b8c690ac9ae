"""With `out_scale` alone, a result that is never negative uses all the codes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxq
from jaxq.ops.signs import is_never_negative

X = np.float32([[9, 0, 0], [-4, 0.5, 0.75]])
EYE = np.eye(3, dtype=np.float32)
OPS = {
    "softmax": (jaxq.softmax, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    "sigmoid": (lambda q, **out: jaxq.elementwise(jax.nn.sigmoid, q, **out), 1 / (1 + np.exp(-X))),
    "add_relu": (lambda q, **out: jaxq.add_relu(q, 0.125, **out), (X + 0.125).clip(0)),
    "matmul": (lambda q, **out: jaxq.matmul(q, EYE, activation=jax.nn.relu, **out), X.clip(0)),
    "conv": (lambda q, **out: jaxq.conv(q[None], EYE[None], activation=jax.nn.relu6, **out)[0], X.clip(0, 6)),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "conv")) for x in OPS])
@pytest.mark.one_quick_case
def test_the_zero_point_defaults_to_the_lowest_code(name):
    (op, exact), q = OPS[name], jaxq.quantize(X, 0.25)
    assert_allclose(jaxq.dequantize(op(q, out_scale=1 / 256)), exact.clip(0, 255 / 256), atol=0.5 / 256)
    assert_allclose(jaxq.dequantize(op(q, out_scale=1 / 256, out_zero_point=0)).max(), 127 / 256)


def test_other_results_and_types_keep_the_zero_point_0():
    q = jaxq.quantize(X, 0.25)
    assert_allclose(jaxq.dequantize(jaxq.elementwise(jnp.tanh, q, 1 / 127)), np.tanh(X), atol=0.5 / 127)
    for dtype in jaxq.qint32, jnp.float8_e4m3fn:
        assert jaxq.softmax(q, out_scale=1 / 256, out_dtype=dtype).zero_point == 0


NEVER_NEGATIVE = [
    *(getattr(jax.nn, name) for name in ("sigmoid", "hard_sigmoid", "relu", "relu6", "softplus", "softmax")),
    jnp.exp,
    jnp.abs,
    lambda x: x * x,
    lambda x: jax.nn.relu(x) ** 3,
    lambda x: 1 - jax.nn.sigmoid(x),
    lambda x: (jnp.tanh(x) + 1) / 2,
    lambda x: jnp.log(1 + x**2),
    lambda x: jnp.clip(x, 0, 1),
    lambda x: lax.clamp(0.0, x, 1.0),
    lambda x: jnp.where(x > 0, 1.0, 0.5),
]
SOMETIMES_NEGATIVE = [
    *(getattr(jax.nn, name) for name in ("gelu", "silu", "elu", "leaky_relu", "hard_swish", "log_sigmoid")),
    lambda x: x**3,
    lambda x: jax.nn.relu(x) - 1e-3,
    lambda x: -1 * jnp.exp(x),
    lambda x: jnp.log(jnp.abs(x)),
    lambda x: jnp.minimum(jnp.exp(x), x),
    lambda x: jnp.where(x > 500, -1.0, 1.0),
    lambda x: jnp.where(jnp.isnan(jnp.sqrt(x)), -1.0, 1.0),
    lambda x: jnp.abs(x.astype(jnp.int8)).astype(jnp.float32),
    lambda x: jnp.abs(x) * np.linspace(-1, 1, len(x)),
]


@pytest.mark.parametrize("fn", NEVER_NEGATIVE + SOMETIMES_NEGATIVE)
def test_what_is_proved_of_a_function_is_what_its_values_show(fn):
    x = np.float32([-1000, -128, -3, -0.5, 0, 0.5, 3, 1000])
    assert is_never_negative(fn, x.shape) == (not (jax.jit(fn)(x) < 0).any()) == (fn in NEVER_NEGATIVE)

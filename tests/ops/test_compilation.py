"""What XLA makes of the ops."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle

SIZE = 2**18
CODES = np.random.default_rng(0).integers(-128, 128, (SIZE // 256, 256), np.int8)
OPS = {
    "quantize": lambda q, x, s: jaxq.quantize(x, s, 1),
    "minmax": lambda q, x, s: jaxq.quantize(x, dtype=jaxq.quint4, axis=1, block_size={0: 3}),
    "int32": lambda q, x, s: jaxq.dequantize(jaxq.quantize(x.astype(jnp.float16), s, 1, jnp.int32), jnp.bfloat16),
    "fake_quantize": lambda q, x, s: jaxq.fake_quantize(x, s),
    "dequantize": lambda q, x, s: jaxq.dequantize(q),
    "requantize": lambda q, x, s: jaxq.requantize(q, s),
    "add": lambda q, x, s: jaxq.add(q, q, s, alpha=s),
    "add_relu": lambda q, x, s: jaxq.add_relu(q, x, s),
    "sub": lambda q, x, s: jaxq.sub(q, x),
    "mul": lambda q, x, s: jaxq.mul(q, q, s),
    "relu": lambda q, x, s: jaxq.relu(q),
    "relu6": lambda q, x, s: jaxq.relu6(q),
    "hardtanh": lambda q, x, s: jaxq.hardtanh(q, -1, s),
    "leaky_relu": lambda q, x, s: jaxq.leaky_relu(q, s),
    "prelu": lambda q, x, s: jaxq.prelu(q, np.ones(3)),
    "concatenate": lambda q, x, s: jaxq.concatenate([q, q]),
    "elementwise": lambda q, x, s: jaxq.elementwise(jax.nn.gelu, q, s),
    "softmax": lambda q, x, s: jaxq.softmax(q, -1, s),
    "pad": lambda q, x, s: jaxq.pad(q, 1),
    "resize": lambda q, x, s: jaxq.resize(q, (8, 5), "linear", s),
    "write": lambda q, x, s: q.at[np.array([0, 2])].set(s),
    "shape": lambda q, x, s: jaxq.batched(q[np.array([1, 0]), 1:].T.reshape(-1)),
}


def arguments():
    return jaxq.QTensor(CODES[:4, :3], 0.5), np.ones((4, 3), np.float32), np.float32(0.25)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.slow
def test_lowers_for_accelerators_forward_and_backward(name):
    def loss(x, scale):
        result = OPS[name](jaxq.quantize(x, scale), x, scale)
        return jaxq.add(result, 1).sum().astype(jnp.float32)

    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*arguments()[1:])
    for platform in "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "custom_call" not in text and "f64" not in text


@pytest.mark.parametrize("name", [name for name in OPS if name not in ("minmax", "int32", "shape")])
def test_an_op_is_one_compiled_call(name):
    jaxpr = jaxq.differentiable(jax.make_jaxpr(OPS[name]))(*arguments())
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["jit"]


def chain(a, b, scale, zero_point):
    return jaxq.leaky_relu(jaxq.relu6(jaxq.add(a, b, scale, zero_point)), 0.1)


def test_a_chain_keeps_no_float_copy():
    q = jaxq.QTensor(CODES, 0.1, 3)
    memory = jax.jit(chain).lower(q, q, 0.2, -5).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * SIZE  # a float copy is 4 * SIZE
    assert memory.output_size_in_bytes < 1.01 * SIZE


def test_a_new_scale_does_not_recompile(caplog):
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(chain, 1))

    def run(scale, zero_point):
        q = jaxq.quantize(np.ones(11, np.float32), scale, zero_point)
        chex.assert_trees_all_equal(jitted(q, q, scale, zero_point), chain(q, q, scale, zero_point))

    with jax.log_compiles():
        run(0.1, 0)
        assert "Compiling" in caplog.text
        caplog.clear()
        run(0.3, 7)
    assert "Compiling" not in caplog.text


def test_a_donated_buffer_is_reused():
    a, b = jaxq.quantize(CODES, 1.0), jaxq.QTensor(CODES, 0.3, 3)
    codes = a.int_repr
    address = codes.unsafe_buffer_pointer()
    total = jax.jit(jaxq.add, donate_argnums=0)(a, b, 2.0)
    assert codes.is_deleted()
    assert total.int_repr.unsafe_buffer_pointer() == address
    assert_array_equal(total.int_repr, oracle.add((CODES, 1, 0), (CODES, 0.3, 3), 2, 0, jaxq.qint8))


def test_donating_a_result_spares_what_it_was_made_from():
    grid = jaxq.QParams(np.full((4, 1), 0.5), np.ones((4, 1), int))
    q = jaxq.quantize(np.ones((4, 3)), grid)
    for result in jaxq.relu(q), jaxq.QTensor(CODES[:4, :3], grid), jaxq.requantize(q, q.qparams):
        jax.jit(jaxq.relu, donate_argnums=0)(result)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((q, grid)))


def test_sharding_does_not_change_a_bit():
    mesh = jax.sharding.Mesh(jax.devices()[: 4 if jax.device_count() >= 4 else 1], "rows")
    x = CODES[:64] * np.float32(0.05)

    @jax.jit
    def model(x):
        return jaxq.add(jaxq.quantize(x), jaxq.quantize(x, 0.1), 0.2)

    found = model(jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows"))))
    scale, _ = oracle.minmax(x, jaxq.qint8, symmetric=True)
    a, b = ((oracle.quantize(x, s, 0, jaxq.qint8), s, 0) for s in (scale, 0.1))
    assert_array_equal(found.int_repr, oracle.add(a, b, 0.2, 0, jaxq.qint8))

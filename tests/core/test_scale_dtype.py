"""Scales in bfloat16 and float16, against NumPy and ml_dtypes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

X = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
BLOCKS = {"dtype": jaxq.qint4, "axis": 0, "block_size": {1: 32}}
halves = pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])


@halves
def test_codes_are_rounded_against_the_stored_scale(half):
    scale = np.random.default_rng(1).uniform(1e-6, 0.05, (8, 64)).astype(np.float32) ** np.float32([1, 0.2] * 32)
    stored, x = scale.astype(half).astype(np.float32), 90 * X * scale
    for quantize in jaxq.quantize, jax.jit(jaxq.quantize, static_argnames=("axis", "scale_dtype")):
        q = quantize(x, scale, axis=(0, 1), scale_dtype=half)
        np.testing.assert_array_equal(q.scale, stored)
        np.testing.assert_array_equal(q.int_repr, np.clip(np.rint(x / stored), -128, 127))
        np.testing.assert_array_equal(jaxq.dequantize(q), np.float32(q.int_repr) * stored)
    assert q.scale_dtype == half


@halves
def test_int4_in_blocks_of_32_takes_four_and_a_half_bits(half):
    q = jaxq.pack(jaxq.quantize(X, **BLOCKS, scale_dtype=half))
    assert q.nbytes == X.size * 4.5 / 8 + 4  # and one zero point
    covering = abs(X).reshape(8, 2, 32).max(-1) / 7
    assert ((covering <= q.scale) & (q.scale <= covering * (1 + float(jnp.finfo(half).eps)))).all()


OPS = {
    "add": lambda q: jaxq.add(q, q),
    "mul": lambda q: jaxq.mul(q, X, 0.1),
    "relu": jaxq.relu,
    "matmul": lambda q: jaxq.matmul(X, q.T),
    "integer matmul": lambda q: jaxq.matmul(jaxq.quantize(X), q.T),
    "index": lambda q: q[np.int32([5, 1]), 3:40],
    "reshape": lambda q: q.reshape(2, 4, 64),
    "concatenate": lambda q: jaxq.concatenate([q, jaxq.quantize(X, **BLOCKS)]),
    "pad": lambda q: jaxq.pad(q, ((1, 1), (0, 0))),
    "write a part": lambda q: q.at[1, 3:9].set(X[0, :6]),
    "mean": lambda q: jaxq.mean(q, 1, out_scale=0.01),
    "softmax": jaxq.softmax,
    "scan": lambda q: jax.lax.map(jaxq.dequantize, jaxq.batched(q)),
}


@pytest.mark.slow
@halves
@pytest.mark.parametrize("name", OPS)
def test_ops_see_the_values_of_float32_scales(name, half):
    q = jaxq.quantize(X, **BLOCKS, scale_dtype=half)
    found, wanted = (OPS[name](jaxq.pack(x)) for x in (q, jaxq.QTensor(q.int_repr, q.scale, **BLOCKS)))
    np.testing.assert_array_equal(*(jaxq.dequantize(x) if isinstance(x, jaxq.QTensor) else x for x in (found, wanted)))


@pytest.mark.slow
@halves
def test_a_write_chooses_a_scale_that_can_be_stored(half):
    cache = jaxq.quantize(0 * X, **BLOCKS, scale_dtype=half).at[2].set(X[2])
    np.testing.assert_array_equal(jaxq.dequantize(cache)[2], jaxq.fake_quantize(X, **BLOCKS, scale_dtype=half)[2])


@pytest.mark.slow
def test_a_learned_scale_has_the_gradient_of_the_stored_one():
    def gradient(scale, **options):
        return jax.grad(lambda scale: jnp.sin(jaxq.fake_quantize(X, scale, **options)).sum())(scale)

    stored = np.float32(jnp.bfloat16(0.013))
    np.testing.assert_allclose(gradient(np.float32(0.013), scale_dtype=jnp.bfloat16), gradient(stored), 1e-6)


@halves
def test_such_scales_are_saved_and_pickled(half, tmp_path):
    q = jaxq.pack(jaxq.quantize(X, **BLOCKS, scale_dtype=half))
    jaxq.save(path := tmp_path / "tree", tree := [q, q.qparams])
    for loaded, grid in jaxq.load(path), pickle.loads(pickle.dumps(tree)):
        assert loaded.scale_dtype == grid.scale_dtype == half
        np.testing.assert_array_equal(jaxq.dequantize(loaded), jaxq.fake_quantize(X, grid))


@pytest.mark.slow
@halves
def test_a_model_with_such_scales(half):
    recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=32, scale_dtype=half), None)
    plan = jaxq.prepare(lambda w, x: x @ w.T, X, X, recipe=eval(repr(recipe)))
    qstate = plan.calibrate(X)
    moved = plan.gptq(X, qstate, [X])
    qmodel = plan.convert(moved, qstate)
    assert qmodel["params"]["params"].scale_dtype == half
    np.testing.assert_array_equal(jaxq.dequantize(qmodel["params"]["params"]), moved)
    np.testing.assert_array_equal(plan.infer(qmodel, X), plan.apply(moved, qstate, X))


def test_a_scale_that_float16_cannot_hold():
    for make in (
        lambda: jaxq.quantize(X, 1e5, scale_dtype=jnp.float16),
        lambda: jaxq.quantize(X * 1e8, scale_dtype=jnp.float16),
    ):
        with pytest.raises(ValueError, match=r"overflows float16.*bfloat16"):
            make()
    with pytest.warns(jaxq.QuantizationWarning, match="underflows float16"):
        jaxq.quantize(X * 1e-9, scale_dtype=jnp.float16)
    traced = jax.jit(lambda x: jaxq.fake_quantize(x, scale_dtype=jnp.float16))(X * 1e8)
    assert np.isnan(traced).all()
    with pytest.raises(TypeError, match="scale_dtype must be"):
        jaxq.quantize(X, scale_dtype=jnp.int8)

"""`ragged_dot` against a loop over the experts in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype(np.float32) for shape in ((11, 8), (4, 8, 6)))
SIZES = np.int32([5, 0, 1, 3])  # an idle expert, and two rows left over


def by_expert(x, w, sizes):
    experts = np.repeat(np.arange(len(w)), sizes)
    return np.pad(np.einsum("mk,mkn->mn", x[: len(experts)], w[experts]), ((0, len(x) - len(experts)), (0, 0)))


def values(q):
    return np.float64(jaxq.dequantize(q) if isinstance(q, jaxq.QTensor) else q)


OPERANDS = {
    "weight-only": lambda: (X, jaxq.quantize(W, axis=(0, 2))),
    "packed blocks": lambda: (X, jaxq.pack(jaxq.quantize(W, dtype=jaxq.quint4, axis=(0, 2), block_size={1: 4}))),
    "per token": lambda: (jaxq.quantize(X, axis=0), jaxq.quantize(W.swapaxes(1, 2), axis=(0, 1)).transpose(0, 2, 1)),
    "float experts": lambda: (jaxq.quantize(X, dtype=jaxq.quint8), W),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * bool(i)) for i, x in enumerate(OPERANDS)])
def test_each_row_meets_its_expert(name):
    x, w = OPERANDS[name]()
    for sizes in SIZES, np.int32([0, 0, 0, 11]), 0 * SIZES:
        np.testing.assert_allclose(jaxq.ragged_dot(x, w, sizes), by_expert(values(x), values(w), sizes), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3, 600])
def test_codes_are_those_of_exact_sums(rows):
    x, w = RNG.integers(-128, 128, (rows, 8)), RNG.integers(-8, 8, (4, 8, 6))
    sizes = RNG.multinomial(rows, [0.6, 0.1, 0.1, 0.2])
    operands = jaxq.QTensor(np.int8(x), 0.5), jaxq.QTensor(np.int8(w), 0.25, dtype=jaxq.qint4)
    found = jax.jit(lambda sizes: jaxq.ragged_dot(*operands, sizes, 2.0, 3))(sizes)
    np.testing.assert_array_equal(found.int_repr, np.clip(np.rint(by_expert(x, w, sizes) / 16) + 3, -128, 127))


@pytest.mark.slow
def test_gradients_are_those_of_the_float_product():
    cotangent, experts = RNG.normal(size=(11, 6)).astype(np.float32), np.repeat(np.arange(4), SIZES)
    dx, dw = jax.grad(lambda x, w: (jaxq.ragged_dot(x, jaxq.quantize(w, 0.1), SIZES) * cotangent).sum(), (0, 1))(X, W)
    np.testing.assert_allclose(dx, by_expert(cotangent, np.rint(W / 0.1).swapaxes(1, 2) * 0.1, SIZES), atol=1e-5)
    np.testing.assert_allclose(dw, np.einsum("me,mk,mn->ekn", np.eye(4)[experts], X[:9], cotangent[:9]), atol=1e-5)


def test_bad_arguments():
    w = jaxq.quantize(W)
    for sizes, said in (SIZES[:3], r"shape \(4,\)"), (2 * SIZES, "11 rows at most"), (-SIZES, "0 or more"):
        with pytest.raises(ValueError, match=said):
            jaxq.ragged_dot(X, w, sizes)
    with pytest.raises(TypeError, match="must hold integers"):
        jaxq.ragged_dot(X, w, jnp.ones(4))
    with pytest.raises(ValueError, match=r"\[E, K, N\]"):
        jaxq.ragged_dot(X, w.transpose(0, 2, 1), SIZES)

"""Binary weights: minus and plus the scale, eight to a byte."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest

import jaxq
from tests.helpers import calibrated, normal, shipped

BINARY = jaxq.QType(1)
W, X = normal(0, 32, 16), normal(1, 6, 32)


def signs(x):
    return np.where(x >= 0, np.float32(1), np.float32(-1))


def test_values_codes_and_bytes(tmp_path):
    w = np.where(abs(W) < 0.1, 0, W)
    q = jaxq.pack(jaxq.quantize(w, 0.5, dtype=BINARY))
    np.testing.assert_array_equal(jaxq.dequantize(q), signs(w) / 2)
    np.testing.assert_array_equal(jax.tree.leaves(q)[0], np.packbits(w >= 0, axis=1, bitorder="little"))
    jaxq.save(tmp_path / "w.jaxq", q)
    loaded = jaxq.load(tmp_path / "w.jaxq")
    assert loaded.dtype == BINARY and (loaded.int_repr == (w >= 0)).all()
    np.testing.assert_array_equal(jaxq.dequantize(q.T[3:, 1:].at[0, 0].set(-3))[0, :2], [-0.5, signs(w)[2, 3] / 2])


@pytest.mark.one_quick_case
@pytest.mark.parametrize("block_size", [None, {0: 8}])
@pytest.mark.parametrize("rows", [6, 1])
def test_products(block_size, rows):
    q = jaxq.pack(jaxq.quantize(W, jaxq.choose_qparams(W, BINARY, axis=1, block_size=block_size, method="mse")))
    # The scale with the least squared error is the mean magnitude.
    means = abs(W).reshape(-1, 8 if block_size else 32, 16).mean(1).repeat(8 if block_size else 32, 0)
    np.testing.assert_allclose(values := np.asarray(jaxq.dequantize(q)), signs(W) * means, rtol=0.02)
    np.testing.assert_allclose(jaxq.matmul(X[:rows], q), X[:rows] @ values, atol=1e-5)
    x = jaxq.quantize(X[:rows])
    np.testing.assert_allclose(jaxq.matmul(x, q), np.asarray(jaxq.dequantize(x)) @ values, atol=1e-5)


@pytest.mark.slow
def test_a_convolution_pads_a_binary_image_with_zeros():
    image, kernel, numbers = normal(0, 2, 5, 8), normal(1, 3, 8, 4), ("NHC", "HIO", "NHC")
    found = jaxq.conv(
        *(jaxq.quantize(x, 1.0, dtype=BINARY) for x in (image, kernel)), padding="SAME", dimension_numbers=numbers
    )
    exact = jax.lax.conv_general_dilated(signs(image), signs(kernel), (1,), "SAME", dimension_numbers=numbers)
    np.testing.assert_array_equal(found, exact)


@pytest.mark.slow
def test_stochastic_rounding_is_unbiased():
    found = jaxq.fake_quantize(jnp.full(40_000, 0.3), 1.0, dtype=BINARY, key=jax.random.key(0))
    assert set(np.unique(found)) == {-1, 1} and abs(found.mean() - 0.3) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"full_integer": True}, {"activations": None}, {"gradients": jaxq.Spec(jaxq.qint8)}]
)
def test_a_model_learns_its_signs_and_ships(options, tmp_path):
    x, teacher = normal(2, 256, 32), signs(normal(3, 32, 16)) * 0.8
    plan, qstate = calibrated(lambda w, x: x @ w, W, x, recipe=jaxq.Recipe(jaxq.Spec(BINARY), **options))
    assert eval(repr(plan.recipe)) == plan.recipe
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-2, 300))

    @jax.jit
    def step(trained, state):
        gradients = jax.grad(lambda trained: jnp.square(plan.apply(*trained, x) - x @ teacher).mean())(trained)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(trained, updates), state

    trained, state = (W, qstate), optimizer.init((W, qstate))
    for _ in range(300):
        trained, state = step(trained, state)
    qmodel = plan.convert(*trained)
    assert (signs(jaxq.dequantize(qmodel["params"]["params"])) == signs(teacher)).mean() > 0.99
    assert jax.tree.leaves(qmodel["params"]["params"])[0].nbytes == W.size // 8
    jaxq.onnx.save(tmp_path / "model.onnx", plan, qmodel, x)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    assert np.isclose(found, shipped(plan, *trained, x), atol=1e-4).mean() > 0.999


def test_what_needs_a_zero_is_refused():
    with pytest.raises(TypeError, match=r"code for zero.*Requantize"):
        jaxq.pad(jaxq.quantize(W, dtype=BINARY), 1)
    with pytest.raises(ValueError, match="activations cannot be binary"):
        jaxq.Recipe(activations=jaxq.Spec(BINARY))
    with pytest.raises(ValueError, match="gradients need a signed type"):
        jaxq.Recipe(gradients=jaxq.Spec(BINARY))

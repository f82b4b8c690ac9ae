"""A tensor whose groups are scattered, through every op that reads its stored bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.helpers import normal
from tests.io.hf.helpers import CHECKPOINTS, DOWN, raw_tensors


@pytest.fixture(scope="module")
def pair():
    """With its values from the file's own numbers."""
    stored = raw_tensors(CHECKPOINTS / "gptq_act_order/model.safetensors")
    words, zeros, scales, groups = (stored[f"{DOWN}.{part}"] for part in ("qweight", "qzeros", "scales", "g_idx"))
    codes = ((words[:, None] >> 4 * np.arange(8)[:, None]) & 15).reshape(96, 64)
    zeros = ((zeros[..., None] >> 4 * np.arange(8)) & 15).reshape(3, 64) + 1
    values = np.float32(codes - zeros[groups]) * np.float32(scales)[groups]
    return jaxq.hf.load(CHECKPOINTS / "gptq_act_order")[f"{DOWN}.weight"], values.T


@pytest.mark.parametrize(
    "ours, expected, stays_small",
    [
        (lambda q: q.T[:, 3:20], lambda x: x.T[:, 3:20], True),
        (lambda q: q[np.array([5, 1])], lambda x: x[[5, 1]], True),
        (lambda q: q.reshape(2, 32, 96), lambda x: x.reshape(2, 32, 96), True),
        (lambda q: jaxq.pack(jaxq.unpack(q)), lambda x: x, True),
        (lambda q: jaxq.concatenate([q[None], q[None, ::-1]]), lambda x: np.stack([x, x[::-1]]), True),
        (lambda q: jax.vmap(jaxq.relu)(jaxq.batched(q)), lambda x: x.clip(0), False),
        (lambda q: q[:, 7:50].reshape(-1), lambda x: x[:, 7:50].ravel(), False),
        (lambda q: q.reshape(64, 2, 48), lambda x: x.reshape(64, 2, 48), False),
        (lambda q: q.at[0].set(q[1]), lambda x: x[[1, *range(1, 64)]], False),
        (lambda q: jaxq.pad(jaxq.concatenate([q, q], 1), 1), lambda x: np.pad(np.hstack([x, x]), 1), False),
    ],
)
@pytest.mark.slow
def test_moves(pair, ours, expected, stays_small):
    result = ours(pair[0])
    np.testing.assert_array_equal(jaxq.dequantize(result), expected(pair[1]))
    assert ("act-order" in repr(result)) == stays_small


@pytest.mark.slow
def test_products_and_their_gradient(pair):
    (q, values), x = pair, normal(0, 3, 96)
    codes = jaxq.quantize(x, axis=0)
    np.testing.assert_allclose(jaxq.einsum("mk,nk->mn", x, q), x @ values.T, atol=1e-5)
    np.testing.assert_allclose(jaxq.matmul(q, codes.T), values @ np.asarray(jaxq.dequantize(codes)).T, atol=1e-5)
    np.testing.assert_allclose(jaxq.matmul(x[:, :64], q), x[:, :64] @ values, atol=1e-5)
    np.testing.assert_allclose(jaxq.matmul(q, q.T), values @ values.T, atol=1e-5)
    gradient = jax.grad(jaxq.differentiable(lambda x: jaxq.matmul(x, jaxq.live(q).T).sum()))(x)
    np.testing.assert_allclose(gradient[0], values.sum(0), atol=1e-5)
    program = str(jax.make_jaxpr(lambda x, q: jaxq.matmul(x, q.T))(x, q))
    assert "sort" not in program.replace("indices_are_sorted", "")  # the weights are read as they are stored


def test_printing_and_exporting(pair):
    q, _ = pair
    assert " ".join(f"{code:2}" for code in q.int_repr[0, :3]) in repr(q) and "act-order" in q._repr_html_()
    exported = jax.export.deserialize(jax.export.export(jax.jit(jaxq.dequantize))(q).serialize())
    np.testing.assert_array_equal(exported.call(q), pair[1])
    with pytest.raises(ValueError, match=r"act-order QTensor was mapped"):
        jaxq.dequantize(jax.tree.map(lambda x: jnp.split(x, 3, 1)[0], q))

"""Lookups, and arithmetic on plain integers. Both sets of kernels must give what JAX does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import calibrated, decibels, normal
from tests.io.litert.helpers import loaded, recipe, run

W, X, IDS = normal(0, 8, 8, scale=0.4), normal(1, 3, 5, 8), np.int32([2, 0, 4])


def results(folder, fn, *args, weights=jaxq.qint8):
    """Those of `infer`, of the reference kernels and of the default ones."""
    plan, qstate = calibrated(fn, W, *args, recipe=recipe(weights))
    jaxq.litert.save(path := folder / "model.tflite", plan, qmodel := plan.convert(W, qstate), *args)
    return plan.infer(qmodel, *args), run(loaded(path), *args), run(loaded(path, reference=False), *args)


@pytest.mark.slow
def test_indices_on_several_axes(tmp_path):
    def model(w, x, ids):
        h = x @ w
        return [
            *(h[jnp.arange(3), ids], h[:, ids], h[ids, :, ids], h[ids[0]]),
            jnp.take_along_axis(h, ids[:, None, None], 1),
            jax.vmap(lambda h, i: lax.dynamic_slice(h, (i, i), (2, 3)))(h, ids),
            h.at[ids, 2 * ids].get(mode="fill", fill_value=3.0),
            lax.pad(h, h.max(), [(0, 0, 0), (1, -1, 1), (0, 2, 0)]),
            lax.select_n(ids.clip(0, 2), h[:, 0, 0], h[:, 1, 0], h[:, 2, 0]),
        ]

    for expected, reference, default in zip(*results(tmp_path, model, X, IDS), strict=True):
        np.testing.assert_array_equal(reference, expected)
        assert decibels(expected, default) > 35


@pytest.mark.parametrize("look_up", [lambda w, ids: w[ids], jax.vmap(lambda w, i: w[i], (None, 0))])
@pytest.mark.one_quick_case
def test_a_table_of_4_bits(look_up, tmp_path):
    def model(w, ids):
        return look_up(w, ids) @ w.T, jnp.sin(look_up(w, ids)[:, None] * w)

    for expected, reference, default in zip(*results(tmp_path, model, IDS, weights=jaxq.qint4), strict=True):
        assert decibels(expected, reference) > 100 and decibels(expected, default) > 35


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.uint32, np.int32])
@pytest.mark.one_quick_case
def test_integers_of_every_width_wrap_and_saturate(dtype, tmp_path):
    def model(w, x, n, large):
        moved = jnp.pad(jnp.concatenate([n, n[::-1]]), 1).T, n[n[:, 1].clip(0, 1)], jnp.where(n > 3, n, n[::-1])
        sums = n.sum(0, dtype), n.cumsum(1, dtype), n.max(0), n.argmin(1)
        quotient = n if dtype is np.uint32 else lax.div(n, dtype(7))  # `prepare` refuses that one.
        return x @ w, n - 100, n * 3, quotient, -n, n.clip(4, 90), *moved, *sums, large.astype(dtype)

    n, large = dtype([[0, 3, 127], [120, 99, 5]]), np.float32([-1e10, -200, -1.5, np.nan, 200, 1e10])
    for expected, *found in list(zip(*results(tmp_path, model, X, n, large), strict=True))[1:]:
        np.testing.assert_array_equal(found, [expected, expected])

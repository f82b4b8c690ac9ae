"""Percentile and error-searched ranges, and `sqnr`, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

X = np.random.default_rng(0).laplace(0.3, 1, (200, 3)).astype(np.float32)
# Each granularity, with the values of every scale in the order of the scales.
GROUPS = [
    ({}, [X.ravel()]),
    ({"axis": 1}, list(X.T)),
    ({"axis": 1, "block_size": {0: 128}}, [*X[:128].T, *X[128:].T]),
]


def squared_error(x, scale, zero_point, dtype):
    codes = np.clip(np.rint(x / scale) + zero_point, dtype.qmin, dtype.qmax)
    return (((codes - zero_point) * scale - x) ** 2).sum(-1)


@pytest.mark.parametrize(("named", "groups"), GROUPS)
@pytest.mark.one_quick_case
def test_percentile_matches_numpy(named, groups):
    symmetric = jaxq.choose_qparams(X, method="percentile", percentile=95, **named)
    np.testing.assert_allclose(symmetric.scale.ravel(), [np.percentile(abs(g), 95) / 127 for g in groups], 1e-4)
    affine = jaxq.choose_qparams(X, jaxq.quint8, method="percentile", percentile=95, **named)
    np.testing.assert_allclose(affine.scale.ravel(), [np.ptp(np.percentile(g, [5, 95])) / 255 for g in groups], 1e-4)


@pytest.mark.parametrize(
    ("named", "groups", "dtype"), [(*GROUPS[0], jaxq.quint4), (*GROUPS[1], jaxq.qint2), (*GROUPS[2], jaxq.quint4)]
)
@pytest.mark.one_quick_case
def test_mse_is_near_an_exhaustive_search_and_no_worse_than_minmax(named, groups, dtype):
    found = jax.jit(lambda x: jaxq.choose_qparams(x, dtype, method="mse", **named))(X)
    plain = jaxq.choose_qparams(X, dtype, **named)
    leaves = (np.broadcast_to(leaf, found.scale.shape).ravel() for leaf in jax.tree.leaves((found, plain)))
    for group, scale, zero_point, full_scale, full_zero_point in zip(groups, *leaves, strict=True):
        scales = np.linspace(0.02, 1, 300)[:, None] * full_scale
        best = min(squared_error(group, scales, z, dtype).min() for z in ([0] if dtype.signed else range(16)))
        error = squared_error(group, scale, zero_point, dtype)
        assert error <= squared_error(group, full_scale, full_zero_point, dtype)
        assert error <= best * (1.01 if dtype.signed else 1.15)


@pytest.mark.parametrize("method", ["percentile", "mse"])
@pytest.mark.one_quick_case
def test_awkward_data_keeps_a_usable_range(method):
    def scale(x):
        return jaxq.choose_qparams(np.float32(x), method=method, percentile=75).scale

    assert scale([1, -np.inf, 2, np.nan, -3, np.inf]) == pytest.approx(scale([1, 2, -3]))
    assert scale([0, 0, 0, 0, 0, 127]) == 1
    assert scale([254] * 6) == 2
    assert scale([0] * 6) > 0 and scale([np.nan] * 6) > 0 and scale([]) > 0 and scale(254) == 2
    assert not jax.grad(lambda x: jaxq.choose_qparams(x, method=method).scale)(jnp.arange(3.0)).any()


@pytest.mark.parametrize("dtype", [jaxq.qint4, jaxq.quint2, jaxq.QType(3, narrow=True)])
def test_tight_clips_nothing_and_a_finer_grid_would(dtype):
    x = X * np.float32([1, -1, 1])
    found = jaxq.choose_qparams(x, dtype, symmetric=True, axis=1, method="tight")
    for factor, clips in (1, False), (0.98, True):
        codes = np.rint(x / (found.scale * factor)) + found.zero_point
        assert ((codes < dtype.qmin) | (codes > dtype.qmax)).any(0).tolist() == [clips] * 3
    observer = jaxq.Observer(dtype, symmetric=True, axis=1, method="tight")
    np.testing.assert_allclose(observer.qparams(observer.update(observer.init(x.shape), x)).scale, found.scale, 1e-6)


def test_bad_method_or_percentile():
    with pytest.raises(ValueError, match=r"'mse'.*got 'kl'"):
        jaxq.choose_qparams(X, method="kl")
    with pytest.raises(ValueError, match=r"percentile.*0\.999"):
        jaxq.choose_qparams(X, method="percentile", percentile=0.999)


def test_sqnr():
    q = jaxq.quantize(X, dtype=jaxq.qint4)
    rounded = np.asarray(jaxq.dequantize(q))
    expected = 10 * np.log10((X**2).sum() / ((X - rounded) ** 2).sum())
    for factor in 1, 1e30, 1e-30:
        assert jaxq.sqnr(X * factor, rounded * factor) == pytest.approx(expected, 1e-4)
    assert jaxq.sqnr(X, q) == pytest.approx(expected, 1e-4)
    assert jaxq.sqnr(X, X) == jaxq.sqnr(0 * X, 0 * X) == np.inf
    assert jaxq.sqnr([10.0, -np.inf], [9.0, -128.0]) == pytest.approx(20)
    with pytest.raises(ValueError, match="shape"):
        jaxq.sqnr(X, X[0])

"""Streaming observers against NumPy on all the data at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxq

BATCHES = (np.random.default_rng(0).laplace(0.3, 1, (8, 1000, 3)) * [1, 10, 0.01]).astype(np.float32)
ALL = BATCHES.reshape(-1, 3)
METHODS = ["minmax", "moving_average", "percentile", "mse"]


def observe(observer, batches):
    state = observer.init(np.shape(batches[0]))
    for batch in batches:
        state = observer.update(state, np.float32(batch))
    return observer.qparams(state)


@pytest.mark.parametrize("named", [{}, {"axis": -1}, {"axis": 1, "block_size": {0: 300}}])
@pytest.mark.one_quick_case
def test_minmax_in_a_scan(named):
    observer = jaxq.Observer(**named)
    state, _ = jax.lax.scan(lambda s, x: (observer.update(s, x), None), observer.init((1000, 3)), BATCHES)
    peaks = abs(BATCHES).max(0)
    peaks = np.maximum.reduceat(peaks, range(0, 1000, 300 if "block_size" in named else 1000))
    q = jaxq.quantize(BATCHES[0], observer.qparams(state))
    np.testing.assert_array_equal(q.scale, (peaks if named else peaks.max()) / np.float32(127))


def test_moving_average_starts_as_a_mean_and_skips_batches_with_no_range():
    observer = jaxq.Observer(method="moving_average", momentum=0.75)
    assert observe(observer, [[], [127], [], [np.nan], [635]]).scale == 3
    assert observe(observer, [[0], [127], [0], [127], [127], [635]]).scale == 2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("method", ["minmax", "percentile"])
@pytest.mark.one_quick_case
def test_a_mask_of_the_lowest_float_is_left_out(dtype, method):
    x, observer = jnp.array([127, 127, jnp.finfo(dtype).min], dtype), jaxq.Observer(method=method)
    for found in jaxq.choose_qparams(x, method=method), observer.qparams(observer.update(observer.init(), x)):
        assert found.scale == pytest.approx(1, 0.01)


@pytest.mark.parametrize("dtype", [jaxq.qint8, jaxq.quint8])
def test_percentile_ignores_an_outlier_whenever_it_comes(dtype):
    observer = jaxq.Observer(dtype, axis=1, method="percentile", percentile=99)
    outlier = np.full((1000, 3), -np.inf)
    outlier[0] = 1e12
    first, last = observe(observer, [outlier, *BATCHES]), observe(observer, [*BATCHES, outlier])
    np.testing.assert_array_equal(first.scale, last.scale)
    span = np.percentile(abs(ALL), 99, 0) if dtype.signed else np.ptp(np.percentile(ALL, [1, 99], 0), 0)
    np.testing.assert_allclose(first.scale[0], span / dtype.qmax, 0.01)


@pytest.mark.parametrize("dtype", [jaxq.qint2, jaxq.qint4, jaxq.qint8])
@pytest.mark.one_quick_case
def test_mse_is_near_an_exhaustive_search(dtype):
    x = ALL[:, 0]

    def error(scale):
        return ((np.clip(np.rint(x / scale), dtype.qmin, dtype.qmax) * scale - x) ** 2).sum()

    found = observe(jaxq.Observer(dtype, method="mse"), BATCHES[..., 0])
    assert error(float(found.scale)) < 1.04 * min(map(error, np.linspace(0.02, 1, 200) * abs(x).max() / dtype.qmax))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.one_quick_case
def test_empty_masked_and_constant_batches(method):
    observer = jaxq.Observer(jaxq.quint8, method=method)
    found = observe(observer, [np.zeros((0, 3)), [-1, 4.1, -np.inf, np.nan, np.finfo(np.float32).min]])
    assert (found.scale, found.zero_point) == (pytest.approx(0.02, 0.02), pytest.approx(50, abs=1))
    assert observe(observer, [[510] * 5]).scale == pytest.approx(2, 0.01)
    assert observe(observer, [[0] * 5]).scale > 0
    blind = observer.update(observer.init(), np.full(5, -np.inf, np.float32))
    with pytest.raises(ValueError, match="seen no finite value"):
        observer.qparams(blind)
    assert blind.seen == 0 and np.isnan(jax.jit(observer.qparams)(blind).scale)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batches_give_the_same_state(axis_type):
    observer = jaxq.Observer(axis=1, method="mse")
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(axis_type,))
    start = observer.init((1, 3))
    expected = observer.update(start, BATCHES[0])
    found = jax.jit(observer.update)(start, jax.device_put(BATCHES[0], NamedSharding(mesh, PartitionSpec("data"))))
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    assert jax.tree.map(jnp.shape, found) == jax.tree.map(jnp.shape, start)


def test_misuse():
    observer = jaxq.Observer(axis=1)
    with pytest.raises(ValueError, match=r"init\(x.shape\)"):
        observer.init()
    with pytest.raises(ValueError, match="needs scales of shape"):
        observer.update(observer.init((1, 4)), ALL)
    with pytest.raises(TypeError, match="state first"):
        observer.update(ALL, observer.init((1, 3)))
    with pytest.raises(ValueError, match="momentum"):
        jaxq.Observer(momentum=1)

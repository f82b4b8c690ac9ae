"""quantize, its kin and min-max, beside the formulas in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle

f32 = np.float32
SCALES = [0.1, 0.3, 0.2, 7.0, *np.exp(np.random.default_rng(0).uniform(-12, 6, 20)).tolist()]
TYPES = [
    jaxq.quint2,
    jaxq.QType(3, narrow=True),
    jaxq.qint4,
    jaxq.QType(7, signed=False, narrow=True),
    jaxq.quint8,
    jaxq.QType(11),
    jaxq.quint16,
    jaxq.qint32,
]


def around_ties(scale, reach=260):
    """Every tie within `reach` steps of zero, and the two floats on each side of it."""
    ties = (np.arange(-reach, reach, dtype=f32) + f32(0.5)) * f32(scale)
    return (ties.view(np.int32) + np.arange(-2, 3, dtype=np.int32)[:, None]).view(f32)


def codes(x, scale):
    return jaxq.quantize(x, scale, 3).int_repr


def codes_inside_grad(x, scale):
    def loss(x, scale):
        q = jaxq.quantize(x, scale, 3)
        return jaxq.dequantize(q).sum(), q

    return jax.grad(loss, (0, 1), has_aux=True)(x, scale)[1].int_repr


WAYS = {
    "eager": codes,
    "jit": jax.jit(codes),
    "vmap": jax.jit(jax.vmap(codes, (0, None))),
    "vmap of the scale": jax.jit(lambda x, scale: jax.vmap(codes, (None, 0))(x, jnp.full(2, scale))[1]),
    "grad": jax.jit(codes_inside_grad),
    "constant scale": lambda x, scale: jax.jit(lambda x: codes(x, scale))(x),
    "constant data": lambda x, scale: jax.jit(lambda scale: codes(x, scale))(scale),
    "all constant": lambda x, scale: jax.jit(lambda: codes(x, scale))(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.one_quick_case
def test_every_tie(way):
    for scale in SCALES[1:5] if "constant" in way else SCALES:
        x = around_ties(scale)
        assert_array_equal(WAYS[way](x, scale), oracle.quantize(x, scale, 3, jaxq.qint8))


def test_every_16_bit_tie():
    for scale in SCALES[:6]:
        x = around_ties(scale, 2**15 + 9)
        assert_array_equal(jaxq.quantize(x, scale, -5, jnp.int16).int_repr, oracle.quantize(x, scale, -5, jaxq.qint16))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: codes(jnp.full(4, x), scale),
        lambda x, scale: codes(jnp.full(4, x), 7.0),
        lambda x, scale: codes(jnp.full(4, 45.5), scale),
        lambda x, scale: codes(np.full(4, 45.5), scale),
        lambda x, scale: codes(jnp.full(4, 45.5), 7.0),
        lambda x, scale: codes(x, 7.0),
        lambda x, scale: codes(jnp.full(4, x.astype(jnp.int32) * 2 + 1), 14.0),
    ],
)
def test_a_repeated_value_is_divided_too(function):
    assert_array_equal(jax.jit(function)(45.5, 7.0), 6 + 3)  # times the reciprocal it is 7


def test_the_zero_point_is_added_after_rounding():
    x = f32([0.25, 0.75, 1.25, -0.25])
    assert_array_equal(jaxq.quantize_per_tensor(x, 0.5, 3, jnp.uint8).int_repr, [3, 5, 5, 3])
    assert_array_equal(jaxq.fake_quantize(x, 0.5, 3, jnp.uint8), [0, 1, 1, 0])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.one_quick_case
def test_every_width_saturates_and_round_trips(dtype):
    huge = f32([2.0**22, 1.5 * 2**22, 2.0**23, 1.5 * 2**23, 2.0**24, 2.0**29, 3e9, 1e30, 3.4028235e38, np.inf])
    x = np.concatenate([huge, -huge, huge / 4, -huge / 4, f32([np.nan, -np.nan]), around_ties(0.25, 20).ravel()])
    for zero_point in [max(dtype.qmin, 0), min(dtype.qmax, 2**16)]:
        q = jaxq.quantize(x, 0.25, zero_point, dtype)
        expected = oracle.quantize(x, 0.25, zero_point, dtype)
        exact = (np.abs(expected) < 2**24) | np.isin(expected, [dtype.qmin, dtype.qmax])
        assert q.int_repr.dtype.itemsize == (1 if dtype.bits <= 8 else 2 if dtype.bits <= 16 else 4)
        assert_array_equal(np.asarray(q.int_repr)[exact], expected[exact])
        np.testing.assert_allclose(q.int_repr, expected, rtol=2**-24)
        assert_array_equal(jaxq.dequantize(q), oracle.dequantize(q.int_repr, 0.25, zero_point))


def test_int32_codes_do_not_wrap_around_their_zero_point():
    ends = np.array([-(2**31), -1, 0, 2**24 + 1, 2**31 - 1], np.int32)
    q = jaxq.QTensor(np.tile(ends, (5, 1)), np.full(5, 0.3), ends, axis=0)
    assert_array_equal(jaxq.dequantize(q), oracle.dequantize(ends, 0.3, ends[:, None]))


def test_host_numbers_wider_than_32_bits_saturate():
    for x in np.array([2**32 + 1, -(2**40)]), [2**32 + 1, -(2**40)], np.array([1e300, -1e300]):
        assert_array_equal(jaxq.quantize(x, 1.0).int_repr, [127, -128])
        assert_array_equal(jaxq.add(jaxq.quantize([0.0, 0.0], 1.0), x, 1.0).int_repr, [127, -128])
    for x in 2**32 + 1, 1e300:
        assert jaxq.quantize(x, 1.0).int_repr == 127
        assert jaxq.mul(jaxq.quantize(1.0, 1.0), x, 1.0).int_repr == 127


@pytest.mark.parametrize(
    ("axis", "block_size", "counts"),
    [(-1, None, (1, 1, 4)), ((0, 2), None, (2, 1, 4)), (2, {1: 3}, (1, 3, 4)), (None, {-2: 4, 2: 3}, (1, 2, 2))],
)
@pytest.mark.one_quick_case
def test_granularities(axis, block_size, counts):
    rng = np.random.default_rng(1)
    x, scale, zero_point = rng.normal(size=(2, 7, 4)), rng.uniform(0.1, 0.4, counts), rng.integers(0, 16, counts)
    q = jaxq.quantize(x, scale.squeeze(), zero_point.squeeze(), jaxq.quint4, axis=axis, block_size=block_size)
    assert_array_equal(q.scale, scale.astype(f32), strict=True)
    full = [oracle.spread(leaf, block_size, x.shape) for leaf in (scale, zero_point)]
    assert_array_equal(q.int_repr, oracle.quantize(x, *full, jaxq.quint4))
    assert_array_equal(jaxq.dequantize(q), oracle.dequantize(q.int_repr, *full))
    assert_array_equal(jaxq.requantize(q, 0.3, 7).int_repr, oracle.quantize(jaxq.dequantize(q), 0.3, 7, jaxq.quint4))

    chosen = jaxq.quantize(x, dtype=jaxq.quint4, axis=axis, block_size=block_size)
    owner = np.broadcast_to(oracle.spread(np.arange(scale.size).reshape(counts), block_size, x.shape), x.shape)
    expected = np.array([oracle.minmax(x[owner == i], jaxq.quint4, False) for i in range(scale.size)])
    assert_array_equal(np.ravel(chosen.scale), expected[:, 0, 0])
    assert_array_equal(np.ravel(chosen.zero_point), expected[:, 1, 0])


@pytest.mark.parametrize(
    ("dtype", "symmetric"), [(jaxq.qint8, None), (jaxq.qint4, False), (jaxq.quint8, True), (jaxq.quint16, None)]
)
@pytest.mark.one_quick_case
def test_minmax_has_the_same_bits_however_it_is_called(dtype, symmetric):
    rng = np.random.default_rng(2)
    x = (rng.normal(size=(500, 3)) * np.exp(rng.normal(size=(500, 1)))).astype(f32)
    expected = oracle.minmax(x, dtype, dtype.signed if symmetric is None else symmetric, 1)

    def choose(x, axis=None):
        return jaxq.choose_qparams(x, dtype, symmetric=symmetric, axis=axis)

    for grid in choose(x, 0), jax.vmap(choose)(x), jax.jit(lambda: choose(x, 0))():
        assert_array_equal(np.ravel(grid.scale), expected[0].ravel())
        assert_array_equal(np.ravel(grid.zero_point), expected[1].ravel()[: grid.zero_point.size])


@pytest.mark.parametrize(
    ("x", "scale", "zero_point"),
    [
        (f32([510, 510, 510]), 2, 0),
        (f32([-510, -510, -510]), 2, 255),
        (f32([np.nan, np.inf, 510]), 2, 0),
        (f32([0, 0, 0]), 2.0**-60, 0),
        (f32([2e-37, 0, 0]), 2.0**-60, 0),
        (f32([-3e38, 0, 3e38]), 2.0**30, None),
        (np.float16([2e-6, 0, 0]), f32(np.float16(2e-6)) / f32(255), 0),
        (np.float16([-4e4, 0, 4e4]), f32(8e4) / f32(255), None),
        (np.zeros((0, 3), f32), 2.0**-60, 0),
    ],
)
def test_minmax_of_awkward_ranges(x, scale, zero_point):
    q = jaxq.quantize(x, dtype=jnp.uint8)
    assert q.scale == scale
    assert zero_point is None or q.zero_point == zero_point
    values = np.asarray(jaxq.dequantize(q))
    assert np.isfinite(values).all()
    assert_array_equal(values[x == 0], 0)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_widened_first(half):
    x = np.random.default_rng(3).normal(size=(2, 2000)).astype(f32) * f32([[1], [1e-6]])
    scale = f32([[1e-4], [1e-10]])
    expected = oracle.quantize(x.astype(half), scale, 0, jaxq.qint16)
    grid = jaxq.QParams(scale, dtype=jnp.int16)
    assert_array_equal(jaxq.quantize(x.astype(half), grid).int_repr, expected)
    # XLA would like to skip the cast.
    assert_array_equal(jax.jit(lambda x: jaxq.quantize(x.astype(half), grid))(x).int_repr, expected)
    rounded = oracle.dequantize(expected, scale).astype(half)
    assert_array_equal(jaxq.fake_quantize(x.astype(half), grid), rounded, strict=True)
    assert_array_equal(jaxq.dequantize(jaxq.quantize(x.astype(half), grid), half), rounded, strict=True)


def test_no_axes_and_no_values():
    assert_array_equal(jaxq.quantize(1.5, 0.5, 10).int_repr, np.int8(13), strict=True)
    empty = np.zeros((0, 3))
    assert jaxq.fake_quantize(empty, axis=1, block_size={0: 2}).shape == (0, 3)
    assert jaxq.fake_quantize(empty, axis=0).shape == (0, 3)


def test_byte_order_does_not_matter():
    for kind in "<f4", ">f4", ">f8", ">i2":
        assert_array_equal(jaxq.quantize(np.array([1, -3], kind), np.array(0.5, ">f4")).int_repr, [2, -6])


def test_a_traced_zero_point_does_not_wrap():
    assert jax.jit(lambda zero_point: jaxq.quantize(1.0, 1.0, zero_point))(np.uint32(2**32 - 1)).zero_point == 127


def test_traced_grids_are_brought_into_range():
    quantize = jax.jit(lambda scale, zero_point: jaxq.quantize(f32([0, 1]), scale, zero_point, jaxq.quint4))
    for given, expected in [
        ((-0.25, 99.0), (0.25, 15)),
        ((0.0, np.nan), (2.0**-60, 0)),
        ((1e20, 2.5), (2**30, 2)),
    ]:
        q = quantize(*given)
        assert (q.scale, q.zero_point) == expected
        assert_array_equal(q.int_repr, oracle.quantize([0, 1], *expected, jaxq.quint4))


@pytest.mark.parametrize("scale_dtype", [None, jnp.bfloat16, jnp.float8_e8m0fnu])
def test_a_learned_scale_below_zero_stands_for_its_magnitude(scale_dtype):
    x = f32([0.3, -1.1, 9])

    def total(scale):
        y = jaxq.fake_quantize(x, scale, dtype=jaxq.qint4, scale_dtype=scale_dtype)
        return y.sum(), y

    to_scale, y = jax.jit(jax.grad(total, has_aux=True))(-0.25)
    assert y.tolist() == [0.25, -1, 1.75]
    assert to_scale == pytest.approx(-((1 - 1.2) + (-4 + 4.4) + 7))


def test_a_scale_that_has_become_nan_shows_in_the_values():
    def results(scale):
        q = jaxq.quantize(f32([1, 2]), scale)
        return jaxq.dequantize(q), jaxq.dequantize(jaxq.relu6(q)), q @ q, f32([1, 1]) @ q, q + q

    assert all(np.isnan(result).all() for result in jax.jit(results)(np.nan))


def test_the_top_of_an_affine_range_keeps_its_gradient_where_the_zero_point_is_a_tie():
    def total(x):
        return (jaxq.fake_quantize(x, dtype=jaxq.quint2) + jaxq.dequantize(jaxq.quantize(x, dtype=jaxq.quint2))).sum()

    assert jax.jit(jax.grad(total))(f32([-3, 1, 3, np.inf])).tolist() == [2, 2, 2, 0]

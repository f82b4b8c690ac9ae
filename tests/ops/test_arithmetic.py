"""add, add_relu, sub and mul, beside the formulas in NumPy."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle

f32 = np.float32
# All 65,536 pairs of a signed and an unsigned code.
A, B = np.meshgrid(np.arange(-128, 128, dtype=np.int8), np.arange(256, dtype=np.uint8), indexing="ij")


def settings():
    """The scales of a, b and the result, their zero points, and alpha. Round scales put many sums on a tie."""
    yield (0.1, 0.3, 0.2), (0, 128, 0), 1.0
    yield (0.3, 0.1, 0.2), (-7, 100, 5), 3.0
    yield (0.02, 0.05, 0.1), (127, 0, -128), -0.7
    yield (0.1, 0.1, 0.2), (0, 128, 0), 0.0
    yield (2.0**-60, 2.0**30, 2.0**30), (0, 128, 0), 1.0
    rng = np.random.default_rng(0)
    for _ in range(8):
        zero_points = rng.integers([-128, 0, -128], [128, 256, 128]).tolist()
        yield tuple(rng.uniform(0.01, 0.2, 3).tolist()), tuple(zero_points), float(rng.normal())


def sums(a, b, scales, zero_points, alpha):
    a, b = jaxq.QTensor(a, scales[0], zero_points[0]), jaxq.QTensor(b, scales[1], zero_points[1])
    return [op(a, b, scales[2], zero_points[2], alpha=alpha) for op in (jaxq.add, jaxq.add_relu, jaxq.sub)]


def sums_inside_grad(a, b, scales, zero_points, alpha):
    def loss(scales, alpha):
        results = sums(a, b, scales, zero_points, alpha)
        return sum(jaxq.dequantize(q).sum() for q in results), results

    return jax.grad(loss, (0, 1), has_aux=True)(scales, alpha)[1]


WAYS = {
    "eager": sums,
    "jit": jax.jit(sums),
    "vmap": jax.jit(jax.vmap(sums, (0, 0, None, None, None))),
    "grad": jax.jit(sums_inside_grad),
    "constant grids": lambda a, b, *grids: jax.jit(lambda a, b: sums(a, b, *grids))(a, b),
    "constant inputs": lambda a, b, scales, zero_points, alpha: jax.jit(
        lambda out: sums(a[:, :1], b[:1], (*scales[:2], out), zero_points, alpha)
    )(scales[2]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.one_quick_case
def test_all_pairs_of_codes(way):
    for scales, zero_points, alpha in list(settings())[: 6 if way == "constant grids" else 2 if "con" in way else None]:
        a, b, out = zip((A, B, None), scales, zero_points)
        results = WAYS[way](A, B, scales, zero_points, alpha)
        for q, sign, relu in zip(results, [1, 1, -1], [False, True, False]):
            assert_array_equal(q.int_repr, oracle.add(a, b, *out[1:], jaxq.qint8, sign * alpha, relu))


@pytest.mark.parametrize("length", [1, 7, 65])
def test_the_length_does_not_matter(length):
    """Short arrays and the ends of long ones miss the vector code."""
    fused = (A + (B - 128.0) * np.float64(f32(0.1) / f32(0.3))).astype(f32) * (f32(0.3) / f32(0.2))
    expected = oracle.add((A, 0.3, 0), (B, 0.1, 128), 0.2, 0, jaxq.qint8)
    telling = np.flatnonzero(oracle.to_codes(fused, 0, jaxq.qint8) != expected)[:length]
    assert telling.size == length
    a, b = jaxq.QTensor(A.flat[telling], 0.3), jaxq.QTensor(B.flat[telling], 0.1, 128)
    assert_array_equal(jaxq.add(a, b, 0.2).int_repr, expected.flat[telling])


def test_mixed_types_and_granularities_broadcast():
    rng = np.random.default_rng(1)
    a = rng.integers(-8, 8, (3, 1, 7)), rng.uniform(0.1, 1, (3, 1, 3)), rng.integers(-8, 8, (3, 1, 3))
    b = rng.integers(0, 2**16, (5, 7)), rng.uniform(1e-4, 2e-4, (5, 1)), rng.integers(0, 2**16, (5, 1))
    out = rng.uniform(0.01, 0.1, (1, 3, 1)), rng.integers(-99, 99, (1, 3, 1))
    qa, qb = jaxq.QTensor(*a, jaxq.qint4, axis=0, block_size={2: 3}), jaxq.QTensor(*b, jaxq.quint16, axis=0)
    grid = jaxq.QParams(*out, jaxq.QType(10), block_size={1: 2})
    a = a[0], *(oracle.spread(leaf, {2: 3}, qa.shape) for leaf in a[1:])
    out = *(oracle.spread(leaf, {1: 2}, (3, 5, 7)) for leaf in out), grid.dtype
    assert_array_equal(jaxq.sub(qa, qb, grid, alpha=0.3).int_repr, oracle.add(a, b, *out, -0.3))
    assert_array_equal(jaxq.add_relu(qb, qa, grid).int_repr, oracle.add(b, a, *out, relu=True))
    product = oracle.dequantize(*a) * oracle.dequantize(*b)
    assert_array_equal(jaxq.mul(qa, qb, grid).int_repr, oracle.quantize(product, *out))


def test_int32_operands_are_exact_below_2_to_the_24():
    a, b = np.int32([2**23, -(2**23), 2**31 - 1]), np.int32([2**23 - 1, 1 - 2**23, 2**31 - 1])
    total = jaxq.add(jaxq.QTensor(a, 0.5), jaxq.QTensor(b, 0.5), 0.5)
    assert_array_equal(total.int_repr, np.int32([2**24 - 1, 1 - 2**24, 2**31 - 1]), strict=True)


def test_a_huge_alpha_saturates_but_spares_zeros():
    a, b = jaxq.QTensor(np.int8([1, 1, 1]), 2.0**-60), jaxq.QTensor(np.int8([-2, 0, 2]), 2.0**30)
    assert_array_equal(jaxq.add(a, b, 2.0**-60, alpha=1e30).int_repr, [-128, 1, 127])


@pytest.mark.parametrize("constant", [False, True])
def test_plain_operands_and_float_results_round_at_every_step(constant):
    """Neither an op's own steps nor the caller's next ones may fuse with it."""
    x = np.random.default_rng(2).normal(size=256).astype(f32)
    real = oracle.dequantize(B[0], 0.3, 100)

    def results(codes, x, scale=0.3, c=0.7):
        q = jaxq.QTensor(codes, scale, 100)
        floats = [jaxq.dequantize(q) + x, jaxq.dequantize(q) * c, q * x + x, q * c * c, c - q, q + x * x, (q + c) + c]
        floats += [jaxq.sub(x, q, alpha=c), jaxq.add_relu(q, q, alpha=c), jaxq.add(x, x, alpha=c)]
        return floats, [jaxq.add(q, x, 0.1, 9, alpha=c), jaxq.sub(c, q, 0.1, 9), jaxq.mul(q, c, 0.42, 9)]

    floats, tensors = jax.jit(results)(B[0], x, *(() if constant else (0.3, 0.7)))
    c = f32(0.7)
    expected = [real + x, real * c, real * x + x, real * c * c, c - real, real + x * x, (real + c) + c]
    expected += [x - c * real, np.maximum(real + c * real, 0), x + c * x]
    assert_array_equal(floats, expected, strict=True)
    for q, value, scale in zip(tensors, [real + c * x, c - real, real * c], [0.1, 0.1, 0.42]):
        assert_array_equal(q.int_repr, oracle.quantize(value, scale, 9, jaxq.quint8))


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul])
def test_operators_take_either_side_and_return_float32(op):
    q, real, other = jaxq.QTensor(np.int8([2, -6]), 0.5), f32([1, -3]), f32([0.25, 4])
    assert_array_equal(op(q, q), op(real, real), strict=True)
    for x in other, jnp.asarray(other):
        assert_array_equal(op(q, x), op(real, other), strict=True)
        assert_array_equal(op(x, q), op(other, real), strict=True)


def test_alpha_is_not_dropped():
    a, b = jaxq.QTensor(np.uint8([10, 40]), 0.5, 20), jaxq.QTensor(np.uint8([24, 4]), 0.25, 8)
    assert_array_equal(jaxq.sub(a, b, 0.5, 60, alpha=3).int_repr, np.uint8([26, 86]), strict=True)


def test_a_scalar_is_not_rounded_away():
    assert_array_equal(jaxq.add(jaxq.QTensor(np.int8([0, 2]), 1.0), 0.4, 0.1).int_repr, [4, 24])


def test_both_operands_broadcast():
    a, b = jaxq.QTensor(np.int8([[1], [2]]), 1.0), jaxq.QTensor(np.int8([[10, 20, 30]]), 1.0)
    assert_array_equal(jaxq.add(a, b, 1.0).int_repr, [[11, 21, 31], [12, 22, 32]])


def test_no_axes_and_no_values():
    one, empty = jaxq.quantize(1.5, 0.5), jaxq.quantize(np.zeros((0, 3)), axis=1, block_size={0: 2})
    assert_array_equal(jaxq.add(one, one, 0.5).int_repr, np.int8(6), strict=True)
    assert jaxq.add(empty, one, 0.5).shape == jaxq.mul(2, empty, empty.qparams).shape == (0, 3)


def test_the_result_has_the_first_quantized_operands_type():
    x, narrow, wide = np.ones(2), jaxq.QTensor([1, 1], 1.0, dtype=jaxq.quint4), jaxq.QTensor(np.int16([1, 1]), 1.0)
    for operands, dtype, expected in [
        ((narrow, wide), None, jaxq.quint4),
        ((x, wide), None, jaxq.qint16),
        ((x, x), None, jaxq.qint8),
        ((narrow, wide), jnp.uint8, jaxq.quint8),
    ]:
        assert (
            jax.eval_shape(lambda a, b, dtype=dtype: jaxq.mul(a, b, 1.0, out_dtype=dtype), *operands).dtype == expected
        )


@pytest.mark.parametrize(
    ("a", "b", "alpha"),
    [
        (np.int8([100, 2]), np.int8([3, 4]), 2),
        (np.int8([100, 2]), np.int32([3, 4]), 1),
        (np.int32([1, 2]), f32([3, 4]), 0.5),
        (np.float16([1, 2]), 3, 0.5),
        (np.array([1, 2], jnp.bfloat16), 0.5, 2),
        (np.int32([2**24, 2]), 1, 1),
    ],
)
def test_two_plain_operands_follow_jax(a, b, alpha):
    expected = jax.jit(lambda a, b: (a + alpha * b, a - alpha * b))(a, b)
    found = jax.jit(lambda a, b: (jaxq.add(a, b, alpha=alpha), jaxq.sub(a, b, alpha=alpha)))(a, b)
    assert_array_equal(found, expected, strict=True)


def test_numbers_are_operands_with_jit_disabled():
    with jax.disable_jit():
        assert jaxq.add(1, 2, alpha=3) == 7
        assert jaxq.mul(3.0, jaxq.quantize(1.5, 0.5)) == 4.5

"""Shape ops at every granularity: the result's values are NumPy's op on the dequantized values."""

import functools

import hypothesis.extra.numpy as hnp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle

SHAPE = (4, 6, 5)
# For each axis, how many indices share a scale. 0 is all of them.
GRANULARITIES = [(0, 0, 0), (1, 0, 0), (0, 1, 1), (0, 2, 1), (0, 4, 0), (1, 0, 2), (2, 3, 0), (3, 4, 2)]
each_granularity = pytest.mark.parametrize("sizes", GRANULARITIES, ids=str)
few = settings(max_examples=settings().max_examples // 4)  # every example is a compile


@functools.cache
def tensor(sizes, shape=SHAPE, one_zero_point=False):
    """A tensor whose scales all differ, and its values."""
    rng = np.random.default_rng([*sizes, *shape])
    counts = [-(-n // size) if size else 1 for n, size in zip(shape, sizes)]
    codes, scale = rng.integers(-128, 128, shape, np.int8), rng.uniform(0.5, 2, counts)
    zero_point = rng.integers(-99, 99, [1] * len(shape) if one_zero_point else counts)
    blocks = {axis: size for axis, size in enumerate(sizes) if size}
    scales = oracle.spread(scale, blocks, shape)
    zero_points = zero_point if one_zero_point else oracle.spread(zero_point, blocks, shape)
    return jaxq.QTensor(codes, scale, zero_point, block_size=blocks), oracle.dequantize(codes, scales, zero_points)


def values_after(op, *tensors):
    return jax.jit(lambda *tensors: jaxq.dequantize(op(*tensors)))(*tensors)


@st.composite
def indices(draw):
    entries = []
    for n in SHAPE:
        arrays = hnp.arrays(np.int32, st.sampled_from([(2,), (3, 1), (1,)]), elements=st.integers(-n, n - 1))
        aligned = st.builds(slice, st.sampled_from([None, 2, 3, 4]), st.sampled_from([None, 5, -1]))
        entries.append(draw(st.one_of(aligned, arrays, st.slices(n), st.integers(-n, n - 1))))
    if draw(st.booleans()):
        start = draw(st.integers(0, 3))
        entries[start : start + draw(st.integers(0, 2))] = [...]
    for _ in range(draw(st.integers(0, 2))):
        entries.insert(draw(st.integers(0, len(entries))), None)
    return tuple(entries)


@each_granularity
@few
@given(index=indices())
@pytest.mark.one_quick_case
def test_indexing(sizes, index):
    q, values = tensor(sizes, one_zero_point=sizes[0] == 0)
    assert_array_equal(values_after(lambda q: q[index], q), values[index], strict=True)


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1:, [0, 5], ..., [4, 1]],
        np.s_[[0, 3], 4:, 2],
        np.s_[3:, None, -1, 2:],
        np.s_[::-1, 4:4],
        np.s_[np.array([True, False, True, True]), 4:],
        np.s_[:, np.arange(30).reshape(6, 5) % 7 == 0],
        np.s_[:, []],
        np.s_[3, 5, 4],
    ],
    ids=range(8),
)
def test_kinds_of_index(index):
    q, values = tensor((3, 4, 2))
    assert_array_equal(values_after(lambda q: q[index], q), values[index], strict=True)


def test_a_traced_index_is_clamped_with_its_scale():
    q, values = tensor((3, 4, 2))
    assert_array_equal(values_after(lambda q, i: q[:, i], q, np.array([-1, 2, 99, -99])), values[:, [5, 2, 5, 0]])
    assert_array_equal(values_after(lambda q, i: q[i], q, np.uint32(2**32 - 2)), values[-1])


def test_whole_blocks_stay_blocks():
    q, _ = tensor((0, 2, 1))
    assert jax.eval_shape(lambda q: q[0, 2:].scale, q).shape == (2, 5)
    assert jax.eval_shape(lambda q: q[0, 1:].scale, q).shape == (5, 5)
    assert jax.eval_shape(lambda q: jaxq.concatenate([q, q], 1).scale, q).shape == (1, 6, 5)


def test_iteration():
    q, values = tensor((3, 4, 2))
    assert_array_equal([jaxq.dequantize(row) for row in q], values)


@st.composite
def shapes(draw):
    """Shapes that hold the values of `SHAPE`, most of them by splitting and merging its axes."""
    factors = [2, 2, *draw(st.permutations([2, 3])), 5, 1]
    factors = draw(st.one_of(st.just(factors), st.just(factors), st.permutations(factors)))
    shape = [factors[0]]
    for factor in factors[1:]:
        shape[-1:] = [shape[-1] * factor] if draw(st.booleans()) else [shape[-1], factor]
    return tuple(shape)


@each_granularity
@few
@given(shape=shapes())
@pytest.mark.one_quick_case
def test_reshape_is_right_or_refused(sizes, shape):
    q, values = tensor(sizes, one_zero_point=sizes[0] == 0)
    try:
        found = values_after(lambda q: q.reshape(shape), q)
    except ValueError as error:
        assert any(sizes) and "would no longer lie together" in str(error)
    else:
        assert_array_equal(found, values.reshape(shape), strict=True)


@pytest.mark.parametrize(
    ("sizes", "shape", "counts"),
    [
        ((1, 0, 0), (4, -1), (4, 1)),
        ((1, 0, 0), (120,), (4,)),
        ((0, 1, 1), (2, 2, 30), (1, 1, 30)),
        ((0, 2, 1), (4, 3, 2, 5), (1, 3, 1, 5)),
        ((0, 4, 0), (4, 30), (1, 2)),
        ((1, 0, 2), (1, 4, 2, 3, 5), (1, 4, 1, 1, 3)),
    ],
)
def test_reshapes_that_must_work(sizes, shape, counts):
    q, values = tensor(sizes)
    assert jax.eval_shape(lambda q: q.reshape(*shape).scale, q).shape == counts
    assert_array_equal(values_after(lambda q: q.reshape(*shape), q), values.reshape(shape))


def test_an_empty_tensor_keeps_its_grid():
    q = jaxq.QTensor(np.zeros((0, 3), np.int8), 0.25, -4).reshape(3, 0, 2)
    assert (q.shape, q.scale, q.zero_point) == ((3, 0, 2), 0.25, -4)
    assert jaxq.dequantize(tensor((1, 0, 2), (0, 6, 5))[0].reshape(0, 7)).shape == (0, 7)


@each_granularity
@settings(max_examples=2)
@given(axes=st.permutations([1, -1, 0]))
@pytest.mark.one_quick_case
def test_transpose(sizes, axes):
    q, values = tensor(sizes)
    assert_array_equal(values_after(lambda q: q.transpose(axes).T, q), values.transpose(axes).T)


@each_granularity
@settings(few, max_examples=few.max_examples // 2)
@given(other=st.sampled_from([None, *GRANULARITIES]), axis=st.integers(-3, 2), length=st.sampled_from([3, 0, 1, 4]))
@pytest.mark.one_quick_case
def test_concatenate(sizes, other, axis, length):
    (a, real_a), (b, real_b) = tensor(sizes), tensor(other or sizes, one_zero_point=True)
    part = (slice(None),) * (axis % 3) + (slice(length),)
    found = values_after(lambda a, b: jaxq.concatenate([b[part], a, b], axis), a, b)
    assert_array_equal(found, np.concatenate([real_b[part], real_a, real_b], axis))


def test_concatenate_onto_one_grid():
    q, values = tensor((3, 4, 2))
    joined = jaxq.concatenate([values[:1] / 3, q], 0, 0.7, 9, out_dtype=jnp.uint8)
    assert_array_equal(joined.int_repr, oracle.quantize(np.concatenate([values[:1] / 3, values]), 0.7, 9, jaxq.quint8))


@each_granularity
@pytest.mark.one_quick_case
def test_batched_lets_any_axis_be_mapped(sizes):
    q, values = tensor(sizes)

    def map_each_axis(q):
        mapped = [jax.vmap(jaxq.dequantize, axis, axis)(jaxq.batched(q, axis)) for axis in (0, 1, -1)]
        stacked = jax.lax.map(lambda row: row.T, jaxq.batched(q))
        return [*mapped, jaxq.dequantize(stacked.transpose(0, 2, 1))]

    for found in jax.jit(map_each_axis)(q):
        assert_array_equal(found, values)

"""Activations on every 8-bit code, beside the float op in NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle

f32 = np.float32
CODES = np.tile(np.arange(256, dtype=np.uint8), (3, 1))
SLOPES = f32([0.25, -0.5, 0.1])
GRIDS = {
    "tensor": (0.1, 100, None),
    "channel": (f32([[0.1], [0.01], [0.8]]), np.array([[0], [255], [77]]), None),
    "blocks": (f32([[0.3, 0.05, 0.2]]), np.array([[90, 150, 240]]), {1: 100}),
}


def activations(q):
    quantized_slopes = jaxq.QTensor(np.int8([5, -10, 2]), 0.05)
    return [
        jaxq.relu(q),
        jaxq.relu6(q),
        jaxq.hardtanh(q),
        jaxq.hardtanh(q, 0.25, np.inf),
        jaxq.leaky_relu(q, 0.1),
        jaxq.prelu(q, SLOPES, axis=0),
        jaxq.prelu(q, quantized_slopes, axis=-2),
        jaxq.leaky_relu(q, -0.5, 0.2, 30),
    ]


@pytest.mark.parametrize("granularity", GRIDS)
@pytest.mark.one_quick_case
def test_every_code(granularity):
    scale, zero_point, block_size = GRIDS[granularity]
    q = jaxq.QTensor(CODES, scale, zero_point, block_size=block_size)
    grid = [oracle.spread(leaf, block_size, CODES.shape) for leaf in (scale, zero_point)]
    x = oracle.dequantize(CODES, *grid)
    slopes = [f32(0.1), SLOPES[:, None], oracle.dequantize([[5], [-10], [2]], 0.05)]
    expected = [np.clip(x, *bounds) for bounds in [(0, None), (0, 6), (-1, 1), (0.25, None)]]
    expected += [np.where(x >= 0, x, slope * x) for slope in slopes]
    for *kept, moved in jax.jit(activations)(q), jax.jit(lambda: activations(q))():
        for result, value in zip(kept, expected, strict=True):
            assert_array_equal(result.int_repr, oracle.quantize(value, *grid, jaxq.quint8))
            assert_array_equal(result.scale, q.scale)
            assert_array_equal(result.zero_point, q.zero_point)
        assert_array_equal(moved.int_repr, oracle.quantize(np.where(x >= 0, x, -0.5 * x), 0.2, 30, jaxq.quint8))


def test_clipping_keeps_wide_codes_exact():
    q = jaxq.QTensor(np.int32([-(2**31), 2**24 + 1, 2**31 - 1]), 2.0**-30, 5)
    assert_array_equal(jaxq.relu(q).int_repr, [5, 2**24 + 1, 2**31 - 1])
    assert_array_equal(jaxq.relu6(q).int_repr, [5, 2**24 + 1, 2**31 - 1])


def test_prelu_takes_the_axis_that_fits_or_asks():
    q, slopes = jaxq.QTensor(np.int8([[[-4, -8], [-4, -8]]]), 1.0), [0.25, 0.5]
    assert_array_equal(jaxq.prelu(q, slopes, axis=1).int_repr, [[[-1, -2], [-2, -4]]])
    assert_array_equal(jaxq.prelu(q, slopes, axis=-1).int_repr, [[[-1, -4], [-1, -4]]])
    with pytest.raises(ValueError, match="fits both axis 1 and axis -1"):
        jaxq.prelu(q, slopes)


@pytest.mark.parametrize(
    ("shape", "slopes", "expected"),
    [
        ((), [0.5], -4),
        ((2,), [0.25, 0.5], [-2, -4]),
        ((2, 2), [0.25, 0.5], [-2, -4]),
        ((1, 2, 3), [0.25, 0.5], [[-2], [-4]]),
        ((1, 3, 1, 2), [0.25, 0.5], [-2, -4]),
        ((0, 2), [0.25, 0.5], [-2, -4]),
    ],
)
def test_prelu_at_any_rank(shape, slopes, expected):
    found = jax.jit(lambda codes: jaxq.prelu(jaxq.QTensor(codes, 1.0), slopes))(np.full(shape, -8, np.int8))
    assert_array_equal(found.int_repr, np.broadcast_to(np.int8(expected), shape), strict=True)

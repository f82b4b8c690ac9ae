import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxq
from tests import oracle


def sample(dtype, shape, seed=0):
    """Codes, their values, and the packed tensor, with a grid per index of the first axis."""
    rng = np.random.default_rng(seed)
    codes, counts = rng.integers(dtype.qmin, dtype.qmax + 1, shape), shape[:1] + (1,) * (len(shape) - 1)
    scale, zero_point = 2.0 ** rng.integers(-2, 2, counts), rng.integers(dtype.qmin, dtype.qmax + 1, counts)
    q = jaxq.QTensor(codes, scale, zero_point, dtype, axis=0 if shape else None)
    return codes, oracle.dequantize(codes, scale, zero_point), jaxq.pack(q)


def code_bytes(q):
    return jax.tree.leaves(q)[0].nbytes


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (jaxq.qint4, (4, 6)),
        (jaxq.quint4, (2, 3)),
        (jaxq.qint4, (3, 1, 5)),
        (jaxq.qint2, (3, 4, 3)),
        (jaxq.quint2, (2, 3)),
        (jaxq.QType(3), (7,)),
        (jaxq.qint2, ()),
        (jaxq.qint4, (3, 0)),
    ],
    ids=str,
)
@pytest.mark.one_quick_case
def test_any_shape_packs_to_its_true_size(dtype, shape):
    codes, values, q = sample(dtype, shape)
    assert code_bytes(q) == -(-math.prod(shape) // (4 if dtype.bits == 2 else 2))
    assert (q.shape, q.dtype, q.nbytes) == (shape, dtype, sum(leaf.nbytes for leaf in jax.tree.leaves(q)))
    unpacked, dequantized = jax.jit(lambda q: (jaxq.unpack(q), jaxq.dequantize(q)))(q)
    assert (jaxq.pack(q) is q, code_bytes(unpacked)) == (True, codes.size)
    np.testing.assert_array_equal(unpacked.int_repr, codes)
    np.testing.assert_array_equal(dequantized, values)


def test_wider_types_stay_as_they_are():
    q = jaxq.QTensor([1, 2], 1.0, dtype=jaxq.QType(5))
    assert jaxq.pack(q) is q is jaxq.unpack(q)
    with pytest.raises(TypeError, match="must be a QTensor"):
        jaxq.pack(np.ones(2))


MOVES = [
    lambda x: x.transpose(1, 2, 0),
    lambda x: x.T[1:],
    lambda x: x.reshape(x.shape[0], -1),
    lambda x: x[1],
    lambda x: x[..., ::-1],
    lambda x: x[:, None, 1:, 2],
    lambda x: x[np.array([[2, 0]]), :, np.array([[1], [0]])],
    lambda x: x[np.array([1, 1, 0])],
]


@pytest.mark.parametrize(("dtype", "shape"), [(jaxq.qint4, (3, 2, 3)), (jaxq.quint2, (3, 2, 3))], ids=str)
def test_transposes_reshapes_and_indexing(dtype, shape):
    _, values, q = sample(dtype, shape)
    moved = jax.jit(lambda q: [jaxq.dequantize(move(q)) for move in MOVES])(q)
    for move, found in zip(MOVES, moved):
        np.testing.assert_array_equal(found, move(values))


def test_a_transpose_or_a_row_of_a_matrix_stays_packed():
    q = sample(jaxq.qint4, (4, 6))[2]
    assert code_bytes(q.T) == 12
    assert code_bytes(jaxq.batched(q)[1]) == 3


@pytest.mark.parametrize("shape", [(2, 4), (2, 3, 3), (4,)])
def test_scan_and_vmap_run_over_packed_layers(shape):
    _, values, q = sample(jaxq.qint4, shape)

    @jax.jit
    def run(q):
        layers = jaxq.batched(q)
        _, scanned = jax.lax.scan(lambda _, layer: (None, jaxq.pack(jaxq.relu(layer))), None, layers)
        return jaxq.dequantize(scanned), jax.vmap(jaxq.dequantize)(layers)

    np.testing.assert_array_equal(run(q), [np.maximum(values, 0), values])


def every_op(q, x):
    """Real results for a tensor of shape [H, W, I, O] and floats of that shape."""
    matrix, activations = q[0, 0], jaxq.quantize(x, 0.125, 3)
    results = [
        jaxq.relu(q),
        jaxq.hardtanh(q),
        jaxq.prelu(q, q[0, 0, 0], 0.25, axis=-1),
        jaxq.requantize(q, 0.5),
        jaxq.add(activations, q, 0.25),
        q * x,
        jaxq.concatenate([q, q], 1),
        jaxq.max_pool(q, (2, 1)),
        jaxq.avg_pool(q, (2, 2), out_scale=0.25),
        jaxq.mean(q, 0, out_scale=0.25),
        x[0, 0].T @ matrix,
        activations[0, 0, :, 0] @ matrix,
        matrix.T @ activations[0, 0],
        jaxq.conv(activations.transpose(0, 1, 3, 2), q),
    ]
    return [jaxq.dequantize(result) if isinstance(result, jaxq.QTensor) else result for result in results]


@pytest.mark.slow
def test_every_op_takes_a_packed_tensor():
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (2, 2, 4, 3)).astype(np.float32) / 4
    q = jaxq.QTensor(rng.integers(-8, 8, x.shape), [0.25, 0.5, 1.0], [1, 0, -2], jaxq.qint4, axis=3)
    packed, plain = (jax.jit(every_op)(tensor, x) for tensor in (jaxq.pack(q), q))
    for found, wanted in zip(packed, plain):
        np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(packed[10], x[0, 0].T @ oracle.dequantize(q.int_repr, q.scale, q.zero_point)[0, 0])


def test_training_goes_straight_through_packing():
    x, scale = np.array([[0.3, -0.8, 9.0], [1.1, -9.0, 0.0]], np.float32), np.float32(0.25)

    def loss(x, scale):
        q = jax.jit(jaxq.pack)(jaxq.quantize(x, scale, 0, jaxq.qint4))
        return jnp.sum(jaxq.dequantize(jaxq.unpack(q.T)) ** 2)

    def reference(x, scale):
        return jnp.sum(oracle.fake_quantize(x, scale, 0, jaxq.qint4) ** 2)

    found, wanted = (jax.jit(jax.grad(fn, (0, 1)))(x, scale) for fn in (jaxq.differentiable(loss), reference))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, wanted)


@pytest.mark.parametrize(
    ("codes", "dtype", "data"),
    [
        ([-3, 5, -8], jaxq.qint4, "5d 08"),
        ([[1, 2, 3], [4, 5, 6]], jaxq.qint4, "21 43 65"),
        ([[1, -2, 3], [4, 5, -8], [7, 0, -1]], jaxq.qint4, "e1 43 85 07 0f"),
        ([1, -2, -1, 0, 1], jaxq.qint2, "39 01"),
        ([258, -2], jaxq.qint16, "02 01 fe ff"),
    ],
)
@pytest.mark.one_quick_case
def test_onnx_bytes_keep_the_order_the_sign_and_the_tail(codes, dtype, data):
    q = jaxq.QTensor(codes, 1.0, dtype=dtype)
    assert jaxq.to_onnx_bytes(q).hex(" ") == jaxq.to_onnx_bytes(jaxq.pack(q)).hex(" ") == data
    assert jaxq.from_onnx_bytes(bytes.fromhex(data), q.shape, q.qparams).int_repr.tolist() == codes


@settings(max_examples=12)
@given(st.sampled_from(["int2", "uint2", "int4", "uint4", "uint8", "int32"]), st.lists(st.integers(0, 5), max_size=3))
def test_onnx_bytes_are_those_that_onnx_writes(name, shape):
    numpy_helper = pytest.importorskip("onnx.numpy_helper")
    info = jnp.iinfo(getattr(jnp, name))
    codes = np.random.default_rng(0).integers(info.min, info.max + 1, shape).astype(getattr(jnp, name))
    data = numpy_helper.from_array(codes).raw_data
    q = jaxq.from_onnx_bytes(data, shape, jaxq.QParams(1.0, dtype=codes.dtype))
    assert (q.int_repr.tolist(), jaxq.to_onnx_bytes(q)) == (codes.tolist(), data)


def test_bad_onnx_bytes():
    grid = jaxq.QParams(1.0, dtype=jaxq.qint4)
    for data, shape, qparams, message in [
        (b"\x00", (3,), grid, r"1 bytes, but qint4\[3\] takes 2"),
        (b"\x00", (-1, -2), grid, "must not be negative"),
        ("5d", (2,), grid, "data must be bytes"),
        (b"\x00", (2,), 1.0, "must be a QParams"),
        (b"\x07", (2,), jaxq.QParams(1.0, dtype=jaxq.QType(3)), "between -4 and 3"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jaxq.from_onnx_bytes(data, shape, qparams)


@pytest.mark.parametrize("shape", [(8, 3, 5), (4, 6, 5), (64, 12, 8), (3, 5, 7)])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.slow
def test_mapping_any_axis_is_right_or_refused(shape, axis):
    codes = np.random.default_rng(0).integers(0, 16, shape)
    q = jaxq.pack(jaxq.QTensor(codes, np.ones(shape[axis]), np.zeros(shape[axis], int), jaxq.quint4, axis=axis))
    np.testing.assert_array_equal(jax.vmap(jaxq.dequantize, axis, axis)(jaxq.batched(q, axis)), codes)

    def stacked():
        return jax.vmap(lambda x: jaxq.pack(jaxq.quantize(x, 1.0, dtype=jaxq.quint4)), axis, axis)(codes).int_repr

    for attempt in stacked, lambda: jax.vmap(lambda q: q.int_repr, axis, axis)(q):
        try:
            found = attempt()
        except ValueError as error:
            assert re.search("jaxq.batched|inconsistent sizes|rank|out of bounds", str(error))  # ours, or vmap's
        else:
            np.testing.assert_array_equal(found, codes)


@pytest.mark.parametrize(
    "dtype, shape, block", [(jaxq.quint4, (4, 8), 2), pytest.param(jaxq.quint2, (3, 12), 4, marks=pytest.mark.slow)]
)
def test_mapping_is_refused_where_the_lengths_cannot_show_the_axis(dtype, shape, block):
    codes, grids = np.random.default_rng(0).integers(0, 4, shape), np.ones((shape[0], shape[0]), int)
    q = jaxq.pack(jaxq.QTensor(codes, 1.0 * grids, 0 * grids, dtype, axis=0, block_size={1: block}))
    for axis in 0, 1:  # these come first, so that `dequantize` has been traced for a row
        np.testing.assert_array_equal(jax.vmap(jaxq.dequantize, axis, axis)(jaxq.batched(q, axis)), codes)
    stacked = jax.vmap(lambda x: jaxq.pack(jaxq.quantize(x, dtype=dtype, block_size={0: block})), 0, 1)(1.0 * codes)
    for attempt in lambda: jax.vmap(jaxq.dequantize, 1, 1)(q), lambda: jaxq.dequantize(stacked):
        with pytest.raises(ValueError, match=r"jaxq\.batched"):
            attempt()


def test_a_cube_of_bytes_is_stacked_on_its_first_axis_and_refused_on_its_last():
    codes = np.random.default_rng(0).integers(0, 16, (3, 6, 3))

    def stacked(axis):
        return jax.vmap(lambda x: jaxq.pack(jaxq.QTensor(x, 1.0, dtype=jaxq.quint4)), 0, axis)(codes).int_repr

    np.testing.assert_array_equal(stacked(0), codes)
    with pytest.raises(ValueError, match="out_axes=0"):
        stacked(2)

import dataclasses
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxq
from jaxq import qnn

PAIRS = (qnn.ScaleOffset(0.0625, 0), qnn.ScaleOffset(0.03125, 0))
# Two channels in blocks of two, as AIMET quantizes them: one multiplier was a tie, and one was clamped.
EXAMPLE = qnn.BlockwiseExpansion(0, PAIRS, 2, 4, 8, blocks_scale8=(16, 2, 16, 1))
WEIGHTS = np.array([[7, -3, 1.09375, -0.78125], [3.5, -0.875, 0.0546875, -0.03125]], np.float32)
CODES = np.array([[7, -3, 7, -6], [7, -2, 2, -1]], np.int8)
VALUES = [[7, -3, 0.875, -0.75], [3.5, -1, 0.0625, -0.03125]]


def float_reference(codes, encoding):
    """Qualcomm's formulas, element by element, in float64."""
    values = np.zeros(codes.shape)
    for index in np.ndindex(codes.shape):
        multiplier = 1
        if isinstance(encoding, qnn.BlockwiseExpansion):
            channel, inputs = index[encoding.axis], 1 if encoding.axis == 0 else -2
            block = index[inputs] // (codes.shape[inputs] // encoding.num_blocks_per_axis)
            flat = encoding.blocks_scale8 or encoding.blocks_scale16
            pair, multiplier = encoding.scale_offsets[channel], flat[channel * encoding.num_blocks_per_axis + block]
        elif isinstance(encoding, qnn.BwAxisScaleOffset):
            pair = qnn.ScaleOffset(encoding.scales[index[encoding.axis]], encoding.offsets[index[encoding.axis]])
        else:
            pair = encoding.scale_offset[index[encoding.axis]] if hasattr(encoding, "axis") else encoding
        values[index] = (int(codes[index]) + pair.offset) * multiplier * pair.scale
    return values.astype(np.float32)


@st.composite
def encoded(draw):
    """Codes, their width, and an encoding of any kind in its simplest form."""
    kind = draw(st.sampled_from(["expansion", "channel", "tensor"]))
    shape = draw(st.sampled_from([(4, 6), (2, 4, 2, 6)]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    bits, signed = draw(st.sampled_from([4, 8, 2, 5, 12, 16])), draw(st.booleans())
    axis = draw(st.sampled_from([0, len(shape) - 1]))
    if kind == "expansion":
        bits, width, storage = draw(
            st.sampled_from([(4, 4, 8), (4, 4, 16), (4, 12, 16), (2, 6, 8), (8, 8, 8), (12, 4, 8)])
        )
        signed = True
    dtype, count = jaxq.QType(bits, signed), shape[axis]
    codes = rng.integers(dtype.qmin, dtype.qmax + 1, shape).astype(f"{'ui'[signed]}{1 + (bits > 8)}")
    scales, offsets = rng.uniform(0.01, 2, count), -rng.integers(dtype.qmin, dtype.qmax + 1, count)
    if kind == "expansion":
        blocks = draw(st.sampled_from([2, 1, shape[1 if axis == 0 else -2]]))
        flat = {f"blocks_scale{storage}": rng.integers(1, min(2**width + 1, 2**storage), count * blocks)}
        return codes, bits, qnn.BlockwiseExpansion(axis, [(s, 0) for s in scales], blocks, width, storage, **flat)
    if kind == "tensor":
        pair = scales[0], offsets[0]
        return codes, bits, qnn.BwScaleOffset(bits, *pair) if bits % 8 else qnn.ScaleOffset(*pair)
    if bits % 8:
        return codes, bits, qnn.BwAxisScaleOffset(bits, axis, count, scales, offsets)
    return codes, bits, qnn.AxisScaleOffset(axis, count, list(zip(scales, offsets)))


@settings(max_examples=24)
@given(encoded())
def test_encodings_mean_qualcomms_numbers_and_round_trip(case):
    codes, bits, encoding = case
    q = qnn.from_encoding(codes, encoding)
    assert q.dtype == jaxq.QType(bits, codes.dtype.kind == "i")
    np.testing.assert_array_equal(q.int_repr, codes)
    np.testing.assert_array_equal(jaxq.dequantize(q), float_reference(codes, encoding))
    assert qnn.to_encoding(q) == encoding
    restored = qnn.from_dict(json.loads(json.dumps(encoding.to_dict())))
    assert (restored, hash(restored)) == (encoding, hash(encoding))


def test_the_worked_example():
    q = jaxq.quantize(WEIGHTS, EXAMPLE.qparams(WEIGHTS.shape, jnp.int8))
    assert (q.int_repr.tolist(), jaxq.dequantize(q).tolist()) == (CODES.tolist(), VALUES)
    assert qnn.to_encoding(q) == EXAMPLE
    assert qnn.to_encoding(jaxq.pack(q).T) == dataclasses.replace(EXAMPLE, axis=1)
    assert jaxq.expand(q).int_repr.tolist() == [[112, -48, 14, -12], [112, -32, 2, -1]]
    # ExecuTorch rounds against the float block scales, and clears each byte's upper half.
    theirs = qnn.from_encoding(np.array([[7, -3, 7, -5], [7, -2, 7, -4]], np.int8) & 15, EXAMPLE)
    assert jaxq.dequantize(theirs).tolist() == [[7, -3, 0.875, -0.625], [3.5, -1, 0.21875, -0.125]]


def test_an_offset_is_minus_the_zero_point_whatever_the_sign():
    for dtype, zero_point in (jaxq.qint8, 0), (jaxq.quint8, 128), (jaxq.qint8, -72), (jaxq.qint32, 5):
        q = jaxq.QTensor([1], 0.5, zero_point, dtype)
        assert qnn.to_encoding(q) == qnn.ScaleOffset(0.5, -zero_point)
        assert qnn.to_encoding(q).qparams((), dtype).zero_point == zero_point


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["host", "traced"])
def test_bit_width_encodings_ignore_the_upper_bits(transform):
    def read(codes, dtype, bits):
        fn = transform(lambda codes: qnn.from_encoding(codes, qnn.BwScaleOffset(bits, 1.0, 0)))
        return fn(np.array(codes).astype(dtype)).int_repr.tolist()

    assert read([0x0D, 0xFD, 0x75, 0xA8], np.int8, 4) == [-3, -3, 5, -8]
    assert read([0x0D, 0xFD, 0x75, 0xA8], np.uint8, 4) == [13, 13, 5, 8]
    assert read([0x7FFE, 0x0101], np.int16, 2) == [-2, 1]


def test_undefined_is_a_plain_array():
    x = jnp.ones(2)
    assert qnn.to_encoding(x) == qnn.from_dict({"UNDEFINED": {}}) == qnn.from_dict(qnn.Undefined().to_dict())
    assert qnn.from_encoding(x, qnn.Undefined()) is x
    with pytest.raises(ValueError, match="not quantized"):
        qnn.Undefined().qparams((2,), jnp.int8)


def test_a_shared_scale_is_repeated_and_a_narrow_type_can_be_named():
    narrow = jaxq.QType(4, narrow=True)
    encoding = qnn.to_encoding(jaxq.QTensor([[1], [2]], 0.5, [1, 2], narrow, axis=0))
    assert encoding == qnn.BwAxisScaleOffset(4, 0, 2, (0.5, 0.5), (-1, -2))
    assert encoding.qparams((2, 1), narrow).dtype == narrow


@pytest.mark.parametrize(("shape", "axis"), [((1, 4), 0), ((4, 1), 1), ((1, 1, 4, 1), 3)])
@pytest.mark.parametrize("blocks", [2, 4])
def test_an_expansion_of_one_channel_keeps_its_axis(shape, axis, blocks):
    encoding = qnn.BlockwiseExpansion(axis, PAIRS[:1], blocks, 4, 8, (1, 2, 3, 4)[:blocks])
    assert qnn.to_encoding(qnn.from_encoding(np.ones(shape, np.int8), encoding)) == encoding


def test_null_offsets_are_zeros():
    fields = {"bitwidth": 4, "axis": 0, "num_elements": 2, "scales": [0.5, 2]}
    for encoding in qnn.BwAxisScaleOffset(**fields, offsets=None), qnn.from_dict({"BW_AXIS_SCALE_OFFSET": fields}):
        assert encoding == qnn.BwAxisScaleOffset(**fields, offsets=(0, 0))
        np.testing.assert_array_equal(jaxq.dequantize(qnn.from_encoding(CODES, encoding)), CODES * [[0.5], [2]])


def test_the_storage_type_may_be_qnns_enum():
    assert dataclasses.replace(EXAMPLE, block_scale_storage_type=0) == EXAMPLE
    wide = qnn.BlockwiseExpansion(0, PAIRS, 1, 12, 1, blocks_scale16=(4096, 1))
    assert wide.block_scale_storage_type == 16
    np.testing.assert_array_equal(jaxq.dequantize(qnn.from_encoding(CODES, wide)), CODES * [[256], [1 / 32]])


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((2, 4), (1, 2)), ((5, 3), (2, 1)), ((4, 5), (2, 3)), ((2, 3), (1, 1)), ((3, 3, 4, 2), (3, 3, 2, 1))],
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
@pytest.mark.one_quick_case
def test_blocks_with_float_scales(shape, sizes, dtype):
    rng, counts = np.random.default_rng(0), np.ceil(np.divide(shape, sizes)).astype(int)
    pairs = [(rng.uniform(0.01, 2), -rng.integers(9)) for _ in range(counts.prod())]
    codes, encoding = rng.integers(99, size=shape).astype(dtype), qnn.Block(sizes, pairs)
    wanted = np.zeros(shape, np.float32)
    for index in np.ndindex(shape):
        pair = encoding.scale_offset[np.ravel_multi_index(np.floor_divide(index, sizes), counts)]
        wanted[index] = (int(codes[index]) + pair.offset) * pair.scale
    q = qnn.from_encoding(codes, encoding)
    np.testing.assert_array_equal(jaxq.dequantize(q), wanted)
    assert qnn.from_dict(json.loads(json.dumps(qnn.to_encoding(q).to_dict()))) == encoding


def test_blocks_take_their_width_from_the_tensor():
    q = jaxq.QTensor(CODES, [[1, 2], [3, 4]], 0, jaxq.qint4, axis=0, block_size={1: 2})
    encoding = qnn.to_encoding(jaxq.pack(q))
    assert encoding == qnn.Block((1, 2), [(1, 0), (2, 0), (3, 0), (4, 0)])
    assert qnn.from_encoding(CODES, encoding).dtype == jaxq.qint8
    assert jaxq.QTensor(CODES, encoding.qparams(q.shape, jaxq.qint4)).dtype == jaxq.qint4


@pytest.mark.parametrize(("taps", "inputs"), [((2, 2), 16), ((3, 3), 4), ((1, 3), 6)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 3, 1, 0)], ids=["OIHW", "HWIO"])
@pytest.mark.one_quick_case
def test_executorchs_multiplier_for_each_tap(taps, inputs, order):
    rng = np.random.default_rng(0)
    codes, multipliers = rng.integers(-7, 8, (2, inputs, *taps), np.int8), rng.integers(1, 17, (2, 2, *taps))
    wanted = codes * np.repeat(multipliers, inputs // 2, 1) * np.reshape([0.0625, 0.03125], (2, 1, 1, 1))
    encoding = qnn.BlockwiseExpansion(order.index(0), PAIRS, multipliers[0].size, 4, 0, multipliers.ravel())
    codes, wanted = codes.transpose(order), wanted.transpose(order)
    ambiguous = inputs % multipliers[0].size == 0
    with (pytest.warns if ambiguous else pytest.raises)(
        jaxq.QuantizationWarning if ambiguous else ValueError, match="per_tap=True"
    ):
        qnn.from_encoding(codes, encoding)
    q = qnn.from_encoding(codes, encoding, per_tap=True)
    np.testing.assert_array_equal([jaxq.dequantize(q), jaxq.dequantize(jaxq.expand(q))], [wanted] * 2)
    if ambiguous:
        shared = qnn.from_encoding(codes, encoding, per_tap=False)
        np.testing.assert_array_equal(jaxq.dequantize(shared), float_reference(codes, encoding))
    elif order[0]:
        x = rng.integers(-9, 9, (1, *taps, inputs), np.int8)
        found = jaxq.conv(jaxq.QTensor(x, 1.0), q, padding="VALID")
        np.testing.assert_array_equal(found.ravel(), np.einsum("nhwi,hwio->o", x, wanted))


def test_per_tap_is_checked():
    assert jaxq.dequantize(qnn.from_encoding(CODES, EXAMPLE, per_tap=True)).tolist() == VALUES  # a matrix has one tap
    with pytest.raises(ValueError, match=r"not 9 taps.*per_tap=False"):
        EXAMPLE.qparams((2, 4, 3, 3), jnp.int8, per_tap=True)
    assert EXAMPLE.qparams((2, 4, 3, 3), jnp.int8, per_tap=False).scale.shape == (2, 2, 1, 1)
    with pytest.raises(TypeError, match="per_tap must be"):
        EXAMPLE.qparams((2, 4), jnp.int8, per_tap="no")


def test_pickles_find_the_classes_where_they_were_released():
    assert pickle.loads(b"cjaxq.formats.qnn\nBlockwiseExpansion\n.") is qnn.BlockwiseExpansion
    assert pickle.loads(pickle.dumps(EXAMPLE)) == EXAMPLE


def test_to_encoding_says_why_nothing_fits():
    def expanded(shape, **options):
        return jaxq.quantize_blockwise_expansion(np.ones(shape, np.float32), **options)

    for q, reason in [
        (jaxq.QTensor([0], 1.0, -(2**31), jaxq.qint32), "offset must be a whole number"),
        (expanded((2, 4), axis=0, block_size=3), "last block is short"),
        (expanded((2, 4), axis=0, block_size=2, multiplier_bits=8), "multiplier_bits=12"),
        (expanded((4, 2, 2), axis=2, block_size={0: 2}), "HWIO"),
    ]:
        with pytest.raises(ValueError, match=f"No QNN encoding fits.*{reason}"):
            qnn.to_encoding(q)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(qnn.to_encoding, q)


@pytest.mark.parametrize(
    ("codes", "encoding", "message"),
    [
        (CODES, qnn.ScaleOffset(1, -128), "qint8.*from -127 to 128|from -127 to 128"),
        (CODES.view(np.uint8), qnn.ScaleOffset(1, 128), "minus the zero point.*-255 to 0, got 128"),
        (CODES, qnn.AxisScaleOffset(1, 2, PAIRS), "2 scales do not fit the 4 channels"),
        (CODES, qnn.AxisScaleOffset(2, 2, PAIRS), "axis 2 is out of range"),
        (CODES[:1], qnn.BwAxisScaleOffset(4, 0, 2, (1, 1), (0, 0)), "2 scales do not fit the 1"),
        (CODES, qnn.Block((1, 2), PAIRS), r"2 scales for blocks of \(1, 2\) do not fit"),
        (CODES, qnn.Block((1,), PAIRS), "a size for every axis"),
        (CODES, qnn.Block((1, 4), [(1, 0), (1, 129)]), "minus the zero point"),
        (CODES, qnn.BwScaleOffset(9, 1, 0), "bitwidth 9 does not fit"),
        (CODES, qnn.BwScaleOffset(1, 1, 0), "bits=1"),
        (CODES[:, :3], EXAMPLE, "does not divide the 3 input channels"),
        (CODES[:, 0], EXAMPLE, "two or more axes"),
        (CODES.view(np.uint8), EXAMPLE, "needs signed codes"),
        (CODES * 16, EXAMPLE, "before their expansion"),
        (WEIGHTS, EXAMPLE, "int_repr's type"),
        (CODES.tolist(), EXAMPLE, "np.array"),
        (CODES, EXAMPLE.to_dict(), "use from_dict"),
    ],
)
def test_an_encoding_is_checked_against_its_tensor(codes, encoding, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qnn.from_encoding(codes, encoding)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks_scale8": (0, 1, 1, 1)}, "from 1 to 16, got 0"),
        ({"blocks_scale8": (17, 1, 1, 1)}, "from 1 to 16, got 17"),
        ({"blocks_scale8": (256, 1, 1, 1), "block_scale_bitwidth": 8}, "from 1 to 255"),
        ({"blocks_scale8": (1, 1, 1)}, "a list of 4"),
        ({"block_scale_storage_type": 16}, "only blocks_scale16"),
        ({"block_scale_storage_type": 1}, "only blocks_scale16"),
        ({"block_scale_storage_type": 2}, "must be 8 or 0"),
        ({"block_scale_bitwidth": 15}, "from 1 to 14"),
        ({"scale_offsets": [(1, 0), (1, -8)]}, "must be 0, got -8"),
        ({"scale_offsets": [(0, 0), (1, 0)]}, "scale must lie between"),
        ({"scale_offsets": [1, 2]}, "list of ScaleOffset"),
        ({"axis": 0.5}, "axis must be a whole number"),
    ],
)
def test_fields_are_checked_when_an_encoding_is_made(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(EXAMPLE, **change)


def test_bad_dicts():
    with pytest.raises(ValueError, match="'VECTOR' is not an encoding") as error:
        qnn.from_dict({"VECTOR": {}})
    assert str(error.value).count("QNN_QUANTIZATION_ENCODING_") == 7
    for data, message in [
        ({"SCALE_OFFSET": {"scale": 1}}, r"fields are \['scale', 'offset'\], got \['scale'\]"),
        ({"SCALE_OFFSET": {"scale": "1", "offset": 0}}, "scale must hold numbers"),
        ({"AXIS_SCALE_OFFSET": {"axis": 0, "num_scale_offsets": 3, "scale_offset": PAIRS}}, "is 3, but"),
        ({"BLOCK": {"block_size": 2, "scale_offset": PAIRS}}, "a size for every axis"),
        ({"BLOCK": {"block_size": [0], "scale_offset": PAIRS}}, "block_size must be a whole number from 1"),
        ({"scale": 1, "offset": 0}, "one encoding's name"),
    ]:
        with pytest.raises(ValueError, match=message):
            qnn.from_dict(data)

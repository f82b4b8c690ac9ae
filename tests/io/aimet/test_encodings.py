import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxq
from jaxq import aimet, qnn
from jaxq.io.aimet import reader as aimet_reader
from tests import oracle
from tests.io.native.test_files import places
from tests.io.qnn.test_encodings import CODES, EXAMPLE, VALUES, WEIGHTS

SYMMETRIC = {"dtype": "INT", "is_sym": True, "block_size": 2}
LPBQ_1 = SYMMETRIC | {"enc_type": "LPBQ", "bw": 8, "compressed_bw": 4, "scale": [0.0625, 0.03125]}
LPBQ_1 |= {"offset": [-128, -128], "per_block_int_scale": [16, 2, 16, 1]}
BLOCKS_1 = SYMMETRIC | {"enc_type": "PER_BLOCK", "bw": 4, "scale": [1.0, 0.15625, 0.5, 0.0078125], "offset": [-8] * 4}
INT4 = {"output_dtype": "int4", "axis": 1, "block_size": 2}
LPBQ_2 = INT4 | {"per_block_int_scale": [[16, 2], [16, 1]], "per_channel_float_scale": [[0.0625], [0.03125]]}
LPBQ_2_1 = INT4 | {"y_scale": {"x": [[16, 2], [16, 1]], "x_scale": [0.0625, 0.03125], "axis": 0}}
BLOCK_SCALES = [[1.0, 0.15625], [0.5, 0.0078125]]
BLOCKS_2 = INT4 | {"y_scale": BLOCK_SCALES}
TENSOR_0 = {"dtype": "int", "bitwidth": 8, "is_symmetric": "False", "scale": 0.5, "offset": -200.0}
TENSOR_0 |= {"min": -100.0, "max": 27.5}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("aimet") / "model.encodings"


def document(entry):
    """A file with one tensor, "w", in the version that the entry's form shows."""
    if isinstance(entry, list):
        return {"version": "0.6.1", "activation_encodings": {}, "param_encodings": {"w": entry}}
    if "output_dtype" in entry:
        version = "2.1.0" if isinstance(entry.get("y_scale"), dict) else "2.0.0"
        return {"version": version, "encodings": [{"name": "w"} | entry]}
    return {"version": "1.0.0", "activation_encodings": [], "param_encodings": [{"name": "w"} | entry]}


def read(path, content):
    path.write_text(json.dumps(content))
    return aimet.load(path)


def written(path, *args, **kwargs):
    aimet.save(path, *args, **kwargs)
    return json.loads(path.read_text())


@pytest.mark.parametrize("entry", [LPBQ_1, LPBQ_2, LPBQ_2_1, LPBQ_2 | {"axis": -1}, LPBQ_2 | {"axis": None}])
def test_the_worked_example_in_every_version_and_layout(path, entry):
    encoding = read(path, document(entry))["w"]
    q = jaxq.quantize(WEIGHTS, encoding.qparams((2, 4), axis=0))
    assert (jaxq.dequantize(q).tolist(), qnn.to_encoding(q)) == (VALUES, EXAMPLE)
    assert jaxq.quantize(WEIGHTS.T, encoding.qparams((4, 2), axis=-1)).int_repr.tolist() == CODES.T.tolist()
    hwio = jaxq.quantize(np.tile(WEIGHTS.T, (3, 3, 1, 1)), encoding.qparams((3, 3, 4, 2), axis=3))
    np.testing.assert_array_equal(hwio.int_repr, np.tile(CODES.T, (3, 3, 1, 1)))


@pytest.mark.parametrize("entry", [BLOCKS_1, BLOCKS_2])
def test_plain_blocks_are_channel_major(path, entry):
    encoding = read(path, document(entry))["w"]
    grid, transposed = encoding.qparams((2, 4), 0), encoding.qparams((4, 2), 1)
    assert (grid.dtype, grid.scale.tolist(), transposed.scale.T.tolist()) == (jaxq.qint4, BLOCK_SCALES, BLOCK_SCALES)
    wanted = oracle.quantize(WEIGHTS, np.repeat(BLOCK_SCALES, 2, 1), 0, jaxq.qint4)
    np.testing.assert_array_equal(jaxq.quantize(WEIGHTS.T, transposed).int_repr, wanted.T)


def test_the_worked_example_is_written_as_aimet_writes_it(path):
    lpbq = qnn.from_encoding(CODES, EXAMPLE)
    blocks = jaxq.QTensor(CODES, BLOCK_SCALES, 0, jaxq.qint4, axis=0, block_size={1: 2})
    for q, old, new in (lpbq, LPBQ_1, LPBQ_2), (blocks, BLOCKS_1, BLOCKS_2):
        for value in q, q.qparams:
            assert written(path, {"w": value}, "2.0.0") == document(new)
        for value in q, q.T, q.qparams, aimet.load(path)["w"]:  # channel-major whatever the layout
            assert written(path, {"w": value}, "1.0.0") == document(old)
    assert written(path, {"w": blocks.T}, "2.0.0") == document(
        INT4 | {"axis": 0, "y_scale": np.transpose(BLOCK_SCALES).tolist()}
    )


def test_offsets_are_those_of_unsigned_codes(path):
    grids = {"a": jaxq.QParams(0.02), "b": jaxq.QParams(0.02, 200, jaxq.quint8), "c": jaxq.QParams(0.02, 72)}
    (a,), (b,), (c,) = written(path, grids, "0.6.1")["activation_encodings"].values()
    assert (a["offset"], a["min"], a["max"]) == pytest.approx((-128, -2.56, 2.54))
    assert (a["is_symmetric"], b["offset"], b["is_symmetric"], c) == ("True", -200, "False", b)
    loaded = [encoding.qparams(()) for encoding in aimet.load(path).values()]
    assert [(g.dtype, g.zero_point) for g in loaded] == [(jaxq.qint8, 0), (jaxq.quint8, 200), (jaxq.quint8, 200)]


def real_grid(qparams, counts):
    """Each grid's step, and its lowest and highest value in steps."""
    scale, zero_point = (np.broadcast_to(np.asarray(leaf), counts) for leaf in jax.tree.leaves(qparams))
    return [scale, qparams.dtype.qmin - zero_point.astype(np.int64), qparams.dtype.qmax - zero_point.astype(np.int64)]


@settings(max_examples=30)
@given(st.data())
@pytest.mark.slow
def test_any_grid_round_trips(path, data):
    version = data.draw(st.sampled_from(["1.0.0", "2.0.0", "0.6.1"]))
    bits = data.draw(st.sampled_from([4, 8, 16, 32] + [2] * (version != "0.6.1") + [5] * (version != "2.0.0")))
    dtype = jaxq.QType(bits, bits == 32 or data.draw(st.booleans()))
    shape, axis, inputs = data.draw(st.sampled_from([((6, 4), 0, 1), ((4, 6), 1, 0), ((3, 3, 4, 6), 3, 2)]))
    kind = data.draw(st.sampled_from(["blocks"] * (version != "0.6.1") + ["channels", "tensor"]))
    counts = [1] * len(shape)
    counts[axis], counts[inputs] = {"tensor": (1, 1), "channels": (6, 1), "blocks": (6, 2)}[kind]
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    zero_point = rng.integers(max(dtype.qmin, -999), min(dtype.qmax, 999) + 1, counts) * data.draw(st.integers(0, 1))
    named = {"tensor": {}, "channels": {"axis": axis}, "blocks": {"axis": axis, "block_size": {inputs: 2}}}[kind]
    grid = jaxq.QParams(rng.uniform(1e-6, 9, counts), zero_point, dtype, **named)
    name = data.draw(st.text())
    aimet.save(path, {name: jaxq.QTensor(np.ones(shape, int), grid) if data.draw(st.booleans()) else grid}, version)
    first, loaded = path.read_text(), aimet.load(path)
    found = loaded[name].qparams(shape, None if version == "2.0.0" else axis)
    np.testing.assert_array_equal(real_grid(found, counts), real_grid(grid, counts))
    aimet.save(path, loaded, version)
    assert path.read_text() == first


def test_vectors_of_scales_and_short_last_blocks(path):
    ragged = jaxq.QTensor(np.ones((2, 3), int), BLOCK_SCALES, 0, jaxq.qint4, axis=0, block_size={1: 2})
    entries = written(path, {"v": jaxq.QParams([1.0, 2.0], 3, axis=2), "w": ragged}, "2.0.0")["encodings"]
    assert entries[0] == {"name": "v", "output_dtype": "int8", "axis": 2, "y_scale": [1, 2], "y_zero_point": [3, 3]}
    loaded = aimet.load(path)
    assert loaded["v"].qparams((5, 5, 2, 5)).scale.shape == (1, 1, 2, 1)
    assert loaded["v"].qparams((5, 2), axis=-1).scale.tolist() == [[1, 2]]
    assert loaded["w"].qparams((2, 3)).scale.tolist() == BLOCK_SCALES
    aimet.save(path, {"v": jaxq.QParams([1.0, 2.0], axis=-1)}, "2.0.0")
    assert aimet.load(path)["v"].qparams((2, 2)).scale.tolist() == [[1, 2]]


@pytest.mark.parametrize("version", ["0.6.1", "1.0.0"])
def test_float_entries_and_sections_survive(path, version):
    aimet.save(path, {"f": jnp.float16, "w": jaxq.QTensor([1], 0.5, 0, jaxq.qint8), "x": jaxq.QParams(0.5)}, version)
    loaded = aimet.load(path)
    assert {name: (e.is_float, e.is_param) for name, e in loaded.items()} == {
        "f": (True, False),
        "w": (False, True),
        "x": (False, False),
    }
    with pytest.raises(ValueError, match=r"'f'.*stays in float16"):
        loaded["f"].qparams((2,))
    assert [entry["name"] for entry in written(path, loaded, "2.0.0")["encodings"]] == ["x", "w"]
    unsorted = aimet.load(path)
    with pytest.raises(ValueError, match=r"'x'.*params=\[names\]"):
        aimet.save(path, unsorted, version)
    aimet.save(path, unsorted | {"f": loaded["f"]}, version, params=["w"])
    assert aimet.load(path) == loaded


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
def test_a_byte_order_mark_and_crlf_change_nothing(path, encoding):
    content = {"version": "0.6.1", "param_encodings": {"権重": [TENSOR_0]}, "quantizer_args": {"is_symmetric": True}}
    clean = read(path, content)
    path.write_text(json.dumps(content, indent=4, ensure_ascii=False), encoding, newline="\r\n")
    assert aimet.load(path) == clean
    assert clean["権重"].qparams((3,)).zero_point == 200


def test_files_without_a_version_nested_or_bare(path):
    nested = {"conv": {"input": {"0": TENSOR_0}, "output": {"0": [TENSOR_0], "1": {"dtype": "float", "bitwidth": 16}}}}
    loaded = read(path, {"activation_encodings": nested})
    assert list(loaded) == ["conv.input.0", "conv.output.0", "conv.output.1"]
    assert loaded["conv.input.0"].qparams(()).zero_point == 200
    bare = read(path, {"w": [TENSOR_0, TENSOR_0 | {"scale": 0.25, "min": -50, "max": 13.75}]})["w"]
    assert (bare.is_param, bare.qparams((2,)).scale.tolist()) == (True, [0.5, 0.25])
    assert read(path, document(LPBQ_2) | {"version": None}) == read(path, document(LPBQ_2))


def test_scale_and_offset_win_over_an_edited_range(path):
    with pytest.warns(UserWarning, match=r"min and max of \['w'\] disagree"):
        assert read(path, document([TENSOR_0 | {"max": 6.0}]))["w"].qparams(()).scale == 0.5


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ([TENSOR_0 | {"zero_point_shift": 0.5}], "half-step"),
        (BLOCKS_1 | {"zero_point_shift": [0.5] * 4}, "half-step"),
        ({"output_dtype": "int2", "y_scale": 1.0, "y_zero_point": -0.5}, "half-step"),
        ({"output_dtype": "float8e4m3fn", "y_scale": 1.0}, "no type for 'float8e4m3fn'"),
        ([{"dtype": "float", "bitwidth": 8}], "no type for"),
        ([TENSOR_0 | {"bitwidth": 24}], "bits=24"),
        ([TENSOR_0 | {"bitwidth": 32, "offset": 0}], "exact in float32"),
        ([TENSOR_0 | {"offset": 3}], "offset must be a whole number from -255 to 0"),
        ([TENSOR_0 | {"scale": 0.0}], "scale must lie between"),
        ([TENSOR_0 | {"scale": None}], "'scale' is missing"),
        ([TENSOR_0, TENSOR_0 | {"bitwidth": 4}], "differ in type"),
        (BLOCKS_1 | {"enc_type": "PER_TENSOR"}, "with 4 scales"),
        (BLOCKS_1 | {"offset": [-8]}, "as many offsets"),
        (LPBQ_1 | {"per_block_int_scale": [0, 2, 16, 1]}, "between 1 and 16, got 0"),
        (LPBQ_1 | {"per_block_int_scale": [257, 2, 16, 1]}, "between 1 and 16, got 257"),
        (LPBQ_1 | {"per_block_int_scale": [1, 2, 3]}, "for 2 channels"),
        (LPBQ_1 | {"offset": [-128, -127]}, "symmetric"),
        (LPBQ_1 | {"bw": 32, "offset": [-(2**31)] * 2}, "at most 16 bits"),
        (LPBQ_2 | {"y_zero_point": [[0, -1], [0, 0]]}, "symmetric"),
        (LPBQ_2 | {"output_dtype": "uint4"}, "signed codes"),
        (LPBQ_2 | {"per_block_int_scale": [[4097, 1], [1, 1]]}, "between 1 and 4096"),
        (LPBQ_2 | {"per_channel_float_scale": [[1.0, 2.0]]}, r"shape \(2, 1\)"),
        (INT4 | {"y_scale": {"x": [[1.0]], "x_scale": 1.0, "input_dtype": "float8e4m3fn"}}, "only LPBQ's"),
        (BLOCKS_2 | {"y_scale": [[1.0, 2.0], [1.0]]}, "rows of equal length"),
        (BLOCKS_2 | {"block_size": None}, "no block_size"),
        ({"output_dtype": "int8", "y_scale": [1.0, 2.0]}, "'axis' is missing"),
    ],
)
def test_what_jaxq_cannot_represent_is_refused_by_name(path, entry, message):
    with pytest.raises(ValueError, match=f"model.encodings: tensor 'w'.*{message}"):
        read(path, document(entry))


@pytest.mark.parametrize(
    ("entry", "shape", "axis", "message"),
    [
        ([TENSOR_0] * 2, (2, 2), None, "does not say which axis"),
        ([TENSOR_0] * 2, (2, 4), 1, "2 scales do not fit the 4 channels on axis 1"),
        (BLOCKS_1, (2, 6), 0, "do not fit the 2 channels of 3 blocks"),
        (BLOCKS_1, (4, 2, 1, 1), 1, "first or last"),
        (LPBQ_1, (4, 2), 0, "do not fit the 4 channels"),
        (BLOCKS_2, (4, 2), None, "pass the axis"),
        (BLOCKS_2, (2, 4), 2, "out of range"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(path, entry, shape, axis, message):
    with pytest.raises(ValueError, match=f"'w'.*{message}"):
        read(path, document(entry))["w"].qparams(shape, axis)


def test_what_a_version_cannot_express_is_refused(path):
    flat = read(path, document(BLOCKS_1))["w"]
    earlier, ones = path.read_text(), np.ones((4, 3), np.int8)
    for version, value, message in [
        ("0.6.1", flat, "has blocks"),
        ("0.6.1", jaxq.QParams(1.0, dtype=jaxq.qint2), "fewer than 4 bits"),
        ("1.0.0", jaxq.QTensor(ones, np.ones((2, 3)), axis=1, block_size={0: 3}), "last block is short"),
        ("1.0.0", jaxq.QTensor(ones, np.ones((4, 3)), axis=(0, 1)), "a scale for each value"),
        ("1.0.0", jaxq.QParams(1.0, dtype=jaxq.QType(8, narrow=True)), "no narrow types"),
        ("1.0.0", jaxq.QParams([1.0, 2.0], axis=-1, block_size={0: 2}), "Pass the QTensor"),
        ("2.0.0", jaxq.choose_qparams(ones, block_size={0: 2}), "how many channels"),
        ("1.0.0", jaxq.QParams(np.ones(0), axis=0), "it is empty"),
        ("1.0.0", ones, "Pass a QTensor"),
        ("2.0.0", jaxq.QTensor(ones, np.ones((2, 2)), block_size={0: 2, 1: 2}), "one channel axis"),
        ("2.0.0", jaxq.QParams(1.0, dtype=jaxq.QType(5)), "it is qint5"),
        ("2.0.0", flat, "did not give its axis"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"version {version} cannot hold the tensor 'w'.*{message}"):
            aimet.save(path, {"w": value}, version)
    with pytest.raises(ValueError, match="version must be"):
        aimet.save(path, {}, "2.1.0")
    with pytest.raises(ValueError, match="params must be"):
        aimet.save(path, {"w": flat}, params=["v"])
    assert path.read_text() == earlier


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (b'{"version": "1.0.0", "param_enc', "truncated"),
        (b"\x08\x07\x12\x07pytorch\x9a\xff", "not JSON"),
        (b'{"hidden_size": 8}', "has no 'param_encodings'"),
        (b'{"version": "3.0.0", "encodings": []}', "version is '3.0.0'"),
        (b'{"w": [], "w": [1]}', "'w' appears twice"),
        (json.dumps({"encodings": [{"name": "w"} | entry for entry in (LPBQ_2, BLOCKS_2)]}).encode(), "two different"),
        (b"[" * 10**6, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_with_the_cause(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"model.encodings.*{message}"):
        aimet.load(path)


def test_a_file_above_the_limit_is_refused_unread(path, monkeypatch):
    monkeypatch.setattr(aimet_reader, "MAX_FILE_BYTES", 9)
    path.write_bytes(bytes(10))
    with pytest.raises(ValueError, match="10 bytes are above the limit"):
        aimet.load(path)


@pytest.mark.filterwarnings("ignore:.*disagree with their scale")
@pytest.mark.parametrize("entry", [[TENSOR_0], LPBQ_1, BLOCKS_1, LPBQ_2, LPBQ_2_1, BLOCKS_2])
def test_any_edit_gives_an_error_that_names_the_file_or_a_valid_grid(path, entry):
    content = copy.deepcopy(document(entry))
    for node, key in list(places(content)):
        original = node[key]
        for node[key] in None, True, -1, 0, 2.5, 10**400, np.nan, np.inf, "int", [], [[]], [1, [2]], {}, {"input": 1}:
            try:
                grids = [encoding.qparams((2, 4), 0) for encoding in read(path, content).values()]
            except ValueError as error:
                assert str(error).startswith((str(path), "Encoding '"))
            else:
                assert all(np.isfinite(np.asarray(grid.scale)).all() for grid in grids)
        node[key] = original

"""What AIMET's own tools write and expect beyond the specification. `test_aimet_onnx.py` runs one of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq import aimet
from tests.io.aimet.test_encodings import BLOCK_SCALES, BLOCKS_1, LPBQ_1, TENSOR_0, document, read, written

CHANNEL_1 = {"enc_type": "PER_CHANNEL", "dtype": "INT", "bw": 8, "is_sym": True, "scale": [0.5], "offset": [-128]}
TENSOR_1 = CHANNEL_1 | {"enc_type": "PER_TENSOR"}
TENSOR_2 = {"output_dtype": "int8", "y_scale": 0.5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.encodings"


def channel_2(axis):
    return {"output_dtype": "int8", "axis": axis, "y_scale": [0.5]}


def ones(shape, scale=0.5, **granularity):
    return jaxq.QTensor(np.ones(shape, np.int8), scale, **granularity)


def kinds(content):
    return [entry["enc_type"] for entry in content["param_encodings"]]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 1), 1), ((1, 4), 0), ((3, 3, 4, 1), 3), ((1, 1, 4, 1), 3), ((1, 4, 3, 3), 0), ((1, 4, 1, 1), 0)],
)
@pytest.mark.one_quick_case
def test_one_output_channel_is_per_channel(path, shape, axis):
    for value in ones(shape, [0.5], axis=axis), jaxq.QParams([0.5], axis=axis):
        assert written(path, {"w": value}) == document(CHANNEL_1)
        assert written(path, {"w": value}, "2.0.0", params=["w"]) == document(channel_2(axis))


def test_a_single_scale_follows_the_other_weights(path):
    head, per_tensor, per_channel = ones((4, 1)), ones((4, 2)), ones((4, 2), [1, 2], axis=1)
    assert kinds(written(path, {"a": per_tensor, "b": head})) == ["PER_TENSOR"] * 2
    assert kinds(written(path, {"a": per_channel, "b": head})) == ["PER_CHANNEL"] * 2
    assert written(path, {"w": head}, "2.0.0") == document(channel_2(1))
    for pointwise in (8, 4, 1, 1), (1, 1, 4, 8):
        assert kinds(written(path, {"a": per_channel, "b": ones(pointwise)})) == ["PER_CHANNEL", "PER_TENSOR"]
    assert written(path, {"w": head}, params=[])["activation_encodings"] == [{"name": "w"} | TENSOR_1]


def test_channel_axes_settle_what_a_single_scale_is(path):
    assert written(path, {"w": ones((4, 1))}, channel_axes={"w": None}) == document(TENSOR_1)
    assert written(path, {"w": ones((1, 1, 3, 3))}, channel_axes={"w": 0}) == document(CHANNEL_1)
    assert written(path, {"w": jaxq.QParams(0.5)}, "2.0.0", channel_axes={"w": 1}) == document(channel_2(1))
    for value in ones((1, 4)), read(path, document(CHANNEL_1))["w"]:  # perhaps a batch; no axis
        with pytest.warns(jaxq.QuantizationWarning, match=r"\['w'\] are written per tensor.*channel_axes="):
            assert written(path, {"w": value}, "2.0.0") == document(TENSOR_2)
        assert written(path, {"w": value}, "2.0.0", channel_axes={"w": 0}) == document(channel_2(0))
        assert written(path, {"w": value}, "2.0.0", channel_axes={"w": None}) == document(TENSOR_2)
    two = read(path, document([TENSOR_0] * 2))
    assert written(path, two, "2.0.0", channel_axes={"w": 3})["encodings"][0]["axis"] == 3
    for axes, message in [({"w": 0}, "4 channels on axis 0"), ({"w": 2}, "out of range"), ({"v": 0}, "must map names")]:
        with pytest.raises(ValueError, match=message):
            aimet.save(path, {"w": ones((4, 1))}, channel_axes=axes)
    assert kinds(written(path, {"w": ones((4, 1), [0.5] * 4, axis=0)}, channel_axes={"w": 0})) == ["PER_CHANNEL"]


@pytest.mark.parametrize("channels", [1, 2])
def test_a_single_block_is_per_block(path, channels):
    scales = [[0.5, 0.25][:channels]]
    q = ones((4, channels), scales, axis=1, block_size={0: 4})
    wanted = CHANNEL_1 | {"enc_type": "PER_BLOCK", "block_size": 4, "scale": scales[0], "offset": [-128] * channels}
    assert written(path, {"w": q}) == written(path, {"w": q.T}) == document(wanted)
    assert written(path, {"w": q}, "2.0.0") == document(TENSOR_2 | {"axis": 0, "block_size": 4, "y_scale": scales})
    assert [entry["scale"] for entry in written(path, {"w": q}, "0.6.1")["param_encodings"]["w"]] == scales[0]
    # AIMET has no block that is longer than its axis.
    assert kinds(written(path, {"w": ones((4, channels), scales, axis=1, block_size={0: 8})})) == ["PER_CHANNEL"]


@pytest.mark.parametrize(
    "entry",
    [
        CHANNEL_1,
        TENSOR_1,
        channel_2(1),
        TENSOR_1 | {"offset": [-127]},
        TENSOR_1 | {"offset": [0]},
        TENSOR_1 | {"bw": 32, "is_sym": False, "offset": [-(2**31)]},
        BLOCKS_1 | {"offset": [-7] * 4},
        [TENSOR_0 | {"is_symmetric": "True", "offset": -127, "min": -63.5, "max": 64}],
        [TENSOR_0 | {"is_symmetric": "True", "offset": 0, "min": 0, "max": 127.5}],
        [TENSOR_0 | {"bitwidth": 3, "offset": -1, "min": -0.5, "max": 3}],
        TENSOR_2 | {"output_dtype": "int3"},
    ],
)
def test_an_entry_is_saved_as_it_was_loaded(path, entry):
    assert written(path, read(path, document(entry)), document(entry)["version"]) == document(entry)


@pytest.mark.parametrize(("zero_point", "offset"), [(-1, -127), (-128, 0)], ids=["strict", "unsigned"])
def test_symmetry_survives_a_change_of_version(path, zero_point, offset):
    old, new = document(TENSOR_1 | {"offset": [offset]}), document(TENSOR_2 | {"y_zero_point": zero_point})
    assert written(path, read(path, old), "2.0.0") == new
    assert written(path, read(path, new), "1.0.0", params=["w"]) == old


@pytest.mark.parametrize(
    ("name", "given", "dtype", "zero_point"),
    [
        ("uint32", 2**31, jaxq.qint32, 0),
        ("uint32", 2**31 + 5, jaxq.qint32, 5),
        ("int3", 0, jaxq.QType(3), 0),
        ("uint12", 4000, jaxq.QType(12, signed=False), 4000),
    ],
)
def test_version_2_has_any_width(path, name, given, dtype, zero_point):
    grid = read(path, document(TENSOR_2 | {"output_dtype": name, "y_zero_point": given}))["w"].qparams(())
    assert (grid.dtype, grid.zero_point) == (dtype, zero_point)


@pytest.mark.parametrize(
    ("name", "message"), [("uint32", "exact in float32"), ("int24", "bits=24"), ("int", "no type")]
)
def test_other_widths_are_refused(path, name, message):
    with pytest.raises(ValueError, match=f"'w'.*{message}"):
        read(path, document(TENSOR_2 | {"output_dtype": name}))


@pytest.mark.parametrize("version", ["0.4.0", "0.5.0", "0.6.0"])
def test_older_versions(path, version):
    entry = {key: value for key, value in TENSOR_0.items() if key != "dtype" or version != "0.4.0"}
    grid = read(path, document([entry]) | {"version": version})["w"].qparams(())
    assert (grid.scale, grid.zero_point, grid.dtype) == (0.5, 200, jaxq.quint8)


def test_a_torch_file_is_nested_again(path):
    modules = {"fc": {"input": {"0": TENSOR_0, "1": TENSOR_0}}, "a.output.relu": {"output": {"0": TENSOR_0}}}
    content = document([TENSOR_0]) | {"activation_encodings": modules}
    loaded = read(path, content | {"version": "1.0.0"})  # as aimet-torch labels it
    with pytest.warns(jaxq.QuantizationWarning, match="pass version='0.6.1'"):
        aimet.save(path, loaded)
    assert written(path, loaded, "0.6.1") == content
    grid = jaxq.QParams(0.5, 200, jaxq.quint8)
    assert written(path, loaded | {"fc.input.1": grid}, "0.6.1") == content
    own = dict.fromkeys(loaded, grid)
    assert written(path.with_name("model_torch.encodings"), own, "0.6.1", params=["w"]) == content
    assert "fc.input.0" in written(path, own, "0.6.1")["activation_encodings"]  # an ONNX tensor may have that name
    with pytest.raises(ValueError, match="'fc', is also a tensor's"):
        aimet.save(path, loaded | {"fc": grid}, "0.6.1")


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("key", ["min", "max"])
def test_a_range_may_be_off_by_one_step_at_any_width(path, bits, key):
    scale = float(np.float32(0.1))
    entry = {"bitwidth": bits, "is_symmetric": "False", "scale": scale, "offset": 0}
    exact = {"min": 0.0, "max": float(np.float32(scale * (2**bits - 1)))}[key]
    read(path, document([entry | {key: exact - scale}]))
    with pytest.warns(jaxq.QuantizationWarning, match="disagree"):
        read(path, document([entry | {key: exact - 2 * scale}]))


def test_float32s_rounding_of_a_32_bit_range_is_no_edit(path):
    entry = {"bitwidth": 32, "is_symmetric": "True", "scale": 0.1, "offset": -(2**31)}
    read(path, document([entry | {"min": float(np.float32(-0.1 * 2**31)), "max": float(np.float32(0.1 * 2**31))}]))


@pytest.mark.parametrize(
    ("entry", "key", "scales"),
    [(BLOCKS_1, "scale", BLOCK_SCALES), (LPBQ_1, "per_block_int_scale", [[1, 0.125], [0.5, 0.03125]])],
)
def test_flat_blocks_in_block_order(path, entry, key, scales):
    by_block = entry | {key: [entry[key][i] for i in (0, 2, 1, 3)]}
    producer = {"producer": {"package": "aimet-torch", "version": "2.42.0"}}
    for content, order in (by_block, "block"), (entry, "channel"):
        encoding = read(path, document(content) | producer)["w"]
        with pytest.warns(jaxq.QuantizationWarning, match=r"'w'.*order='block'.*2\.0\.0"):
            encoding.qparams((4, 2), 1)
        assert encoding.qparams((2, 4), 0, order=order).scale.tolist() == scales
        assert encoding.qparams((4, 2), 1, order=order).scale.T.tolist() == scales
    assert encoding.qparams((2, 4, 1, 1), 0).scale.squeeze().tolist() == scales  # OIHW leaves no doubt
    by_onnx = read(path, document(entry) | {"producer": {"package": "aimet-onnx"}})["w"]
    assert by_onnx.qparams((2, 4), 0).scale.tolist() == scales
    transposed = read(path, document(by_block))["w"]
    with pytest.raises(ValueError, match="IOHW kernel, pass order='block'"):
        transposed.qparams((4, 2, 3, 3), 1)
    assert transposed.qparams((4, 2, 3, 3), 1, order="block").scale.squeeze().T.tolist() == scales
    with pytest.raises(ValueError, match="order must be"):
        transposed.qparams((2, 4), 0, order="blocks")


@pytest.mark.parametrize(
    ("shape", "axis", "inputs"), [((4, 3, 2, 2), 1, 0), ((4, 1, 2, 2), 1, 0), ((4, 3, 2), 1, 0), ((2, 2, 3, 4), 2, 3)]
)
@pytest.mark.one_quick_case
def test_version_2_holds_a_transposed_convolutions_lpbq(path, shape, axis, inputs):
    w = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    q = jaxq.quantize_blockwise_expansion(w, axis=axis, block_size={inputs: 2})
    with pytest.raises(ValueError, match=r"Version 2\.0\.0 holds any layout"):
        aimet.save(path, {"w": q})
    (entry,) = written(path, {"w": q}, "2.0.0")["encodings"]
    steps = np.float32(entry["per_channel_float_scale"]) * np.float32(entry["per_block_int_scale"])
    values = q.int_repr * np.repeat(steps, entry["block_size"], entry["axis"])
    np.testing.assert_allclose(values, jaxq.dequantize(q), rtol=2e-7)
    loaded = aimet.load(path)
    for given in None, axis:
        np.testing.assert_array_equal(loaded["w"].qparams(shape, given).scale, steps)
    if inputs == 0 and shape[axis] > 1:
        with pytest.raises(ValueError, match=r"block order\. Use version 2\.0\.0"):
            aimet.save(path, loaded)


@pytest.mark.parametrize("version", ["0.6.1", "1.0.0", "2.0.0"])
def test_a_converted_model_is_saved_under_distinct_names(path, version):
    params = {"w": jnp.arange(8.0).reshape(4, 2), "b": jnp.ones(2)}
    x = jax.random.normal(jax.random.key(0), (8, 4))
    plan = jaxq.prepare(lambda params, x: x @ params["w"] + params["b"], params, x)
    qmodel = plan.convert(params, plan.calibrate(params, [(x,)]))
    for careless in qmodel, qmodel["params"], qmodel["params"] | qmodel["activations"]:
        with pytest.raises(TypeError, match="Pass a QTensor"):  # the float bias is not dropped
            aimet.save(path, careless, version)
    weights = {name: q for name, q in qmodel["params"].items() if isinstance(q, jaxq.QTensor)}
    aimet.save(path, weights | {f"{site}/input": grid for site, grid in qmodel["activations"].items()}, version)
    loaded = aimet.load(path)
    assert loaded.keys() == {"w", "w/input"}
    np.testing.assert_array_equal(loaded["w"].qparams((4, 2), 1).scale, weights["w"].scale)
    assert loaded["w/input"].qparams(x.shape).scale == qmodel["activations"]["w"].scale

"""aimet-onnx as the oracle: we read what it exports, and it loads what we write, strictly. `make .venv/has-aimet`."""

import json
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import jaxq
from jaxq import aimet

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(r"ignore:.*(0\.6\.1 was|save_json_yaml is) deprecated")]


class Layer(NamedTuple):
    op: str
    shape: tuple[int, ...]
    axis: int
    inputs: int
    input_shape: tuple[int, ...]


LAYERS = {
    "matmul": Layer("MatMul", (8, 3), 1, 0, (2, 8)),
    "conv": Layer("Conv", (3, 8, 2, 2), 0, 1, (1, 8, 2, 2)),
    "transposed": Layer("ConvTranspose", (8, 3, 2, 2), 1, 0, (1, 8, 2, 2)),
    "matmul to one": Layer("MatMul", (8, 1), 1, 0, (2, 8)),
    "conv to one": Layer("Conv", (1, 8, 2, 2), 0, 1, (1, 8, 2, 2)),
}
BLOCK_SIZES = {"blocks": 4, "one block": 8, "lpbq": 4, "lpbq of one block": 8}


def cases(kinds):
    """aimet-onnx cannot load its own 0.6.1 with blocks or with one channel, as that version has no `enc_type`."""
    return [
        (layer, kind, version)
        for layer in LAYERS
        for kind in kinds
        for version in ("0.6.1", "1.0.0", "2.0.0")
        if layer == "conv" or kind not in ("asymmetric", "strict", "unsigned", "int3")  # the layout is nothing to these
        if version != "0.6.1" or kind == "tensor" or not (kind in BLOCK_SIZES or layer.endswith("one"))
    ]


@pytest.fixture(scope="module")
def aimet_onnx():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("aimet_onnx")  # not on collection, as it takes seconds


def weights(layer, kind):
    rng = np.random.default_rng(0)
    w = rng.normal(size=layer.shape).astype(np.float32)
    return np.abs(w) if kind == "unsigned" else w


def simulation(aimet_onnx, layer, kind, bias=False):
    from onnx import TensorProto, helper, numpy_helper

    arrays = {"w": weights(layer, kind)} | ({"b": np.ones(layer.shape[layer.axis], np.float32)} if bias else {})
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, layer.input_shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * len(layer.shape))
    node = helper.make_node(layer.op, ["x", *arrays], ["y"], name="layer")
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(a, name) for name, a in arrays.items()])
    sim = aimet_onnx.QuantizationSimModel(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    )
    quantizer, spec = sim.qc_quantize_op_dict["w"], aimet_onnx.QSpec
    if kind.startswith("lpbq"):
        quantizer.set_qspec(spec.lpbq(aimet_onnx.int4, block_size=BLOCK_SIZES[kind]))
    elif kind in BLOCK_SIZES:
        quantizer.set_qspec(spec.blockwise(aimet_onnx.int4, block_size=BLOCK_SIZES[kind], symmetric=True))
    elif kind == "tensor":
        quantizer.enable_per_channel_quantization(False)
    elif kind == "int3":
        quantizer.set_bitwidth(3)
    quantizer.use_symmetric_encodings = kind != "asymmetric"
    quantizer.use_strict_symmetric, quantizer.use_unsigned_symmetric = kind == "strict", kind == "unsigned"
    return sim


def exported(sim, layer, folder, version):
    x = np.random.default_rng(1).normal(size=layer.input_shape).astype(np.float32)
    sim.compute_encodings([{"x": x}])
    sim.export(str(folder), "model", export_model=False, encoding_version=version)
    return x, folder / "model.encodings"


def assert_rounds_alike(sim, name, values, grid):
    """On values that are not the calibrated ones, of which the extremes can be ties."""
    values = values * np.float32(0.97)
    theirs = sim.qc_quantize_op_dict[name].quantize_dequantize(values)
    np.testing.assert_allclose(jaxq.dequantize(jaxq.quantize(values, grid)), theirs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("layer", "kind", "version"), cases(["tensor", "channel", "asymmetric", "strict", "unsigned", "int3", *BLOCK_SIZES])
)
def test_we_read_its_files_and_it_loads_them_once_saved_again(aimet_onnx, tmp_path, layer, kind, version):
    layer = LAYERS[layer]
    sim, fresh = (simulation(aimet_onnx, layer, kind) for _ in range(2))
    x, path = exported(sim, layer, tmp_path, version)
    loaded = aimet.load(path)
    grid = loaded["w"].qparams(layer.shape, layer.axis, order="block" if layer.op == "ConvTranspose" else None)
    aimet.save(path, loaded, version)
    assert aimet_onnx.quantsim.load_encodings_to_sim(fresh, str(path), strict=True) == []
    for theirs in sim, fresh:
        assert_rounds_alike(theirs, "w", weights(layer, kind), grid)
        assert_rounds_alike(theirs, "x", x, loaded["x"].qparams(x.shape))


@pytest.mark.parametrize(("layer", "kind", "version"), cases(["tensor", "channel", "asymmetric", *BLOCK_SIZES]))
def test_it_loads_our_tensors(aimet_onnx, tmp_path, layer, kind, version):
    one_channel, layer, path = layer.endswith("one"), LAYERS[layer], tmp_path / "model.encodings"
    w, blocks = weights(layer, kind), {layer.inputs: BLOCK_SIZES.get(kind)}
    if kind.startswith("lpbq"):
        q = jaxq.quantize_blockwise_expansion(w, axis=layer.axis, block_size=blocks)
    elif kind in BLOCK_SIZES:
        q = jaxq.quantize(w, dtype=jaxq.qint4, axis=layer.axis, block_size=blocks)
    else:
        dtype = jaxq.quint8 if kind == "asymmetric" else jaxq.qint8
        q = jaxq.quantize(w, dtype=dtype, axis=None if kind == "tensor" else layer.axis)
    grids = {"w": q, "x": jaxq.QParams(0.02, 120, jaxq.quint8), "y": jaxq.QParams(0.1, 7, jaxq.quint8)}
    if (layer.op, version, BLOCK_SIZES.get(kind)) == ("ConvTranspose", "1.0.0", 4):
        with pytest.raises(ValueError, match=r"Version 2\.0\.0"):
            aimet.save(path, grids, version)
        return
    aimet.save(path, grids, version, params=["w"], channel_axes={"w": None} if one_channel and kind == "tensor" else {})
    sim = simulation(aimet_onnx, layer, kind)
    assert aimet_onnx.quantsim.load_encodings_to_sim(sim, str(path), strict=True) == []
    assert_rounds_alike(sim, "w", w, q.qparams)
    assert_rounds_alike(sim, "x", np.linspace(-3, 3, 50, dtype=np.float32), grids["x"])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_its_unsigned_32_bit_bias(aimet_onnx, tmp_path):
    sim = simulation(aimet_onnx, LAYERS["conv"], "asymmetric", bias=True)
    sim.qc_quantize_op_dict["b"].use_symmetric_encodings = False
    _, path = exported(sim, LAYERS["conv"], tmp_path, "2.0.0")
    (entry,) = (entry for entry in json.loads(path.read_text())["encodings"] if entry["name"] == "b")
    assert (entry["output_dtype"], entry["y_zero_point"]) == ("uint32", [2**31] * 3)
    grid = aimet.load(path)["b"].qparams((3,))
    assert (grid.dtype, grid.zero_point) == (jaxq.qint32, 0)
    np.testing.assert_array_equal(grid.scale, np.float32(entry["y_scale"]))


def test_it_rounds_ties_up_where_we_round_to_even(aimet_onnx, tmp_path):
    grid, ties = jaxq.QParams(1.0, 101, jaxq.quint8), np.arange(-2.5, 3, dtype=np.float32)
    aimet.save(tmp_path / "model.encodings", {"x": grid})
    sim = simulation(aimet_onnx, LAYERS["matmul"], "channel")
    aimet_onnx.quantsim.load_encodings_to_sim(sim, str(tmp_path / "model.encodings"), strict=False)
    np.testing.assert_array_equal(sim.qc_quantize_op_dict["x"].quantize_dequantize(ties), np.ceil(ties))
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.quantize(ties, grid)), np.rint(ties))

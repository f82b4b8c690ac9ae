"""The rotations of compressed-tensors. Its own library applies them to a PyTorch layer, as the oracle."""

import json
import re
import warnings

import numpy as np
import pytest

import jaxq
from jaxq.io.hf.rotations import with_rotation
from tests.helpers import calibrated, decibels, normal
from tests.io.hf.helpers import config_of, raw_tensors, written

W, X = normal(0, 32, 128), normal(1, 8, 128)
INT4 = jaxq.Spec(jaxq.qint4, block_size=32, method="signed")


def saved(folder):
    plan, qstate = calibrated(lambda w, x: x @ w.T, W, X, recipe=jaxq.Recipe(INT4, None, rotate=True))
    q = plan.convert(W, qstate)["params"]["params"]
    with pytest.warns(jaxq.QuantizationWarning, match="transformers does not rotate"):
        jaxq.hf.save(folder, {"proj.weight": q}, {"model_type": "mine"})
    return q


def test_a_rotated_weight_with_signed_scales_comes_back_as_it_was(tmp_path):
    q, loaded = saved(tmp_path), jaxq.hf.load(tmp_path)
    assert list(loaded) == ["proj.weight"] and loaded["proj.weight"].nbytes == q.nbytes
    np.testing.assert_array_equal(jaxq.dequantize(loaded["proj.weight"]), jaxq.dequantize(q))
    with pytest.raises(ValueError, match="whole blocks, here of 64"):
        jaxq.hf.save(tmp_path / "odd", {"proj.weight": q.T}, {})


def test_a_rotation_finds_its_layer_under_the_wrappers_of_a_composite_model(tmp_path):
    q, name = saved(tmp_path / "plain"), "language_model.model.proj.weight"
    with pytest.warns(jaxq.QuantizationWarning, match="transformers does not rotate"):
        jaxq.hf.save(tmp_path, {name: q}, {"text_config": {}})
    (group,) = config_of(tmp_path)["quantization_config"]["transform_config"]["config_groups"].values()
    assert re.match(group["apply"][0]["targets"][0].removeprefix("re:"), "model.language_model.proj")
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.hf.load(tmp_path)[name]), jaxq.dequantize(q))


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda scheme: scheme["apply"][0].update(location="output"), "only a layer's input"),
        (lambda scheme: scheme.update(type="random-matrix"), "'type' must be one of"),
        (lambda scheme: scheme.update(head_dim=None), "head_dim"),
        (lambda scheme: scheme.update(head_dim=32), "shape"),
    ],
)
def test_other_transforms_at_run_time_are_refused(change, cause, tmp_path):
    saved(tmp_path)
    config = config_of(tmp_path)
    change(*config["quantization_config"]["transform_config"]["config_groups"].values())
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        jaxq.hf.load(tmp_path)


@pytest.fixture
def library():
    with warnings.catch_warnings(action="ignore"):
        yield pytest.importorskip("torch"), pytest.importorskip("compressed_tensors.transform")


def linear(torch, weight):
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(128, 32, bias=False)}).requires_grad_(False)
    model.proj.weight.copy_(torch.tensor(np.float32(weight)))
    return model


@pytest.mark.slow
def test_the_library_runs_what_we_write(library, tmp_path):
    (torch, transform), q = library, saved(tmp_path)
    config, tensors = config_of(tmp_path), raw_tensors(tmp_path / "model.safetensors")
    settings = transform.TransformConfig.model_validate(config["quantization_config"].pop("transform_config"))
    transform.apply_transform_config(model := linear(torch, W), settings)
    matrix = {name: torch.tensor(tensors.pop(name)) for name in list(tensors) if "_input" in name}
    stored = jaxq.dequantize(jaxq.hf.load(written(tmp_path / "plain", tensors, config))["proj.weight"])
    model.load_state_dict({"proj.weight": torch.tensor(np.array(stored)), **matrix})
    assert decibels(X @ q.T, model.proj(torch.tensor(X))) > 100


@pytest.mark.slow
@pytest.mark.parametrize("kind, size", [("hadamard", 128), ("hadamard", 32), ("random-hadamard", 32)])
def test_we_read_what_the_library_writes(library, kind, size, tmp_path):
    torch, transform = library
    places = [{"targets": ["Linear"], "location": x, "inverse": x != "input"} for x in ("input", "weight_input")]
    settings = transform.TransformConfig(config_groups={"v": {"type": kind, "head_dim": size, "apply": places}})
    transform.apply_transform_config(model := linear(torch, W), settings)
    state = {name: x.numpy() for name, x in model.state_dict().items()}
    jaxq.hf.save(tmp_path, {"proj.weight": jaxq.quantize(state.pop("proj.weight"), dtype=jaxq.qint8, axis=0)}, {})
    config = config_of(tmp_path)
    config["quantization_config"]["transform_config"] = settings.model_dump(mode="json")
    written(tmp_path, raw_tensors(tmp_path / "model.safetensors") | state, config)
    if kind == "random-hadamard":  # The library takes these from a catalogue of other Hadamard matrices.
        with pytest.raises(ValueError, match="not Sylvester's"):
            jaxq.hf.load(tmp_path)
    else:
        loaded = jaxq.hf.load(tmp_path)
        assert list(loaded) == ["proj.weight"] and decibels(W, jaxq.dequantize(loaded["proj.weight"])) > 38


def test_a_rotated_expert_is_refused(tmp_path):
    q = with_rotation(jaxq.quantize(np.ones((8, 64), np.float32), axis=0), np.ones(64))
    with pytest.raises(ValueError, match="no server rotates the input of an expert"):
        jaxq.hf.save(tmp_path / "model", {"mlp.experts.0.up_proj.weight": q}, {"model_type": "mine"})
    assert not (tmp_path / "model").exists()

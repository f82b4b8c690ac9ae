"""What `hf.save` does about the limits of vLLM and transformers, as their loaders showed them on tiny models."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.helpers import normal
from tests.io.hf.helpers import config_of, raw_tensors

FP8, W = jnp.float8_e4m3fn, np.asarray(normal(0, 8, 64))
KINDS = {
    "int8": {"axis": 0},
    "int8 tensor": {},
    "int8 g32": {"axis": 0, "block_size": {1: 32}},
    "int8 g64": {"axis": 0, "block_size": {1: 64}},
    "int4 g32": {"dtype": jaxq.qint4, "axis": 0, "block_size": {1: 32}},
    "uint8": {"dtype": jaxq.quint8, "axis": 0},
    "fp8": {"dtype": FP8, "axis": 0},
    "fp8 tensor": {"dtype": FP8},
    "fp8 g32": {"dtype": FP8, "axis": 0, "block_size": {1: 32}},
    "nvfp4": {"dtype": jnp.float4_e2m1fn, "axis": 0, "block_size": {1: 16}, "scale_dtype": FP8},
}
TOKEN, FP8_TOKEN = (jaxq.Spec(dtype, granularity="token", dynamic=True) for dtype in (jaxq.qint8, FP8))
Q, V, UP, DOWN = "attn.q_proj", "attn.v_proj", "mlp.experts.0.up_proj", "mlp.experts.1.down_proj"


@functools.cache
def weight(kind):
    return W if kind == "float" else jaxq.quantize(W, **KINDS[kind])


def save(folder, kinds, activations=None, model_type="llama"):
    tensors = {f"{layer}.weight": weight(kind) for layer, kind in kinds.items()}
    if activations is not None and not activations.dynamic:
        tensors |= {f"{layer}.input_scale": np.float32([1]) for layer in kinds}
    jaxq.hf.save(folder, tensors, {"model_type": model_type, "tie_word_embeddings": False}, activations=activations)


def groups_of(folder):
    return list(config_of(folder)["quantization_config"]["config_groups"].values())


@pytest.mark.parametrize(
    "kinds, activations, model_type, expected",
    [
        ({Q: "int8 tensor"}, None, "llama", ("pack-quantized", "channel", True)),
        ({Q: "int8 g64"}, TOKEN, "llama", ("int-quantized", "channel", True)),
        ({Q: "int8 g32"}, TOKEN, "llama", ("pack-quantized", "group", True)),
        ({Q: "uint8"}, TOKEN, "llama", ("pack-quantized", "channel", False)),
        ({Q: "int8", V: "uint8"}, None, "llama", ("pack-quantized", "channel", False)),
        ({Q: "int8 tensor", V: "int8 g32"}, None, "llama", ("pack-quantized", "group", True)),
        ({Q: "fp8 tensor", V: "fp8"}, FP8_TOKEN, "llama", ("float-quantized", "channel", True)),
        ({UP: "int8 g64", DOWN: "int8 g32"}, None, "mixtral", ("pack-quantized", "group", True)),
        ({UP: "fp8 tensor"}, FP8_TOKEN, "mixtral", ("float-quantized", "channel", True)),
        ({"DenseReluDense.wo": "int8"}, None, "t5", ("int-quantized", "channel", True)),
        ({"DenseReluDense.wo": "int4 g32"}, None, "mt5", ("int-quantized", "group", True)),
        ({"mlp.c_fc": "int8"}, None, "starcoder2", ("pack-quantized", "channel", True)),
    ],
)
@pytest.mark.one_quick_case
def test_the_same_values_in_a_form_that_both_take(kinds, activations, model_type, expected, tmp_path):
    save(tmp_path, kinds, activations, model_type)
    (group,), loaded = groups_of(tmp_path), jaxq.hf.load(tmp_path)
    assert (group["format"], group["weights"]["strategy"], group["weights"]["symmetric"]) == expected
    for layer, kind in kinds.items():
        np.testing.assert_array_equal(jaxq.dequantize(loaded[f"{layer}.weight"]), jaxq.dequantize(weight(kind)))


def test_the_first_group_is_that_of_the_experts(tmp_path):
    save(tmp_path, {Q: "int8", UP: "int4 g32"})
    assert groups_of(tmp_path)[0]["targets"] == [UP]


@pytest.mark.parametrize(
    "kinds, activations, model_type, message",
    [
        ({"embed_tokens": "int8"}, None, "llama", "vLLM .* quantized embedding"),
        ({"position_embeddings": "int8"}, None, "bert", "vLLM .* quantized embedding"),
        ({Q: "int8", V: "int4 g32"}, None, "llama", "vLLM .* int8 per channel and int4 in groups of 32"),
        ({Q: "int8", V: "float"}, None, "llama", "vLLM .* int8 per channel and float"),
        ({Q: "fp8 g32", V: "fp8 g32"}, None, "llama", "vLLM .*q_proj and 1 more .* no FP8 in groups"),
        ({Q: "int8"}, jaxq.Spec(jaxq.qint8, granularity="tensor", dynamic=True), "llama", "vLLM .* per tensor"),
        ({Q: "int4 g32"}, jaxq.Spec(jaxq.qint8), "llama", "vLLM .* static int8"),
        ({Q: "int4 g32"}, jaxq.Spec(jaxq.quint8, granularity="token", dynamic=True), "llama", "vLLM .* asymmetric"),
        ({Q: "nvfp4"}, FP8_TOKEN, "llama", "vLLM .* NVFP4 with dynamic FP8"),
        ({Q: "fp8"}, TOKEN, "llama", "vLLM .* FP8 per channel with dynamic int8"),
        ({UP: "fp8"}, None, "mixtral", "vLLM .* weight-only FP8 for experts"),
        ({UP: "nvfp4"}, None, "mixtral", "transformers .* these experts"),
        ({UP: "uint8"}, None, "mixtral", "transformers .* these experts"),
        ({Q: "int8", UP: "float"}, None, "mixtral", "transformers .* these experts"),
        ({f"0.{UP}": "int8", f"1.{UP}": "int4 g32"}, None, "mixtral", "transformers .* these experts"),
        ({"mlp.c_proj": "int8"}, None, "gpt_bigcode", "transformers .* packed weights"),
    ],
)
def test_what_one_runtime_cannot_run_is_saved_with_a_warning(kinds, activations, model_type, message, tmp_path):
    with pytest.warns(jaxq.QuantizationWarning, match=message) as caught:
        save(tmp_path, kinds, activations, model_type)
    assert len(caught) == 1 and jaxq.hf.load(tmp_path).keys() >= {f"{layer}.weight" for layer in kinds}


@pytest.mark.parametrize(
    "kinds, activations, model_type, message",
    [
        ({Q: "int8", V: "fp8"}, None, "llama", "vLLM joins .* would misread"),
        ({UP: "fp8", DOWN: "float"}, FP8_TOKEN, "mixtral", "vLLM joins .* would misread"),
        ({Q: "int8"}, FP8_TOKEN, "llama", "misread int8 weights with FP8 activations"),
        ({"mlp.gate": "int8", UP: "int8"}, None, "mixtral", "keep the router"),
        ({"h.0.attn.c_attn": "int8"}, None, "gpt2", "Conv1D"),
        ({"shared": "int8"}, None, "t5", "cannot tie"),
    ],
)
def test_what_would_be_misread_is_refused(kinds, activations, model_type, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        save(tmp_path / "out", kinds, activations, model_type)
    assert not list(tmp_path.iterdir())


def test_gpt2_in_its_own_layout_is_not_told_to_transpose(tmp_path):
    config = {"model_type": "vision-encoder-decoder", "decoder": {"model_type": "gpt2"}}
    with pytest.raises(ValueError, match="Conv1D"):
        jaxq.hf.save(tmp_path, {"decoder.h.0.mlp.c_fc.weight": weight("int8").T}, config)


@pytest.mark.filterwarnings("ignore:transformers will not run")
@pytest.mark.parametrize("first, second", [(Q, V), ("gate_proj", "up_proj"), ("experts.3.w1", "experts.3.w3")])
def test_fused_nvfp4_weights_need_one_tensor_scale(first, second, tmp_path):
    floats = {f"{first}.weight": 0.23 * W, f"{second}.weight": W, "o_proj.weight": 0.7 * W}
    tensors = {name: jaxq.quantize(x, **KINDS["nvfp4"]) for name, x in floats.items()}
    with pytest.raises(ValueError, match=r"jaxq\.hf\.share_scales"):
        jaxq.hf.save(tmp_path, tensors, {})
    shared = jaxq.hf.share_scales(tensors)
    assert [shared[name] is q for name, q in tensors.items()] == [False, True, True]
    jaxq.hf.save(tmp_path, shared, {})

    stored, magnitudes = raw_tensors(tmp_path / "model.safetensors"), np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    divisor = max(stored[f"{layer}.weight_global_scale"] for layer in (first, second))  # as vLLM takes it
    for layer in first, second:
        codes = np.stack([stored[f"{layer}.weight_packed"] >> shift & 15 for shift in (0, 4)], -1).reshape(W.shape)
        scales = np.float32(stored[f"{layer}.weight_scale"]).repeat(16, 1) / divisor
        served = np.where(codes < 8, 1, -1) * magnitudes[codes % 8] * scales
        np.testing.assert_allclose(served, jaxq.dequantize(shared[f"{layer}.weight"]), 3e-7)
        np.testing.assert_allclose(served, jaxq.dequantize(tensors[f"{layer}.weight"]), 2**-4)


def test_sharing_a_scale_rounds_blocks_that_are_too_small_for_it():
    big, tiny = (jaxq.pack(jaxq.quantize(factor * W, **KINDS["nvfp4"])) for factor in (1, 1e-5))
    shared = jaxq.hf.share_scales({"wq.weight": big, "wk.weight": tiny})["wk.weight"]
    least_step = abs(W).max() / (448 * 6) * 2**-6
    assert abs(jaxq.dequantize(shared) - jaxq.dequantize(tiny)).max() <= least_step / 2 and shared.nbytes == tiny.nbytes

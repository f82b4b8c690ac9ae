"""What `hf.save` writes, beside what llm-compressor wrote for the same tensors."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.helpers import normal
from tests.io.hf.helpers import CHECKPOINTS, NAMES, config_of, raw_tensors

FP8, W = jnp.float8_e4m3fn, normal(0, 12, 64)
INT8 = jaxq.quantize(W, axis=0)
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
ACTIVATIONS = {
    "ct_w8a8": jaxq.Spec(jaxq.qint8, granularity="token", dynamic=True),
    "ct_fp8_dynamic": jaxq.Spec(FP8, granularity="token", dynamic=True),
    "ct_fp8_static": jaxq.Spec(FP8),
}


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("ct_")])
def test_the_same_tensors_and_scheme_as_llm_compressor(name, tmp_path):
    theirs = CHECKPOINTS / name
    jaxq.hf.save(tmp_path, jaxq.hf.load(theirs), config_of(theirs), activations=ACTIVATIONS.get(name))
    found, expected = (raw_tensors(*folder.glob("*.safetensors")) for folder in (tmp_path, theirs))
    assert {key: (x.dtype, x.shape) for key, x in found.items()} == {k: (x.dtype, x.shape) for k, x in expected.items()}
    for key, x in expected.items():
        np.testing.assert_allclose(np.float64(found[key]), np.float64(x), rtol=1e-7 * key.endswith("global_scale"))
    configs = [config_of(folder) for folder in (tmp_path, theirs)]
    found, expected = (config.pop("quantization_config") for config in configs)
    assert (
        configs[0] == configs[1]
        and found["format"] == expected["format"].replace("naive", "float")
        and "lm_head" in found["ignore"]
    )
    (found,), (expected,) = (config["config_groups"].values() for config in (found, expected))
    assert len(found["targets"]) == 7
    for part in "weights", "input_activations":
        assert (found[part] or {}).items() <= (expected[part] or {}).items() and bool(found[part]) == bool(
            expected[part]
        )


@pytest.mark.slow
def test_mixed_schemes_in_shards_read_back(tmp_path):
    quantized = [
        jaxq.quantize(W, dtype=jaxq.quint4, axis=0, block_size={1: 16}),
        jaxq.quantize(W[:, :61], dtype=jaxq.QType(5, narrow=True), axis=0),
        jaxq.quantize(W[:, :61], dtype=jaxq.qint2),
        jaxq.quantize(W, dtype=jaxq.quint8),
        jaxq.quantize(W, block_size={0: 5, 1: 32}),
        jaxq.quantize(W, dtype=FP8, block_size={0: 5, 1: 48}),
        jaxq.quantize(W, axis=0, block_size={1: 32}, scale_dtype=jnp.float8_e8m0fnu),
        jaxq.pack(jaxq.quantize(W.T, dtype=jaxq.qint4, axis=1, block_size={0: 32})).T,
    ]
    tensors = {f"layers.{i}.weight": q for i, q in enumerate(quantized)} | {"step": np.int64(7), "norm.weight": W.T}
    jaxq.hf.save(tmp_path / "new", tensors, {}, max_shard_bytes=2000)
    loaded = jaxq.hf.load(tmp_path / "new")
    assert loaded.keys() == tensors.keys() and len(list((tmp_path / "new").glob("model-*"))) > 3
    for key, x in tensors.items():
        pair = map(jaxq.dequantize, (loaded[key], x)) if isinstance(x, jaxq.QTensor) else (loaded[key], x)
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda: {"a.weight": jaxq.quantize(W, dtype=jaxq.nf4)}, {}, "a.weight: compressed-tensors has no nf4"),
        (lambda: {"a.weight": jaxq.quantize(W, dtype=jaxq.qint16)}, {}, "has no qint16"),
        (lambda: {"a.weight": jaxq.quantize(W, dtype=jnp.float4_e2m1fn)}, {}, "only as MXFP4 or NVFP4"),
        (lambda: {"a.weight": INT8.T}, {}, r"Store it as \[out, in\]"),
        (lambda: {"a.weight": jaxq.quantize(W, axis=0, block_size={1: 48})}, {}, "blocks that divide 64"),
        (lambda: {"a.weight": INT8[None]}, {}, "Split up a stack"),
        (lambda: jaxq.hf.load(CHECKPOINTS / "gptq_act_order"), {}, "no act-order"),
        (lambda: {"a.bias": INT8}, {}, "only a layer's weight"),
        (lambda: {"a.weight": INT8, "a/smoothing": W[0]}, {}, "smoothing vector"),
        (lambda: {"a.weight": np.ones((2, 2), np.uint32)}, {}, "for the codes of a quantized layer"),
        (lambda: {"a.weight": INT8, "a.bias_scale_inv": W[0]}, {}, "kept for a part"),
        (lambda: {"a": {"weight": INT8}}, {}, "flat names"),
        (lambda: {"model.embed_tokens.weight": INT8}, {}, "cannot tie"),
        (lambda: {"a.weight": INT8, "a.input_scale": W[0, :1]}, {}, "static activations"),
        (lambda: {"a.weight": INT8}, {"activations": jaxq.Spec(jaxq.quint8)}, "zero points are signed"),
        (lambda: {"a.weight": INT8, "a.input_zero_point": np.int8([3])}, {}, "activations are symmetric"),
        (lambda: {"a.weight": INT8}, {"activations": jaxq.Spec(FP8)}, "need a.input_scale"),
        (lambda: {"a.weight": INT8}, {"activations": jaxq.Spec(jaxq.qint4, dynamic=True)}, "of 8 bits"),
    ],
)
def test_what_the_format_cannot_say_is_refused(make, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxq.hf.save(tmp_path / "out", make(), {"tie_word_embeddings": True}, **options)
    assert not list(tmp_path.iterdir())


def test_targets_match_the_names_that_transformers_gives_a_model_of_several_parts(tmp_path):
    int4 = jaxq.quantize(W, dtype=jaxq.qint4, axis=0, block_size={1: 64})
    tensors = {"language_model.model.layers.0.q.weight": int4, "language_model.model.embed_tokens.weight": INT8}
    tensors |= {"vision_tower.vision_model.layers.0.q.weight": W, "language_model.lm_head.weight": W}
    with pytest.warns(jaxq.QuantizationWarning, match="vLLM will not run .*embed_tokens"):
        jaxq.hf.save(tmp_path, tensors, {"text_config": {}})
    settings = config_of(tmp_path)["quantization_config"]
    layers, embedding = settings["config_groups"].values()
    assert (layers["weights"]["strategy"], embedding["format"]) == ("group", "int-quantized")
    modules = "model.language_model.layers.0.q", "model.vision_tower.layers.0.q", "lm_head"
    for targets, expected in (layers["targets"], modules[:1]), (settings["ignore"], modules[1:]):
        assert (
            tuple(name for name in modules if any(re.match(x.removeprefix("re:"), name) for x in targets)) == expected
        )
    assert jaxq.hf.load(tmp_path).keys() == tensors.keys()
    with pytest.raises(ValueError, match="embedding of 8 bits alone"):
        jaxq.hf.save(tmp_path, tensors | {"language_model.model.embed_tokens.weight": int4}, {})


@pytest.mark.parametrize(
    "settings, message",
    [
        (config_of(CHECKPOINTS / "ct_w8a8")["quantization_config"], "weight-only"),
        ({"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, "weight-only"),
        ({"config_groups": {"g": {"weights": FP8_CACHE, "output_activations": FP8_CACHE}}}, "output_activations"),
        ({"kv_cache_scheme": FP8_CACHE}, "no tensor is a '<layer>.k_scale'"),
    ],
)
def test_dropping_a_checkpoints_activations_warns(settings, message, tmp_path):
    with pytest.warns(jaxq.QuantizationWarning, match=message):
        jaxq.hf.save(tmp_path, {"a.weight": INT8}, {"quantization_config": settings})
    assert "kv_cache_scheme" not in config_of(tmp_path)["quantization_config"]


@pytest.mark.parametrize("weight", [INT8, W], ids=["int8", "float"])
def test_the_scheme_of_the_cache_and_of_attention_is_kept(weight, tmp_path):
    attention = {"targets": ["LlamaAttention"], "weights": None, "input_activations": FP8_CACHE}
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8_CACHE, "config_groups": {"g": attention}}
    tensors = {"attn.o.weight": weight} | {f"attn.{x}_scale": np.float32([i + 1]) for i, x in enumerate("qkv")}
    jaxq.hf.save(tmp_path / "first", tensors, {"quantization_config": settings})
    jaxq.hf.save(tmp_path / "again", jaxq.hf.load(tmp_path / "first"), config_of(tmp_path / "first"))
    saved = config_of(tmp_path / "again")["quantization_config"]
    assert saved["kv_cache_scheme"] == FP8_CACHE and attention in saved["config_groups"].values()
    assert jaxq.hf.load(tmp_path / "again")["attn.v_scale"].tolist() == [3]


@pytest.mark.parametrize("others", [{}, {"a.weight": INT8}], ids=["float", "quantized"])
def test_floats_that_are_named_like_parts_of_a_quantized_layer_load_again(others, tmp_path):
    tensors = {"norm.weight_scale": W[0], "b.weight": W, "b.weight_scale": W[:, :1], "c.weight_scale_inv": W}
    jaxq.hf.save(tmp_path, tensors | others, {})
    loaded = jaxq.hf.load(tmp_path)
    assert loaded.keys() == (tensors | others).keys()
    for name, x in tensors.items():
        np.testing.assert_array_equal(loaded[name], x)


@pytest.mark.parametrize("options", [{}, {"granularity": "tensor"}, {"granularity": "token", "block_size": 32}])
@pytest.mark.filterwarnings("ignore:vLLM will not run")
def test_the_config_describes_the_activations_that_the_plan_runs(options, tmp_path):
    spec, x = jaxq.Spec(jaxq.qint8, dynamic=True, **options), np.float32(normal(1, 2, 64)) * np.float32([[1], [50]])
    plan = jaxq.prepare(lambda w, x: x @ w["a.weight"].T, {"a.weight": W}, x, recipe=jaxq.Recipe(activations=spec))
    qmodel = plan.convert({"a.weight": W}, plan.calibrate({"a.weight": W}))
    jaxq.hf.save(tmp_path, qmodel["params"], {}, activations=spec)
    described = config_of(tmp_path)["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    shared = x.reshape(-1, {"tensor": 128, "token": 64, "group": described.get("group_size")}[described["strategy"]])
    scales = abs(shared).max(1, keepdims=True) / 127
    weight = np.asarray(jaxq.dequantize(jaxq.hf.load(tmp_path)["a.weight"]))
    expected = (np.rint(shared / scales) * scales).reshape(x.shape) @ weight.T
    np.testing.assert_allclose(plan.infer(qmodel, x), expected, 1e-4, 1e-3)

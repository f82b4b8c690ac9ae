"""What `hf.save` writes, beside what llm-compressor wrote for the same tensors."""

import os
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.hf.helpers import CHECKPOINTS, NAMES, config_of, raw_tensors
from tests.model.helpers import normal

FP8, W = jnp.float8_e4m3fn, normal(0, 12, 64)
INT8 = jaxq.quantize(W, axis=0)
ACTIVATIONS = {
    "ct_w8a8": jaxq.Spec(jaxq.qint8, granularity="token", dynamic=True),
    "ct_fp8_dynamic": jaxq.Spec(FP8, granularity="token", dynamic=True),
    "ct_fp8_static": jaxq.Spec(FP8),
}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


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


def test_saving_again_replaces_the_weights_alone_or_nothing(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("{}")
    jaxq.hf.save(tmp_path, {"a.weight": INT8, "b.weight": W}, {}, max_shard_bytes=1)
    before, replace = files(tmp_path), os.replace
    for failing in range(6):
        calls = iter(range(99))

        def replace_or_fail(*paths, calls=calls, failing=failing):
            if next(calls) == failing:
                if failing:  # as a kill would leave it
                    with pytest.raises(FileNotFoundError):
                        jaxq.hf.load(tmp_path)
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", replace_or_fail)
            jaxq.hf.save(tmp_path, {"c.weight": INT8}, {})
        assert files(tmp_path) == before
    jaxq.hf.save(tmp_path, {"c.weight": W}, config_of(tmp_path))
    assert files(tmp_path).keys() == {"config.json", "model.safetensors", "tokenizer.json"} and not config_of(tmp_path)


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


def test_dropping_a_checkpoints_activations_warns(tmp_path):
    with pytest.warns(jaxq.QuantizationWarning, match="weight-only"):
        jaxq.hf.save(tmp_path, {"a.weight": INT8}, config_of(CHECKPOINTS / "ct_w8a8"))

"""`jaxq quantize` and `jaxq chat` on tiny models, beside the float model."""

import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.__main__ import main
from jaxq.io.hf.folder import open_folder
from jaxq.llm import chat, draft, folded_smoothing, generation, rounding, texts
from jaxq.llm.checkpoint import for_decoder, open_checkpoint
from jaxq.llm.decoder import layer
from jaxq.llm.tokenizer import Tokenizer
from tests.helpers import decibels
from tests.io.hf.helpers import config_of, raw_tensors, written
from tests.llm import tiny

pytest.importorskip("tokenizers")


@pytest.fixture
def source(tmp_path):
    return tiny.write_model(tmp_path / "float")


def quantize(source, target, **options):
    return jaxq.hf.quantize(source, target, **{"text": source / "text.txt"} | tiny.QUICKLY | options)


def rounded_to_nearest(source, target):
    tensors = jaxq.hf.load(source)
    int4 = {"dtype": jaxq.qint4, "axis": 0, "block_size": {1: 32}}
    tensors |= {name: jaxq.quantize(x, **int4) for name, x in tensors.items() if name.endswith("_proj.weight")}
    jaxq.hf.save(target, tensors, config_of(source))
    return target


def test_the_command_writes_a_model_that_chats_and_reports_what_numpy_measures(source, tmp_path, capsys):
    target, text = tmp_path / "new" / "int4", source / "text.txt"
    assert main(["quantize", str(source), str(target), "--text", str(text), "--windows", "8", "--length", "32"]) == 0
    windows = texts.read_windows([text], Tokenizer(open_folder(source)), 16, 32)[:8]
    exact, found = (tiny.logits(folder, windows)[:, :-1] for folder in (source, target))
    size, printed = sum(path.stat().st_size for path in target.glob("*.safetensors")), capsys.readouterr().out
    agreement = (exact.argmax(-1) == found.argmax(-1)).mean()
    for figure in f"{size / 1e6:.1f} MB", f"is {tiny.divergence(exact, found):.4f}", f"{agreement:.1%}", "248 tokens":
        assert figure in printed
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        assert (target / name).read_bytes() == (source / name).read_bytes()
    assert [path.name for path in target.parent.iterdir()] == ["int4"]

    assert main(["chat", str(target), "Why?", "--tokens", "6"]) == 0
    tokenizer = Tokenizer(open_folder(target))
    tokens = tokenizer.encode("<s>[user] Why?\n[assistant]")
    for _ in range(6):  # The model is causal, so padding on the right keeps one shape and changes nothing.
        padded = np.int32([tokens + [0] * (32 - len(tokens))])
        tokens.append(int(tiny.logits(target, padded)[0, len(tokens) - 1].argmax()))
    assert capsys.readouterr().out == tokenizer.decode(tokens[-6:]) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_its_own_text_brings_the_model_closer_than_rounding_to_nearest(kind, tmp_path):
    source, windows = tiny.write_model(tmp_path / "float", kind), tiny.tokens(16, 32)
    quantize(source, tmp_path / "best", text=None, windows=64)
    exact, nearest = tiny.logits(source, windows), rounded_to_nearest(source, tmp_path / "nearest")
    ours, plain = (tiny.divergence(exact, tiny.logits(folder, windows)) for folder in (tmp_path / "best", nearest))
    assert ours < 0.85 * plain


@pytest.mark.slow
def test_its_own_text_is_drawn_from_the_models_predictions_also_as_codes(source, monkeypatch):
    folder = open_folder(source)
    for memory in 2**30, 4 * 10**5, 10**5:  # The model fits in floats, at 8 bits and at 4.
        monkeypatch.setattr(texts, "_memory", lambda memory=memory: memory)
        windows = texts.write_windows(open_checkpoint(folder), Tokenizer(folder), 24, 32)
        logs = tiny.log_probabilities(found := tiny.logits(source, windows))[:, 1:-1]
        entropy = -(np.exp(logs) * logs).sum(-1).mean()
        assert np.log(tiny.perplexity(found, windows, 1)) == pytest.approx(entropy, abs=0.15)
    monkeypatch.setattr(texts, "_memory", lambda: 10**4)
    with pytest.raises(ValueError, match="Pass a text"):
        texts.write_windows(open_checkpoint(folder), Tokenizer(folder), 24, 32)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator reports its own memory.")
def test_its_own_text_is_written_within_the_limit_of_a_container(source, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    folder = open_folder(source)
    limit.write_text("10000\n")
    with pytest.raises(ValueError, match="Pass a text"):
        texts.write_windows(open_checkpoint(folder), Tokenizer(folder), 2, 4)
    limit.write_text("max\n")
    assert texts.write_windows(open_checkpoint(folder), Tokenizer(folder), 2, 4).shape == (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_folded_smoothing_keeps_what_a_layer_computes(kind, tmp_path):
    checkpoint = open_checkpoint(open_folder(tiny.write_model(tmp_path, kind)))
    w, x = for_decoder(checkpoint.layer(0), jnp.float32), np.random.default_rng(0).normal(size=(2, 16, 64)).astype("f")
    x[..., 5] = 30
    new = folded_smoothing.smoothed(checkpoint.model, w, x, jnp.float32, True)
    assert new["input_layernorm.weight"][5] < w["input_layernorm.weight"][5] / 2
    before, after = (jax.jit(layer, static_argnums=0)(checkpoint.model, each, x)[0] - x for each in (w, new))
    assert decibels(before, after) > 90


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4", "model.gguf"])
def test_a_size_is_kept_and_spent_on_a_lower_divergence(name, source, tmp_path):
    plain = quantize(source, tmp_path / name)
    with pytest.raises(ValueError, match=r"takes ([\d,]+) bytes") as refusal:
        quantize(source, tmp_path / f"small-{name}", max_bytes=plain.nbytes - 1)
    size = int(re.search(r"takes ([\d,]+)", str(refusal.value))[1].replace(",", "")) + 14_000
    mixed = quantize(source, tmp_path / f"mixed-{name}", max_bytes=size)
    assert plain.nbytes + 8_000 < mixed.nbytes <= size and mixed.divergence < 0.7 * plain.divergence
    assert name.endswith("gguf") or "".join(jaxq.hf.chat(mixed.path, "Why?", tokens=4))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_a_rotated_checkpoint_runs_as_the_float_model_does(scheme, source, tmp_path):
    with pytest.warns(jaxq.QuantizationWarning, match="transformers does not rotate"):
        rotated = quantize(source, tmp_path / "rotated", scheme=scheme, rotate=True)
    assert "rotation_32" in repr(jaxq.hf.load(rotated.path)["model.layers.1.mlp.down_proj.weight"])
    assert rotated.divergence < 1.5 * quantize(source, tmp_path / "plain", scheme=scheme).divergence
    assert "".join(jaxq.hf.chat(rotated.path, "Why?", tokens=4))


@pytest.mark.slow
def test_an_interrupted_run_resumes_and_gives_the_same_tensors(source, tmp_path, monkeypatch):
    quantize(source, tmp_path / "whole")
    calls, round_layer = [], rounding.Rounder.round_layer

    def interrupted_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return round_layer(*arguments)

    monkeypatch.setattr(rounding.Rounder, "round_layer", interrupted_once)
    monkeypatch.setattr(draft, "_SECONDS_BETWEEN_STATES", 0)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "resumed")
    assert not (tmp_path / "resumed").exists()
    quantize(source, tmp_path / "resumed")
    jax.tree.map(np.testing.assert_array_equal, *(jaxq.hf.load(tmp_path / name) for name in ("whole", "resumed")))
    assert len(calls) == 3 and not list(tmp_path.glob("*unfinished*"))


@pytest.mark.slow
def test_all_devices_work_and_agree_with_one(source, tmp_path, monkeypatch):
    spread, gptq = set(), rounding._gptq
    monkeypatch.setattr(rounding, "_gptq", lambda w, *rest: spread.add(len(w.devices())) or gptq(w, *rest))
    on_all = quantize(source, tmp_path / "all")
    answer = "".join(jaxq.hf.chat(tmp_path / "all", "Why?", tokens=8))
    assert spread == {jax.local_device_count()}
    assert len({stack.device for stack in generation.load(open_checkpoint(open_folder(source))).stacks}) == 2
    first = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: first)
    assert quantize(source, tmp_path / "one").divergence == pytest.approx(on_all.divergence, rel=0.1)
    assert "".join(jaxq.hf.chat(tmp_path / "all", "Why?", tokens=8)) == answer


@pytest.mark.slow
def test_no_layer_stays_in_memory(tmp_path, monkeypatch):
    held, round_layer = [], rounding.Rounder.round_layer

    def measuring(*arguments):
        held.append(sum(x.nbytes for x in jax.live_arrays()))
        return round_layer(*arguments)

    monkeypatch.setattr(rounding.Rounder, "round_layer", measuring)
    quantize(tiny.write_model(tmp_path / "float", num_hidden_layers=5), tmp_path / "out")
    assert len(held) == 5 and held[4] <= held[1]


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"model_type": "gemma"}, "architecture 'gemma' is not one of"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type = 'yarn'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True}, "attention_bias = True"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 100}, "no whole blocks of 32"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized already"),
    ],
)
def test_a_config_is_refused_in_one_line_before_any_weights_are_read(changes, cause, source, tmp_path, capsys):
    (source / "config.json").write_text(json.dumps(config_of(source) | changes))
    (source / "model.safetensors").unlink()
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxq: error: ") and cause in line and list(tmp_path.iterdir()) == [source]


@pytest.mark.slow
def test_a_second_run_keeps_an_edited_template_and_names_an_abandoned_draft(source, tmp_path, monkeypatch):
    (target := tmp_path / "out").mkdir()
    monkeypatch.chdir(target)
    (tmp_path / "out.unfinished-0123456789").mkdir()
    with pytest.warns(jaxq.QuantizationWarning, match="unfinished-0123456789 is left from a run"):
        quantize(source, ".", scheme="w8a16")
    (tmp_path / "out.unfinished-0123456789").rmdir()
    quantize(source, target, scheme="w8a16")
    (template := target / "chat_template.jinja").write_text("mine")
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja"):
        quantize(source, target, scheme="w8a16")
    assert template.read_text() == "mine"


@pytest.mark.slow
def test_chat_takes_quantized_activations_beside_a_quantized_embedding(source, tmp_path):
    tensors = jaxq.hf.load(source)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    tensors |= {name: jaxq.quantize(x, axis=0) for name, x in tensors.items() if "_proj" in name or "embed" in name}
    with pytest.warns(jaxq.QuantizationWarning, match="vLLM"):
        config = config_of(source) | {"tie_word_embeddings": False}
        jaxq.hf.save(source, tensors, config, activations=jaxq.Spec(jaxq.qint8, dynamic=True), overwrite=True)
    assert "".join(jaxq.hf.chat(source, "Why?", tokens=4))


def test_other_bad_requests_name_their_cause_and_change_nothing(source, tmp_path):
    other, text = tiny.write_model(tmp_path / "other"), tmp_path / "text"
    (kept := tmp_path / "kept.gguf").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for target, options, error, cause in [
        (source, {"overwrite": True}, ValueError, "float model itself"),
        (other, {}, FileExistsError, "overwrite=True"),
        (kept, {}, FileExistsError, "overwrite=True"),
        (tmp_path / "out", {"scheme": "q4_0"}, ValueError, r"name a \.gguf file"),
        (tmp_path / "out.gguf", {"scheme": "fp8"}, ValueError, "name a folder"),
        (tmp_path / "out.gguf", {"rotate": True}, ValueError, "cannot rotate"),
        (tmp_path / "out", {"scheme": "fp8", "max_bytes": 1e9}, ValueError, "no wider scheme"),
        (tmp_path / "out", {"windows": 0}, ValueError, "at least 1"),
        (tmp_path / "out", {"text": text}, FileNotFoundError, "text"),
    ]:
        with pytest.raises(error, match=cause):
            quantize(source, target, **options)
    for content, cause in (b"short", "more text"), (tiny.TEXT.encode("utf-16"), "UTF-8"), (b"a\0" * 999, "UTF-8"):
        text.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            quantize(source, tmp_path / "out", text=text)
    text.unlink()
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda x: x.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda x: x.update({"model.norm.weight": np.ones(3, "f")}), r"has the shape \[3\]"),
        (lambda x: x.update({"model.layers.0.mlp.up_proj.bias": np.ones(96, "f")}), "up_proj.bias is no part"),
        (lambda x: x["model.layers.0.mlp.up_proj.weight"].fill(np.nan), "up_proj.weight holds NaN"),
    ],
)
def test_weights_that_do_not_suit_the_config_are_refused(change, cause, source, tmp_path):
    change(tensors := raw_tensors(source / "model.safetensors"))
    with pytest.raises(ValueError, match=cause):
        quantize(written(source, tensors, config_of(source)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["qwen", "pieces"])
def test_streamed_pieces_are_whole_characters_with_their_spaces(family, tmp_path):
    tokenizer, text = Tokenizer(open_folder(tiny.write_model(tmp_path, family=family))), "the café sells 寿司 🍣 too"
    pieces = list(chat._pieces(tokenizer, iter([*tokenizer.encode(text), 2, 50])))
    assert len(pieces) > 4 and "".join(pieces) == text


def test_a_chat_template_cannot_reach_python(source):
    (source / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match="chat template failed"):
        jaxq.hf.chat(source, "Why?")


@pytest.mark.slow
def test_the_module_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "jaxq", "quantize", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "w4a16" in done.stdout

"""Writing a compressed-tensors checkpoint, a shard at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.checkpoints import schemes
from jaxq.checkpoints.folder import CONFIG, INDEX, SHARD, SINGLE_FILE, TYPES
from jaxq.checkpoints.names import is_embedding, quantization_settings, target
from jaxq.core.progress import progress
from jaxq.core.qtensor import QTensor
from jaxq.core.warn import warn
from jaxq.formats import safetensors_file
from jaxq.formats.atomic import replacing_files
from jaxq.formats.fields import brief, naming
from jaxq.formats.layouts import on_host
from jaxq.model.integer_ops import smoothing_key
from jaxq.model.recipe import Spec


def write_checkpoint(
    folder: Path, tensors: Mapping[str, Any], config: Mapping[str, Any], activations: Spec | None, shard_bytes: int
) -> None:
    inputs = None if activations is None else schemes.activation_scheme(activations)
    for name in tensors:
        with naming(f"{folder}: {name}"):
            _check(name, tensors, config, inputs)
    settings = _plain_settings(config, inputs)
    shards, groups, places, size = _in_shards(tensors, shard_bytes), dict[str, Any](), dict[str, str](), 0

    def is_replaced(name: str) -> bool:
        return name in (SINGLE_FILE, INDEX, "quantize_config.json") or bool(SHARD.fullmatch(name))

    with replacing_files(folder, is_replaced, entries=(INDEX, SINGLE_FILE)) as draft:
        for number, names in enumerate(progress(shards, "Saving"), 1):
            file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            arrays: dict[str, np.ndarray] = {}
            for name in names:
                with naming(f"{folder}: {name}"):
                    arrays |= _arrays(name, tensors[name], inputs, groups)
            # Not `ascontiguousarray`, which would give a scalar an axis.
            arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
            safetensors_file.write(draft / file, arrays, {"format": "pt"}, folder / file)
            places |= dict.fromkeys(arrays, file)
            size += sum(array.nbytes for array in arrays.values())
        if len(shards) > 1:
            _write_json(draft / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
        if groups:
            settings["quantization_config"] = _quantization_config(list(groups.values()), tensors, settings)
        _write_json(draft / CONFIG, settings)


def _check(name: Any, tensors: Mapping[str, Any], config: Mapping[str, Any], inputs: dict[str, Any] | None) -> None:
    value = tensors[name]
    if not isinstance(name, str) or not isinstance(value, QTensor | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"tensors must map flat names to QTensors and arrays, got {brief.repr(value)}.")
    if name.endswith((smoothing_key(""), "]")):
        raise ValueError(
            "the format has no place for a smoothing vector, or for a layer that is stored apart from its stack. "
            "Quantize without smooth, and give each layer's weight its own name."
        )
    layer, _, part = name.rpartition(".")
    is_static = inputs is not None and not inputs["dynamic"]
    if not isinstance(value, QTensor):
        if value.dtype.name not in TYPES.values() or (part == "weight" and value.dtype.itemsize == 1):
            raise TypeError(
                f"a checkpoint has no plain tensors of {value.dtype} by this name. Pass floats or a QTensor."
            )
        if part == "input_scale" and not is_static:
            raise ValueError(
                "this is the scale of static activations. Pass their Spec as activations=, or leave it out."
            )
        if part == "input_zero_point" and (inputs is None or inputs["symmetric"]) and on_host(value).any():
            raise ValueError("it is not zero, but the activations are symmetric. Give their Spec symmetric=False.")
        if part.startswith("weight_") and isinstance(tensors.get(f"{layer}.weight"), QTensor):
            raise ValueError("this name is kept for a part of the layer's quantized weight. Leave it out.")
        return
    if part != "weight":
        raise ValueError("only a layer's weight can be quantized. Name it '<layer>.weight', or dequantize it.")
    is_tied = config.get("tie_word_embeddings", not any(key.endswith("lm_head.weight") for key in map(str, tensors)))
    if is_tied and (is_embedding(layer) or layer.endswith("lm_head")):
        raise ValueError("transformers cannot tie a quantized embedding to the output layer. Dequantize it.")
    if is_embedding(layer) and value.dtype.bits != 8:
        raise ValueError(
            f"transformers reads a quantized embedding of 8 bits alone, got {value.dtype}. Use int8 or FP8."
        )
    if inputs is not None and is_static and not is_embedding(layer):
        needed = ["input_scale"] + ["input_zero_point"] * (not inputs["symmetric"])
        if missing := [key for key in (f"{layer}.{part}" for part in needed) if np.shape(tensors.get(key, ())) != (1,)]:
            raise ValueError(f"static activations need {missing[0]}, of shape [1]. Add it, or make them dynamic.")


def _plain_settings(config: Mapping[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    """`config` as JSON has it, without what it says of quantization."""
    with naming("config must hold what config.json does"):
        settings = json.loads(json.dumps(dict(config)))
    old = json.dumps([holder.pop(key) for holder, key in quantization_settings(settings)])
    if inputs is None and ('"input_activations": {' in old or '"activation_scheme"' in old):
        warn("config had quantized activations, but this checkpoint is weight-only. Pass their Spec as activations=.")
    return settings


def _in_shards(tensors: Mapping[str, Any], shard_bytes: int) -> list[list[str]]:
    shards, size = [list[str]()], 0
    for name, value in tensors.items():
        if shards[-1] and size + value.nbytes > shard_bytes:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += value.nbytes
    return shards


def _arrays(name: str, value: Any, inputs: dict[str, Any] | None, groups: dict[str, Any]) -> dict[str, np.ndarray]:
    """What is stored for a tensor. A quantized layer joins its scheme's entry of `groups`."""
    if not isinstance(value, QTensor):
        return {name: on_host(value)}
    layer = name.removesuffix(".weight")
    inputs = None if is_embedding(layer) else inputs
    found = schemes.compress(value, as_bytes=inputs is not None or is_embedding(layer))
    group = {"format": found.format, "weights": found.scheme, "input_activations": inputs}
    groups.setdefault(json.dumps(group), group | {"targets": []})["targets"].append(layer)
    return {f"{layer}.{part}": array for part, array in found.tensors.items()}


def _quantization_config(
    groups: list[dict[str, Any]], tensors: Mapping[str, Any], config: dict[str, Any]
) -> dict[str, Any]:
    """Layers are listed by name, since the tensors do not show their classes."""
    formats, quantized = {group["format"] for group in groups}, {name for group in groups for name in group["targets"]}
    matrices = [name.removesuffix(".weight") for name, x in tensors.items() if name.endswith(".weight") and x.ndim == 2]
    is_tied = not any(name.endswith("lm_head") for name in matrices)
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": group | {"targets": [target(name, config) for name in group["targets"]]}
            for i, group in enumerate(groups)
        },
        "ignore": [target(name, config) for name in (*matrices, *["lm_head"] * is_tied) if name not in quantized],
    }


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")

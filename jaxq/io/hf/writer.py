"""Writing a compressed-tensors checkpoint, a shard at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.calibrate.spec import Spec
from jaxq.core.progress import progress
from jaxq.core.qtensor import QTensor, refuse_transforms
from jaxq.core.transforms import TRANSFORMS
from jaxq.io import safetensors_file
from jaxq.io.atomic import replacing_files
from jaxq.io.fields import brief, naming
from jaxq.io.hf import rotations
from jaxq.io.hf.folder import CONFIG, INDEX, MARK, SINGLE_FILE, TYPES
from jaxq.io.hf.layout import choose_schemes
from jaxq.io.hf.names import is_embedding
from jaxq.io.hf.overwriting import check_nothing_is_lost, is_replaced
from jaxq.io.hf.plain_tensors import code_tensors, named_as_part
from jaxq.io.hf.saved_config import saved_config, split_config
from jaxq.io.hf.schemes import Scheme, activation_scheme, compress
from jaxq.io.layouts import on_host


def write_checkpoint(
    folder: Path,
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    activations: Spec | None,
    shard_bytes: int,
    overwrite: bool,
) -> None:
    """Write the checkpoint. The tensors and the config are validated before the first file is written."""
    inputs = None if activations is None else activation_scheme(activations)
    with naming(str(folder)):
        tensors, rotated = rotations.taken_off(tensors)
    for name in tensors:
        with naming(f"{folder}: {name}"):
            _check_tensor(name, tensors, inputs)
    if codes := code_tensors({name: x for name, x in tensors.items() if not isinstance(x, QTensor)}):
        raise TypeError(
            f"{folder}: {codes[0]}: a reader would take this tensor of {tensors[codes[0]].dtype} for the codes of a "
            "quantized layer. Pass floats or a QTensor."
        )
    kind = "quantized" if any(isinstance(x, QTensor) for x in tensors.values()) else "float"
    if not overwrite:
        check_nothing_is_lost(folder, kind)
    plain, earlier = split_config(config)
    with naming(str(folder)):
        schemes = choose_schemes(tensors, plain, inputs)
    settings = saved_config(plain, earlier, tensors, schemes, inputs, rotated)

    shards, places, size = _in_shards(tensors, shard_bytes), dict[str, str](), 0
    with replacing_files(folder, is_replaced, entries=(INDEX, SINGLE_FILE)) as draft:
        for number, names in enumerate(progress(shards, "Saving"), 1):
            file = SINGLE_FILE if len(shards) == 1 else shard_name(number, len(shards))
            sizes = write_shard(draft / file, {name: tensors[name] for name in names}, schemes, kind, folder / file)
            places |= dict.fromkeys(sizes, file)
            size += sum(sizes.values())
        if len(shards) > 1:
            write_index(draft, places, size)
        write_json(draft / CONFIG, settings)


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_index(folder: Path, places: Mapping[str, str], size: int) -> None:
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def write_shard(
    draft: Path, tensors: Mapping[str, Any], schemes: dict[str, Scheme], kind: str, path: Path
) -> dict[str, int]:
    """Write the file `draft`, which errors call `path`. Return the bytes of each array in it, by name."""
    arrays: dict[str, np.ndarray] = {}
    for name, value in tensors.items():
        with naming(f"{path.parent}: {name}"):
            arrays |= _arrays(name, value, schemes)
    # `ascontiguousarray` would give a scalar an axis.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    safetensors_file.write(draft, arrays, {"format": "pt", MARK: kind}, path)
    return {name: array.nbytes for name, array in arrays.items()}


def _check_tensor(name: Any, tensors: Mapping[str, Any], inputs: dict[str, Any] | None) -> None:
    value = tensors[name]
    if not isinstance(name, str) or not isinstance(value, QTensor | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"tensors must map flat names to QTensors and arrays, got {brief.repr(value)}.")
    # Models that earlier releases stored hold each transform's vector as a separate tensor, so check the name too.
    if found := [transform for transform in TRANSFORMS if name.endswith(f"/{transform}")]:
        raise ValueError(f"the format has no place for a {found[0]} vector. Quantize with a recipe that has none.")
    refuse_transforms(value, "the format")
    if name.endswith("]"):
        raise ValueError(
            "the format has no place for a layer that is stored apart from its stack. Give each layer's weight its "
            "own name."
        )
    layer, _, part = name.rpartition(".")
    is_static = inputs is not None and not inputs["dynamic"]
    if not isinstance(value, QTensor):
        if value.dtype.name not in TYPES.values():
            raise TypeError(f"a checkpoint has no plain tensors of {value.dtype}. Pass floats or a QTensor.")
        if part == "input_scale" and not is_static:
            raise ValueError(
                "this is the scale of static activations. Pass their Spec as activations=, or leave it out."
            )
        if part == "input_zero_point" and (inputs is None or inputs["symmetric"]) and on_host(value).any():
            raise ValueError("it is not zero, but the activations are symmetric. Give their Spec symmetric=False.")
        if (part.startswith("weight_") or named_as_part(name)) and isinstance(tensors.get(f"{layer}.weight"), QTensor):
            raise ValueError("this name is kept for a part of the layer's quantized weight. Leave it out.")
        return
    if part != "weight":
        raise ValueError("only a layer's weight can be quantized. Name it '<layer>.weight', or dequantize it.")
    if inputs is not None and is_static and not is_embedding(layer):
        needed = ["input_scale"] + ["input_zero_point"] * (not inputs["symmetric"])
        if missing := [key for key in (f"{layer}.{part}" for part in needed) if np.shape(tensors.get(key, ())) != (1,)]:
            raise ValueError(f"static activations need {missing[0]}, of shape [1]. Add it, or make them dynamic.")


def _in_shards(tensors: Mapping[str, Any], shard_bytes: int) -> list[list[str]]:
    shards, size = [list[str]()], 0
    for name, value in tensors.items():
        if shards[-1] and size + value.nbytes > shard_bytes:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += value.nbytes
    return shards


def _arrays(name: str, value: Any, schemes: dict[str, Scheme]) -> dict[str, np.ndarray]:
    """The arrays to store for one tensor, by name."""
    if not isinstance(value, QTensor):
        return {name: on_host(value)}
    layer = name.removesuffix(".weight")
    return {f"{layer}.{part}": array for part, array in compress(value, schemes[layer]).items()}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")

"""The `config.json` of a checkpoint that is being saved."""

import json
from collections.abc import Mapping
from typing import Any

from jaxq.core.warn import warn
from jaxq.io.fields import naming
from jaxq.io.hf import rotations
from jaxq.io.hf.layout import inputs_of
from jaxq.io.hf.names import is_mlx, matrix_layers, quantization_settings, target
from jaxq.io.hf.presets import quantizes_activations
from jaxq.io.hf.schemes import Scheme
from jaxq.io.hf.vllm_limits import Inputs


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `config` into a plain JSON copy without its quantization settings, and those settings."""
    with naming("config must hold what config.json does"):
        plain = json.loads(json.dumps(dict(config)))
    if is_mlx(plain):
        del plain["quantization"]
    earlier = [holder.pop(key) for holder, key in quantization_settings(plain)]
    return plain, next((each for each in earlier if isinstance(each, dict)), {})


def saved_config(
    plain: dict[str, Any],
    earlier: dict[str, Any],
    tensors: Mapping[str, Any],
    schemes: dict[str, Scheme],
    inputs: Inputs,
    rotated: Mapping[str, rotations.Group],
) -> dict[str, Any]:
    """The config to save. It lists layers by name, since the tensors do not show their classes."""
    groups: dict[tuple[Scheme, bool], dict[str, Any]] = {}
    for layer, scheme in schemes.items():
        own = inputs_of(layer, inputs)
        group = {"format": scheme.format, "weights": scheme.as_json(), "input_activations": own}
        groups.setdefault((scheme, own is None), group).setdefault("targets", []).append(target(layer, plain))
    _warn_of_dropped_activations(earlier, inputs)
    cache, attention = _attention_settings(earlier, tensors)
    if not (groups or cache or attention):
        return plain
    formats, matrices = {scheme.format for scheme in schemes.values()} or {"dense"}, matrix_layers(tensors)
    matrices = [name for name in matrices if name.rpartition(".")[0] not in rotated]  # These hold a rotation.
    tied_head = [] if any(name.endswith("lm_head") for name in matrices) else ["lm_head"]
    settings = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate([*groups.values(), *attention])},
        "ignore": [target(name, plain) for name in (*matrices, *tied_head) if name not in schemes],
    }
    if rotated:
        warn("transformers does not rotate a layer's input, so it will run this checkpoint wrongly. vLLM does.")
    return plain | {"quantization_config": settings | cache | rotations.as_settings(rotated, plain)}


def _groups(settings: dict[str, Any]) -> dict[str, Any]:
    return groups if isinstance(groups := settings.get("config_groups"), dict) else {}


def _warn_of_dropped_activations(earlier: dict[str, Any], inputs: Inputs) -> None:
    presets = [name for name, group in _groups(earlier).items() if isinstance(group, list)]
    layers = [group for group in _groups(earlier).values() if isinstance(group, dict) and group.get("weights")]
    had_inputs = any(map(quantizes_activations, presets)) or any(group.get("input_activations") for group in layers)
    if inputs is None and (had_inputs or "activation_scheme" in earlier):
        warn("config had quantized activations, but this checkpoint is weight-only. Pass their Spec as activations=.")
    if any(group.get("output_activations") for group in layers):
        warn("config had output_activations, which jaxq does not write. The layers' outputs will stay in float.")


def _attention_settings(earlier: dict[str, Any], tensors: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The KV cache's scheme and the groups that quantize attention, which are kept from the earlier settings.

    They do not depend on the weights, so they remain valid.
    """
    cache = earlier.get("kv_cache_scheme")
    groups = [
        group
        for group in _groups(earlier).values()
        if isinstance(group, dict) and not group.get("weights") and group.get("input_activations")
        if all(str(name).endswith("Attention") for name in group.get("targets") or [""])
    ]
    if cache and not isinstance(cache, dict):
        warn(f"config's kv_cache_scheme, {cache!r}, is not one of compressed-tensors, so the cache will stay in float.")
        cache = None
    is_static = any(not each.get("dynamic") for each in [cache, *(x["input_activations"] for x in groups)] if each)
    if is_static and not any(name.endswith((".k_scale", ".kv_scale", "k_proj.output_scale")) for name in tensors):
        warn("config quantizes the KV cache, but no tensor is a '<layer>.k_scale'. The cache will stay in float.")
        return {}, []
    return {"kv_cache_scheme": cache} if cache else {}, groups

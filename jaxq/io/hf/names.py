"""The naming conventions of transformers, for layers and for the quantization settings in a config."""

import re
from collections.abc import Mapping
from typing import Any

# transformers rearranges these parts of a name when it loads a composite model, so its names differ from the file's.
_WRAPPERS = "model", "language_model", "vision_model"


def is_token_embedding(layer: str) -> bool:
    """Guess from the name whether a layer is the token embedding, since files do not record a layer's class."""
    own = layer.rpartition(".")[2]
    starts = "embed_tokens", "embed_in", "wte", "word_embeddings", "tok_embeddings", "token_embedding"
    return own.startswith(starts) or own in ("shared", "embeddings")


def is_embedding(layer: str) -> bool:
    starts = "position_embedding", "embed_positions", "wpe", "token_type_embeddings", "relative_attention_bias"
    return is_token_embedding(layer) or layer.rpartition(".")[2].startswith(starts)


def names_an_embedding(target: str) -> bool:
    """Whether a config's target, which is a class, a layer or a pattern, is for embeddings."""
    return target == "Embedding" or is_embedding(re.split(r"\W+", target.rstrip("$"))[-1])


def matrix_layers(tensors: Mapping[str, Any]) -> list[str]:
    """The layers whose weight is a matrix, quantized or not."""
    return [name.removesuffix(".weight") for name, x in tensors.items() if name.endswith(".weight") and x.ndim == 2]


def without_wrappers(layer: str) -> list[str]:
    return [part for part in layer.split(".") if part not in _WRAPPERS]


def target(layer: str, config: dict[str, Any]) -> str:
    """The name or pattern that matches the layer in the model once transformers has loaded it."""
    if not {"text_config", "vision_config"} & config.keys():
        return layer
    wrappers = rf"(({'|'.join(_WRAPPERS)})\.)*"
    return "re:" + r"\.".join(wrappers + re.escape(part) for part in without_wrappers(layer)) + "$"


def quantization_settings(config: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each place in `config` that holds quantization settings, as a dict and a key in it."""
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    return [
        (holder, key) for holder in holders for key in ("quantization_config", "compression_config") if holder.get(key)
    ]


def is_mlx(config: dict[str, Any]) -> bool:
    """Whether this is the config of an MLX checkpoint.

    MLX keeps its settings under `quantization`. It may repeat them as `quantization_config`, but names no method there.
    """
    settings = [holder[key] for holder, key in quantization_settings(config)]
    names_a_method = any(isinstance(each, dict) and "quant_method" in each for each in settings)
    return isinstance(own := config.get("quantization"), dict) and "bits" in own and not names_a_method

"""What transformers' names say: of a layer, and of where a config keeps its quantization settings."""

import re
from typing import Any

# transformers moves these about when it loads a model that has several parts, so its names differ from the file's.
_WRAPPERS = "model", "language_model", "vision_model"


def is_embedding(layer: str) -> bool:
    """Files do not record a layer's class."""
    return layer.rpartition(".")[2].startswith(("embed_tokens", "embed_in", "wte", "word_embeddings"))


def without_wrappers(layer: str) -> list[str]:
    return [part for part in layer.split(".") if part not in _WRAPPERS]


def target(layer: str, config: dict[str, Any]) -> str:
    """What matches the layer in the loaded model."""
    if not {"text_config", "vision_config"} & config.keys():
        return layer
    wrappers = rf"(({'|'.join(_WRAPPERS)})\.)*"
    return "re:" + r"\.".join(wrappers + re.escape(part) for part in without_wrappers(layer)) + "$"


def quantization_settings(config: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each place that has any, as an object and its key."""
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    return [
        (holder, key) for holder in holders for key in ("quantization_config", "compression_config") if holder.get(key)
    ]

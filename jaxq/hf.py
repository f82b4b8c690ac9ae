"""Hugging Face checkpoints. Loading by a hub name needs `pip install "jaxq[hf]"`."""

from collections.abc import Mapping
from typing import Any

from jaxq.checkpoints.folder import open_folder
from jaxq.checkpoints.fused import with_shared_scales
from jaxq.checkpoints.reader import Placement, read_checkpoint
from jaxq.checkpoints.writer import write_checkpoint
from jaxq.core import checks
from jaxq.formats.atomic import FilePath, as_path
from jaxq.model.recipe import Spec

__all__ = ["load", "save", "share_scales"]


def load(folder_or_repo_id: FilePath, *, sharding: Placement = None, revision: str | None = None) -> dict[str, Any]:
    """A checkpoint's tensors by name. A quantized layer is one QTensor, `"<layer>.weight"`, of shape `[out, in]`.

    It reads floats, compressed-tensors, FP8 blocks, gpt-oss's MXFP4, GPTQ and AWQ, from safetensors files alone.

    Args:
        folder_or_repo_id: A folder or, if there is none of that name, a repository on the hub.
        sharding: Where each tensor goes as it is read: a `NamedSharding`, or a function of a tensor's name and shape
            that gives one or None. A QTensor's scales follow its data.
        revision: A branch, tag or commit on the hub.
    """
    return read_checkpoint(open_folder(folder_or_repo_id, revision), sharding)


def save(
    folder: FilePath,
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    *,
    activations: Spec | None = None,
    max_shard_bytes: int = 5 * 10**9,
    overwrite: bool = False,
) -> None:
    """Write a compressed-tensors checkpoint. If saving fails, an earlier one stays whole. Other files are kept.

    What transformers or vLLM cannot run gets a warning that names the runtime, and what vLLM would misread is refused.

    Args:
        folder: It is made if need be.
        tensors: By the model's own names, as `load` gives them.
        config: The content of the model's `config.json`. Its `quantization_config` is written anew, and keeps
            only the scheme of the KV cache and attention.
        activations: How a server is to quantize the layers' inputs. Static ones need each `"<layer>.input_scale"`.
        max_shard_bytes: About the most that one file holds.
        overwrite: Replace whatever checkpoint the folder holds. Without it, only one that `save` wrote is replaced,
            and a float one never by a quantized one. Read-only files are never replaced.

    >>> import tempfile
    >>> w = jaxq.quantize(jnp.ones((8, 64)), dtype=jaxq.qint4, axis=0, block_size={1: 32})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxq.hf.save(folder, {"proj.weight": w}, {"model_type": "mine"})
    ...     loaded = jaxq.hf.load(folder)["proj.weight"]
    >>> loaded.dtype, loaded.shape
    (qint4, (8, 64))
    """
    if not isinstance(tensors, Mapping) or not isinstance(config, Mapping):
        raise TypeError("tensors and config must be dicts. For a config of transformers, pass config.to_dict().")
    if not isinstance(activations, Spec | None):
        raise TypeError(f"activations must be a Spec or None, got {activations!r}. Pass the recipe's activations.")
    size = checks.as_int(max_shard_bytes, "max_shard_bytes")
    write_checkpoint(as_path(folder).expanduser(), tensors, config, activations, size, bool(overwrite))


def share_scales(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """`tensors`, with one tensor scale for the NVFP4 weights that vLLM joins: q, k and v, or gate and up.

    Each such group takes its largest scale. The blocks of its other weights get the nearest E4M3 scale under that, so
    their values move by up to 6%, which is little beside NVFP4's own error. All other tensors stay as they are.

    >>> nvfp4 = {"dtype": jnp.float4_e2m1fn, "axis": 0, "block_size": {1: 16}, "scale_dtype": jnp.float8_e4m3fn}
    >>> gate, up = (jaxq.quantize(jnp.full((1, 32), value), **nvfp4) for value in (6.0, 3.0))
    >>> shared = jaxq.hf.share_scales({"gate_proj.weight": gate, "up_proj.weight": up})
    >>> round(jaxq.dequantize(shared["up_proj.weight"])[0, 0].item(), 4)
    3.0
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("tensors must be a dict by the model's own names, as hf.save takes it.")
    return with_shared_scales(tensors)

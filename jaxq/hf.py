"""Hugging Face checkpoints. Loading by a hub name needs `pip install "jaxq[hf]"`."""

from collections.abc import Mapping
from typing import Any

from jaxq.calibrate.spec import Spec
from jaxq.core import checks
from jaxq.io.atomic import FilePath, as_path
from jaxq.io.hf.folder import open_folder
from jaxq.io.hf.fused import with_shared_scales
from jaxq.io.hf.reader import Placement, read_checkpoint
from jaxq.io.hf.writer import write_checkpoint

__all__ = ["load", "save", "share_scales"]


def load(folder_or_repo_id: FilePath, *, sharding: Placement = None, revision: str | None = None) -> dict[str, Any]:
    """Load the tensors of a Hugging Face checkpoint.

    It reads float checkpoints, compressed-tensors, FP8 blocks, gpt-oss's MXFP4, GPTQ and AWQ, from safetensors files
    only.

    Args:
        folder_or_repo_id: A folder or, if there is none of that name, a repository on the hub.
        sharding: Where each tensor goes as it is read: a `NamedSharding`, or a function of a tensor's name and shape
            that returns one or None. A QTensor's scales follow its data.
        revision: A branch, tag or commit on the hub.

    Returns:
        The tensors by name. A quantized layer is one QTensor, `"<layer>.weight"`, of shape `[out, in]`.

    Raises:
        FileNotFoundError: If the checkpoint or one of its shards cannot be found.
        ValueError: If the checkpoint is damaged, or is in a format that jaxq does not read.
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
    """Write a checkpoint in the compressed-tensors format.

    If saving fails, an earlier checkpoint stays intact. Other files in the folder are kept. If transformers or vLLM
    cannot run a layer, a warning names the runtime.

    Args:
        folder: The folder to write to, which is created if necessary.
        tensors: QTensors and arrays under the model's own names, as `load` returns them.
        config: The content of the model's `config.json`. Its `quantization_config` is rewritten, and keeps only the
            schemes of the KV cache and attention.
        activations: How a server should quantize the layers' inputs. Static activations need a `"<layer>.input_scale"`
            for each layer.
        max_shard_bytes: The approximate size limit of one file.
        overwrite: Whether to replace whatever checkpoint the folder holds. By default only one that `save` wrote is
            replaced, and never a float one by a quantized one. Read-only files are never replaced.

    Raises:
        ValueError: If the format cannot hold a tensor, or vLLM would misread it.
        FileExistsError: If the folder holds a checkpoint that only `overwrite=True` may replace.

    Examples:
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
    """Give one tensor scale to each group of NVFP4 weights that vLLM joins: q, k and v, or gate and up.

    Each group takes its largest tensor scale. The blocks of its other weights get the nearest E4M3 scale under that
    one, so their values move by up to 6%, which is small compared with NVFP4's own error.

    Args:
        tensors: Tensors under the model's own names, as `save` takes them.

    Returns:
        A new dict with the same names. All tensors outside those groups are unchanged.

    Examples:
        >>> nvfp4 = {"dtype": jnp.float4_e2m1fn, "axis": 0, "block_size": {1: 16}, "scale_dtype": jnp.float8_e4m3fn}
        >>> gate, up = (jaxq.quantize(jnp.full((1, 32), value), **nvfp4) for value in (6.0, 3.0))
        >>> shared = jaxq.hf.share_scales({"gate_proj.weight": gate, "up_proj.weight": up})
        >>> round(jaxq.dequantize(shared["up_proj.weight"])[0, 0].item(), 4)
        3.0
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("tensors must be a dict by the model's own names, as hf.save takes it.")
    return with_shared_scales(tensors)

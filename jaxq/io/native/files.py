"""Saving and loading trees of tensors. docs/files.md specifies the format."""

import json
from typing import Any

from jaxq.core.warn import warn
from jaxq.io import safetensors_file
from jaxq.io.atomic import FilePath, as_path, replacing
from jaxq.io.fields import brief, naming
from jaxq.io.native.file_format import METADATA_KEY, VERSIONS, checksum
from jaxq.io.native.reader import NO_LIKE, Reader
from jaxq.io.native.writer import Writer


def save(path: FilePath, tree: Any) -> None:
    """Write a pytree to a safetensors file.

    Codes of fewer than 8 bits take only their true size. Functions are not saved. Nor are other objects, which get a
    warning. `load` takes both from its `like` argument.

    Args:
        path: The file to write. If saving fails or is killed, an earlier file stays intact.
        tree: A pytree of QTensors, QParams, arrays, PRNG keys, numbers, strings and None.

    Raises:
        TypeError: If a leaf can be neither saved nor left out. An object that is not callable is left out only inside a
            custom pytree node, and one that holds arrays never is.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxq.save(f"{folder}/model.safetensors", {"w": jaxq.quantize(jnp.ones(2), 0.5), "step": 7})
        ...     tree = jaxq.load(f"{folder}/model.safetensors")
        >>> tree["w"].int_repr.tolist(), tree["step"]
        ([2, 2], 7)
    """
    path, writer = as_path(path), Writer()
    with naming(str(path)):
        manifest = json.dumps(writer.node(tree), separators=(",", ":"))
    if writer.omitted:
        warn(
            f"{path} will not hold {', '.join(writer.omitted[:8])}{', ...' * (len(writer.omitted) > 8)}, so load will "
            "take that from like. To save a dataclass's fields, register it with jax.tree_util.register_dataclass."
        )
    with replacing(path) as draft:
        metadata = {METADATA_KEY: f"{VERSIONS[-1]} {checksum(VERSIONS[-1], manifest)} {manifest}"}
        safetensors_file.write(draft, writer.tensors, metadata, path)


def load(path: FilePath, like: Any = None) -> Any:
    """Read a pytree that `save` wrote.

    Args:
        path: The file to read.
        like: A tree of the saved structure, needed if that had containers other than dicts, lists and tuples, or leaves
            that were not saved. It supplies both. Its arrays and QTensors are only compared by shape and type, so they
            may come from `jax.eval_shape`.

    Returns:
        The saved tree.

    Raises:
        ValueError: If the file is truncated, damaged, not written by `save` or of a newer format, or if `like` is
            needed but is missing or does not match.
    """
    path = as_path(path)
    with path.open("rb") as file, naming(str(path)):
        header = safetensors_file.read_header(path, file, "Check that jaxq.save wrote it and that it was copied whole.")
        manifest = _manifest(header.pop("__metadata__", None) or {})
        reader = Reader(file, header, file.tell())
        try:
            loader = reader.loader(json.loads(manifest), NO_LIKE if like is None else like)
            if reader.unused:
                raise ValueError(f"nothing uses the tensors {brief.repr(list(header))}, so the file is inconsistent.")
            return loader()
        except RecursionError:
            raise ValueError("its tree is nested too deeply.") from None
        except (TypeError, OverflowError) as error:
            raise ValueError(f"the file is inconsistent: {error}") from None


def _manifest(metadata: dict[str, str]) -> str:
    if METADATA_KEY not in metadata:
        raise ValueError(
            "this is a safetensors file, but jaxq.save did not write it. Use safetensors' load_file, "
            "or jaxq.hf.load for a checkpoint's folder."
        )
    version, _, rest = metadata[METADATA_KEY].partition(" ")
    if version not in VERSIONS:
        raise ValueError(
            f"this file has format version {version[:20]}, and this jaxq reads up to {VERSIONS[-1]}. Upgrade jaxq."
        )
    expected, _, manifest = rest.partition(" ")
    if checksum(version, manifest) != expected:
        raise ValueError("its manifest does not match its checksum, so the file is damaged. Fetch another copy.")
    return manifest

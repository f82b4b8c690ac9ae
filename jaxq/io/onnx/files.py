"""Writing an ONNX model so that the earlier one stays intact if the save fails or is killed."""

import os
import re
import secrets
import shutil
from pathlib import Path

import onnx
import onnx_ir as ir

from jaxq.io.atomic import replacing

# The most bytes of tensors to keep in the model file. Protocol buffers are limited to 2 GiB, and the nodes need room
# too.
LARGEST_FILE = 2**31 - 2**26
_DATA_NAME = re.compile(r".+\.[0-9a-f]{8}\.data")


def write(path: Path, model: ir.Model) -> None:
    """Write the model, with its tensors in an external data file if they are too large.

    Two files cannot be replaced atomically. So the data file gets a new name on each save, and the old one is deleted
    only after the model has been replaced.
    """
    target = path.resolve()
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_FILE
    data = target.with_name(f"{target.name}.{secrets.token_hex(4)}.data")
    try:
        with replacing(path) as draft:
            outdated = _unshared_data_files(target)
            ir.save(model, draft, "protobuf", external_data=data.name if is_large else None, size_threshold_bytes=1024)
            onnx.checker.check_model(draft, full_check=True)
            if is_large:
                with replacing(data) as data_draft:
                    os.replace(draft.with_name(data.name), data_draft)
                if target.exists():
                    shutil.copymode(target, data)
    except BaseException:
        if data.exists() and not _named_by(target, {data}):
            data.unlink()
        raise
    for file in outdated:
        file.unlink(missing_ok=True)


def _unshared_data_files(target: Path) -> set[Path]:
    """The data files of earlier saves that the model at `target` uses, and that no other model in its folder does."""
    files = list(target.parent.iterdir())
    found = _named_by(target, {file for file in files if _DATA_NAME.fullmatch(file.name)})
    for file in files:
        if ".onnx" in file.suffixes and not _DATA_NAME.fullmatch(file.name) and file.resolve() != target:
            found -= _named_by(file, found)
    return found


def _named_by(model: Path, data: set[Path]) -> set[Path]:
    """The files in `data` that `model` refers to.

    Each name has a random part, so searching the bytes is reliable, and works even if the file is not a valid model.
    """
    content = model.read_bytes() if data and model.is_file() and os.access(model, os.R_OK) else b""
    return {file for file in data if os.fsencode(file.name) in content}

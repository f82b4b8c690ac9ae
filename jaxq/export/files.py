"""Writing an ONNX model so that a failure, or a kill, leaves the earlier one whole."""

import os
import re
import secrets
import shutil
from pathlib import Path

import onnx
import onnx_ir as ir

from jaxq.formats.atomic import replacing

LARGEST_FILE = 2**31 - 2**26  # bytes of tensors. Protocol buffers end at 2 GiB, and the nodes need room too


def write(path: Path, model: ir.Model) -> None:
    """Two files cannot be replaced at once. So external data gets a new name, and the old goes when the model has."""
    target = path.resolve()
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_FILE
    data = target.with_name(f"{target.name}.{secrets.token_hex(4)}.data")
    with replacing(path) as draft:
        pattern = re.compile(re.escape(target.name) + r"\.[0-9a-f]{8}\.data")
        earlier = [file for file in target.parent.iterdir() if pattern.fullmatch(file.name)]
        ir.save(model, draft, "protobuf", external_data=data.name if is_large else None, size_threshold_bytes=1024)
        onnx.checker.check_model(draft, full_check=True)
        if is_large:
            with replacing(data) as data_draft:
                os.replace(draft.with_name(data.name), data_draft)
            if target.exists():
                shutil.copymode(target, data)
    for file in earlier:
        file.unlink(missing_ok=True)

"""Writing AIMET `.encodings` files."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QType
from jaxq.core.warn import warn
from jaxq.io.aimet.encoding import Encoding
from jaxq.io.aimet.grids import as_encoding, has_one_scale, single_outputs, with_channel_axis
from jaxq.io.atomic import FilePath, as_path, replacing
from jaxq.io.fields import brief, naming

_MODULE_PORT = re.compile(r"(.*)\.(input|output)\.([^.]+)", re.DOTALL)


def save(
    path: FilePath,
    encodings: Mapping[str, Encoding | QTensor | QParams | Any],
    version: str = "1.0.0",
    *,
    params: Collection[str] | None = None,
    channel_axes: Mapping[str, int | None] | None = None,
) -> None:
    """Write the grids of named tensors to an AIMET `.encodings` file.

    Args:
        path: The file to write. If saving fails or is killed, an earlier file stays intact.
        encodings: Maps a tensor's name to a QTensor, QParams, an `Encoding` from `load`, or `jnp.float16` or
            `jnp.float32` for a tensor that stays in float. Version 2.0.0 leaves such a float tensor out.
        version: "0.6.1", "1.0.0" or "2.0.0". aimet-torch reads only 0.6.1.
        params: The names that are parameters. By default those are the QTensors, the grids per channel or block, and
            the entries that were loaded as parameters.
        channel_axes: Maps a name to its output-channel axis, or to None for per tensor. It is used only where the value
            does not show that: for a single scale, and for channels loaded from a file before version 2.

    Raises:
        ValueError: If `version` cannot express a tensor's grid. The message names the tensor.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxq.aimet.save(f"{folder}/model.encodings", {"input": jaxq.QParams(0.5, 200, jaxq.quint8)})
        ...     jaxq.aimet.load(f"{folder}/model.encodings")["input"].qparams((1, 3))
        QParams(scale=0.5, zero_point=200, dtype=quint8)
    """
    path = as_path(path)
    if version not in ("0.6.1", "1.0.0", "2.0.0"):
        raise ValueError(f"version must be '0.6.1', '1.0.0' or '2.0.0', got {version!r}.")
    if not isinstance(encodings, Mapping) or not all(isinstance(name, str) for name in encodings):
        raise TypeError(f"encodings must map tensor names to grids, got {brief.repr(encodings)}. Use strings as keys.")
    chosen = None if params is None else set(params)
    if isinstance(params, str) or not (chosen or set()) <= encodings.keys():
        found = params if isinstance(params, str) else [name for name in params or () if name not in encodings]
        raise ValueError(f"params must be a list of names in encodings, got {brief.repr(found)}.")
    channel_axes = {} if channel_axes is None else channel_axes
    if not isinstance(channel_axes, Mapping) or not channel_axes.keys() <= encodings.keys():
        raise ValueError(f"channel_axes must map names in encodings to axes, got {brief.repr(channel_axes)}.")

    def about(name: str) -> AbstractContextManager[None]:
        return naming(f"{path}: version {version} cannot hold the tensor {name!r}")

    entries = {}
    for name, value in encodings.items():
        with about(name):
            entries[name] = as_encoding(name, value, version)
    weights = {n: q for n, q in encodings.items() if isinstance(q, QTensor) and (chosen is None or n in chosen)}
    axes = single_outputs(weights, entries) | dict(channel_axes)
    unsure = []
    # Version 2 does not require `params`, so a leading axis of 1 may be an activation's batch rather than a channel.
    if version == "2.0.0" and chosen is None:
        unsure = [name for name in axes if name not in channel_axes and weights[name].shape[0] == 1]
    for_torch = path.name.endswith("_torch.encodings") or any(encoding._nested for encoding in entries.values())
    keys = ["encodings"] if version == "2.0.0" else ["activation_encodings", "param_encodings"]
    sections: dict[str, list[str]] = {key: [] for key in keys}
    modules: dict[str, dict[str, dict[str, Any]]] = {}
    for name, encoding in entries.items():
        with about(name):
            if name in axes and name not in unsure:
                encoding = with_channel_axis(encoding, encodings[name], axes[name])
            if version == "2.0.0" and encoding._one_channel and encoding._axis is None:
                unsure.append(name)
            is_param = version != "2.0.0" and (_is_param(encoding) if chosen is None else name in chosen)
            lines = sections[keys[is_param]]
            if version == "0.6.1" and for_torch and not is_param and (port := _MODULE_PORT.fullmatch(name)):
                if port[1] in entries:
                    raise ValueError(f"its module's name, {port[1]!r}, is also a tensor's. Rename that tensor.")
                channels = _version_0(encoding)
                ports = modules.setdefault(port[1], {}).setdefault(port[2], {})
                ports[port[3]] = channels[0] if len(channels) == 1 else channels
            elif version == "0.6.1":
                lines.append(f"{json.dumps(name)}: {json.dumps(_version_0(encoding))}")
            elif version == "1.0.0" or not encoding.is_float:
                lines.append(json.dumps({"name": name} | (_version_1 if version == "1.0.0" else _version_2)(encoding)))
    sections[keys[0]] += [f"{json.dumps(name)}: {json.dumps(ports)}" for name, ports in modules.items()]
    if unsure:
        warn(
            f"{path}: {brief.repr(unsure)} are written per tensor, but may be weights with one output channel, which "
            "AIMET wants per channel. Pass channel_axes={name: axis} for a weight, or {name: None} for per tensor."
        )
    if for_torch and version != "0.6.1":
        warn(f"{path}: aimet-torch cannot load version {version}. For a _torch.encodings file, pass version='0.6.1'.")
    _write(path, version, sections)


def _write(path: Path, version: str, sections: dict[str, list[str]]) -> None:
    # One line per tensor is easy to edit and to diff, and takes a fraction of the space of one line per number.
    opening, closing = "{}" if version == "0.6.1" else "[]"
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write(f'{{\n  "version": "{version}"')
        for key, lines in sections.items():
            file.write(f',\n  "{key}": {opening}')
            file.writelines(f"{',' if i else ''}\n    {line}" for i, line in enumerate(lines))
            file.write(f"\n  {closing}")
        file.write("\n}\n")


def _is_param(encoding: Encoding) -> bool:
    if encoding.is_param is None and encoding._leaves[-1].size == 1:
        raise ValueError("version 2 did not say whether it is a parameter or an activation. Pass params=[names].")
    return encoding.is_param is not False


def _offsets(encoding: Encoding, zero_point: np.ndarray, signed: bool, bits: int) -> tuple[bool, list[int]]:
    """Whether the grid is symmetric, and its offsets as if the codes were unsigned."""
    lowest = -(2 ** (bits - 1)) if signed else 0
    symmetric = signed and not zero_point.any() if encoding._symmetric is None else encoding._symmetric
    return symmetric, (lowest - zero_point).ravel().tolist()


def _version_0(encoding: Encoding) -> list[dict[str, Any]]:
    if not isinstance(dtype := encoding.dtype, QType):
        return [{"dtype": "float", "bitwidth": 8 * dtype.itemsize}]
    if encoding._block_size is not None or (dtype.bits < 4 and encoding._version != "0.6.1"):
        raise ValueError(f"it has {'blocks' if encoding._block_size else 'fewer than 4 bits'}. Use version 1.0.0.")
    symmetric, offsets = _offsets(encoding, encoding._zero_point, dtype.signed, dtype.bits)
    shared = {"dtype": "int", "bitwidth": dtype.bits, "is_symmetric": str(symmetric)}
    return [
        shared | {"scale": scale, "offset": offset, "min": offset * scale, "max": (offset + 2**dtype.bits - 1) * scale}
        for scale, offset in zip(encoding._scale.ravel().tolist(), offsets)
    ]


def _version_1(encoding: Encoding) -> dict[str, Any]:
    if not isinstance(dtype := encoding.dtype, QType):
        return {"enc_type": "PER_TENSOR", "dtype": "FLOAT", "bw": 8 * dtype.itemsize}
    if (
        encoding._block_size
        and encoding._axis == 0
        and encoding._scale.ndim > 2
        and min(encoding._leaves[-1].shape[:2]) > 1
    ):
        raise ValueError("it cannot show that a transposed convolution's blocks are in block order. Use version 2.0.0.")
    per_tensor = encoding._scale.size == 1 and not encoding._one_channel
    entry: dict[str, Any] = {"enc_type": "PER_TENSOR" if per_tensor else "PER_CHANNEL"}
    scale, zero_point, *multiplier = encoding._leaves if encoding._block_size is None else encoding._by_channel()
    if encoding._block_size is not None:
        entry = {"enc_type": "LPBQ" if multiplier else "PER_BLOCK", "block_size": encoding._block_size}
    bits = dtype.bits + encoding._multiplier_bits
    symmetric, offsets = _offsets(encoding, zero_point, dtype.signed, bits)
    entry |= {"dtype": "INT", "bw": bits, "is_sym": symmetric, "scale": scale.ravel().tolist(), "offset": offsets}
    if multiplier:
        entry |= {"compressed_bw": dtype.bits, "per_block_int_scale": multiplier[0].ravel().tolist()}
    return entry


def _version_2(encoding: Encoding) -> dict[str, Any]:
    dtype = encoding.dtype
    # The specification allows only ONNX's types. aimet-onnx writes others too, so those are written back as they were
    # loaded.
    if isinstance(dtype, QType) and dtype.bits not in (2, 4, 8, 16, 32) and encoding._version != "2.0.0":
        raise ValueError(f"it is {dtype}, and the types have 2, 4, 8, 16 or 32 bits. Use version 1.0.0.")
    entry: dict[str, Any] = {"output_dtype": str(dtype).removeprefix("q")}
    scale, zero_point, *multiplier = encoding._leaves
    if has_one_scale(encoding) and encoding._axis is None:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    elif encoding._axis is None:
        raise ValueError("its file did not give its axis. Save encoding.qparams(shape, axis) in its place.")
    elif encoding._block_size is None:
        entry["axis"], scale, zero_point = encoding._axis, scale.ravel(), zero_point.ravel()
    else:
        entry |= {"axis": encoding._axis, "block_size": encoding._block_size}
    if multiplier:
        return entry | {"per_channel_float_scale": scale.tolist(), "per_block_int_scale": multiplier[0].tolist()}
    return entry | {"y_scale": scale.tolist()} | ({"y_zero_point": zero_point.tolist()} if zero_point.any() else {})

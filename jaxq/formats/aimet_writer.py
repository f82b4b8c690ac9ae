"""Writing AIMET `.encodings` files."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxq.core import checks
from jaxq.core.granularity import Shape, block_sizes
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.qtype import QType
from jaxq.formats import layouts
from jaxq.formats.aimet_encoding import INTEGER_TYPES, Encoding
from jaxq.formats.atomic import FilePath, as_path, replacing
from jaxq.formats.fields import brief, naming


def save(
    path: FilePath,
    encodings: Mapping[str, Encoding | QTensor | QParams | Any],
    version: str = "1.0.0",
    *,
    params: Collection[str] | None = None,
) -> None:
    """Write the grids of named tensors. What `version` cannot express is a ValueError that names the tensor.

    Args:
        path: The file. If saving fails or is killed, an earlier file stays whole.
        encodings: Maps a tensor's name to a QTensor, QParams, an `Encoding` from `load`, or `jnp.float16` or
            `jnp.float32` for a tensor that stays in float. Version 2.0.0 says that by leaving it out.
        version: "0.6.1", "1.0.0" or "2.0.0".
        params: The names that are parameters, for versions that list them apart from activations. By default
            those are the QTensors, the grids with more than one scale, and what was loaded as a parameter.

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
    keys = ["encodings"] if version == "2.0.0" else ["activation_encodings", "param_encodings"]
    sections: dict[str, list[str]] = {key: [] for key in keys}
    for name, value in encodings.items():
        with naming(f"{path}: version {version} cannot hold the tensor {name!r}"):
            encoding = _as_encoding(name, value, flat=version == "1.0.0")
            is_param = version != "2.0.0" and (_is_param(encoding) if chosen is None else name in chosen)
            lines = sections[keys[is_param]]
            if version == "0.6.1":
                lines.append(f"{json.dumps(name)}: {json.dumps(_version_0(encoding))}")
            elif version == "1.0.0" or not encoding.is_float:
                lines.append(json.dumps({"name": name} | (_version_1 if version == "1.0.0" else _version_2)(encoding)))
    # A line per tensor: easy to edit and to diff, and a fraction of the size of a line per number.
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


def _as_encoding(name: str, value: Any, flat: bool) -> Encoding:
    """`flat` asks for blocks that a reader can lay out again from the shape and the channel axis."""
    if isinstance(value, Encoding):
        return value
    if not isinstance(value, QTensor | QParams):
        if not isinstance(value, type | np.dtype) or np.dtype(value) not in (np.float16, np.float32):
            raise TypeError(f"it is {brief.repr(value)}. Pass a QTensor, QParams, an Encoding or jnp.float16.")
        return Encoding(name=name, dtype=np.dtype(value), is_param=False)
    if value.dtype.narrow:
        raise ValueError(f"AIMET has no narrow types such as {value.dtype}. Use the full range.")
    if not all(map(np.size, value._leaves)) or (isinstance(value, QTensor) and not value.size):
        raise ValueError("it is empty. Leave it out.")
    checks.as_scale(layouts.on_host(value._leaves[0]), "scale", wait=True)
    shape = value.shape if isinstance(value, QTensor) else _smallest_shape(value)
    grid = grid_of(value) if isinstance(value, QTensor) else fit(value, shape)
    scale, zero_point, *multipliers = map(layouts.on_host, grid.leaves)
    scale, zero_point = np.broadcast_arrays(scale, zero_point.astype(np.int64))
    axes, sizes = layouts.varying_axes(*grid.leaves), block_sizes(grid.blocks, len(shape))
    common: dict[str, Any] = {"name": name, "dtype": value.dtype, "is_param": isinstance(value, QTensor) or bool(axes)}
    blocked = [axis for axis in axes if sizes[axis] > 1]
    if not multipliers and not blocked and len(axes) < 2:
        from_end = isinstance(value, QParams) and min(value._static.granularity.axes, default=0) < 0
        axis = axes[0] - from_end * len(shape) if axes else None
        return Encoding(**common, _scale=scale.squeeze(), _zero_point=zero_point.squeeze(), _axis=axis)
    if len(blocked) > 1 or not (blocked or multipliers or len(shape) == 2):
        raise ValueError(f"it is {grid.describe()}. AIMET has one channel axis, and blocks on one other.")
    if flat or multipliers:
        axis, inputs = layouts.weight_axes((multipliers or [scale])[0], scale if multipliers else None, sizes)
    else:
        inputs = (blocked or [1])[0]
        axis = 1 - inputs if len(shape) == 2 else inputs
    if isinstance(value, QParams) and len(shape) > 1 and axes == (inputs,):
        raise ValueError("these QParams do not show how many channels share their blocks. Pass the QTensor.")
    if flat and shape[inputs] % sizes[inputs] and inputs in axes:
        raise ValueError(f"its last block is short. Use a block size that divides {shape[inputs]}, or version 2.0.0.")

    def per_channel(leaf: np.ndarray) -> np.ndarray:
        return leaf if axis == inputs else np.repeat(leaf, shape[axis] // leaf.shape[axis], axis)

    return Encoding(
        **common,
        _scale=per_channel(scale),
        _zero_point=per_channel(zero_point),
        _axis=inputs,
        _block_size=sizes[inputs] if inputs in axes else max(sizes[inputs], shape[inputs]),
        _multiplier=per_channel(multipliers[0]) if multipliers else None,
        _multiplier_bits=grid.multiplier_bits,
    )


def _smallest_shape(qparams: QParams) -> Shape:
    """A shape that the grid fits, since QParams have none of their own."""
    (axes, blocks), shapes = qparams._static.granularity, list(map(np.shape, qparams._leaves))
    counts = np.broadcast_shapes(*shapes) if qparams._static.laid_out else max(shapes, key=math.prod)
    named = [*axes, *dict(blocks)]
    ndim = max([len(counts), *(axis + 1 if axis >= 0 else -axis for axis in named)])
    if len(named) == 1 and len(counts) < 2:
        counts = tuple(math.prod(counts) if i == named[0] % ndim else 1 for i in range(ndim))
    elif len(counts) < max(ndim, len(named)):
        raise ValueError("these QParams do not show the tensor's rank, which places their blocks. Pass the QTensor.")
    sizes = {axis % ndim: size for axis, size in blocks}
    return tuple(count * sizes.get(i, 1) for i, count in enumerate(counts))


def _offsets(zero_point: np.ndarray, signed: bool, bits: int) -> tuple[bool, list[int]]:
    """Whether the grid is symmetric, and its offsets as if the codes were unsigned."""
    lowest = -(2 ** (bits - 1)) if signed else 0
    return signed and not zero_point.any(), (lowest - zero_point).ravel().tolist()


def _version_0(encoding: Encoding) -> list[dict[str, Any]]:
    if not isinstance(dtype := encoding.dtype, QType):
        return [{"dtype": "float", "bitwidth": 8 * dtype.itemsize}]
    if encoding._block_size is not None or dtype.bits < 4:
        raise ValueError(f"it has {'blocks' if encoding._block_size else 'fewer than 4 bits'}. Use version 1.0.0.")
    symmetric, offsets = _offsets(encoding._zero_point, dtype.signed, dtype.bits)
    shared = {"dtype": "int", "bitwidth": dtype.bits, "is_symmetric": str(symmetric)}
    return [
        shared | {"scale": scale, "offset": offset, "min": offset * scale, "max": (offset + 2**dtype.bits - 1) * scale}
        for scale, offset in zip(encoding._scale.ravel().tolist(), offsets)
    ]


def _version_1(encoding: Encoding) -> dict[str, Any]:
    if not isinstance(dtype := encoding.dtype, QType):
        return {"enc_type": "PER_TENSOR", "dtype": "FLOAT", "bw": 8 * dtype.itemsize}
    entry: dict[str, Any] = {"enc_type": "PER_TENSOR" if encoding._scale.size == 1 else "PER_CHANNEL"}
    scale, zero_point, *multiplier = encoding._leaves if encoding._block_size is None else encoding._by_channel()
    if encoding._block_size is not None:
        entry = {"enc_type": "LPBQ" if multiplier else "PER_BLOCK", "block_size": encoding._block_size}
    bits = dtype.bits + encoding._multiplier_bits
    symmetric, offsets = _offsets(zero_point, dtype.signed, bits)
    entry |= {"dtype": "INT", "bw": bits, "is_sym": symmetric, "scale": scale.ravel().tolist(), "offset": offsets}
    if multiplier:
        entry |= {"compressed_bw": dtype.bits, "per_block_int_scale": multiplier[0].ravel().tolist()}
    return entry


def _version_2(encoding: Encoding) -> dict[str, Any]:
    name = next((name for name, dtype in INTEGER_TYPES.items() if dtype == encoding.dtype), None)
    if name is None:
        raise ValueError(f"it is {encoding.dtype}, and the types are {', '.join(INTEGER_TYPES)}. Use version 1.0.0.")
    entry: dict[str, Any] = {"output_dtype": name}
    scale, zero_point, *multiplier = encoding._leaves
    if encoding._block_size is None and scale.size == 1:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    elif encoding._axis is None:
        raise ValueError("its file did not give its axis. Save encoding.qparams(shape, axis) in its place.")
    else:
        entry |= {"axis": encoding._axis} | ({"block_size": encoding._block_size} if encoding._block_size else {})
    if multiplier:
        return entry | {"per_channel_float_scale": scale.tolist(), "per_block_int_scale": multiplier[0].tolist()}
    return entry | {"y_scale": scale.tolist()} | ({"y_zero_point": zero_point.tolist()} if zero_point.any() else {})

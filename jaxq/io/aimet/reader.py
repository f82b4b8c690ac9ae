"""Reading AIMET `.encodings` files."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxq.core import checks
from jaxq.core.qtype import QType, integer_type
from jaxq.core.warn import warn
from jaxq.io import layouts
from jaxq.io.aimet.encoding import Encoding
from jaxq.io.atomic import FilePath, as_path
from jaxq.io.fields import as_floats, as_integers, as_scales, brief, field, naming, present

VERSIONS = ("0.4.0", "0.5.0", "0.6.0", "0.6.1", "1.0.0", "2.0.0", "2.1.0")
# LPBQ for 8 billion weights in blocks of 32, indented as AIMET writes it, takes about 5 GB.
MAX_FILE_BYTES = 8 * 2**30
_SECTIONS = {"activation_encodings": False, "param_encodings": True}
_INTEGER_TYPE = re.compile(r"(u?)int([0-9]{1,2})", re.IGNORECASE)
_HALF_STEP = "it lies on a half-step grid, and a jaxq zero point is a whole number. Export it without the shift."


def load(path: FilePath) -> dict[str, Encoding]:
    """Read an AIMET `.encodings` file of any version from 0.4.0 to 2.1.0.

    Args:
        path: The file to read.

    Returns:
        The encodings by tensor name. `encodings[name].qparams(shape, axis)` gives a tensor's grid.

    Raises:
        ValueError: If the file is malformed or larger than 8 GiB, or has an entry that jaxq cannot represent, such as
            float8. The error for an entry names the tensor.
    """
    path = as_path(path)
    encodings: dict[str, Encoding] = {}
    edited = []
    with path.open("rb") as file, naming(str(path)):
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise ValueError(f"its {size} bytes are above the limit of 8 GiB. Split it by tensor.")
        try:
            for name, entry, origin in _entries(_parse(file.read(size))):
                with naming(f"tensor {brief.repr(name)}"):
                    encoding = Encoding(name=name, **origin, **_fields(entry, origin["is_param"]))
                    if (first := encodings.setdefault(name, encoding)) is not encoding and first != encoding:
                        raise ValueError("it has two different entries. Remove one.")
                    if isinstance(entry, list) and _range_disagrees(entry):
                        edited.append(name)
        except RecursionError:
            raise ValueError("it is nested too deeply to be an encodings file.") from None
    if edited:
        names = brief.repr(edited)
        warn(f"{path}: the min and max of {names} disagree with their scale and offset, which jaxq uses. Mend them.")
    return encodings


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_conflicting_keys)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is truncated, or is not JSON in UTF-8 or UTF-16 ({error}).") from None


def _without_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if value != merged[key]:
                raise ValueError(f"{brief.repr(key)} appears twice in one object, with different values. Remove one.")
    return merged


def _entries(document: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield each tensor's name, its entry, and the `Encoding` fields that follow from its place in the file."""
    foreign = ValueError(
        "it is JSON, but has no 'param_encodings', 'activation_encodings' or 'encodings'. "
        "Pass the .encodings file that AIMET exported."
    )
    if not isinstance(document, dict):
        raise foreign
    if document.get("version") not in (*VERSIONS, None):
        raise ValueError(f"its version is {brief.repr(document['version'])}. Export one of {', '.join(VERSIONS)}.")
    sections = [key for key in ("encodings", *_SECTIONS) if key in document]
    if not sections:  # AdaRound writes a bare map of parameters, with no sections.
        if not document or not all(isinstance(entry, list) for entry in document.values()):
            raise foreign
        yield from ((name, entry, {"is_param": True}) for name, entry in document.items())
    # aimet-torch's two exporters list flat blocks in different orders, but name the same producer.
    producer = document.get("producer")
    by_torch = type(producer) is dict and producer.get("package") == "aimet-torch"
    for key in sections:
        section = document[key]
        if key in _SECTIONS and isinstance(section, dict):
            for name, entry in _named_entries(section):
                yield name, entry, {"is_param": _SECTIONS[key], "_nested": name not in section}
        else:
            for i, entry in enumerate(field(document, key, list)):
                with naming(f"entry {i} of {key!r}"):
                    name = field(entry, "name", str)
                yield (
                    name,
                    entry,
                    {"is_param": _SECTIONS.get(key), "_order_unknown": by_torch and key in _SECTIONS},
                )


def _named_entries(section: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the names and entries of a section in the form of version 0.6.1, where each entry is a list.

    A `*_torch.encodings` file nests the entries under their module, as in `conv1.output.0`, and unwraps lists of one.
    """
    for name, entry in section.items():
        if isinstance(entry, dict) and entry.keys() <= {"input", "output"}:
            for side in entry:
                with naming(f"tensor {brief.repr(name)}"):
                    indexed = field(entry, side, dict)
                yield from _named_entries({f"{name}.{side}.{index}": value for index, value in indexed.items()})
        else:
            yield name, entry if isinstance(entry, list) or (type(entry) is dict and "bw" in entry) else [entry]


def _fields(entry: Any, is_param: bool | None) -> dict[str, Any]:
    """Parse an entry by its form rather than by the file's version.

    A `*_torch.encodings` file claims version 1.0.0, but holds entries of version 0.6.1.
    """
    if is_param is None:
        return _version_2(entry) | {"_version": "2.0.0"}
    if isinstance(entry, list):
        return _version_0(entry) | {"_version": "0.6.1"}
    return _version_1(entry) | {"_version": "1.0.0"}


def _version_0(channels: list[Any]) -> dict[str, Any]:
    if not channels:
        raise ValueError("its list of encodings is empty. Remove it.")
    types = {_type(entry, "bitwidth", "is_symmetric") for entry in channels}
    if len(types) > 1:
        raise ValueError(f"its channels differ in type: {sorted(map(str, types))}. Give them one.")
    if not isinstance(dtype := types.pop(), QType):
        return {"dtype": dtype}
    scale, offset = ([present(entry, key) for entry in channels] for key in ("scale", "offset"))
    shift = [entry.get("zero_point_shift") or 0 for entry in channels]
    return _unsigned_grid(dtype, scale, offset, shift, _is_true(channels[0], "is_symmetric"))


def _version_1(entry: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(dtype := _type(entry, "bw", "is_sym"), QType):
        return {"dtype": dtype}
    kind, shift = field(entry, "enc_type", str).upper(), entry.get("zero_point_shift") or 0
    fields = _unsigned_grid(dtype, present(entry, "scale"), present(entry, "offset"), shift, _is_true(entry, "is_sym"))
    channels = fields["_scale"].size
    if kind == "PER_CHANNEL" or (kind == "PER_TENSOR" and channels == 1):
        return fields | {"_one_channel": kind == "PER_CHANNEL" and channels == 1}
    if kind not in ("PER_BLOCK", "LPBQ"):
        raise ValueError(
            f"enc_type is {brief.repr(kind)} with {channels} scales. "
            "Use PER_TENSOR with one, PER_CHANNEL, PER_BLOCK or LPBQ."
        )
    fields["_block_size"] = field(entry, "block_size", int)
    if kind == "PER_BLOCK":
        return fields
    multiplier = as_integers(present(entry, "per_block_int_scale"), "per_block_int_scale")
    if multiplier.ndim != 1 or not 0 < channels <= multiplier.size or multiplier.size % channels:
        raise ValueError(f"per_block_int_scale of shape {multiplier.shape} is no flat list for {channels} channels.")
    codes = integer_type(field(entry, "compressed_bw", int), dtype.signed)
    return fields | {"dtype": codes, "_multiplier": multiplier, "_multiplier_bits": dtype.bits - codes.bits}


def _type(entry: Any, width_key: str, symmetry_key: str) -> QType | np.dtype:
    """An entry's type. It is signed if the entry is symmetric, or has 32 bits, for which jaxq has no unsigned type."""
    bits, kind = field(entry, width_key, int), str(entry.get("dtype", "int")).lower()
    if kind == "float" and bits in (16, 32):
        return np.dtype(f"float{bits}")
    if kind != "int":
        raise ValueError(f"jaxq has no type for dtype {brief.repr(kind)} with {bits} bits. Use int, or float16.")
    return integer_type(bits, signed=_is_true(entry, symmetry_key) or bits == 32)


def _is_true(entry: Any, key: str) -> bool:
    flag = str(present(entry, key)).lower()  # Version 0.6.1 writes the string "True", and 1.0.0 a JSON boolean.
    if flag not in ("true", "false"):
        raise ValueError(f"{key!r} must be true or false, got {brief.repr(entry[key])}.")
    return flag == "true"


def _unsigned_grid(dtype: QType, scale: Any, offset: Any, shift: Any, symmetric: bool) -> dict[str, Any]:
    """Parse a grid from before version 2, where offsets refer to unsigned codes even if the codes are signed."""
    if as_floats(shift, "zero_point_shift").any():
        raise ValueError(_HALF_STEP)
    zero_point = dtype.qmin - np.atleast_1d(_whole_steps(offset, "offset", 1 - 2**dtype.bits, 0))
    scales = np.atleast_1d(as_scales(scale, "scale"))
    if scales.ndim != 1:
        raise ValueError(f"scale must be a flat list, got shape {scales.shape}.")
    return {"dtype": dtype, "_scale": scales, "_zero_point": zero_point, "_symmetric": symmetric}


def _whole_steps(values: Any, name: str, low: int, high: int) -> np.ndarray:
    floats = as_floats(values, name)
    if (np.abs(np.modf(floats)[0]) == 0.5).any():
        raise ValueError(_HALF_STEP)
    return as_integers(floats, name, low, high)


def _range_disagrees(channels: list[dict[str, Any]]) -> bool:
    """Whether `min` or `max` disagrees with the scale and offset.

    The tolerance allows for float32 rounding, and for the one step by which a strictly symmetric grid differs.
    """
    for entry in channels:
        if str(entry.get("dtype")).lower() != "float":
            scale, offset, span = entry["scale"], entry["offset"], 2 ** entry["bitwidth"] - 1
            for found, code in (entry.get("min"), offset), (entry.get("max"), offset + span):
                if found is None:
                    continue
                slack = scale * (1.5 + span / 2**22)
                if type(found) not in (int, float) or not code * scale - slack <= found <= code * scale + slack:
                    return True
    return False


def _version_2(entry: dict[str, Any]) -> dict[str, Any]:
    name = field(entry, "output_dtype", str)
    if not (match := _INTEGER_TYPE.fullmatch(name)):
        raise ValueError(f"jaxq has no type for {brief.repr(name)}. Use an integer type, such as int8 or uint4.")
    bits, signed = int(match[2]), not match[1]
    dtype = integer_type(bits, signed or bits == 32)
    shift = 0 if signed else -dtype.qmin  # uint32 becomes int32 with the same real values.
    scale, multiplier = _scales(entry)
    per_block = scale if multiplier is None else multiplier
    given = 0 if entry.get("y_zero_point") is None else entry["y_zero_point"]
    zero_point = _whole_steps(given, "y_zero_point", dtype.qmin + shift, dtype.qmax + shift) - shift
    # LPBQ's zero points must all be 0, so keep the one furthest from it for `Encoding` to check.
    if zero_point.size == 1 or (multiplier is not None and zero_point.size):
        zero_point = np.full(scale.shape, max(zero_point.min(), zero_point.max(), key=abs))
    fields: dict[str, Any] = {"dtype": dtype, "_scale": scale, "_zero_point": zero_point}
    # aimet-onnx writes these three zero points for plain, strict and unsigned symmetry.
    fields["_symmetric"] = signed and any((zero_point == z).all() for z in (0, -1, dtype.qmin))
    if multiplier is None and entry.get("block_size") in (None, 0):  # ONNX writes 0 for no blocks.
        if scale.ndim > 1 and scale.size > 1:
            raise ValueError(f"y_scale has shape {scale.shape} but there is no block_size. Add it, or flatten it.")
        if scale.size == 1 and (not scale.ndim or entry.get("axis") is None):
            return fields
        return fields | {"_axis": field(entry, "axis", int), "_one_channel": scale.size == 1}
    if multiplier is not None and entry.get("axis") is None:  # The axis is optional here, since the shapes show it.
        axes = [i for i, (n, count) in enumerate(zip(scale.shape, multiplier.shape)) if n != count]
        entry = entry | ({"axis": axes[0]} if len(axes) == 1 else {})
    (axis,) = checks.as_axes(field(entry, "axis", int), per_block.ndim)
    fields |= {"_axis": axis, "_block_size": field(entry, "block_size", int)}
    if multiplier is None:
        return fields
    wanted = tuple(1 if i == axis else n for i, n in enumerate(multiplier.shape))
    fits = scale.ndim == len(wanted) and all(n in (1, count) for n, count in zip(scale.shape, wanted))
    if not fits or not multiplier.size:
        raise ValueError(f"its channel scales must have shape {wanted} to fit its block scales, got {scale.shape}.")
    # The file does not give the multipliers' width. QNN expands to 8 bits, or else to 16.
    bits = (8 if dtype.bits < 8 and multiplier.max() <= 2 ** (8 - dtype.bits) else 16) - dtype.bits
    fields |= {key: np.broadcast_to(fields[key], wanted) for key in ("_scale", "_zero_point") if zero_point.size}
    return fields | {"_multiplier": multiplier, "_multiplier_bits": bits}


def _scales(entry: dict[str, Any]) -> tuple[np.ndarray, np.ndarray | None]:
    """The float scales and, for LPBQ, the integer ones."""
    if entry.get("per_block_int_scale") is not None:
        multiplier = as_integers(entry["per_block_int_scale"], "per_block_int_scale")
        return as_scales(present(entry, "per_channel_float_scale"), "per_channel_float_scale"), multiplier
    if not isinstance(quantized := present(entry, "y_scale"), dict):
        return as_scales(quantized, "y_scale"), None
    kind, zero_point = quantized.get("input_dtype") or "int32", quantized.get("x_zero_point") or 0
    if (
        not _INTEGER_TYPE.fullmatch(str(kind))
        or quantized.get("block_size")
        or as_floats(zero_point, "x_zero_point").any()
    ):
        raise ValueError(
            "of quantized scales jaxq has only LPBQ's: integers, times a float per channel, with no "
            f"x_zero_point or block_size. Got {brief.repr(quantized | {'x': ..., 'x_scale': ...})}."
        )
    multiplier, scale = as_integers(present(quantized, "x"), "x"), as_scales(present(quantized, "x_scale"), "x_scale")
    if scale.size == 1:
        scale = scale.reshape((1,) * multiplier.ndim)
    elif scale.ndim == 1:
        scale = layouts.along(scale, checks.as_axes(field(quantized, "axis", int), multiplier.ndim), multiplier.ndim)
    return scale, multiplier

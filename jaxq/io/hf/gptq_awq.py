"""GPTQ's and AWQ's layouts: `qweight`, `qzeros` and `scales`, with the inputs first."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxq.core.granularity import block_count
from jaxq.core.qtype import QType, qint4
from jaxq.io.bitstream import from_rows
from jaxq.io.fields import field, one_of, pattern
from jaxq.io.hf.folder import Stored
from jaxq.io.hf.layer import ALL, FLOATS, Codes, Layer, Reader, matrix, take

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's eight outputs.
_DEFAULTS = {"sym": False, "pack_dtype": "int32", "dynamic": {}, "meta": {}, "version": "gemm"}


class _Settings(NamedTuple):
    bits: int
    group_size: int  # -1 for all inputs
    symmetric: bool
    stores_one_less: bool  # Whether zero points are stored minus one, as in version 1.
    # Whether the writer subtracted those ones from whole words, so that a field may borrow from the next.
    borrows: bool


def _group_size(config: dict[str, Any]) -> int:
    if (size := field(config, "group_size", int)) < 1 and size != -1:
        raise ValueError(f"'group_size' must be positive, or -1 for all inputs, got {size}.")
    return size


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return _DEFAULTS | {key: value for key, value in config.items() if value is not None}


def _settings(config: dict[str, Any]) -> _Settings:
    config = _with_defaults(config)
    one_of(config, "pack_dtype", {"int32": None})
    if config.get("is_marlin_format") or config.get("rotation"):
        raise ValueError("Marlin's layout and rotated weights are not read. Save the model in the plain GPTQ format.")
    named = {"format": config.get("checkpoint_format", config.get("format", "gptq"))}
    return _Settings(
        one_of(config, "bits", {bits: bits for bits in (2, 3, 4, 8)}),
        _group_size(config),
        field(config, "sym", bool),
        one_of(named, "format", {"gptq": True, "gptq_v2": False}),
        "gptqmodel" in str(field(config, "meta", dict).get("quantizer")),
    )


def gptq(config: dict[str, Any]) -> Reader:
    usual, dynamic, overrides = _settings(config), field(_with_defaults(config), "dynamic", dict), []
    for text in dynamic:
        if not text.startswith("-:"):  # The prefix "-:" leaves a layer in float.
            overrides.append((pattern(text.removeprefix("+:")), _settings(config | field(dynamic, text, dict))))
    return functools.partial(_gptq_layers, usual, overrides, bool(config.get("desc_act")))


def _gptq_layers(
    usual: _Settings, overrides: list[tuple[re.Pattern[str], _Settings]], act_order: bool, tensors: dict[str, Stored]
) -> Iterator[Layer]:
    _refuse_scaled_activations(tensors)
    for name in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        settings = next((own for regex, own in overrides if regex.match(name)), usual)
        codes, bits = matrix(tensors.pop(f"{name}.qweight"), ("int32",)), settings.bits
        has_groups = f"{name}.g_idx" in tensors or (act_order and settings.group_size > 0)
        groups = take(tensors, f"{name}.g_idx", codes) if has_groups else None
        outputs, inputs = codes.shape[1], codes.shape[0] * 32 // bits
        if groups is not None:
            inputs = sum(groups.shape)
            groups.expect(("int32", "int64"), (inputs,))
        codes.expect(("int32",), (block_count(inputs * bits, 32), outputs))
        size, scale, zeros = _grid(tensors, name, codes, (outputs, inputs), bits, settings.group_size)
        zero_points = functools.partial(_gptq_zero_points, zeros, outputs, settings)
        stored = Codes(codes, bits, is_offset=True, is_transposed=True)
        yield Layer(
            f"{name}.weight", (outputs, inputs), QType(bits), (1, size), stored, scale, True, zero_points, groups=groups
        )


def _grid(
    tensors: dict[str, Stored], name: str, codes: Stored, shape: tuple[int, int], bits: int, size: int
) -> tuple[int, Stored, Stored]:
    """The group size, the scales and the packed zero points."""
    outputs, inputs = shape
    count = block_count(inputs, size := size if size > 0 else ALL)
    scale = take(tensors, f"{name}.scales", codes).expect(FLOATS, (count, outputs))
    return (
        size,
        scale,
        take(tensors, f"{name}.qzeros", codes).expect(("int32",), (count, block_count(outputs * bits, 32))),
    )


def _gptq_zero_points(zeros: Stored, outputs: int, settings: _Settings) -> np.ndarray:
    words, bits, top = zeros.read().view(np.uint32), settings.bits, 2**settings.bits - 1
    has_carries = settings.stores_one_less and settings.borrows and bits != 3
    found = from_rows(words + np.uint32(has_carries * (2**32 - 1) // top), bits)[:, :outputs].astype(np.int32)
    if settings.stores_one_less and not has_carries:
        if (found == top).any():
            raise zeros.error(
                "it holds a zero point of 0 in GPTQ's version 1. Tools disagree on what that means, and some damaged "
                "its neighbours as they wrote it. Quantize the model symmetrically, or in the format gptq_v2."
            )
        found += 1
    found -= 2 ** (bits - 1)
    if settings.symmetric and found.any():
        raise zeros.error(
            f"the config says symmetric, but a zero point is {found[found != 0][0]} from the middle. "
            "If they are all one off, the config names the wrong one of the checkpoint_formats gptq and gptq_v2."
        )
    return found.T


def awq(config: dict[str, Any]) -> Reader:
    config = _with_defaults({"bits": config.get("w_bit"), "group_size": config.get("q_group_size")} | config)
    one_of(config, "bits", {4: None})
    for key in {"version", "format", "checkpoint_format"} & config.keys():
        one_of({key: str(config[key]).lower()}, key, {"gemm": None})
    return functools.partial(_awq_layers, _group_size(config))


def _awq_layers(group_size: int, tensors: dict[str, Stored]) -> Iterator[Layer]:
    _refuse_scaled_activations(tensors)
    for name in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        codes = matrix(tensors.pop(f"{name}.qweight"), ("int32",))
        shape = 8 * codes.shape[1], codes.shape[0]
        size, scale, zeros = _grid(tensors, name, codes, shape, 4, group_size)
        stored = Codes(codes, 4, is_offset=True, is_transposed=True, fields=_awq_fields)
        yield Layer(
            f"{name}.weight", shape, qint4, (1, size), stored, scale, True, functools.partial(_awq_zeros, zeros)
        )


def _refuse_scaled_activations(tensors: dict[str, Stored]) -> None:
    """Refuse a checkpoint whose activations need AWQ's scales.

    Where AWQ cannot fold its factors into the previous layer, it keeps them as a vector, such as `mlp.act.scales`.
    """
    for name, stored in tensors.items():
        is_vector = name.endswith(".scales") and len(stored.shape) == 1
        if is_vector and f"{name.removesuffix('.scales')}.qweight" not in tensors and (stored.read() != 1).any():
            raise stored.error(
                "AWQ divides this activation by these scales, and the next layer's weight is wrong without them. They "
                "differ within that weight's groups, so they cannot be folded into its scales. Use a GPTQ or "
                "compressed-tensors checkpoint of this model, or quantize the float one."
            )


def _awq_fields(words: np.ndarray) -> np.ndarray:
    """Unpack AWQ's words, of shape [out / 8, in], to codes of shape [out, in]."""
    return from_rows(words, 4).reshape(len(words), -1, 8).swapaxes(1, 2)[:, _AWQ_PLACES].reshape(8 * len(words), -1)


def _awq_zeros(zeros: Stored) -> np.ndarray:
    return _awq_fields(zeros.read().T).astype(np.int32) - 8

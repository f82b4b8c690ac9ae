"""The weight schemes of compressed-tensors' presets, which a config may give by name, as in `{"W4A16": ["Linear"]}`."""

from typing import Any


def _preset(format: str, bits: int, **weights: Any) -> dict[str, Any]:
    kind = "int" if format in ("pack-quantized", "int-quantized") else "float"
    return {"format": format, "weights": {"num_bits": bits, "type": kind, **weights}}


def _integers(bits: int, **weights: Any) -> list[dict[str, Any]]:
    return [_preset(format, bits, **weights) for format in ("pack-quantized", "int-quantized")]


# Each preset lists the forms in which versions of the library have stored it. A layer's tensors show which applies.
PRESETS: dict[str, list[dict[str, Any]]] = {
    "UNQUANTIZED": [],
    **{f"W{w}A{a}": _integers(w, group_size=128) for w in range(2, 8) for a in (4, 8, 16) if w <= a},
    "W4AFP8": _integers(4, group_size=128),
    "W4A16_ASYM": _integers(4, group_size=128, symmetric=False),
    "W8A16": _integers(8, group_size=128) + _integers(8, strategy="channel"),
    **dict.fromkeys(["W8A8", "INT8"], _integers(8, strategy="channel")),
    "FP8": [_preset("float-quantized", 8, strategy="tensor")],
    "FP8_DYNAMIC": [_preset("float-quantized", 8, strategy="channel")],
    "FP8_BLOCK": [_preset("float-quantized", 8, strategy="block", block_structure=[128, 128])],
    **{name: [_preset("nvfp4-pack-quantized", 4, group_size=16)] for name in ("NVFP4", "NVFP4A16")},
    **{name: [_preset("mxfp4-pack-quantized", 4, group_size=32)] for name in ("MXFP4", "MXFP4A16", "MXFP4XFP8")},
    **{name: [_preset("mxfp8-quantized", 8, group_size=32)] for name in ("MXFP8", "MXFP8A16")},
}


def quantizes_activations(preset: str) -> bool:
    return preset.upper() != "UNQUANTIZED" and "A16" not in preset.upper()

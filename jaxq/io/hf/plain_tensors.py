"""Telling a model's plain arrays from the parts of quantized layers.

A part that was loaded as a plain array would be mistaken for a weight, or leave its weight with wrong values.
"""

import collections
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxq.io.hf.folder import Stored

# The endings of the names of quantized layers' parts, in the formats that jaxq reads and in others.
_PARTS = (
    *(".qweight", ".qzeros", ".g_idx", "_proj_blocks", "_proj_scales", "_scale_inv", ".pre_quant_scale"),
    ".weight.absmax",
    *(f"weight_{part}" for part in ("packed", "scale", "scale_2", "global_scale", "zero_point", "g_idx")),
)


def named_as_part(name: str) -> bool:
    return name.endswith(_PARTS)


def code_tensors(tensors: Mapping[str, Any]) -> list[str]:
    """The integers and one-byte floats whose names, or whose layers' scales, show that they are codes."""
    scaled = {_layer(name) for name in tensors if name.endswith((".scales", ".scale", "._scale"))}

    def holds_codes(name: str, tensor: Any) -> bool:
        if _is_wide_float(tensor) or tensor.dtype == bool:
            return False
        is_matrix = len(tensor.shape) > 1
        is_weight = name.endswith(("weight", "_proj")) and (is_matrix or tensor.dtype.itemsize == 1)
        return is_weight or named_as_part(name) or (is_matrix and _layer(name) in scaled)

    return [name for name, tensor in tensors.items() if holds_codes(name, tensor)]


def floats_named_as_parts(tensors: Mapping[str, Stored]) -> list[str]:
    """The float tensors that are named like a quantized layer's part, such as "norm.weight_scale", but are not one.

    Some tools keep codes in a float matrix. So in a layer that has a matrix, such a tensor counts as plain only if
    `hf.save` wrote it.
    """
    with_codes, layers = set(map(_layer, code_tensors(tensors))), collections.defaultdict(list)
    for name, stored in tensors.items():
        layers[_layer(name)].append(stored)

    def is_float_layer(stored: Stored) -> bool:
        if stored.is_marked:
            return _layer(stored.name) not in with_codes
        return all(_is_wide_float(other) and len(other.shape) < 2 for other in layers[_layer(stored.name)])

    return [name for name, stored in tensors.items() if named_as_part(name) and is_float_layer(stored)]


def _layer(name: str) -> str:
    """The layer that a tensor belongs to. Some tools name the parts after the weight, as in "proj.weight.absmax"."""
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def _is_wide_float(tensor: Any) -> bool:
    return jnp.issubdtype(tensor.dtype, jnp.inexact) and tensor.dtype.itemsize > 1

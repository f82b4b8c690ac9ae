"""Layers that a server fuses into one matrix as it loads them, and that must therefore share one scheme."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.core.qparams import from_grid
from jaxq.core.qtensor import QTensor, grid_of, packing_of, refuse_transforms
from jaxq.core.rounding import divide
from jaxq.core.two_level import BYTE_MULTIPLIERS
from jaxq.io.hf.schemes import NVFP4, microscaled_format
from jaxq.ops.packing import pack
from jaxq.ops.quantize import requantize

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_SET_OF = {name: names for names in _FUSED for name in names}


def fused_groups(layers: Iterable[str]) -> list[list[str]]:
    """The layers that become one product, such as `q_proj`, `k_proj` and `v_proj`, or one expert's gate and up."""
    groups = collections.defaultdict(list)
    for layer in layers:
        parent, _, own = layer.rpartition(".")
        if own in _SET_OF:
            groups[parent, _SET_OF[own]].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def expert_stack(layer: str) -> str | None:
    """The name of the stack of experts that the layer belongs to, or None."""
    return match[1] if (match := re.fullmatch(r"((?:.*\.)?experts)\.\d+\.\w+", layer)) else None


def groups_of_one_scheme(layers: list[str]) -> list[list[str]]:
    """The groups of layers that must share a scheme: each fused group, and all projections of a stack of experts."""
    stacks = collections.defaultdict(list)
    for layer in layers:
        stacks[expert_stack(layer)].append(layer)
    return fused_groups(stacks.pop(None, [])) + list(stacks.values())


def unshared_scales(tensors: Mapping[str, Any]) -> list[list[str]]:
    """The weight names of each fused NVFP4 group whose members have different tensor scales."""
    layers = [
        name.removesuffix(".weight")
        for name, x in tensors.items()
        if name.endswith(".weight") and isinstance(x, QTensor) and x.ndim == 2 and microscaled_format(x) == NVFP4
    ]
    groups = [[f"{layer}.weight" for layer in group] for group in fused_groups(layers)]
    return [group for group in groups if len({_tensor_scale(tensors[name]) for name in group}) > 1]


def with_shared_scales(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Give each fused NVFP4 group its largest tensor scale, so that no block's scale overflows E4M3."""
    for name, value in tensors.items():
        refuse_transforms(value, f"{name}: a checkpoint")
    shared = dict(tensors)
    for group in unshared_scales(tensors):
        largest = max(_tensor_scale(tensors[name]) for name in group)
        for name in group:
            if _tensor_scale(q := tensors[name]) != largest:
                moved = _under_scale(q, jnp.float32(largest))
                shared[name] = moved if packing_of(q) is None else pack(moved)
    return shared


def _tensor_scale(q: QTensor) -> float:
    return float(abs(jax.device_get(grid_of(q).scale)).max())


@jax.jit
def _under_scale(q: QTensor, scale: jax.Array) -> QTensor:
    """Requantize `q` to the tensor scale `scale`. Each block gets the representable scale nearest to its old one."""
    grid = grid_of(q)
    multiplier = BYTE_MULTIPLIERS[grid.multiplier_type].encode(divide(abs(grid.step), scale))
    return requantize(q, from_grid(grid._replace(scale=scale.reshape(1, 1), multiplier=multiplier)))

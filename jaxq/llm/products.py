"""The decoder's products on a checkpoint's own codes, with the activations that its config names."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.choose import choose_qparams
from jaxq.calibrate.microscaling import covering_grid
from jaxq.core.qparams import from_grid
from jaxq.core.qtensor import QTensor, transforms_of, without_transforms
from jaxq.core.qtype import QType, float4_e2m1fn, float8_e4m3fn
from jaxq.core.two_level import BYTE_MULTIPLIERS
from jaxq.io.fields import brief, field, one_of
from jaxq.io.hf.names import names_an_embedding
from jaxq.io.hf.presets import quantizes_activations
from jaxq.llm.decoder import Weights, float_linear
from jaxq.ops.matmul import matmul
from jaxq.ops.quantize import quantize
from jaxq.ops.ragged import ragged_dot

_E8M0, _E4M3 = "float8_e8m0fnu", "float8_e4m3fn"
_TYPES: dict[str, dict[int, QType]] = {
    "int": {bits: QType(bits) for bits in (4, 8)},
    "float": {4: float4_e2m1fn, 8: float8_e4m3fn},
}


class Activations(NamedTuple):
    """How the input of each quantized weight is rounded."""

    dtype: QType
    scales: str  # "token" or "tensor" if they are dynamic, and "stored" if the checkpoint has them
    symmetric: bool = True
    block: int | None = None
    scale_dtype: str | None = None

    def round(self, x: Array, w: Weights, name: str) -> QTensor:
        """Round the rows `x`. Experts share the widest of their stored scales, as they do in vLLM."""
        if self.scale_dtype == _E4M3:  # NVFP4's blocks are dynamic, under a stored scale for the tensor.
            divisor = w.get(f"{name}.input_global_scale")
            scale = (_stored(w, name) if divisor is None else 1 / divisor.astype(jnp.float32).min()).reshape(1, 1)
            extent = abs(x.astype(jnp.float32)).reshape(len(x), -1, 16).max(-1)
            grid = covering_grid(extent, self.dtype, ((-1, 16),), _E4M3)
            multiplier = BYTE_MULTIPLIERS[_E4M3].covering(extent, grid.element.largest, scale)
            return quantize(x, from_grid(grid._replace(scale=scale, multiplier=multiplier)))
        if self.scales == "stored":
            zero_point = 0 if self.symmetric else _stored(w, name, "zero_point").astype(jnp.int32)
            return quantize(x, _stored(w, name), zero_point, self.dtype)
        layout: dict[str, Any] = (
            {"axis": 0, "block_size": self.block and {1: self.block}} if self.scales == "token" else {}
        )
        qparams = choose_qparams(x, self.dtype, symmetric=self.symmetric, scale_dtype=self.scale_dtype, **layout)
        return quantize(x, qparams)


def _stored(w: Weights, name: str, part: str = "scale") -> Array:
    if f"{name}.input_{part}" not in w:
        raise ValueError(f"The config has static activations, but {name} has no input_{part}. Is a shard missing?")
    return w[f"{name}.input_{part}"].astype(jnp.float32).max()


@dataclasses.dataclass(frozen=True)
class OnCodes:
    """A `linear` for the decoder that takes QTensors as well as floats."""

    activations: Activations | None = None

    def __call__(self, x: Array, w: Weights, name: str, group_sizes: Array | None) -> Array:
        weight, rows = w[f"{name}.weight"], x.reshape(-1, x.shape[-1])
        if not isinstance(weight, QTensor):
            return float_linear(x, w, name, group_sizes)
        inputs: Any = rows
        if self.activations is not None:  # A rotated weight's input is rotated before it is rounded.
            for carried, signs in transforms_of(weight):
                inputs = carried.transform.on_input(inputs.astype(jnp.float32), signs.reshape(-1)[: x.shape[-1]], -1)
            inputs, weight = self.activations.round(inputs, w, name), without_transforms(weight)
        if group_sizes is not None:
            return ragged_dot(inputs, weight.transpose(0, 2, 1), group_sizes, preferred_element_type=x.dtype)
        return matmul(inputs, weight.T, preferred_element_type=x.dtype).reshape(*x.shape[:-1], -1)


_MXFP8 = Activations(float8_e4m3fn, "token", block=32, scale_dtype=_E8M0)
_MODELOPT = {
    "FP8": Activations(float8_e4m3fn, "stored"),
    "FP8_PER_CHANNEL_PER_TOKEN": Activations(float8_e4m3fn, "token"),
    "MXFP8": _MXFP8,
    "NVFP4": Activations(float4_e2m1fn, "stored", block=16, scale_dtype=_E4M3),
}


def activations_of(settings: dict[str, Any]) -> Activations | None:
    """Read them from a checkpoint's quantization settings. A KV cache stays in float, whatever those say."""
    method = str(settings.get("quant_method")).lower()
    if method == "mxfp8":
        return _MXFP8
    if method == "fp8":
        block = (settings.get("weight_block_size") or [None])[-1]
        is_static, is_ue8m0 = settings.get("activation_scheme") == "static", settings.get("scale_fmt") == "ue8m0"
        return Activations(float8_e4m3fn, "stored" if is_static else "token", True, block, _E8M0 if is_ue8m0 else None)
    if method == "modelopt":
        return _MODELOPT.get(settings["quant_algo"])
    groups = (settings.get("config_groups") or {}) if method == "compressed-tensors" else {}
    if presets := [name for name, group in groups.items() if isinstance(group, list) and quantizes_activations(name)]:
        raise ValueError(f"the preset {presets[0]} does not spell out its activations. Save it with llm-compressor.")
    layers = [group for group in groups.values() if isinstance(group, dict) and group.get("weights")]
    found = {_of_group(group) for group in layers if not all(map(names_an_embedding, group["targets"]))}
    if len(found) > 1:
        raise ValueError(
            f"its groups {brief.repr(list(groups))} differ in their activations, which must be alike here."
        )
    return next(iter(found), None)


def _of_group(group: dict[str, Any]) -> Activations | None:
    if not group.get("input_activations"):
        return None
    inputs = {"type": "int", "symmetric": True, "strategy": "tensor"} | field(group, "input_activations", dict)
    dtype = one_of(inputs, "num_bits", one_of(inputs, "type", _TYPES))
    shared_by = one_of(
        inputs, "strategy", {"tensor": "tensor"} | dict.fromkeys(["token", "group", "tensor_group"], "token")
    )
    scale_dtype = _E8M0 if "uint8" in str(inputs.get("scale_dtype")) else None
    return Activations(
        dtype,
        shared_by if inputs.get("dynamic") else "stored",
        field(inputs, "symmetric", bool),
        field(inputs, "group_size", int) if inputs.get("group_size") else None,
        _E4M3 if inputs["strategy"] == "tensor_group" else scale_dtype,
    )

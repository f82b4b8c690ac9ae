"""Expressing a QTensor or a Spec as a compressed-tensors scheme, where the format has one for it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq.calibrate.ranges import is_symmetric
from jaxq.calibrate.spec import Spec
from jaxq.core.granularity import block_count, block_sizes
from jaxq.core.grid import Grid
from jaxq.core.qtensor import QTensor, codes_of, grid_of, order_of
from jaxq.core.qtype import QType, float4_e2m1fn, float8_e4m3fn
from jaxq.io.bitstream import to_stream
from jaxq.io.layouts import on_host

PACKED, BYTES, FP8 = "pack-quantized", "int-quantized", "float-quantized"
MXFP4, MXFP8, NVFP4 = "mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized"
# The keys are the type of the elements, the type of the blocks' scales, and the block size.
_MICROSCALED: dict[tuple[QType, str, int], str] = {
    (float4_e2m1fn, "float8_e8m0fnu", 32): MXFP4,
    (float8_e4m3fn, "float8_e8m0fnu", 32): MXFP8,
    (float4_e2m1fn, "float8_e4m3fn", 16): NVFP4,
}
_SCALE_TYPES = {MXFP4: "torch.uint8", MXFP8: "torch.uint8", NVFP4: "torch.float8_e4m3fn"}


class Scheme(NamedTuple):
    """How one layer's weight is written."""

    format: str
    bits: int
    strategy: str  # "tensor", "channel", "group", "tensor_group" or "block"
    group_size: int = 0  # the inputs that share a scale, in a group or a block
    block_rows: int = 0
    symmetric: bool = True

    @property
    def is_integer(self) -> bool:
        return self.format in (PACKED, BYTES)

    @property
    def is_packed(self) -> bool:
        """Whether the codes are the layer's `weight_packed`, in place of its `weight`."""
        return self.format.endswith(PACKED)

    def __str__(self) -> str:
        name = f"int{self.bits}" if self.is_integer else "FP8" if self.format == FP8 else self.format[:5].upper()
        scales = {"group": f"in groups of {self.group_size}", "block": f"in {self.block_rows}x{self.group_size} blocks"}
        shared = "" if self.format in _SCALE_TYPES else " " + scales.get(self.strategy, f"per {self.strategy}")
        return "asymmetric " * (not self.symmetric) + name + shared

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"num_bits": self.bits, "type": "int" if self.is_integer else "float"}
        found |= {"symmetric": self.symmetric, "strategy": self.strategy}
        if self.block_rows:
            found["block_structure"] = [self.block_rows, self.group_size]
        elif self.group_size:
            found["group_size"] = self.group_size
        return found | ({"scale_dtype": _SCALE_TYPES[self.format]} if self.format in _SCALE_TYPES else {})


def _element(dtype: QType) -> dict[str, Any]:
    if not (dtype.bits <= 8 if dtype.is_integer else dtype in (float8_e4m3fn, float4_e2m1fn)):
        raise ValueError(f"compressed-tensors has no {dtype}. Use integers of up to 8 bits, FP8 E4M3, MXFP4 or NVFP4.")
    return {"num_bits": dtype.bits, "type": "int" if dtype.is_integer else "float"}


def activation_scheme(spec: Spec) -> dict[str, Any]:
    by_token = spec.granularity == "token"
    is_plain = spec.scale_dtype is None and (spec.method == "minmax" or not spec.dynamic)
    if spec.dtype.bits != 8 or not is_plain or spec.granularity == "channel" or (spec.block_size and not by_token):
        raise ValueError(
            f"activations must be of 8 bits with plain scales, per tensor or dynamic min-max per token, got {spec}."
        )
    if spec.dtype.is_integer and not (spec.dtype.signed or spec.dynamic):
        raise ValueError(f"the format's zero points are signed, got {spec}. Use jaxq.qint8 with symmetric=False.")
    strategy = {"strategy": "group", "group_size": spec.block_size} if spec.block_size else {}
    return _element(spec.dtype) | {
        "symmetric": is_symmetric(spec.dtype, spec.symmetric),
        "dynamic": spec.dynamic,
        **(strategy or {"strategy": "token" if by_token else "tensor"}),
    }


def microscaled_format(q: QTensor) -> str | None:
    grid = grid_of(q)
    size = block_sizes(grid.blocks, q.ndim)[-1]
    return _MICROSCALED.get((q.dtype, str(grid.multiplier_type), size)) if q.shape[-1] % size == 0 else None


def scheme_of(q: QTensor) -> Scheme:
    """The scheme that is nearest to how `q` is held. Its codes are not read."""
    if q.ndim != 2 or not q.size:
        raise ValueError(f"its shape is {q.shape}, but a quantized layer is one [out, in] matrix. Split up a stack.")
    if order_of(q) is not None or grid_of(q).is_expansion:
        raise ValueError(
            "compressed-tensors has no act-order groups and no blockwise expansion. Use jaxq.expand for the latter, "
            "or quantize its values anew."
        )
    bits, grid, microscaled = _element(q.dtype)["num_bits"], grid_of(q), microscaled_format(q)
    (rows, groups), (tall, wide), inputs = grid.counts, block_sizes(grid.blocks, 2), q.shape[1]
    if not np.isfinite(on_host(grid.scale)).all():
        raise ValueError("its scales hold NaN or infinity.")
    if microscaled and _has_plain_tensor_scale(grid):
        return Scheme(microscaled, bits, "tensor_group" if microscaled == NVFP4 else "group", wide)
    if q.dtype == float4_e2m1fn:
        changed = ", under a tensor's scale that was trained or joined" * bool(microscaled)
        raise ValueError(
            f"it is {grid.describe()}{changed}, but float4 is stored only as MXFP4 or NVFP4, in whole blocks."
        )
    symmetric = bool((on_host(grid.zero_point) == grid.element.middle).all())
    scheme = Scheme(PACKED if q.dtype.is_integer else FP8, bits, "channel", symmetric=symmetric)
    if (rows, groups) == (1, 1):
        return scheme._replace(strategy="tensor")
    if groups > 1 and tall > 1 and wide > 1 and not q.dtype.is_integer:
        return scheme._replace(strategy="block", group_size=wide, block_rows=tall)
    if groups > 1 and (wide == 1 or inputs % wide):
        raise ValueError(
            f"it is {grid.describe()}, but the format has scales per output, or per whole group of inputs. "
            f"Store it as [out, in], in blocks that divide {inputs}."
        )
    return scheme._replace(strategy="group", group_size=wide) if groups > 1 or wide == inputs > 1 else scheme


def compress(q: QTensor, scheme: Scheme) -> dict[str, np.ndarray]:
    """The tensors to store for `q`, by the last part of their names, such as "weight_scale".

    `scheme` may have more scales or zero points than `q` needs.
    """
    grid, codes = grid_of(q), on_host(codes_of(q))
    if scheme.format in _SCALE_TYPES:
        return _compress_microscaled(codes, grid, scheme)
    scale, zero_point = _leaves(grid.widened() if grid.byte_multipliers else grid, scheme, *q.shape)
    tensors, middle = {"weight_scale": scale}, grid.element.middle
    if not scheme.is_integer:
        return tensors | {"weight": codes.view(jnp.float8_e4m3fn)}
    signed, zero_point = codes.view(np.uint8) - np.uint8(middle), zero_point - middle
    if not scheme.symmetric:
        in_words = scheme.is_packed and scheme.strategy != "tensor"
        tensors["weight_zero_point"] = _words(zero_point.T, scheme.bits).T if in_words else zero_point.astype(np.int8)
    if not scheme.is_packed:
        return tensors | {"weight": signed.view(np.int8)}
    return tensors | {"weight_packed": _words(signed, scheme.bits), "weight_shape": np.array(q.shape, np.int64)}


def _has_plain_tensor_scale(grid: Grid) -> bool:
    scale = on_host(grid.scale)
    return bool((scale == (1 if grid.multiplier_type == "float8_e8m0fnu" else abs(scale.flat[0]))).all())


def _compress_microscaled(codes: np.ndarray, grid: Grid, scheme: Scheme) -> dict[str, np.ndarray]:
    outputs, inputs = codes.shape
    scale = np.broadcast_to(on_host(grid.spread(codes.shape, (0,)).multiplier), (outputs, inputs // scheme.group_size))
    tensors = {"weight_scale": scale}
    if scheme.format == NVFP4:  # The format divides by its global scale, where jaxq multiplies.
        tensors = {
            "weight_scale": scale.view(jnp.float8_e4m3fn),
            "weight_global_scale": 1 / on_host(grid.scale).ravel()[:1],
        }
    if scheme.is_packed:
        return tensors | {"weight_packed": to_stream(codes, 4).reshape(outputs, -1)}
    return tensors | {"weight": codes.view(jnp.float8_e4m3fn)}


def _leaves(grid: Grid, scheme: Scheme, outputs: int, inputs: int) -> list[np.ndarray]:
    """The scales and the zero points, in the shape that goes with the scheme's strategy."""
    if scheme.strategy == "tensor":
        return [on_host(leaf).reshape(1) for leaf in grid.leaves]
    groups = grid.counts[1]
    if scheme.strategy == "block":
        shape = block_count(outputs, scheme.block_rows), groups
        return [np.broadcast_to(on_host(leaf), shape) for leaf in grid.leaves]
    repeats = inputs // (scheme.group_size or inputs) // groups
    by_output = grid.spread((outputs, inputs), (0,)).leaves
    return [np.broadcast_to(on_host(leaf), (outputs, groups)).repeat(repeats, 1) for leaf in by_output]


def _words(signed: np.ndarray, bits: int) -> np.ndarray:
    """Pack each row into int32 words, as a continuous run of `code + 2**(bits - 1)`."""
    fields = np.pad(signed.astype(np.uint8) + np.uint8(2 ** (bits - 1)), ((0, 0), (0, -signed.shape[1] % 32)))
    words = to_stream(np.ascontiguousarray(fields), bits).view(np.int32).reshape(len(fields), -1)
    return words[:, : block_count(signed.shape[1] * bits, 32)]

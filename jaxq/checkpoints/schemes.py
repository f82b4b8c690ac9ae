"""A QTensor or a Spec in the terms of compressed-tensors, if it has any for them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq.calibrate.ranges import is_symmetric
from jaxq.core.granularity import block_count, block_sizes
from jaxq.core.grid import Grid
from jaxq.core.qtensor import QTensor, codes_of, grid_of, order_of
from jaxq.core.qtype import QType, float4_e2m1fn, float8_e4m3fn
from jaxq.formats.bitstream import to_stream
from jaxq.formats.layouts import on_host
from jaxq.model.recipe import Spec

# By the elements, the block scales and the block size: the format, and what the weights' scheme says of them.
_MICROSCALED: dict[tuple[QType, str, int], tuple[str, str, str]] = {
    (float4_e2m1fn, "float8_e8m0fnu", 32): ("mxfp4-pack-quantized", "group", "torch.uint8"),
    (float8_e4m3fn, "float8_e8m0fnu", 32): ("mxfp8-quantized", "group", "torch.uint8"),
    (float4_e2m1fn, "float8_e4m3fn", 16): ("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
}


class Compressed(NamedTuple):
    format: str
    scheme: dict[str, Any]
    tensors: dict[str, np.ndarray]  # by what follows the layer's name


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


def compress(q: QTensor, as_bytes: bool) -> Compressed:
    """`as_bytes` leaves int8 unpacked, as readers want it beside quantized activations and in an embedding."""
    if q.ndim != 2 or not q.size:
        raise ValueError(f"its shape is {q.shape}, but a quantized layer is one [out, in] matrix. Split up a stack.")
    if order_of(q) is not None or grid_of(q).is_expansion:
        raise ValueError(
            "compressed-tensors has no act-order groups and no blockwise expansion. Use jaxq.expand for the latter, "
            "or quantize its values anew."
        )
    scheme, grid, codes = _element(q.dtype), grid_of(q), on_host(codes_of(q))
    microscaled = _MICROSCALED.get((q.dtype, str(grid.multiplier_type), block_sizes(grid.blocks, 2)[1]))
    if microscaled and q.shape[1] % block_sizes(grid.blocks, 2)[1] == 0 and _has_plain_tensor_scale(grid):
        return _compress_microscaled(codes, grid, scheme, *microscaled)
    if q.dtype == float4_e2m1fn:
        changed = ", under a tensor's scale that was trained or joined" * (
            not _has_plain_tensor_scale(grid) and bool(microscaled)
        )
        raise ValueError(
            f"it is {grid.describe()}{changed}, but float4 is stored only as MXFP4 or NVFP4, in whole blocks."
        )

    strategy, (scale, zero_point) = _strategy(grid.widened() if grid.byte_multipliers else grid, *q.shape)
    if not np.isfinite(scale).all():
        raise ValueError("its scales hold NaN or infinity.")
    middle, bits = grid.element.middle, q.dtype.bits
    zero_point = zero_point - middle
    scheme |= {"symmetric": not zero_point.any(), **strategy}
    tensors = {"weight_scale": scale}
    if not q.dtype.is_integer:
        return Compressed("float-quantized", scheme, tensors | {"weight": codes.view(jnp.float8_e4m3fn)})
    signed, is_packed = codes.view(np.uint8) - np.uint8(middle), not (as_bytes and bits == 8)
    if zero_point.any():
        in_words = is_packed and strategy["strategy"] in ("channel", "group")
        tensors["weight_zero_point"] = _words(zero_point.T, bits).T if in_words else zero_point.astype(np.int8)
    if not is_packed:
        return Compressed("int-quantized", scheme, tensors | {"weight": signed.view(np.int8)})
    tensors |= {"weight_packed": _words(signed, bits), "weight_shape": np.array(q.shape, np.int64)}
    return Compressed("pack-quantized", scheme, tensors)


def _has_plain_tensor_scale(grid: Grid) -> bool:
    scale = on_host(grid.scale)
    return bool((scale == (1 if grid.multiplier_type == "float8_e8m0fnu" else abs(scale.flat[0]))).all())


def _compress_microscaled(
    codes: np.ndarray, grid: Grid, scheme: dict[str, Any], format: str, strategy: str, scale_dtype: str
) -> Compressed:
    (outputs, inputs), size = codes.shape, block_sizes(grid.blocks, 2)[1]
    scale = np.broadcast_to(on_host(grid.spread(codes.shape, (0,)).multiplier), (outputs, inputs // size))
    tensors = {"weight_scale": scale}
    if strategy == "tensor_group":  # its scale for the tensor divides
        tensors = {
            "weight_scale": scale.view(jnp.float8_e4m3fn),
            "weight_global_scale": 1 / on_host(grid.scale).ravel()[:1],
        }
    if grid.dtype == float4_e2m1fn:
        tensors["weight_packed"] = to_stream(codes, 4).reshape(outputs, -1)
    else:
        tensors["weight"] = codes.view(jnp.float8_e4m3fn)
    scheme |= {"symmetric": True, "strategy": strategy, "group_size": size, "scale_dtype": scale_dtype}
    return Compressed(format, scheme, tensors)


def _strategy(grid: Grid, outputs: int, inputs: int) -> tuple[dict[str, Any], list[np.ndarray]]:
    """What the scheme says of the granularity, and the leaves in the shape that goes with that."""
    (rows, groups), (tall, wide) = grid.counts, block_sizes(grid.blocks, 2)
    strategy: dict[str, Any] = {"strategy": "channel"}
    if (rows, groups) == (1, 1):
        return {"strategy": "tensor"}, [on_host(leaf).reshape(1) for leaf in grid.leaves]
    if groups > 1 and tall > 1 and wide > 1 and not grid.dtype.is_integer:
        strategy, rows = {"strategy": "block", "block_structure": [tall, wide]}, block_count(outputs, tall)
    else:
        grid, rows = grid.spread((outputs, inputs), (0,)), outputs
        if groups > 1 and (wide == 1 or inputs % wide):
            raise ValueError(
                f"it is {grid.describe()}, but the format has scales per output, or per whole group of inputs. "
                f"Store it as [out, in], in blocks that divide {inputs}."
            )
        strategy = {"strategy": "group", "group_size": wide} if groups > 1 or wide == inputs > 1 else strategy
    return strategy, [np.broadcast_to(on_host(leaf), (rows, groups)) for leaf in grid.leaves]


def _words(signed: np.ndarray, bits: int) -> np.ndarray:
    """Each row as a run of `code + 2**(bits - 1)`, in int32s."""
    fields = np.pad(signed.astype(np.uint8) + np.uint8(2 ** (bits - 1)), ((0, 0), (0, -signed.shape[1] % 32)))
    words = to_stream(np.ascontiguousarray(fields), bits).view(np.int32).reshape(len(fields), -1)
    return words[:, : block_count(signed.shape[1] * bits, 32)]

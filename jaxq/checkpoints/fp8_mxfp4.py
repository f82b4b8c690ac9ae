"""FP8 in blocks, as DeepSeek and Qwen publish it, and gpt-oss's MXFP4 experts."""

import functools
from collections.abc import Iterator
from typing import Any

from jaxq.checkpoints.folder import Stored
from jaxq.checkpoints.layer import ALL, FLOATS, Codes, Layer, Reader, matrix, take
from jaxq.core.granularity import block_count
from jaxq.core.qtype import as_qtype, float4_e2m1fn
from jaxq.formats.fields import pair_of_sizes


def fp8(config: dict[str, Any]) -> Reader:
    return functools.partial(
        _fp8_layers, config.get("weight_block_size") and pair_of_sizes(config, "weight_block_size")
    )


def _fp8_layers(block: tuple[int, int] | None, tensors: dict[str, Stored]) -> Iterator[Layer]:
    """`weight_scale_inv` multiplies, despite its name. With no blocks there is one scale, or one per output."""
    weights = [name for name, x in tensors.items() if name.endswith(".weight") or x.dtype.itemsize == 1]
    for name in [name for name in weights if f"{name}_scale_inv" in tensors or f"{name}_scale" in tensors]:
        codes = matrix(tensors.pop(name), ("float8_e4m3fn", "float8_e5m2"), stacks=True)
        scale = tensors.pop(f"{name}_scale_inv", None) or tensors.pop(f"{name}_scale")
        *stack, outputs, inputs = codes.shape
        sizes = block or (1 if scale.shape[-2:] == (outputs, 1) else ALL, ALL)
        counts = *stack, *map(block_count, (outputs, inputs), sizes)
        flat = [(*stack,), (*stack, 1)] if counts[-2:] == (1, 1) else []
        scale.expect((*FLOATS, "float8_e8m0fnu", "uint8"), counts, *flat)
        yield Layer(
            name.removesuffix(".weight") + ".weight", codes.shape, as_qtype(codes.dtype), sizes, Codes(codes, 8), scale
        )


def mxfp4(config: dict[str, Any]) -> Reader:
    return _mxfp4_layers


def _mxfp4_layers(tensors: dict[str, Stored]) -> Iterator[Layer]:
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes = matrix(tensors.pop(f"{name}_blocks"), ("uint8",), stacks=True)
        counts = codes.shape[:-1] if len(codes.shape) > 2 else (*codes.shape[:-1], 1)
        codes.expect(("uint8",), (*counts, 16))
        scale = take(tensors, f"{name}_scales", codes).expect(("uint8", "float8_e8m0fnu"), counts)
        yield Layer(f"{name}.weight", (*counts[:-1], 32 * counts[-1]), float4_e2m1fn, (1, 32), Codes(codes, 4), scale)

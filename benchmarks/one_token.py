"""One float row times quantized weights, at real models' shapes and in both layouts."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.peers import matmul_nbits, onnx_work, qwix, torch, torch_tensor
from benchmarks.timing import FLOAT, Work, jitted, print_header, print_row, race, ratios
from benchmarks.workloads import LAYOUTS

SHAPES = {"SmolLM2": [(576, 1536), (1536, 576)], "Llama-3-8B": [(4096, 14336), (14336, 4096)]}
PEERS = ["PyTorch", "ONNX Runtime", "ONNX Runtime, int8 input", "Qwix", FLOAT]
BLOCK = 32


def prepacked_peers(x: np.ndarray, w: np.ndarray, bits: int) -> dict[str, Work | None]:
    """These store `[out, in]` weights their own way, so the layout makes no difference to them."""
    peers = {name: onnx_work([matmul_nbits(w, bits, BLOCK, "int8" in name)], x) for name in PEERS[1:3]}
    if torch and bits == 8:
        packed = torch.ops.quantized.linear_prepack(torch_tensor(np.int8(w * 16), 1 / 16, 0))
        peers["PyTorch"] = functools.partial(torch.ops.quantized.linear_dynamic, torch.from_numpy(x), packed)
    elif torch:
        packed = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(np.int32(w + 8).clip(0, 15)), 1)
        token, grids = torch.from_numpy(x).bfloat16(), torch.ones(w.shape[1] // BLOCK, len(w), 2).bfloat16()
        peers["PyTorch"] = functools.partial(torch._weight_int4pack_mm_for_cpu, token, packed, BLOCK, grids)
    return peers


def in_jax(x: np.ndarray, w: np.ndarray, bits: int, subscripts: str) -> dict[str, Work | None]:
    depth_axis = subscripts[3:5].index("k")
    x, w = jnp.asarray(x, FLOAT), jnp.asarray(w if depth_axis else w.T, FLOAT)
    blocks = {depth_axis: BLOCK} if bits == 4 else {}
    weights = {"jaxq": jaxq.pack(jaxq.quantize(w, dtype=jaxq.QType(bits), axis=1 - depth_axis, block_size=blocks))}
    if qwix:
        weights["Qwix"] = qwix.quantize(w, f"int{bits}", channelwise_axes=[1 - depth_axis], tiled_axes=blocks)
    libraries = {"jaxq": jaxq, "Qwix": qwix, FLOAT: jnp}
    return {
        name: jitted(functools.partial(libraries[name].einsum, subscripts), x, operand)
        for name, operand in (weights | {FLOAT: w}).items()
    }


def run() -> None:
    rng = np.random.default_rng(0)
    print_header("Inputs to outputs", "Weights", "Layout", "jaxq, ms", *PEERS)
    for model, (depth, outputs) in ((model, shape) for model, shapes in SHAPES.items() for shape in shapes):
        x, w = rng.standard_normal((1, depth), np.float32), rng.standard_normal((outputs, depth), np.float32)
        for bits in 8, 4:
            peers = prepacked_peers(x, w, bits)
            for layout, subscripts in LAYOUTS.items():
                times = race(in_jax(x, w, bits, subscripts) | peers, turns=5)
                work = f"{depth} to {outputs} ({model})", f"int{bits}", f"`{layout}`"
                print_row(*work, f"{times['jaxq'] * 1e3:.2f}", *ratios(times, PEERS))

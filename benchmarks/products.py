"""Matrix products and convolutions."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.peers import onnx_work, qwix, torch, torch_tensor
from benchmarks.timing import ON_CPU, Work, jitted, print_header, print_row, race, ratios, seconds

PEERS = ["PyTorch", "ONNX Runtime", "Qwix", "float32"] + ([] if ON_CPU else ["bfloat16"])
Contenders = dict[str, Work | None]
LAYOUT, MATMUL = ("NHWC", "HWIO", "NHWC"), (((1,), (0,)), ((), ()))
f32, rng = np.float32, np.random.default_rng(0)


def in_floats(fn: Any, *args: np.ndarray) -> Contenders:
    return {name: jitted(fn, *(jnp.asarray(x, name) for x in args)) for name in PEERS[3:]}


def integer_operands(x_shape: tuple[int, ...], w_shape: tuple[int, ...]) -> tuple[Any, ...]:
    x, w = rng.integers(0, 256, x_shape, np.uint8), rng.integers(-127, 128, w_shape, np.int8)
    return x, w, (jaxq.QTensor(x, 0.03, 120), jaxq.QTensor(w, 0.01), jaxq.QParams(0.9, 128, jaxq.quint8))


def onnx_grids(w: np.ndarray) -> list[Any]:
    return [f32(0.03), np.uint8(120), w, f32(0.01), np.int8(0), f32(0.9), np.uint8(128)]


def qwix_operands(*arrays: np.ndarray) -> list[Any]:
    return [qwix.quantize(jnp.asarray(x, f32), jnp.int8) for x in arrays]


def matmul(size: int) -> Contenders:
    x, w, ours = integer_operands((size, size), (size, size))
    contenders: Contenders = {"jaxq": jitted(jaxq.matmul, *ours)}
    if torch:
        tx, packed = torch_tensor(x, 0.03, 120), torch.ops.quantized.linear_prepack(torch_tensor(w.T.copy(), 0.01, 0))
        contenders["PyTorch"] = lambda: torch.ops.quantized.linear(tx, packed, 0.9, 128)
    contenders["ONNX Runtime"] = onnx_work([("QLinearMatMul", onnx_grids(w), {})], x)
    contenders["Qwix"] = qwix and jitted(lambda x, w: qwix.dot_general(x, w, MATMUL), *qwix_operands(x, w))
    return contenders | in_floats(jnp.matmul, x, w)


def conv(batch: int, channels: int, groups: int) -> Contenders:
    x, w, ours = integer_operands((batch, 56, 56, channels), (3, 3, channels // groups, channels))
    contenders: Contenders = {"jaxq": jitted(lambda *args: jaxq.conv(*args, groups=groups), *ours)}
    channels_first = w.transpose(3, 2, 0, 1).copy()
    if torch:
        tx, ones = torch_tensor(x, 0.03, 120).permute(0, 3, 1, 2), [[1, 1]] * 3
        packed = torch.ops.quantized.conv2d_prepack(torch_tensor(channels_first, 0.01, 0), None, *ones, groups)
        contenders["PyTorch"] = lambda: torch.ops.quantized.conv2d(tx, packed, 0.9, 128)
    attributes = {"pads": [1] * 4, "group": groups, "channels_last": 1}
    contenders["ONNX Runtime"] = onnx_work([("com.microsoft:QLinearConv", onnx_grids(channels_first), attributes)], x)

    def with_library(library: Any) -> Any:
        options = {"dimension_numbers": LAYOUT, "feature_group_count": groups}
        return lambda x, w: library.conv_general_dilated(x, w, (1, 1), "SAME", **options)

    # Qwix calls XLA's integer convolution, which a GPU lacks.
    contenders["Qwix"] = jitted(with_library(qwix), *qwix_operands(x, w)) if qwix and ON_CPU else None
    return contenders | in_floats(with_library(jax.lax), x, w)


def one_token(size: int, bits: int) -> Contenders:
    x, w = rng.standard_normal((1, size), f32), rng.standard_normal((size, size), f32)
    blocks = {0: 32} if bits == 4 else {}
    q = jaxq.pack(jaxq.quantize(w, dtype=jaxq.QType(bits), axis=1, block_size=blocks))
    token = jnp.asarray(x, f32 if ON_CPU else jnp.bfloat16)
    contenders: Contenders = {"jaxq": jitted(jaxq.matmul, token, q)}
    if torch and bits == 8:
        tx, packed = (
            torch.from_numpy(x),
            torch.ops.quantized.linear_prepack(torch_tensor(np.array(q.int_repr), 0.01, 0)),
        )
        contenders["PyTorch"] = lambda: torch.ops.quantized.linear_dynamic(tx, packed)  # it quantizes x too
    if bits == 4:
        stored, scales = rng.integers(0, 256, (size, size // 32, 16), np.uint8), np.ones(size * size // 32, f32)
        attributes = {"K": size, "N": size, "bits": 4, "block_size": 32}
        contenders["ONNX Runtime"] = onnx_work([("com.microsoft:MatMulNBits", [stored, scales], attributes)], x)
    if qwix:
        theirs = qwix.quantize(
            jnp.asarray(w, token.dtype), getattr(jnp, f"int{bits}"), channelwise_axes=[1], tiled_axes=blocks
        )
        contenders["Qwix"] = jitted(lambda x, w: qwix.dot_general(x, w, MATMUL), token, theirs)
    return contenders | in_floats(jnp.matmul, x, w)


def rows() -> Iterator[tuple[str, Contenders]]:
    # An accelerator gets data larger than its cache.
    cube, batch, width = (1024, 8, 4096) if ON_CPU else (8192, 512, 16384)
    yield f"{cube} x {cube} x {cube}, uint8 x int8, requantized", matmul(cube)
    yield f"3x3 conv, {batch} x 56 x 56 x 64", conv(batch, 64, 1)
    yield f"3x3 depthwise, {batch} x 56 x 56 x 128", conv(batch, 128, 128)
    yield f"1 x {width} x {width}, int8 weights, float input", one_token(width, 8)
    yield "The same, packed int4 in blocks of 32", one_token(width, 4)


def run() -> None:
    print_header("Work", "jaxq, ms", "First call, s", *PEERS)
    for name, contenders in rows():
        first = seconds(contenders["jaxq"])
        times = race(contenders)
        print_row(name, f"{times['jaxq'] * 1e3:.2f}", f"{first:.1f}", *ratios(times, PEERS))

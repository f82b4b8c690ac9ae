"""Products of two quantized operands: matrix products and convolutions."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.peers import onnx_work, qwix, torch, torch_tensor
from benchmarks.timing import ON_CPU, Work, jitted, print_header, print_row, race, ratios, seconds

PEERS = ["PyTorch", "ONNX Runtime", "ONNX Runtime, exact", "Qwix", "float32"] + ([] if ON_CPU else ["bfloat16"])
Contenders = dict[str, Work | None]
LAYOUT, MATMUL = ("NHWC", "HWIO", "NHWC"), (((1,), (0,)), ((), ()))
f32, rng = np.float32, np.random.default_rng(0)


def in_floats(fn: Any, *args: np.ndarray) -> Contenders:
    return {name: jitted(fn, *(jnp.asarray(x, name) for x in args)) for name in PEERS[4:]}


def integer_operands(x_shape: tuple[int, ...], w_shape: tuple[int, ...]) -> tuple[Any, ...]:
    x, w = rng.integers(0, 256, x_shape, np.uint8), rng.integers(-127, 128, w_shape, np.int8)
    return x, w, (jaxq.QTensor(x, 0.03, 120), jaxq.QTensor(w, 0.01), jaxq.QParams(0.9, 128, jaxq.quint8))


def in_onnx_runtime(operator: str, x: np.ndarray, w: np.ndarray, **attributes: Any) -> Contenders:
    """On x86 without VNNI its sums saturate, unless the weights are unsigned too."""

    def work(w: np.ndarray, zero_point: Any) -> Work | None:
        inputs = [f32(0.03), np.uint8(120), w, f32(0.01), zero_point, f32(0.9), np.uint8(128)]
        return onnx_work([(operator, inputs, attributes)], x)

    return {"ONNX Runtime": work(w, np.int8(0)), "ONNX Runtime, exact": work(w.view(np.uint8) ^ 128, np.uint8(128))}


def qwix_operands(*arrays: np.ndarray) -> list[Any]:
    return [qwix.quantize(jnp.asarray(x, f32), jnp.int8) for x in arrays]


def matmul(rows: int, depth: int, outputs: int) -> Contenders:
    x, w, ours = integer_operands((rows, depth), (depth, outputs))
    contenders: Contenders = {"jaxq": jitted(jaxq.matmul, *ours)}
    if torch:
        tx, packed = torch_tensor(x, 0.03, 120), torch.ops.quantized.linear_prepack(torch_tensor(w.T.copy(), 0.01, 0))
        contenders["PyTorch"] = lambda: torch.ops.quantized.linear(tx, packed, 0.9, 128)
    contenders |= in_onnx_runtime("QLinearMatMul", x, w)
    contenders["Qwix"] = qwix and jitted(lambda x, w: qwix.dot_general(x, w, MATMUL), *qwix_operands(x, w))
    return contenders | in_floats(jnp.matmul, x, w)


def conv(batch: int, side: int, channels: int, groups: int) -> Contenders:
    x, w, ours = integer_operands((batch, side, side, channels), (3, 3, channels // groups, channels))
    contenders: Contenders = {"jaxq": jitted(lambda *args: jaxq.conv(*args, groups=groups), *ours)}
    channels_first = w.transpose(3, 2, 0, 1).copy()
    if torch:
        tx, ones = torch_tensor(x, 0.03, 120).permute(0, 3, 1, 2), [[1, 1]] * 3
        packed = torch.ops.quantized.conv2d_prepack(torch_tensor(channels_first, 0.01, 0), None, *ones, groups)
        contenders["PyTorch"] = lambda: torch.ops.quantized.conv2d(tx, packed, 0.9, 128)
    attributes = {"pads": [1] * 4, "group": groups, "channels_last": 1}
    contenders |= in_onnx_runtime("com.microsoft:QLinearConv", x, channels_first, **attributes)

    def with_library(library: Any) -> Any:
        options = {"dimension_numbers": LAYOUT, "feature_group_count": groups}
        return lambda x, w: library.conv_general_dilated(x, w, (1, 1), "SAME", **options)

    # Qwix calls XLA's integer convolution, which a GPU lacks.
    contenders["Qwix"] = jitted(with_library(qwix), *qwix_operands(x, w)) if qwix and ON_CPU else None
    return contenders | in_floats(with_library(jax.lax), x, w)


def rows() -> Iterator[tuple[str, Contenders]]:
    # An accelerator gets data larger than its cache.
    cube, batch = (1024, 8) if ON_CPU else (8192, 512)
    yield f"{cube} x {cube} x {cube}, uint8 x int8, requantized", matmul(cube, cube, cube)
    yield f"The same, {cube // 2} x 768 x 3072, as in BERT", matmul(cube // 2, 768, 3072)
    yield f"3x3 conv, {batch} x 56 x 56 x 64", conv(batch, 56, 64, 1)
    yield f"3x3 conv, {batch} x 14 x 14 x 256", conv(batch, 14, 256, 1)
    yield f"3x3 depthwise, {batch} x 56 x 56 x 128", conv(batch, 56, 128, 128)


def run() -> None:
    print_header("Work", "jaxq, ms", "First call, s", *PEERS)
    for name, contenders in rows():
        first = seconds(contenders["jaxq"])
        times = race(contenders)
        print_row(name, f"{times['jaxq'] * 1e3:.2f}", f"{first:.1f}", *ratios(times, PEERS))

"""Elementwise ops, with traced scales and zero points."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.peers import onnx_work, torch, torch_tensor
from benchmarks.timing import ON_CPU, Work, jitted, print_header, print_row, race, ratios

SIZES = {"64K": 2**16, "1M": 2**20, "16M": 2**24} | ({} if ON_CPU else {"512M": 2**29})
PEERS = ["PyTorch", "ONNX Runtime", "float32"] + ([] if ON_CPU else ["bfloat16"])
f32, i8 = np.float32, np.int8


def in_floats(fn: Any, *args: np.ndarray) -> dict[str, Work]:
    return {name: jitted(fn, *(jnp.asarray(x, name) for x in args)) for name in PEERS[2:]}


def torch_learned_scale(x: np.ndarray, cotangent: np.ndarray) -> Work:
    leaves = [torch.tensor(v, requires_grad=True) for v in (x, [0.03])]
    zero_point, grad = torch.tensor([2.0]), torch.from_numpy(cotangent)

    def work() -> Any:
        y = torch._fake_quantize_learnable_per_tensor_affine(*leaves, zero_point, -128, 127, 1.0)
        return torch.autograd.grad(y, leaves, grad)

    return work


def plain_copy(nbytes: int) -> Work:
    """Moves `nbytes`, into a buffer that exists: a new one would time the allocator."""
    copy = jax.jit(lambda target, source: source + 0, donate_argnums=0, keep_unused=True)
    buffers = [jnp.zeros(nbytes // 8, f32), jnp.ones(nbytes // 8, f32)]

    def work() -> jax.Array:
        buffers[0] = copy(*buffers)
        return buffers[0]

    return work


def rows(size: int) -> Iterator[tuple[str, int, dict[str, Work | None]]]:
    """The name, the bytes that must move per value, and the contenders."""
    rng = np.random.default_rng(0)
    x, cotangent = rng.standard_normal((2, size), f32)
    a, b = rng.integers(-128, 128, (2, size), i8)
    qa, qb, out = jaxq.QTensor(a, 0.03, 2), jaxq.QTensor(b, 0.02, -3), jaxq.QParams(0.05, 1)
    ta, tb, tx = (torch_tensor(a, 0.03, 2), torch_tensor(b, 0.02, -3), torch.from_numpy(x)) if torch else [None] * 3
    grid = [f32(0.05), i8(1)]
    onnx_add = ("com.microsoft:QLinearAdd", [f32(0.03), i8(2), b, f32(0.02), i8(-3), *grid], {})
    onnx_chain = [
        onnx_add,
        ("Clip", [i8(1), i8(121)], {}),
        ("com.microsoft:QLinearLeakyRelu", grid * 2, {"alpha": 0.1}),
    ]

    add = {
        "jaxq": jitted(jaxq.add, qa, qb, out),
        "PyTorch": torch and (lambda: torch.ops.quantized.add(ta, tb, 0.05, 1)),
        "ONNX Runtime": onnx_work([onnx_add], a, b),
    }
    yield "int8 `add`", 3, add | in_floats(jnp.add, x, cotangent)

    quantize = {
        "jaxq": jitted(jaxq.quantize, x, out),
        "PyTorch": torch and (lambda: torch.quantize_per_tensor(tx, 0.05, 1, torch.qint8)),
        "ONNX Runtime": onnx_work([("QuantizeLinear", grid, {})], x),
    }
    yield "`quantize`", 5, quantize | in_floats(lambda x: x * 20, x)

    def torch_chain() -> Any:
        return torch.nn.functional.leaky_relu(torch.ops.quantized.relu6(torch.ops.quantized.add(ta, tb, 0.05, 1)), 0.1)

    chain = {
        "jaxq": jitted(lambda a, b, out: jaxq.leaky_relu(jaxq.relu6(jaxq.add(a, b, out)), 0.1), qa, qb, out),
        "PyTorch": torch and torch_chain,
        "ONNX Runtime": onnx_work(onnx_chain, a, b),
    }
    float_chain = in_floats(lambda a, b: jax.nn.leaky_relu(jax.nn.relu6(a + b), 0.1), x, cotangent)
    yield "add, relu6, leaky_relu", 3, chain | float_chain

    def both_ways(fn: Any) -> Any:
        def step(x: jax.Array, cotangent: jax.Array, scale: jax.Array, *rest: Any) -> Any:
            y, backward = jax.vjp(lambda x, scale: fn(x, scale, *rest), x, scale)
            return y, backward(cotangent)

        return step

    learned = {
        "jaxq": jitted(both_ways(jaxq.fake_quantize), x, cotangent, f32(0.03), np.int32(2)),
        "PyTorch": torch and torch_learned_scale(x, cotangent),
    }
    float_step = in_floats(both_ways(jnp.multiply), x, cotangent, np.array(0.03))
    yield "`fake_quantize` forward and backward", 16, learned | float_step


def run() -> None:
    print_header("Work", "Values", "jaxq, ms", "Share of a copy's bandwidth", *PEERS)
    for label, size in SIZES.items():
        for name, width, contenders in rows(size):
            copy = plain_copy(size * width)
            times = race(contenders | {"copy": copy})
            share = f"{times['copy'] / times['jaxq']:.0%}"
            print_row(name, label, f"{times['jaxq'] * 1e3:.3f}", share, *ratios(times, PEERS))

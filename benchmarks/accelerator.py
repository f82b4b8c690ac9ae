"""The work of `make bench-h100`, timed beside bfloat16 on whichever device JAX finds."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxq
from benchmarks import workloads
from benchmarks.timing import ON_CPU, Work, jitted, kernel_in, print_header, print_row, race
from benchmarks.workloads import Call, Workload
from examples import chat
from jaxq import qint4, qint8


def _random_like(leaf: Any) -> jax.Array:
    """Small positive floats serve as scales too. int32 leaves are zero points and positions."""
    key = jax.random.key(0, impl="rbg")
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jax.random.uniform(key, leaf.shape, leaf.dtype, 0.001, 0.01)
    return (
        jax.random.bits(key, leaf.shape, "uint8").view(leaf.dtype) if leaf.dtype.itemsize == 1 else jnp.zeros_like(leaf)
    )


def _work(call: Call) -> Work:
    return jitted(call.fn, *jax.tree.map(_random_like, call.args))


def rows() -> Iterator[tuple[str, Workload, bool]]:
    """The name, the work, and whether to use Pallas. Scanned layers outgrow a card's cache and hide its launches."""
    size, batch, layers = (1024, 2, 1) if ON_CPU else (8192, 64, 8)

    def layer_stack(rows: int, dtype: jaxq.QType, block: int | None, layout: str = "[out, in]") -> Workload:
        return workloads.in_scan(workloads.weight_only(rows, size, size, dtype, layout, block), layers)

    for layout in workloads.LAYOUTS:
        yield f"int8 weights, {layout}, one token", layer_stack(1, qint8, None, layout), False
        yield f"int4 weights, {layout}, one token", layer_stack(1, qint4, 128, layout), False
    yield "int8 weights, batch of 16", layer_stack(16, qint8, None), False
    for count, pallas in (1, True), (16, False), (16, True), (256, False), (256, True):
        yield f"int4 weights, batch of {count}" + ", use_pallas" * pallas, layer_stack(count, qint4, 128), pallas
    yield "int8 x int8, requantized", workloads.integer_matmul(size, size, size, qint8, "[out, in]"), False
    yield "3x3 int8 convolution", workloads.convolution(batch, 56, 64, qint8), False
    yield "One token of `make chat`, int4", workloads.decode_step(workloads.SMOLLM2, chat.INT4), False


def run() -> None:
    print_header("Work", "Kernel", "jaxq, ms", "bfloat16's time over jaxq's")
    for name, workload, pallas in rows():
        with jaxq.use_pallas(pallas):
            kernel = kernel_in(jax.jit(workload.quantized.fn).lower(*workload.quantized.args).as_text())
            times = race({"jaxq": _work(workload.quantized), "bfloat16": _work(workload.bfloat16)}, turns=5)
        print_row(name, kernel, f"{times['jaxq'] * 1e3:.3f}", f"{times['bfloat16'] / times['jaxq']:.2f}")

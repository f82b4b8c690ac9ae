"""Bytes that XLA's code for an H100 moves, over those of the same work in bfloat16: make bench-h100

No card is needed, and nothing runs. These are counts read from the optimized HLO, not timings.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxq
from benchmarks import workloads
from benchmarks.h100_compiler import Program, compile_for_h100
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import FLOAT_FORMATS, INT4_BY_128, LAYOUTS, Workload
from examples import smollm2
from jaxq import qint4, qint8, quint4, quint8

SQUARE, UP, DOWN = (8192, 8192), (4096, 14336), (14336, 4096)  # inputs and outputs; the last two are Llama-3-8B's


class Product(NamedTuple):
    """A row of the table. `make` takes the inputs, the outputs and the type of the codes."""

    name: str
    make: Callable[[int, int, jaxq.QType], Workload]
    bits: int
    pallas: bool = False
    float_type: Any = None

    def variants(self) -> dict[str, Workload]:
        signed, unsigned = (qint8, quint8) if self.bits == 8 else (qint4, quint4)
        signed, unsigned = (signed, unsigned) if self.float_type is None else (self.float_type,) * 2
        return {
            "8192 x 8192": self.make(*SQUARE, signed),
            "4096 to 14336, unsigned": self.make(*UP, unsigned),
            "14336 to 4096, in `scan`": workloads.in_scan(self.make(*DOWN, signed)),
        }


def weight_only(bits: int, layout: str, rows: int, pallas: bool = False) -> Product:
    block = 128 if bits == 4 or pallas else None
    name = f"int{bits} weights{' in blocks of 128' if block else ''}, `{layout}`, {rows} row{'s' * (rows > 1)}"
    make = functools.partial(workloads.weight_only, rows, layout=layout, block=block)
    return Product(name + ", Pallas" * pallas, make, bits, pallas)


def integer_matmul(layout: str) -> Product:
    make = functools.partial(workloads.integer_matmul, 8192, layout=layout)
    return Product(f"int8 x int8, requantized, `{layout}`, 8192 rows", make, 8)


def float_weights(name: str, layout: str, rows: int) -> Product:
    dtype, block, scale_dtype = FLOAT_FORMATS[name]
    make = functools.partial(workloads.weight_only, rows, layout=layout, block=block, scale_dtype=scale_dtype)
    return Product(f"{name} weights, `{layout}`, {rows} row{'s' * (rows > 1)}", make, 0, float_type=dtype)


def float8_matmul(layout: str) -> Product:
    make = functools.partial(workloads.float8_matmul, 8192, layout=layout)
    return Product(f"FP8 x FP8, `{layout}`, 8192 rows", make, 8, float_type=jnp.float8_e4m3fn)


def products() -> Iterator[Product]:
    yield from (weight_only(8, layout, rows) for layout in LAYOUTS for rows in (1, 16))
    yield from (weight_only(4, layout, rows) for layout in LAYOUTS for rows in (1, 2, 16, 512))
    yield from (weight_only(bits, "[out, in]", rows, pallas=True) for bits in (4, 8) for rows in (16, 256))
    yield from map(integer_matmul, LAYOUTS)
    yield from (float_weights(name, "[out, in]", rows) for name in FLOAT_FORMATS for rows in (1, 4, 16))
    yield from map(float8_matmul, LAYOUTS)


def networks() -> Iterator[tuple[str, Workload]]:
    yield from ((f"4096 cubed, {name}", workloads.block_matmul(4096, name)) for name in workloads.BLOCK_PRODUCTS)
    yield "3x3 convolution, 64 x 56 x 56 x 64, int8", workloads.convolution(64, 56, 64, qint8)
    yield "The same, uint8 input", workloads.convolution(64, 56, 64, quint8)
    yield "3x3 convolution, 64 x 14 x 14 x 256, int8", workloads.convolution(64, 14, 256, qint8)
    yield "One token of SmolLM2-135M, int4", workloads.decode_step(workloads.SMOLLM2, smollm2.INT4)
    yield "The same, int8", workloads.decode_step(workloads.SMOLLM2, smollm2.INT8)
    yield (
        "One token of Llama-3-8B's shape, int4 in blocks of 128",
        workloads.decode_step(workloads.LLAMA_3_8B, INT4_BY_128),
    )
    yield "The same, int8", workloads.decode_step(workloads.LLAMA_3_8B, smollm2.INT8)


def compile_both(workload: Workload, pallas: bool = False) -> tuple[Program, Program]:
    with jaxq.use_pallas(pallas):
        ours, floats = (compile_for_h100(call.fn, *call.args, donate_argnums=call.donated) for call in workload)
    return ours, floats


def main() -> None:
    print(f"JAX {jax.__version__}. {__doc__}")
    print_header("Work", *next(products()).variants(), "Launches")
    for product in products():
        pairs = [compile_both(workload, product.pallas) for workload in product.variants().values()]
        ratios = (f"{ours.bytes_moved / floats.bytes_moved:.2f}" for ours, floats in pairs)
        print_row(product.name, *ratios, str(len(pairs[0][0].launches)))
    print()
    print_header("Work", "Bytes over bfloat16's", "Scratch, MB", "bfloat16's scratch, MB")
    for name, workload in networks():
        ours, floats = compile_both(workload)
        scratch = (f"{program.scratch_bytes / 1e6:.1f}" for program in (ours, floats))
        print_row(name, f"{ours.bytes_moved / floats.bytes_moved:.2f}", *scratch)


if __name__ == "__main__":
    main()

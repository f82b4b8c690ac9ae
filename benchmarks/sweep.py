"""Looking for cliffs: each cell is the time of dequantizing first over jaxq's."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.timing import ON_CPU, jitted, print_header, print_row, race, ratios

BATCHES = 1, 2, 3, 4, 8, 16, 32, 64, 128, 256
SIZE = 4096 if ON_CPU else 16384


def dequantize_first(subscripts: str, x: Any, w: jaxq.QTensor) -> Any:
    x = jaxq.dequantize(x) if isinstance(x, jaxq.QTensor) else x
    return jnp.einsum(subscripts, x, jaxq.dequantize(w, x.dtype))


def run() -> None:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((SIZE, SIZE), np.float32)
    print_header("Input", "Weights", "Layout", *map(str, BATCHES))
    for kind, bits in ("float", 8), ("float", 4), ("int8", 8), ("int8", 4):
        for layout in "kn", "nk":
            blocks = {layout.index("k"): 32} if bits == 4 else None
            w = jaxq.pack(jaxq.quantize(weights, dtype=jaxq.QType(bits), axis=layout.index("n"), block_size=blocks))
            cells = []
            for batch in BATCHES:
                x: Any = jnp.asarray(weights[:batch], jnp.float32 if ON_CPU else jnp.bfloat16)
                x = x if kind == "float" else jaxq.quantize(x, axis=0)
                ways = {"jaxq": jaxq.einsum, "peer": dequantize_first}
                work = {name: jitted(functools.partial(fn, f"mk,{layout}->mn"), x, w) for name, fn in ways.items()}
                cells += ratios(race(work, turns=3), ["peer"])
            print_row(kind, "int4, blocks of 32" if blocks else "int8", f"[{', '.join(layout.upper())}]", *cells)

"""Weight-only products in each number format, on one of Llama-3-8B's matrices."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.timing import FLOAT, jitted, print_header, print_row, race, ratios
from benchmarks.workloads import FLOAT_FORMATS

DEPTH, OUTPUTS = 4096, 14336
FORMATS = {"int8": (jaxq.qint8, None, None), "int4": (jaxq.qint4, 32, None)} | FLOAT_FORMATS


def run() -> None:
    w = jnp.asarray(np.random.default_rng(0).standard_normal((OUTPUTS, DEPTH), np.float32), FLOAT)
    transposed, inputs = w.T, [jnp.ones((rows, DEPTH), FLOAT) for rows in (1, 16)]
    print_header("Weights", "1 row, ms", FLOAT, "16 rows, ms", FLOAT)
    for name, (dtype, block, scale_dtype) in FORMATS.items():
        q = jaxq.pack(jaxq.quantize(w, dtype=dtype, axis=0, block_size=block and {1: block}, scale_dtype=scale_dtype))
        cells = []
        for x in inputs:
            ours = jitted(functools.partial(jaxq.einsum, "mk,nk->mn"), x, q)
            times = race({"jaxq": ours, FLOAT: jitted(jnp.matmul, x, transposed)})
            cells += [f"{1e3 * times['jaxq']:.1f}", *ratios(times, [FLOAT])]
        print_row(name, *cells)

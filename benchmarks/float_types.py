"""Weight-only products in each number format, on one of Llama-3-8B's matrices."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.timing import FLOAT, jitted, print_header, print_row, race
from benchmarks.workloads import FLOAT_FORMATS

DEPTH, OUTPUTS = 4096, 14336
FORMATS = {"int8": (jaxq.qint8, None, None), "int4": (jaxq.qint4, 32, None)} | FLOAT_FORMATS


def run() -> None:
    """The formats take turns in one race for each batch size, so that they share one time for the float baseline."""
    w = jnp.asarray(np.random.default_rng(0).standard_normal((OUTPUTS, DEPTH), np.float32), FLOAT)
    tensors = {
        name: jaxq.pack(jaxq.quantize(w, dtype=dtype, axis=0, block_size=block and {1: block}, scale_dtype=scale_dtype))
        for name, (dtype, block, scale_dtype) in FORMATS.items()
    }
    races = []
    for x in (jnp.ones((rows, DEPTH), FLOAT) for rows in (1, 16)):
        ours = {name: jitted(functools.partial(jaxq.einsum, "mk,nk->mn"), x, q) for name, q in tensors.items()}
        races.append(race({FLOAT: jitted(jnp.matmul, x, w.T)} | ours))
    print_header("Weights", "1 row", "16 rows")
    for name in FORMATS:
        print_row(name, *(f"{times[FLOAT] / times[name]:.2f}" for times in races))

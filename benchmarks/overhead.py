"""The cost of importing jaxq, and of calling and tracing an op."""

import statistics
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp

import jaxq
from benchmarks.timing import print_header, print_row, race

LAYERS = 100  # of two ops


def model(x: jax.Array, scales: list[jax.Array]) -> jax.Array:
    first = q = jaxq.quantize(x, scales[0])
    for scale in scales:
        q = jaxq.relu(jaxq.add(q, first, scale))
    return jaxq.dequantize(q)


def float_twin(x: jax.Array, scales: list[jax.Array]) -> jax.Array:
    def fake_quantize(x: jax.Array, scale: jax.Array) -> jax.Array:
        steps = x / scale
        return jnp.clip(steps + jax.lax.stop_gradient(jnp.round(steps) - steps), -128, 127) * scale

    first = x = fake_quantize(x, scales[0])
    for scale in scales:
        x = jax.nn.relu(fake_quantize(x + first, scale))
    return x


def hundred(call: Any) -> Any:
    """Calls one after another, so that waiting for the result does not hide their cost."""
    return lambda: [call() for _ in range(100)][-1]


def import_seconds() -> list[float]:
    """The median times of `import jax` and then of `import jaxq`, each turn in a new interpreter."""
    script = "from time import perf_counter as t; a = t(); import jax; b = t(); import jaxq; print(b - a, t() - b)"
    # -E lets the first turn cache bytecode, as an install does, even under PYTHONDONTWRITEBYTECODE.
    turns = [subprocess.check_output([sys.executable, "-Ec", script]).split() for _ in range(9)]
    return [statistics.median(map(float, column)) for column in zip(*turns)]


def run() -> None:
    x, scales = jnp.linspace(-1, 1, 64), [jnp.float32(0.1)] * LAYERS
    a, b = jaxq.quantize(x, 0.01), jaxq.quantize(x, 0.02)

    def trace(fn: Any) -> Any:
        return lambda: jax.make_jaxpr(lambda *args: fn(*args))(x, scales)  # a new function misses the cache

    print_header("Work", "jaxq, ms", "Peer", "jaxq's time over the peer's")
    for name, ours, peer_name, peer in [
        (
            "100 eager `add`s of 64 values",
            hundred(lambda: jaxq.add(a, b, 0.03)),
            "`jnp.add`",
            hundred(lambda: jnp.add(x, x)),
        ),
        ("Tracing 200 ops", trace(model), "float fake-quantization", trace(float_twin)),
    ]:
        times = race({"jaxq": ours, "peer": peer})
        print_row(name, f"{times['jaxq'] * 1e3:.2f}", peer_name, f"{times['jaxq'] / times['peer']:.2f}")
    peer_time, our_time = import_seconds()
    print_row("`import jaxq`, after JAX", f"{our_time * 1e3:.2f}", "`import jax`", f"{our_time / peer_time:.2f}")

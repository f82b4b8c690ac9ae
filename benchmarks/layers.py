"""The ops between products at the shapes of real networks, and a token's write into a KV cache."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.peers import torch, torch_tensor
from benchmarks.timing import FLOAT, Work, jitted, print_header, print_row, race, ratios

rng = np.random.default_rng(0)
OUT = jaxq.QParams(0.02, 100, jaxq.quint8)


def contenders(shape: tuple[int, ...], ours: Any, in_float: Any, theirs: Any, *weights: np.ndarray) -> dict[str, Any]:
    """`theirs` makes PyTorch's op, which gets images channels first, but last in memory."""
    x = rng.integers(0, 256, shape, np.uint8)
    found = {
        "jaxq": jitted(ours, jaxq.QTensor(x, 0.03, 120), OUT, *(jaxq.QTensor(w, 0.01) for w in weights)),
        FLOAT: jitted(in_float, *(jnp.asarray(part, FLOAT) for part in (x, *weights))),
    }
    if torch:
        op, tx = theirs(), torch_tensor(x, 0.03, 120)
        tx = tx.permute(0, 3, 1, 2) if len(shape) == 4 else tx
        found["PyTorch"] = lambda: op(tx)
    return found


def transposed(size: int) -> dict[str, Any]:
    w = rng.integers(-127, 128, (size, size, 128, 64), np.int8)

    def theirs() -> Any:
        kernel, padding = torch_tensor(w.transpose(2, 3, 0, 1).copy(), 0.01, 0), [size // 2 - 1] * 2
        packed = torch.ops.quantized.conv_transpose2d_prepack(kernel, None, [2, 2], padding, [0, 0], [1, 1], 1)
        return lambda x: torch.ops.quantized.conv_transpose2d(x, packed, 0.02, 100)

    return contenders(
        (1, 64, 64, 128),
        lambda q, out, w: jaxq.conv_transpose(q, w, out, strides=2),
        lambda x, w: jax.lax.conv_transpose(x, w, (2, 2), "SAME"),
        theirs,
        w,
    )


def rows() -> Iterator[tuple[str, dict[str, Any]]]:
    yield (
        "hardswish, 8 x 56 x 56 x 64",
        contenders(
            (8, 56, 56, 64),
            lambda q, out: jaxq.elementwise(jax.nn.hard_swish, q, out),
            jax.nn.hard_swish,
            lambda: lambda x: torch.ops.quantized.hardswish(x, 0.02, 100),
        ),
    )
    yield (
        "gelu, 8 x 128 x 3072",
        contenders(
            (8, 128, 3072),
            lambda q, out: jaxq.elementwise(jax.nn.gelu, q, out),
            jax.nn.gelu,
            lambda: torch.nn.functional.gelu,
        ),
    )
    yield (
        "softmax, 12 x 512 x 512",
        contenders(
            (12, 512, 512),
            lambda q, out: jaxq.softmax(q, -1, out),
            jax.nn.softmax,
            lambda: lambda x: torch.ops.quantized.softmax(x, -1, 0.02, 100),
        ),
    )
    for method, mode in ("nearest", "nearest"), ("linear", "bilinear"):
        yield (
            f"`resize`, {method}, 64 x 64 x 128 to twice the size",
            contenders(
                (1, 64, 64, 128),
                lambda q, out, method=method: jaxq.resize(q, (1, 128, 128, 128), method),
                lambda x, method=method: jax.image.resize(x, (1, 128, 128, 128), method),
                lambda mode=mode: lambda x: torch.nn.functional.interpolate(x, scale_factor=2, mode=mode),
            ),
        )
    for size in 2, 4:
        yield f"{size}x{size} `conv_transpose` of that, stride 2, to 64 channels", transposed(size)


def writing(write: Callable[..., Any], cache: Any) -> Work:
    """One token into a donated cache."""
    step, token, position = jax.jit(write, donate_argnums=0), jnp.ones((1, 1, 8, 128), FLOAT), jnp.int32(100)

    def work() -> Any:
        nonlocal cache
        return (cache := step(cache, token, (0, position, 0, 0)))

    return work


def run() -> None:
    print_header("Work", "jaxq, ms", "PyTorch", FLOAT)
    for name, found in rows():
        times = race(found)
        print_row(name, f"{times['jaxq'] * 1e3:.2f}", *ratios(times, ["PyTorch", FLOAT]))
    print()
    print_header("One token of 8 x 128 into a cache", "Positions", "jaxq, ms", FLOAT)
    for dtype in jaxq.qint8, jaxq.quint4:
        for length in 1024, 65_536:
            zeros = jnp.zeros((1, length, 8, 128), FLOAT)
            cache = jaxq.pack(jaxq.quantize(zeros, dtype=dtype, axis=(0, 1, 2)))
            times = race(
                {"jaxq": writing(jaxq.dynamic_update_slice, cache), FLOAT: writing(jax.lax.dynamic_update_slice, zeros)}
            )
            print_row(str(dtype), f"{length:,}", f"{times['jaxq'] * 1e3:.3f}", *ratios(times, [FLOAT]))

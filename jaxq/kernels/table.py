"""The table of kernels: which one takes which product on which platform, and with which tuning values.

A platform gets the first row that names it and accepts the product. Every kernel in plain XLA runs on every platform,
so tests can try them all.
"""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxq.core.rounding import rounding_barrier
from jaxq.core.sizes import at_most, is_symbolic
from jaxq.kernels import both_quantized as both
from jaxq.kernels import cpu_digits, cpu_tiled, cpu_unrolled, integer, mosaic_gpu, mosaic_tpu, pallas
from jaxq.kernels import weight_only_accelerator as weight_only
from jaxq.kernels.matrix import Matrix

CPU, CUDA, TPU = ("cpu",), ("cuda",), ("tpu",)
ACCELERATORS = "cuda", "tpu", "accelerator"  # The last stands for every platform that is not named.
SCOPE = "jaxq_kernel_"  # A kernel's ops are named with this and its own name, in HLO and in profiles.

FEW_WEIGHTS = 2**16  # Converting this few weights costs next to nothing.


class Kernel(NamedTuple):
    name: str
    platforms: tuple[str, ...]
    compute: Callable[..., Array]  # It takes `x`, `w` and the tuning values, and returns float32 `[stack, m, rows]`.
    takes: Callable[[Any, Matrix], bool] = lambda x, w: True
    most_rows: int | None = None  # With more rows of `x`, a later kernel is faster.
    # The first of each name's values is used. `python -m tests.device.check` times the others too.
    tuning: Mapping[str, tuple[int, ...]] = {}
    is_pallas: bool = False
    barrier: Callable[[Array], Array] = rounding_barrier  # It keeps later steps from changing how the result rounds.


def _all_of(*tests: Callable[[Any, Matrix], bool]) -> Callable[[Any, Matrix], bool]:
    return lambda x, w: all(test(x, w) for test in tests)


def _is_large(x: Array, w: Matrix) -> bool:
    """Whether it pays to avoid a float copy. With a scale for each weight, the scales are as large as that copy."""
    scale_per_weight = w.scale is not None and math.prod(w.scale.shape[1:]) == w.rows * w.depth
    return not (is_symbolic(w.rows, w.depth) or w.rows * w.depth <= FEW_WEIGHTS or scale_per_weight)


def _is_out_in(x: Any, w: Matrix) -> bool:
    return w.depth_axis == -1


_TILE = {"tile": (2**21, 2**19, 2**20, 2**22)}
# More than eight lines of bytes at once evict each other from the cache when the outputs are a power of two.
_UNROLLING = {"fields": (32, 16, 64), "lines": (8, 4, 16)}
_HOPPER = {"depth": (256, 128, 512), "stages": (3, 2, 4), "thread_blocks": (512, 128, 256, 1024)}
_unrolled = functools.partial(Kernel, "unrolled", CPU, cpu_unrolled.product, tuning=_UNROLLING)
_digits = functools.partial(Kernel, "digits", CPU, cpu_digits.product, tuning={"tile": _TILE["tile"][:1]})
_reduction = functools.partial(Kernel, "reduction", CUDA, weight_only.reduction, tuning={"run": (64, 32, 128)})

FLOAT_INPUT = (
    # For a row or two of a small matrix, handing the dot to the library's threads costs more than it saves.
    _digits(_all_of(cpu_digits.takes, lambda x, w: at_most(2**22, w.rows * w.depth)), 32),
    _unrolled(_all_of(_is_large, cpu_unrolled.takes), 1),
    _unrolled(_all_of(_is_large, cpu_unrolled.takes, lambda x, w: w.dtype.is_integer and not _is_out_in(x, w)), 2),
    _digits(_all_of(_is_large, cpu_digits.takes), 32),
    Kernel("tiled", CPU, cpu_tiled.product, lambda x, w: _is_large(x, w) and not at_most(257, x.shape[1]), None, _TILE),
    Kernel("converted", CPU, cpu_tiled.converted),
    # With more rows than these, arithmetic dominates a product and a copy of the weights matters little.
    Kernel("mosaic_gpu", CUDA, mosaic_gpu.product, _all_of(pallas.takes, mosaic_gpu.takes), 256, _HOPPER, True),
    Kernel("mosaic_tpu", TPU, mosaic_tpu.product, _all_of(pallas.takes, mosaic_tpu.takes), 256, {}, True),
    # In a reduction, each row costs one more multiply-add per weight, outside the tensor cores. On an H200, four
    # rows of int4 took twice as long as a dot on the codes, and as long as a dot of many rows on a copy of the weights.
    # Both limits are inferred from those times.
    _reduction(_all_of(weight_only.reduces, weight_only.has_no_cast), 4),
    _reduction(_all_of(weight_only.reduces, weight_only.needs_more_than_a_cast), 2),
    # One row gains nothing from a dot. For a dot, XLA before 0.12 also copies the layer out of its stack.
    _reduction(_all_of(weight_only.reduces, _is_out_in), 1),
    # XLA does not fuse `rounding_barrier` into this dot, so it would read and write the whole result once more.
    # An optimization barrier also keeps later steps out of the dot, and moves no data.
    Kernel("weight_copy", CUDA, weight_only.dequantized, weight_only.suits_a_copy, barrier=lax.optimization_barrier),
    Kernel("weight_copy", ACCELERATORS, weight_only.dequantized, weight_only.suits_a_copy),
    Kernel("dot_on_codes", CUDA, functools.partial(weight_only.dot_on_codes, on_cuda=True), weight_only.suits_codes),
    Kernel("dot_on_codes", ACCELERATORS, weight_only.dot_on_codes, weight_only.suits_codes),
    Kernel("float32_copy", ACCELERATORS, weight_only.float32_product),
)

_decoded_reduction = functools.partial(
    Kernel, "reduction", CUDA, lambda x, w, run: weight_only.reduction(x.values(), w, run), tuning={"run": (64,)}
)

QUANTIZED_INPUT = (
    Kernel(
        "exact_sums",
        CPU,
        functools.partial(integer.exact_product, byte_product=integer.cpu_byte_product),
        integer.has_exact_sums,
    ),
    # Block scales make the sum a float one anyway, and short integer dots are several times slower than float ones.
    Kernel("decoded_input", CPU, lambda x, w: run(kernel_for("cpu", values := x.values(), w), values, w)),
    Kernel(
        "exact_sums",
        ACCELERATORS,
        lambda x, w: integer.aligned_exact_product(x.depth_last(), w),
        integer.has_exact_sums,
    ),
    # A dot would first write 4-bit weights out to memory.
    _decoded_reduction(_all_of(weight_only.reduces, lambda x, w: w.dtype.bits <= 4), 4),
    Kernel("float_dot", ACCELERATORS, both.one_dot, both.suits_one_dot),
    Kernel("dot_per_block", ACCELERATORS, both.dot_per_block, both.suits_dot_per_block),
    Kernel("scaled_dot", CUDA, both.scaled_dot, both.suits_scaled_dot),
    Kernel("bfloat16_copies", ACCELERATORS, both.bfloat16_copies, both.values_fit_bfloat16),
    Kernel("float16_copies", CUDA, both.float16_copies, both.may_round_operands),
    Kernel("float32_copies", ACCELERATORS, both.float32_copies),
)

# This holds a kernel's name and tuning values while they are tried. It is part of jit's cache key.
_trial = jax.make_user_context((None, ()))


def trying(name: str, **tuning: int) -> AbstractContextManager[Any]:
    """Inside this block the named kernel takes every product that it can, with any number of rows."""
    return _trial((name, tuple(sorted(tuning.items()))))


def kernel_for(platform: str, x: Array | Matrix, w: Matrix) -> Kernel:
    table, rows = (QUANTIZED_INPUT, x.rows) if isinstance(x, Matrix) else (FLOAT_INPUT, x.shape[1])
    w = w if platform == "cpu" else w.in_bytes()
    tried = [kernel for kernel in table if kernel.name == _trial.value[0]]
    suited = [kernel for kernel in table if kernel.most_rows is None or at_most(rows, kernel.most_rows)]
    return next(kernel for kernel in tried + suited if platform in kernel.platforms and kernel.takes(x, w))


def run(kernel: Kernel, x: Array | Matrix, w: Matrix, **options: Any) -> Array:
    tried, values = _trial.value
    tuning = {name: choices[0] for name, choices in kernel.tuning.items()} | dict(values * (tried == kernel.name))
    with jax.named_scope(SCOPE + kernel.name):
        result = kernel.compute(x, w if kernel.platforms == CPU else w.in_bytes(), **tuning, **options)
    # Nothing fuses into a Pallas kernel, so its result needs no rounding barrier, which would be one more pass. The
    # result of two quantized operands gets its barrier together with their scales.
    return result if kernel.is_pallas or isinstance(x, Matrix) else kernel.barrier(result)


def by_platform(x: Array | Matrix, w: Matrix) -> dict[str, Callable[[Any, Matrix], Array]]:
    """Map each platform to its function for this product. Those with the same kernel share one, to trace it once."""
    kernels = {platform: kernel_for(platform, x, w) for platform in CPU + ACCELERATORS}
    functions = {id(kernel): functools.partial(run, kernel) for kernel in kernels.values()}
    chosen = {platform: functions[id(kernel)] for platform, kernel in kernels.items()}
    if (platform := pallas.interpreted()) is not None and kernels[platform].is_pallas:
        chosen["cpu"] = functools.partial(run, kernels[platform], interpret=True)
    return dict(chosen)

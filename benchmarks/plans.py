"""What a plan costs beside the float model: compiling ResNet-18 and deep models, and a call with 300 parameters."""

import functools
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxq
from benchmarks.timing import print_header, print_row, race

WIDTHS = 64, 64, 128, 128, 256, 256, 512, 512


def resnet18_params() -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def layer(size: int, inputs: int, outputs: int) -> dict[str, Any]:
        kernel = rng.normal(0, (size * size * inputs) ** -0.5, (size, size, inputs, outputs))
        return {"kernel": kernel} | {name: rng.uniform(0.5, 1, outputs) for name in ("mean", "var", "scale", "bias")}

    blocks = [
        {"first": layer(3, n, m), "second": layer(3, m, m)} | ({"shortcut": layer(1, n, m)} if n != m else {})
        for n, m in zip((64, *WIDTHS), WIDTHS)
    ]
    params = {"stem": layer(7, 3, 64), "blocks": blocks, "head": rng.normal(0, 0.05, (512, 1000))}
    return jax.device_put(jax.tree.map(np.float32, params))


def resnet18(params: dict[str, Any], x: Array) -> Array:
    def conv_norm(p: dict[str, Array], x: Array, stride: int = 1) -> Array:
        padding = [(len(p["kernel"]) // 2,) * 2] * 2
        x = lax.conv_general_dilated(x, p["kernel"], (stride,) * 2, padding, None, None, ("NHWC", "HWIO", "NHWC"))
        return (x - p["mean"]) * (lax.rsqrt(p["var"] + 1e-5) * p["scale"]) + p["bias"]

    x = jax.nn.relu(conv_norm(params["stem"], x, 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for block in params["blocks"]:
        shortcut = conv_norm(block["shortcut"], x, 2) if "shortcut" in block else x
        x = jax.nn.relu(conv_norm(block["first"], x, 1 + ("shortcut" in block)))
        x = jax.nn.relu(conv_norm(block["second"], x) + shortcut)
    return x.mean((1, 2)) @ params["head"]


def first_calls() -> dict[str, float]:
    """Seconds for each step, with nothing in JAX's caches at the start. Tracing counts as compiling."""
    params, x = resnet18_params(), jnp.asarray(np.random.default_rng(1).normal(size=(1, 224, 224, 3)), jnp.float32)
    times = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(work())
        times[name] = time.perf_counter() - start
        return result

    jax.clear_caches()
    timed("float", lambda: jax.jit(resnet18).lower(params, x).compile())
    plan = timed("`prepare`", lambda: jaxq.prepare(resnet18, params, x))
    qstate = timed("`calibrate`", lambda: plan.calibrate(params, [(x,)]))
    qmodel = timed("`convert`", lambda: plan.convert(params, qstate))
    timed("Tracing and compiling `infer`", lambda: jax.jit(plan.infer).lower(qmodel, x).compile())
    return times


def of_depth(layers: int) -> dict[str, float]:
    """Seconds from `prepare` to a compiled `infer`, for residual layers that are written out, and peak megabytes."""

    def model(params: list[dict[str, Array]], x: Array) -> Array:
        for layer in params:
            x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
        return x

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    def steps(layers: int) -> dict[str, float]:
        rng, times = np.random.default_rng(0), [time.perf_counter()]
        params = [
            {name: rng.standard_normal((64, 64), np.float32) / 8 for name in ("up", "down")} for _ in range(layers)
        ]
        plan = jaxq.prepare(model, params, x := rng.standard_normal((32, 64), np.float32))
        times.append(time.perf_counter())
        qmodel = jax.block_until_ready(plan.convert(params, plan.calibrate(params, [(x,)])))
        times.append(time.perf_counter())
        jax.jit(plan.infer).lower(qmodel, x).compile()
        times.append(time.perf_counter())
        return dict(zip(("`prepare`, s", "`calibrate` and `convert`, s", "Compiling `infer`, s"), np.diff(times)))

    steps(1)  # This pays for what is done once in a process.
    before = peak()
    return steps(layers) | {"Added peak memory, MB": peak() - before}


def growth_with_depth() -> None:
    # A spawned process would start with the peak memory of this one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        shallow, deep = pool.map(of_depth, (10, 100))
    print_header("A residual model", "10 layers", "100 layers", "Ratio")
    for name in shallow:
        print_row(name, f"{shallow[name]:.2f}", f"{deep[name]:.2f}", f"{deep[name] / shallow[name]:.1f}")


def call_overhead() -> dict[str, float]:
    """150 layers so small that passing their 300 arrays is most of the time."""

    def model(params: list[dict[str, Array]], x: Array) -> Array:
        for layer in params:
            x = x @ layer["kernel"] + layer["bias"]
        return x

    params, x = [{"kernel": jnp.eye(4), "bias": jnp.zeros(4)} for _ in range(150)], jnp.ones((1, 4))
    plan, in_float = jaxq.prepare(model, params, x), jax.jit(model)
    qmodel = plan.convert(params, plan.calibrate(params, [(x,)]))
    idle = jax.jit(lambda qmodel, x: x + 1, keep_unused=True)
    calls = {"float": (in_float, params), "`plan.infer`": (plan.infer, qmodel), "A jitted no-op": (idle, qmodel)}
    return race({name: functools.partial(fn, tree, x) for name, (fn, tree) in calls.items()}, turns=21)


def many_lengths() -> tuple[float, int]:
    """Seconds to calibrate a causal model on 200 lengths, padded to powers of two, and how often it is traced."""
    rng, traces = np.random.default_rng(0), []

    def model(params: dict[str, Array], x: Array) -> Array:
        traces.append(x.shape)
        heads = (x @ params["in"]).reshape(*x.shape[:2], 4, -1)
        return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape) @ params["out"]

    params = {name: rng.standard_normal((64, 64), np.float32) / 8 for name in ("in", "out")}
    batches = []
    for length in (rng.permutation(200) + 1).tolist():
        padded = 1 << (length - 1).bit_length()
        padding = np.broadcast_to(np.arange(padded) >= length, (2, padded))
        batches.append(jaxq.Batch(rng.standard_normal((2, padded, 64), np.float32), padding=padding))
    plan, start = jaxq.prepare(model, params, *batches[0].args), time.perf_counter()
    jax.block_until_ready(plan.calibrate(params, batches))
    return time.perf_counter() - start, len(traces)


def run() -> None:
    runs = [first_calls() for _ in range(3)]
    times = {name: np.median([times[name] for times in runs]) for name in runs[0]}
    print_header("ResNet-18, first call", "Seconds", "Over the float model's tracing and compiling")
    for name in list(times)[1:]:
        print_row(name, f"{times[name]:.2f}", f"{times[name] / times['float']:.1f}")
    print()
    growth_with_depth()
    print()
    times = call_overhead()
    print_header("A call with a `qmodel` of 300 parameters", "Milliseconds", "Over the jitted float model")
    for name in list(times)[1:]:
        print_row(name, f"{times[name] * 1e3:.2f}", f"{times[name] / times['float']:.1f}")
    print("\nCalibrating on 200 lengths: {:.1f} s, {} traces".format(*many_lengths()))

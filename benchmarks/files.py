"""The time and peak memory of loading files, each in a fresh process. Linux only, since it reads /proc."""

import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import jaxq
from benchmarks.timing import print_header, print_row

GB, MB = 10**9, 10**6


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(load: Callable[[Path], Any], path: Path) -> tuple[float, int]:
    jnp.zeros(1).block_until_ready()  # starting the back end is not loading
    before, start = resident_bytes("VmRSS"), time.process_time()
    loaded = jax.block_until_ready(load(path))
    seconds, peak = time.process_time() - start, resident_bytes("VmHWM")
    del loaded
    return seconds, peak - before


def measure(load: Callable[[Path], Any], path: Path) -> tuple[float, int]:
    """CPU seconds, and the bytes added to peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, load, path).result()


def safetensors_to_jax(path: Path) -> Any:
    return jax.device_put(safetensors.numpy.load_file(path))


def parse_json(path: Path) -> int:
    return len(json.loads(path.read_bytes()))


def weights(dtype: jaxq.QType, count: int, packed: bool) -> list[jaxq.QTensor]:
    """`count` matrices whose codes take 1 GB in all."""
    rows = GB * 8 // dtype.bits // count // 4000
    codes = np.tile(
        np.random.default_rng(0).integers(dtype.qmin, dtype.qmax + 1, (100, 4000), np.int8), (rows // 100, 1)
    )
    q = jaxq.QTensor(codes, np.full(4000, 0.5), 0, dtype, axis=1)
    return [jaxq.pack(q) if packed else q] * count


def write_encodings(path: Path, version: str, size: int) -> None:
    """About `size` bytes, indented as AIMET does: per-channel int8 for 0.6.1, and LPBQ otherwise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 1024)).astype(np.float32)
    q = jaxq.quantize(x, axis=0) if version == "0.6.1" else jaxq.quantize_blockwise_expansion(x, axis=0, block_size=32)

    def write(count: int) -> int:
        jaxq.aimet.save(path, {f"layers.{i}.weight": q for i in range(count)}, version)
        return path.write_text(json.dumps(json.loads(path.read_text()), indent=4))

    write(round(size / write(1)))


def write_checkpoint(folder: Path, method: str, act_order: bool = False, negative_scales: bool = False) -> int:
    """32 of Llama-3-8B's largest matrices as random int4 in groups of 128, in four shards. It gives a shard's size."""
    rng, (outputs, inputs) = np.random.default_rng(0), (14336, 4096)
    words = rng.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32)
    scales = rng.uniform(-1 if negative_scales else 0.5, 1, (inputs // 128, outputs)).astype(np.float16)
    layer = {"qweight": words, "qzeros": words[: inputs // 128, : outputs // 8].copy(), "scales": scales}
    settings: dict[str, Any] = {"quant_method": method, "bits": 4, "group_size": 128}
    if method == "gptq":
        layer["g_idx"], settings["format"] = (rng.permutation if act_order else np.arange)(inputs) // 128, "gptq_v2"
    elif method == "awq":
        layer["qweight"] = words.reshape(inputs, -1)
    else:
        layer = {"weight_packed": words.reshape(outputs, -1), "weight_scale": scales.reshape(outputs, -1)}
        layer["weight_shape"], scheme = np.array([outputs, inputs]), {"num_bits": 4, "group_size": 128}
        settings |= {"format": "pack-quantized", "config_groups": {"all": {"targets": ["Linear"], "weights": scheme}}}
    places = {}
    for shard in range(4):
        tensors = {f"layers.{8 * shard + i}.{part}": x for i in range(8) for part, x in layer.items()}
        safetensors.numpy.save_file(tensors, folder / f"{shard}.safetensors")
        places |= dict.fromkeys(tensors, f"{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return sum(x.nbytes for x in tensors.values())


def checkpoints() -> None:
    print_header("Checkpoint", "A shard, GB", "The result, GB", "Added peak, GB", "CPU, s")
    for name, options in {
        "compressed-tensors": ("compressed-tensors",),
        "GPTQ": ("gptq",),
        "GPTQ, act-order": ("gptq", True),
        "GPTQ, half the scales negative": ("gptq", False, True),
        "AWQ": ("awq",),
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            shard = write_checkpoint(Path(folder), *options)
            seconds, peak = measure(jaxq.hf.load, Path(folder))
            held = sum(x.nbytes for x in jaxq.hf.load(folder).values())
        print_row(name, *(f"{n / GB:.2f}" for n in (shard, held, peak)), f"{seconds:.1f}")


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        print_header("1 GB file", "Tree, GB", "Added peak, GB", "CPU, s", "safetensors: peak, GB", "CPU, s")
        for name, dtype, count, packed in [
            ("100 int8 tensors", jaxq.qint8, 100, False),
            ("One int8 tensor", jaxq.qint8, 1, False),
            ("100 packed int4 tensors", jaxq.qint4, 100, True),
            ("One packed int4 tensor", jaxq.qint4, 1, True),
            ("One unpacked int4 tensor", jaxq.qint4, 1, False),
        ]:
            tree = weights(dtype, count, packed)
            jaxq.save(path, tree)
            held = sum(q.nbytes for q in tree)
            del tree
            (seconds, peak), (peer_seconds, peer_peak) = measure(jaxq.load, path), measure(safetensors_to_jax, path)
            print_row(name, *(f"{n:.2f}" for n in (held / GB, peak / GB, seconds, peer_peak / GB, peer_seconds)))
        print()
        print_header("AIMET file", "Size, MB", "Added peak, MB", "CPU, s", "Over `json.loads`")
        for version in "0.6.1", "1.0.0", "2.0.0":
            for size in 10 * MB, 100 * MB:
                write_encodings(path, version, size)
                (seconds, peak), (peer_seconds, _) = measure(jaxq.aimet.load, path), measure(parse_json, path)
                sizes = (f"{n / MB:.0f}" for n in (path.stat().st_size, peak))
                print_row(version, *sizes, f"{seconds:.2f}", f"{seconds / peer_seconds:.1f}")


if __name__ == "__main__":
    run()
    print()
    checkpoints()

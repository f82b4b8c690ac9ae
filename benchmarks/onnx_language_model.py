"""SmolLM2-135M-Instruct with int4 weights: its perplexity in ONNX Runtime, beside that of `plan.infer`.

python -m benchmarks.onnx_language_model
"""

import argparse
import collections
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

import jaxq
from examples import distilgpt2, smollm2

TOKENS = 4096


def perplexity(forward: Callable[[np.ndarray], Any], windows: np.ndarray) -> float:
    losses = (-jax.nn.log_softmax(forward(row)[:-1])[np.arange(len(row) - 1), row[1:]].mean() for row in windows)
    return float(np.exp(np.mean(list(losses))))


def in_onnx_runtime(path: Path, windows: np.ndarray) -> tuple[float, int]:
    """The perplexity, and how many products read their weights as codes."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("optimized.onnx")), 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ops = collections.Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    return perplexity(lambda tokens: session.run(None, {"tokens": tokens})[0], windows), ops["MatMulNBits"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--texts", type=Path, default=distilgpt2.DEBIAN_FOLDER, help="the folder that holds GPL-3")
    windows = distilgpt2.load_windows(parser.parse_args().texts, "GPL-3", model=smollm2.MODEL)
    windows, params = windows[: TOKENS // distilgpt2.WINDOW, 0], smollm2.load_params(jnp.float32)
    plan = jaxq.prepare(smollm2.logits, params, windows[0], recipe=smollm2.INT4)
    qmodel = plan.convert(params, plan.calibrate(params))
    ours = perplexity(lambda tokens: plan.infer(qmodel, tokens), windows)
    print(f"JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}, {windows.size} tokens")
    print(f"plan.infer: perplexity {ours:.4f}")

    with tempfile.TemporaryDirectory() as folder:
        for standard_ops in False, True:
            path, start = Path(folder, "smollm2.onnx"), time.perf_counter()
            jaxq.onnx.save(path, plan, qmodel, windows[0], standard_ops=standard_ops)
            print(f"With {standard_ops=}: saved {path.stat().st_size:,} bytes in {time.perf_counter() - start:.0f} s")
            theirs, fused = in_onnx_runtime(path, windows)
            print(f"  ONNX Runtime: perplexity {theirs:.4f} ({theirs / ours - 1:+.3%}), {fused} MatMulNBits")


if __name__ == "__main__":
    main()

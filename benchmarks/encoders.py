"""Two encoders in ONNX Runtime, from jaxq and from its own `quantize_dynamic`: python -m benchmarks.encoders

The models are DistilBERT, as in `benchmarks/distilbert.py`, and facebook/dinov2-small (Apache-2.0). The peer quantizes
the float file that jaxq writes, so that all the files have the same norms and attention.
"""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from safetensors.numpy import load_file

import jaxq
from benchmarks import distilbert
from benchmarks.shipping import load
from benchmarks.timing import print_header, print_row, race
from examples import resnet18

PEER = "`quantize_dynamic`"
PER_TENSOR = jaxq.Spec(jaxq.quint8, dynamic=True, granularity="tensor")
ONE_SCALE = jaxq.Spec(jaxq.qint8, granularity="tensor")
RECIPES = {
    "Dynamic per tensor, and weights per tensor": jaxq.Recipe(ONE_SCALE, PER_TENSOR),
    "Dynamic per tensor": jaxq.Recipe(activations=PER_TENSOR),
    "Dynamic per tensor, smoothed": jaxq.Recipe(activations=PER_TENSOR, smooth=True),
    "Dynamic per token, smoothed": jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True), smooth=True),
    "Calibrated, smoothed": jaxq.Recipe(smooth=True),
}


def dinov2_params() -> dict[str, Any]:
    """The position embeddings are resized for images of 224 pixels, which have 16 patches on a side."""
    params = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    first, grid = np.split(params["embeddings.position_embeddings"], [1], 1)
    grid = jax.image.resize(grid.reshape(37, 37, -1), (16, 16, grid.shape[-1]), "bicubic", antialias=False)
    return jax.device_put(params | {"embeddings.position_embeddings": np.hstack([first, grid.reshape(1, 256, -1)])})


def dinov2(p: dict[str, Any], images: jax.Array) -> jax.Array:
    """The embedding of each image."""

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ p[f"{name}.weight"].reshape(-1, x.shape[-1]).T + p[f"{name}.bias"]

    def norm(x: jax.Array, name: str) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-6) * p[f"{name}.weight"] + p[f"{name}.bias"]

    patches = images.reshape(-1, 16, 14, 16, 14, 3).transpose(0, 1, 3, 5, 2, 4).reshape(-1, 256, 588)
    x = dense(patches, "embeddings.patch_embeddings.projection")
    first = jnp.broadcast_to(p["embeddings.cls_token"], (x.shape[0], 1, 384))
    x = jnp.concatenate([first, x], 1) + p["embeddings.position_embeddings"]
    for layer in (f"encoder.layer.{i}" for i in range(12)):
        h, attention = norm(x, f"{layer}.norm1"), f"{layer}.attention"
        q, k, v = (
            dense(h, f"{attention}.attention.{name}").reshape(-1, 257, 6, 64) for name in ("query", "key", "value")
        )
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q / 8, k)), v)
        x += dense(mixed.reshape(x.shape), f"{attention}.output.dense") * p[f"{layer}.layer_scale1.lambda1"]
        hidden = jax.nn.gelu(dense(norm(x, f"{layer}.norm2"), f"{layer}.mlp.fc1"), approximate=False)
        x += dense(hidden, f"{layer}.mlp.fc2") * p[f"{layer}.layer_scale2.lambda1"]
    return norm(x[:, 0], "layernorm")


def compare(folder: Path, fn: Any, params: Any, tables: Any, calibration: Any, test: np.ndarray, timed: Any) -> None:
    """Each input is scored by itself, since a dynamic range per tensor would otherwise depend on the others."""
    recipes = {
        name: dataclasses.replace(recipe, rules=[(table, jaxq.Recipe(recipe.weights)) for table in tables])
        for name, recipe in RECIPES.items()
    }
    recipes["float32"] = jaxq.Recipe(rules=[("*", None)])
    paths = {name: folder / f"{i}.onnx" for i, name in enumerate([*recipes, PEER])}
    for name, recipe in recipes.items():
        plan = jaxq.prepare(fn, params, timed, recipe=recipe)
        qmodel = plan.convert(params, plan.calibrate(params, list(calibration)))
        jaxq.onnx.save(paths[name], plan, qmodel, timed, signed_weights=True, input_names=["x"])
    quantization.quantize_dynamic(paths["float32"], paths[PEER])

    sessions = {name: load(path)[0] for name, path in paths.items()}
    times = race({name: functools.partial(each.run, None, {"x": timed}) for name, each in sessions.items()}, 61)
    results = {name: np.vstack([each.run(None, {"x": x[None]})[0] for x in test]) for name, each in sessions.items()}
    exact = results["float32"]
    print_header("", "Time, over the peer's", "MB", "Nodes", "SQNR, dB", "Same class")
    for name, path in paths.items():
        sizes = f"{path.stat().st_size / 1e6:.2f}", str(len(onnx.load(path).graph.node))
        same = f"{resnet18.agreement(exact, results[name]):.1%}" if fn is not dinov2 else ""
        print_row(name, f"{times[name] / times[PEER]:.2f}", *sizes, f"{jaxq.sqnr(exact, results[name]):.1f}", same)
    print(f"\nThe peer takes {times[PEER] * 1e3:.1f} ms.\n")


def main(folder: Path) -> None:
    print(f"JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}\n")
    tokens, tables = distilbert.batches(64), ["embeddings.word_embeddings.*"]
    calibration, test = (
        tokens[: distilbert.CALIBRATED // distilbert.BATCH],
        tokens.reshape(-1, 64)[distilbert.CALIBRATED :],
    )
    compare(folder, distilbert.classify, distilbert.load_params(), tables, calibration, test, test[:1])
    seen, unseen = (resnet18.crops(photos, 8) for photos in resnet18.load_photos())
    compare(folder, dinov2, dinov2_params(), [], np.split(seen, 4), unseen, unseen[:1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

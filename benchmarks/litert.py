"""Models in LiteRT's reference kernels and under XNNPACK, and what their arithmetic costs in training.

python -m benchmarks.litert [section ...]

The section `resnet` needs ai-edge-quantizer, which is its peer.
"""

import argparse
import functools
import importlib.metadata
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxq
from benchmarks.litert_models import InvertedResidual, KeywordSpotter
from benchmarks.resnet_files import print_beside_peer
from benchmarks.timing import print_header, print_row, race, sections
from benchmarks.training import adam_step, repeated
from examples import digits, resnet18
from jaxq.io.litert import file, writer
from jaxq.io.litert.model import Model
from tests.io.litert.helpers import FLOAT_EDGES, float_operators, loaded, recipe, run

PEER = "ai-edge-quantizer"


def resnet() -> tuple[Any, np.ndarray, np.ndarray]:
    seen, unseen = resnet18.load_photos()
    return resnet18.as_variables(resnet18.load_checkpoint()), resnet18.crops(seen, 16), resnet18.crops(unseen, 32)


def trained_models() -> Iterator[tuple[str, Any, Any, Any, np.ndarray, np.ndarray]]:
    """Each has a name, a function, parameters, a recipe, and inputs to calibrate on and to compare on.

    The three small networks learn scikit-learn's digits, so that their classes mean something.
    """
    pixels, labels = load_digits(return_X_y=True)
    images, key = np.float32(pixels / 16).reshape(-1, 8, 8), jax.random.key(0)
    patches = np.lib.stride_tricks.sliding_window_view(images, (4, 4), (1, 2)).reshape(-1, 5, 5, 16)
    block, spotter, rows = InvertedResidual(), KeywordSpotter(), images.repeat(4, 1)
    for name, fn, params, x, weights in [
        ("The demo, with 4-bit weights", digits.network, digits.init(key), images.reshape(-1, 64), jaxq.qint4),
        ("A MobileNetV3 block", block.apply, block.init(key, patches[:1]), patches, jaxq.qint8),
        ("A 1-D network", spotter.apply, spotter.init(key, rows[:1]), rows, jaxq.qint8),
    ]:
        yield name, fn, fitted(fn, params, x[:1200], labels[:1200]), recipe(weights), x[:1200], x[1200:]
    variables, calibration, test = resnet()
    yield "ResNet-18", resnet18.classify, variables, recipe(), calibration, test


def fitted(fn: Any, params: Any, x: np.ndarray, labels: np.ndarray) -> Any:
    """Batch statistics stay as they are."""
    frozen = {key: params[key] for key in params.keys() & {"batch_stats"}}
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 600))

    @jax.jit
    def step(params: Any, moments: Any, x: Any, labels: Any) -> Any:
        gradients = jax.grad(lambda params: jnp.square((y := fn(params, x)) - jnp.eye(y.shape[1])[labels]).mean())(
            params
        )
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates) | frozen, moments

    state = params, optimizer.init(params)
    for batch in np.random.default_rng(0).integers(len(x), size=(600, 32)):
        state = step(*state, x[batch], labels[batch])
    return state[0]


def exported(path: Path, fn: Any, params: Any, own: jaxq.Recipe, calibration: np.ndarray) -> Any:
    plan = jaxq.prepare(fn, params, calibration[:1], recipe=own)
    qmodel = plan.convert(params, plan.calibrate(params, np.split(calibration, 8)))
    jaxq.litert.save(path, plan, qmodel, calibration[:1])
    return functools.partial(plan.infer, qmodel)


def one_by_one(interpreter: Any, inputs: np.ndarray) -> np.ndarray:
    return np.concatenate([run(interpreter, x[None]) for x in inputs])


def codes(folder: Path) -> None:
    print_header(
        "Model",
        "Inputs",
        "Equal codes, in the reference kernels",
        "Same class, under XNNPACK",
        "Float ops",
        "Largest lead lost",
    )
    for name, fn, params, own, calibration, test in trained_models():
        expected = np.asarray(exported(path := folder / "model.tflite", fn, params, own, calibration)(test))
        reference, fast = (one_by_one(loaded(path, is_reference), test) for is_reference in (True, False))
        shares = (reference == expected).mean(), resnet18.agreement(expected, fast)
        floats = sum(op not in FLOAT_EDGES for op in float_operators(path))
        # Where XNNPACK picks another class, this is how many codes the reference kernels had that class behind.
        leads = expected.max(1) - expected[np.arange(len(test)), fast.argmax(1)]
        lead = leads.max() / np.diff(np.unique(expected)).min()
        print_row(name, str(len(test)), *(f"{share:.2%}" for share in shares), str(floats), f"{lead:.0f}")


def save_float_resnet(checkpoint: dict[str, np.ndarray], path: Path) -> None:
    """As LiteRT's converter would write it, with the batch norms folded. Only the list of operators is jaxq's."""
    b = writer.Writer()

    def padded(x: Any, n: int) -> Any:
        shape = 1, x.shape[1] + 2 * n, x.shape[2] + 2 * n, x.shape[3]
        return b.moved("PAD", x, shape, [(0, 0), (n, n), (n, n), (0, 0)])

    def conv(x: Any, name: str, norm: str, stride: int, relu: bool) -> Any:
        gain, bias, mean, var = (checkpoint[f"{norm}.{k}"] for k in ("weight", "bias", "running_mean", "running_var"))
        factor, w = gain / np.sqrt(var + np.float32(1e-5)), checkpoint[f"{name}.weight"].transpose(0, 2, 3, 1)
        shape, is_padded = (1, x.shape[1] // stride, x.shape[2] // stride, len(w)), stride > 1 < w.shape[1]
        constants = (b.write_constant(each, name) for each in (w * factor[:, None, None, None], bias - mean * factor))
        options = {
            "padding": int(is_padded),
            "strideH": stride,
            "strideW": stride,
            "fusedActivationFunction": int(relu),
        }
        inputs = [padded(x, w.shape[1] // 2) if is_padded else x, *constants]
        return b.op("CONV_2D", inputs, np.float32, shape, None, **options)

    x = padded(conv(b.input("images", np.float32, (1, 224, 224, 3)), "conv1", "bn1", 2, True), 1)
    x = b.moved("MAX_POOL_2D", x, (1, 56, 56, 64), padding=1, strideH=2, strideW=2, filterHeight=3, filterWidth=3)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0.weight" in checkpoint
        y = conv(
            conv(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks, True), f"{block}.conv2", f"{block}.bn2", 1, False
        )
        x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2, False) if shrinks else x
        x = b.op("ADD", [x, y], np.float32, y.shape, None, fusedActivationFunction=1)
    head = (b.write_constant(checkpoint[f"fc.{part}"], part) for part in ("weight", "bias"))
    logits = b.op("FULLY_CONNECTED", [b.moved("MEAN", x, (1, 512), [1, 2]), *head], np.float32, (1, 1000), None)
    file.write(path, Model(b.operators, {"images": b.inputs[0]}, {"logits": logits}))


def beside_the_peer(folder: Path) -> None:
    from ai_edge_quantizer import qtyping, quantizer
    from ai_edge_quantizer import recipe as their_recipes

    (variables, calibration, test), paths = resnet(), {name: folder / name for name in ("jaxq", PEER, "float32")}
    exported(paths["jaxq"], resnet18.classify, variables, recipe(), calibration)
    save_float_resnet(resnet18.load_checkpoint(), paths["float32"])
    peer = quantizer.Quantizer(str(paths["float32"]), their_recipes.static_wi8_ai8())
    for edge in qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT:  # Both files take and give floats.
        peer.update_quantization_recipe(".*", edge, algorithm_key="no_quantize")
    ranges = peer.calibrate({"serving_default": [{"images": x[None]} for x in calibration]}, num_threads=2)
    paths[PEER].write_bytes(peer.quantize(ranges, enable_progress_report=False).quantized_model)

    interpreters = {name: loaded(path, False, num_threads=1) for name, path in paths.items()}
    logits = {name: one_by_one(interpreter, test) for name, interpreter in interpreters.items()}
    times = race({name: interpreter.invoke for name, interpreter in interpreters.items()}, 41)
    print_header("", *paths)
    print_beside_peer(PEER, paths, times, logits)
    reference = {name: one_by_one(loaded(paths[name]), test) for name in ("jaxq", PEER)}
    shares = (f"{resnet18.agreement(x, logits[name]):.1%}" for name, x in reference.items())
    print_row("Same class as in the reference kernels", *shares, "")
    exact = logits["float32"]
    print(f"\n{PEER} {importlib.metadata.version(PEER)}")
    print(f"Flax against float32: {jaxq.sqnr(exact, jax.jit(resnet18.classify)(variables, test)):.0f} dB.")


def training() -> None:
    key, rng, block, spotter = jax.random.key(0), np.random.default_rng(0), InvertedResidual(), KeywordSpotter()
    print_header("Model and batch", "A step's time, over that without the target")
    for name, fn, init, shape in [
        ("The demo", digits.network, lambda key, x: digits.init(key), (64, 64)),
        ("A MobileNetV3 block", block.apply, block.init, (16, 28, 28, 24)),
        ("A 1-D network", spotter.apply, spotter.init, (64, 49, 40)),
        ("ResNet-18", resnet18.classify, resnet18.ResNet18().init, (8, 128, 128, 3)),
    ]:
        x, work = rng.standard_normal(shape, np.float32), {}
        params = jax.jit(init)(key, x)
        for target in None, "litert":
            plan = jaxq.prepare(fn, params, x, recipe=jaxq.Recipe(full_integer=True, target=target))
            step, moments = adam_step(lambda both, x, plan=plan: plan.apply(*both, x), x)
            trained = params, plan.calibrate(params, [x])
            work[str(target)] = repeated(step, trained, moments(trained))
        times = race(work, 41)
        print_row(f"{name}, {list(shape)}", f"{times['litert'] / times['None']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="section", help="codes, resnet or training; all by default")
    with tempfile.TemporaryDirectory() as folder:
        for name in sections(parser, parser.parse_args().sections, ("codes", "resnet", "training"), "section"):
            training() if name == "training" else (codes if name == "codes" else beside_the_peer)(Path(folder))
    print(f"\nLiteRT {importlib.metadata.version('ai-edge-litert')}")


if __name__ == "__main__":
    main()

"""Train a residual network with batch norm on Fashion-MNIST from scratch in integers, and ship it to ONNX Runtime.

    python examples/fashion_mnist.py --bits 4

The data is Zalando Research's (Xiao, Rasul and Vollgraf, 2017; MIT licence). Install Debian's
`dataset-fashion-mnist`, or name a folder that holds the four `.gz` files with `--data`.
"""

import argparse
import gzip
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import optax
from tqdm import tqdm

import jaxq

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH, EPOCHS, LEARNING_RATE = 128, 3, 2e-3


def load(folder, split):
    """Images from 0 to 1, and their labels. `split` is "train" or "t10k"."""

    def read(name, header):
        path = Path(folder) / f"{split}-{name}-ubyte.gz"
        try:
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
        except (OSError, EOFError) as error:
            raise SystemExit(f"Cannot read {path}: {error}. Install dataset-fashion-mnist, or pass --data.") from None

    return read("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255), read("labels-idx1", 8).astype(np.int32)


class Network(nn.Module):
    """An ordinary float model. Nothing in it knows about quantization."""

    @nn.compact
    def __call__(self, images, train=False):
        def conv(x, width, stride=1):
            x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)

        x = images
        for width in 16, 32:
            x = nn.relu(conv(x, width, stride=2))
            x = nn.relu(x + conv(nn.relu(conv(x, width)), width))
        return nn.Dense(10)(x.reshape(x.shape[0], -1))


def classify(variables, images):
    return Network().apply(variables, images)


def in_training(variables, images):
    """Returns the logits and the new batch statistics."""
    return Network().apply(variables, images, train=True, mutable=["batch_stats"])


def init(seed):
    return jax.jit(Network().init)(jax.random.key(seed), np.zeros((1, 28, 28, 1), np.float32))


def make_step(forward, optimizer):
    """`forward(variables, qstate, images)` gives what `in_training` does. One optimizer trains weights and scales."""

    def loss(trained, statistics, images, labels):
        params, qstate = trained
        logits, statistics = forward({"params": params} | statistics, qstate, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

    @jax.jit
    def step(trained, statistics, state, images, labels):
        gradients, statistics = jax.grad(loss, has_aux=True)(trained, statistics, images, labels)
        updates, state = optimizer.update(gradients, state, trained)
        return optax.apply_updates(trained, updates), statistics, state

    return step


def train(forward, variables, qstate, data, seed):
    """Returns the trained variables and `qstate`."""
    images, labels = data
    rng, count = np.random.default_rng(seed), len(images) // BATCH
    batches = np.concatenate([rng.permutation(len(images))[: count * BATCH] for _ in range(EPOCHS)]).reshape(-1, BATCH)
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, len(batches)))
    trained, statistics = (variables["params"], qstate), {"batch_stats": variables["batch_stats"]}
    step, state = make_step(forward, optimizer), (trained, statistics, optimizer.init(trained))
    for picked in tqdm(batches, "Training", leave=False, disable=None):
        state = jax.block_until_ready(step(*state, images[picked], labels[picked]))
    (params, qstate), statistics, _ = state
    return {"params": params} | statistics, qstate


def in_float(variables, qstate, images):
    return in_training(variables, images)


def train_float(data, seed):
    return train(in_float, init(seed), None, data, seed)[0]


def prepared(fn, variables, images, bits):
    recipe = jaxq.Recipe(weights=jaxq.Spec(jaxq.QType(bits)), full_integer=True)
    return jaxq.prepare(fn, variables, images[:BATCH], recipe=recipe)


def calibrated(fn, variables, images, bits):
    plan = prepared(fn, variables, images, bits)
    return plan, plan.calibrate(variables, np.split(images[: 8 * BATCH], 8))


def train_quantized(data, bits, seed):
    """Returns the plan for evaluation and its converted model, in which each batch norm is folded."""
    plan, qstate = calibrated(in_training, variables := init(seed), data[0], bits)
    variables, qstate = train(plan.apply, variables, qstate, data, seed)
    plan = prepared(classify, variables, data[0], bits)
    return plan, plan.convert(variables, qstate)


def accuracy(forward, data):
    images, labels = data
    guesses = [forward(images[start : start + 500]).argmax(-1) for start in range(0, len(images), 500)]
    return np.mean(np.concatenate(guesses) == labels)


def in_onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda images: session.run(None, {"images": images})[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the folder of the four .gz files")
    parser.add_argument("--bits", type=int, default=4, choices=range(2, 9), help="of the weights; activations have 8")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("fashion_mnist.onnx"), help="where to save the model")
    options = parser.parse_args()
    training, test = load(options.data, "train"), load(options.data, "t10k")

    variables = train_float(training, options.seed)
    print(f"float: {accuracy(partial(jax.jit(classify), variables), test):.2%}")

    plan, qstate = calibrated(classify, variables, training[0], options.bits)
    print(f"{options.bits}-bit, calibrated: {accuracy(partial(plan.apply, variables, qstate), test):.2%}")

    plan, qmodel = train_quantized(training, options.bits, options.seed)
    print(f"{options.bits}-bit, trained from scratch: {accuracy(partial(plan.infer, qmodel), test):.2%}")

    jaxq.onnx.save(options.out, plan, qmodel, test[0][:1])
    print(f"{options.out} in ONNX Runtime: {accuracy(in_onnx_runtime(options.out), test):.2%}")


if __name__ == "__main__":
    main()

"""Train a small residual network on Fashion-MNIST, train it on in low-bit integers, and ship it.

    python examples/fashion_mnist.py --bits 4

The data is Zalando Research's (Xiao, Rasul and Vollgraf, 2017; MIT licence). Install Debian's
`dataset-fashion-mnist`, or name a folder that holds the four `.gz` files with `--data`.
"""

import argparse
import gzip
from pathlib import Path

import jax
import numpy as np
import optax
from jax import lax
from tqdm import tqdm

import jaxq

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128


def load(folder, split):
    """Images from 0 to 1, and their labels. `split` is "train" or "t10k"."""

    def read(name, header):
        path = Path(folder) / f"{split}-{name}-ubyte.gz"
        try:
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
        except (OSError, EOFError) as error:
            raise SystemExit(f"Cannot read {path}: {error}. Install dataset-fashion-mnist, or pass --data.") from None

    return read("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255), read("labels-idx1", 8).astype(np.int32)


def init(seed):
    rng = np.random.default_rng(seed)

    def layer(*shape):
        kernel = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
        return {"kernel": kernel.astype(np.float32), "bias": np.zeros(shape[-1], np.float32)}

    def stage(inputs, width):
        return {"down": layer(3, 3, inputs, width), "a": layer(3, 3, width, width), "b": layer(3, 3, width, width)}

    return jax.device_put({"stages": [stage(1, 16), stage(16, 32)], "dense": layer(7 * 7 * 32, 10)})


def network(params, x):
    """An ordinary float model. Nothing in it knows about quantization."""

    def conv(layer, x, stride=1):
        layout = ("NHWC", "HWIO", "NHWC")
        return (
            lax.conv_general_dilated(x, layer["kernel"], (stride, stride), "SAME", None, None, layout) + layer["bias"]
        )

    for stage in params["stages"]:
        x = jax.nn.relu(conv(stage["down"], x, stride=2))
        x = jax.nn.relu(x + conv(stage["b"], jax.nn.relu(conv(stage["a"], x))))
    return x.reshape(len(x), -1) @ params["dense"]["kernel"] + params["dense"]["bias"]


def make_step(forward, optimizer):
    def loss(trained, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(forward(trained, images), labels).mean()

    @jax.jit
    def step(trained, state, images, labels):
        updates, state = optimizer.update(jax.grad(loss)(trained, images, labels), state, trained)
        return optax.apply_updates(trained, updates), state

    return step


def train(forward, trained, data, epochs, learning_rate, seed):
    images, labels = data
    rng, count = np.random.default_rng(seed), len(images) // BATCH
    batches = np.concatenate([rng.permutation(len(images))[: count * BATCH] for _ in range(epochs)]).reshape(-1, BATCH)
    optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, len(batches)))
    step, state = make_step(forward, optimizer), optimizer.init(trained)
    for picked in tqdm(batches, "Training", leave=False, disable=None):
        trained, state = jax.block_until_ready(step(trained, state, images[picked], labels[picked]))
    return trained


def accuracy(forward, model, data):
    images, labels = data
    forward = jax.jit(forward)
    guesses = [forward(model, images[start : start + 500]).argmax(-1) for start in range(0, len(images), 500)]
    return np.mean(np.concatenate(guesses) == labels)


def calibrated(params, images, bits):
    spec = jaxq.Spec(jaxq.QType(bits))
    plan = jaxq.prepare(network, params, images[:BATCH], recipe=jaxq.Recipe(weights=spec, activations=spec))
    return plan, plan.calibrate(params, [(images[start : start + BATCH],) for start in range(0, 8 * BATCH, BATCH)])


def train_quantized(plan, params, qstate, data, seed):
    """One optimizer trains the weights and the scales together."""
    return train(lambda trained, x: plan.apply(*trained, x), (params, qstate), data, 1, 5e-4, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the folder of the four .gz files")
    parser.add_argument("--bits", type=int, default=4, choices=range(2, 9), help="of weights and activations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("fashion_mnist.safetensors"), help="where to save the model")
    options = parser.parse_args()
    training, test = load(options.data, "train"), load(options.data, "t10k")

    params = train(network, init(options.seed), training, 3, 2e-3, options.seed)
    print(f"float: {accuracy(network, params, test):.2%}")

    plan, qstate = calibrated(params, training[0], options.bits)
    print(f"{options.bits}-bit, calibrated: {accuracy(plan.infer, plan.convert(params, qstate), test):.2%}")

    params, qstate = train_quantized(plan, params, qstate, training, options.seed)
    print(plan.report(params, qstate, test[0][:BATCH]))

    jaxq.save(options.out, plan.convert(params, qstate))
    print(f"{options.bits}-bit, trained, from {options.out}: {accuracy(plan.infer, jaxq.load(options.out), test):.2%}")


if __name__ == "__main__":
    main()

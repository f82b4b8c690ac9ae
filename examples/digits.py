"""Train a small residual network with 4-bit weights on handwritten digits, export it, and run it in ONNX Runtime.

The data is the copy of UCI's "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak) that
ships with scikit-learn.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxq

WIDTH, BLOCKS, BATCH = 24, 3, 64
RECIPE = jaxq.Recipe(weights=jaxq.Spec(jaxq.qint4), full_integer=True)  # with 8-bit activations


def init(key):
    keys = iter(jax.random.split(key, 2 * BLOCKS + 2))

    def dense(*shape):
        return {"kernel": jax.nn.initializers.lecun_normal()(next(keys), shape), "bias": jnp.zeros(shape[1])}

    blocks = [{"hidden": dense(WIDTH, WIDTH), "branch": dense(WIDTH, WIDTH)} for _ in range(BLOCKS)]
    return {"stem": dense(64, WIDTH), "blocks": blocks, "head": dense(WIDTH, 10)}


def network(params, pixels):
    """An ordinary float model, and the only one here. Nothing in it knows about quantization."""

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    x = jax.nn.relu(dense(params["stem"], pixels))
    for block in params["blocks"]:
        x = jax.nn.relu(x + dense(block["branch"], jax.nn.relu(dense(block["hidden"], x))))
    return dense(params["head"], x)


def train(title, forward, trained, images, labels, steps, rate):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def loss(trained, images, labels):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
        return optax.softmax_cross_entropy(forward(trained, images), targets).mean()

    @jax.jit
    def step(trained, state, images, labels):
        value, gradients = jax.value_and_grad(loss)(trained, images, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(trained, updates), state, value

    rng, state = np.random.default_rng(0), optimizer.init(trained)
    for i in (progress := trange(steps, desc=title)):
        batch = rng.choice(len(images), BATCH, replace=False)
        noise = 0.15 * rng.standard_normal((BATCH, 64), np.float32)  # the data set is small enough to memorize
        trained, state, value = step(trained, state, images[batch] + noise, labels[batch])
        if i % 100 == 0:
            progress.set_postfix(loss=f"{value:.3f}")
    return trained


def main(path=Path("digits.onnx")):
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        np.float32(images / 16), labels, test_size=0.3, random_state=0, stratify=labels
    )
    params = train("float", network, init(jax.random.key(0)), images, labels, steps=2000, rate=3e-3)

    plan = jaxq.prepare(network, params, images[:BATCH], recipe=RECIPE)
    qstate = plan.calibrate(params, [(images,)])
    # One optimizer trains the weights and the scales, through the integer ops that will ship.
    trained = train("4 bits", lambda both, x: plan.apply(*both, x), (params, qstate), images, labels, 1500, 1e-3)
    qmodel = plan.convert(*trained)
    jaxq.onnx.save(path, plan, qmodel, images[:BATCH])

    (shipped,) = onnxruntime.InferenceSession(path).run(None, {"pixels": test_images})

    print(f"\n{f'{len(test_labels)} held-out digits':36}{'accuracy':>9}")
    for title, logits in {
        "float32": network(params, test_images),
        "4-bit weights, calibrated": plan.apply(params, qstate, test_images),
        "4-bit weights, trained": plan.infer(qmodel, test_images),
        f"{path.name} in ONNX Runtime": shipped,
    }.items():
        print(f"{title:36}{np.mean(logits.argmax(1) == test_labels):9.1%}")
    equal = np.sum(shipped == plan.apply(*trained, test_images))
    print(f"\nIn ONNX Runtime, {equal:,} of {shipped.size:,} logits equal those of the model that trained.")


if __name__ == "__main__":
    main()

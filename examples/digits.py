"""Train a small residual network at 4 bits on handwritten digits, then run it from integer weights.

The data is the copy of UCI's "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak) that
ships with scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxq

WIDTH, BLOCKS, BATCH = 24, 3, 64
# Pixels are whole numbers from 0 to 16, so 5 bits hold them exactly.
PIXELS = jaxq.QParams(1 / 16, dtype=jaxq.QType(5, signed=False))


def init(key):
    sizes = {"stem": (64, WIDTH), "logits": (WIDTH, 10)}
    sizes |= {f"{name}{i}": (WIDTH, WIDTH) for i in range(BLOCKS) for name in ("hidden", "branch")}
    keys = dict(zip(sizes, jax.random.split(key, len(sizes))))
    kernels = {name: jax.nn.initializers.lecun_normal()(keys[name], size) for name, size in sizes.items()}
    return {"kernels": kernels, "biases": {name: jnp.zeros(size[1]) for name, size in sizes.items()}}


def float_network(params, x):
    """Every activation by name, ending with the logits."""
    seen = {}

    def dense(name, x):
        return x @ params["kernels"][name] + params["biases"][name]

    x = seen["stem"] = jax.nn.relu(dense("stem", x))
    for i in range(BLOCKS):
        hidden = seen[f"hidden{i}"] = jax.nn.relu(dense(f"hidden{i}", x))
        branch = seen[f"branch{i}"] = dense(f"branch{i}", hidden)
        x = seen[f"sum{i}"] = jax.nn.relu(x + branch)
    seen["logits"] = dense("logits", x)
    return seen


def integer_network(model, pixels):
    """The same network from codes to codes. Training and inference both run this function."""
    grids = model["grids"]

    def dense(name, q):
        return jaxq.matmul(q, model["kernels"][name], grids[name], bias=model["biases"][name])

    q = jaxq.relu(dense("stem", pixels))
    for i in range(BLOCKS):
        branch = dense(f"branch{i}", jaxq.relu(dense(f"hidden{i}", q)))
        q = jaxq.relu(jaxq.add(q, branch, grids[f"sum{i}"]))
    return dense("logits", q)


def activation_type(name):
    """4 bits, unsigned ahead of a relu. The logits get 8, since 16 levels would tie too often."""
    return jaxq.qint8 if name == "logits" else jaxq.qint4 if name.startswith("branch") else jaxq.quint4


@jax.jit
def add_scales(params, images):
    """Start every scale from min-max. They are learned as logarithms, which keeps them positive."""
    kernels = {name: jaxq.choose_qparams(w, jaxq.qint4, axis=1) for name, w in params["kernels"].items()}
    outputs = {name: jaxq.choose_qparams(x, activation_type(name)) for name, x in float_network(params, images).items()}
    return params | {
        "kernel_log_scales": {name: jnp.log(grid.scale) for name, grid in kernels.items()},
        "output_log_scales": {name: jnp.log(grid.scale) for name, grid in outputs.items()},
    }


def quantize_model(params):
    """What `integer_network` runs: 4-bit kernels with a scale per channel, biases, and the activations' grids."""
    kernels = {
        name: jaxq.quantize(params["kernels"][name], jnp.exp(log_scale), dtype=jaxq.qint4, axis=1)
        for name, log_scale in params["kernel_log_scales"].items()
    }
    grids = {
        name: jaxq.QParams(jnp.exp(log_scale), dtype=activation_type(name))
        for name, log_scale in params["output_log_scales"].items()
    }
    return {"kernels": kernels, "biases": params["biases"], "grids": grids}


@jax.jit
def freeze(params):
    """The model to ship, with two codes in each byte and no float copy of the kernels."""
    model = quantize_model(params)
    return model | {"kernels": {name: jaxq.pack(q) for name, q in model["kernels"].items()}}


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)).mean()


def float_loss(params, images, labels):
    logits = float_network(params, images)["logits"]
    return cross_entropy(logits, labels), logits


def quantized_loss(params, images, labels):
    logits = integer_network(quantize_model(params), jaxq.quantize(images, PIXELS))
    return cross_entropy(jaxq.dequantize(logits), labels), logits


def train(title, loss, params, images, labels, steps, rate):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    @jax.jit
    def step(params, state, images, labels):
        (value, _), gradients = jax.value_and_grad(loss, has_aux=True)(params, images, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    rng, state = np.random.default_rng(0), optimizer.init(params)
    for i in (progress := trange(steps, desc=title)):
        batch = rng.choice(len(images), BATCH, replace=False)
        noise = 0.15 * rng.standard_normal((BATCH, 64), np.float32)  # the data set is small enough to memorize
        params, state, value = step(params, state, images[batch] + noise, labels[batch])
        if i % 100 == 0:
            progress.set_postfix(loss=f"{value:.3f}")
    return params


def main():
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        np.float32(images / 16), labels, test_size=0.3, random_state=0, stratify=labels
    )
    floats = train("float", float_loss, init(jax.random.key(0)), images, labels, steps=2000, rate=3e-3)
    untrained = add_scales(floats, images)
    trained = train("4 bits", quantized_loss, untrained, images, labels, steps=1500, rate=1e-3)

    def report(title, model, logits):
        accuracy = np.mean(np.argmax(logits, axis=1) == test_labels)
        print(f"{title:24}{accuracy:9.1%}{sum(w.nbytes for w in model['kernels'].values()):15,}")

    print(f"\n{f'{len(test_labels)} held-out digits':24}{'accuracy':>9}{'weight bytes':>15}")
    report("float32", floats, float_network(floats, test_images)["logits"])
    infer, pixels = jax.jit(integer_network), jaxq.quantize(test_images, PIXELS)
    for title, params in ("4 bits, no training", untrained), ("4 bits, trained", trained):
        model = freeze(params)
        shipped = infer(model, pixels).int_repr
        report(title, model, shipped)

    # The forward pass as training runs it: from float weights, inside jax.grad.
    _, in_training = jax.jit(jax.grad(quantized_loss, has_aux=True))(trained, test_images, test_labels)
    equal = np.sum(shipped == in_training.int_repr)
    print(f"\nFrom frozen integer weights, {equal:,} of {shipped.size:,} output codes equal the training pass's.")


if __name__ == "__main__":
    main()

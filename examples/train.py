"""Train a small transformer from scratch in int8, forward and backward, beside the same run in float32.

It learns to spell from the language reference that ships with Python, one byte at a time.
"""

import argparse
import functools
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxq

WIDTH, LAYERS, HEAD_WIDTH, LENGTH, BATCH, STEPS, RATE = 512, 2, 64, 64, 16, 300, 1e-3
INT8 = jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True), gradients=jaxq.Spec(jaxq.qint8))


def init(seed, width=WIDTH, layers=LAYERS):
    rng = np.random.default_rng(seed)

    def matrix(inputs, outputs):
        return 0.02 * rng.standard_normal((inputs, outputs), np.float32)

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(layers)]
    return {"bytes": matrix(256, width), "places": matrix(LENGTH, width), "blocks": blocks, "head": matrix(width, 256)}


def transformer(params, tokens):
    """An ordinary float model, and the only one here. Nothing in it knows about quantization."""

    def norm(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    x = params["bytes"][tokens] + params["places"][: tokens.shape[1]]
    for block in params["blocks"]:
        q, k, v = jnp.split((norm(x) @ block["qkv"]).reshape(*tokens.shape, -1, HEAD_WIDTH), 3, axis=2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ block["out"]
        x += jax.nn.relu(norm(x) @ block["up"]) @ block["down"]
    return norm(x) @ params["head"]


def loss_of(forward, trained, windows):
    return optax.softmax_cross_entropy_with_integer_labels(forward(trained, windows[:, :-1]), windows[:, 1:]).mean()


def make_step(forward, optimizer):
    def step(trained, state, windows):
        loss, gradients = jax.value_and_grad(functools.partial(loss_of, forward))(trained, windows)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(trained, updates), state, loss

    return jax.jit(step, donate_argnums=(0, 1))


def train(title, forward, trained, text, steps, seed=0):
    """Returns what it has trained, and the seconds that a step took once it was compiled."""
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, RATE, steps // 10, steps))
    rng, step, times = np.random.default_rng(seed), make_step(forward, optimizer), []
    trained, state = jax.tree.map(jnp.array, trained), optimizer.init(trained)
    for _ in (progress := trange(steps, desc=title)):
        start = time.perf_counter()
        windows = text[rng.integers(len(text) - LENGTH, size=(BATCH, 1)) + np.arange(LENGTH + 1)]
        trained, state, loss = step(trained, state, windows)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
        times.append(time.perf_counter() - start)
    return trained, np.median(times)


def load_text(path=None):
    """Returns the bytes to train on, and every twentieth window of the text, which they leave out."""
    text = path.read_bytes() if path else " ".join("".join(dict.fromkeys(topics.values())).split()).encode()
    if len(text) < 40 * (LENGTH + 1):
        raise SystemExit(f"{path} has only {len(text)} bytes. Pass a text of at least {40 * (LENGTH + 1):,}.")
    windows = np.frombuffer(text, np.uint8)[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    return np.int32(np.delete(windows, np.s_[::20], 0).ravel()), np.int32(windows[::20][:256])


def quantized(params, tokens, recipe):
    """Returns the plan, the forward pass to train with, and what it trains: the weights and their scales."""
    plan = jaxq.prepare(transformer, params, tokens, recipe=recipe)
    return plan, lambda both, tokens: plan.apply(*both, tokens), (params, plan.calibrate(params))


def sample(logits_of, prompt, count):
    tokens, rng = list(prompt.encode()), np.random.default_rng(0)
    for _ in range(count):
        seen = tokens[-LENGTH:]
        logits = np.asarray(logits_of(np.int32([seen + [0] * (LENGTH - len(seen))])))[0, len(seen) - 1]
        tokens.append(int(np.argmax(logits / 0.6 + rng.gumbel(size=256))))
    return bytes(tokens).decode(errors="replace")


def main(text=None, steps=STEPS, width=WIDTH):
    (text, held_out), params = load_text(text), init(0, width)
    in_float, float_time = train("float32", transformer, params, text, steps)
    plan, forward, start = quantized(params, held_out[:1, :-1], INT8)
    trained, int8_time = train("int8", forward, start, text, steps)
    qmodel = plan.convert(*trained)

    print(f"\n{'':28}{'held-out loss':>14}{'ms per step':>13}")
    print(f"{'float32':28}{loss_of(jax.jit(transformer), in_float, held_out):14.3f}{float_time * 1e3:13.0f}")
    print(f"{'int8, forward and backward':28}{loss_of(plan.infer, qmodel, held_out):14.3f}{int8_time * 1e3:13.0f}")
    print(f"\nThe converted model writes:\n{sample(functools.partial(plan.infer, qmodel), 'The ', 300)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to learn instead")
    parser.add_argument("--steps", type=int, default=STEPS)
    main(**vars(parser.parse_args()))

"""Training beside float32's: python -m benchmarks.training [speed] [scratch] [loss]"""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxq
from benchmarks.peers import qwix
from benchmarks.timing import jitted, print_header, print_row, race, ratios, sections
from examples import train

E4M3, E5M2, E2M1, E8M0 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn, jnp.float8_e8m0fnu


def in_all_products(dtype, gradient_type=None, **blocks):
    gradients = jaxq.Spec(gradient_type or dtype, **blocks)
    return jaxq.Recipe(jaxq.Spec(dtype, **blocks), jaxq.Spec(dtype, dynamic=True, **blocks), gradients=gradients)


RECIPES = {
    "int8": train.INT8,
    "FP8, E4M3": in_all_products(E4M3),
    "FP8, E5M2 backward": in_all_products(E4M3, E5M2),
    "MXFP8": in_all_products(E4M3, block_size=32, scale_dtype=E8M0),
    "NVFP4": in_all_products(E2M1, block_size=16, scale_dtype=E4M3),
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


class TwoBlocks(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x += nn.Dense(1024, use_bias=False)(nn.relu(nn.Dense(4096, use_bias=False)(x)))
        return x


def mlp_gradients():
    model, x = TwoBlocks(), normal(2048, 1024)
    params = model.init(jax.random.key(0), x[:1])

    def gradient(forward, trained):
        return jitted(jax.grad(lambda trained, x: jnp.square(forward(trained, x)).mean(), (0, 1)), trained, x)

    def ours(recipe):
        plan = jaxq.prepare(model.apply, params, x, recipe=recipe)
        return gradient(lambda both, x: plan.apply(*both, x), (params, plan.calibrate(params, [(x,)])))

    works = {"jaxq": ours(train.INT8), "float32": gradient(model.apply, params), "Float backward": ours(jaxq.Recipe())}
    if qwix:  # Its default rounds gradients to nearest, which is cheaper than our stochastic rounding.
        rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8", bwd_qtype="int8")
        works["Qwix"] = gradient(qwix.quantize_model(model, qwix.QtProvider([rule])).apply, params)
    return works


def repeated(step, *state):
    """A step that is given its last result, as in a training loop, so that it can reuse that memory."""
    state = list(jax.tree.map(jnp.array, state))

    def work():
        state[:], loss = (result := step(*state))[:-1], result[-1]
        return loss

    return work


def transformer_steps(width):
    params, optimizer = train.init(0, width), optax.adam(1e-4)
    windows = train.load_text()[1][: train.BATCH]

    def steps(forward, trained):
        step = functools.partial(train.make_step(forward, optimizer), windows=windows)
        return repeated(step, trained, optimizer.init(trained))

    _, forward, start = train.quantized(params, windows[:1, :-1], train.INT8)
    return {"jaxq": steps(forward, start), "float32": steps(train.transformer, params)}


def adam_step(forward, x):
    optimizer = optax.adam(1e-4)

    def step(trained, state):
        loss, gradients = jax.value_and_grad(lambda trained: jnp.square(forward(trained, x)).mean())(trained)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(trained, updates), state, loss

    return jax.jit(step, donate_argnums=(0, 1)), optimizer.init


def both_steps(fn, params, x, recipe):
    """Yields the name, the step and its arguments, for the quantized model and then the float one."""
    plan = jaxq.prepare(fn, params, x, recipe=recipe)
    quantized = "jaxq", lambda both, x: plan.apply(*both, x), (params, plan.calibrate(params, [(x,)]))
    for name, forward, trained in quantized, ("float32", fn, params):
        step, init = adam_step(forward, x)
        yield name, step, (trained, init(trained))


def gru_steps(width, gradients=None):
    model, x = nn.RNN(nn.GRUCell(width)), normal(64, 32, width)
    recipe = jaxq.Recipe(full_integer=True, gradients=gradients)
    found = both_steps(model.apply, model.init(jax.random.key(0), x), x, recipe)
    return {name: repeated(step, *state) for name, step, state in found}


def speed(_):
    peers = "float32", "Qwix", "Float backward"
    print_header("Their time over jaxq's", "jaxq", *peers)
    for name, works in {
        "Gradient of two MLP blocks, 2048 x 1024 x 4096, int8": mlp_gradients,
        "Step of a transformer of width 512, int8": lambda: transformer_steps(512),
        "The same of width 1024": lambda: transformer_steps(1024),
        "Step of a full-integer GRU of width 256, with a float backward pass": lambda: gru_steps(256),
    }.items():
        times = race(works(), turns=7)
        print_row(name, f"{times['jaxq'] * 1e3:.0f} ms", *ratios(times, peers))


def scratch(_):
    def layers(params, x):
        return lax.scan(jax.checkpoint(lambda x, w: (x + jax.nn.relu(x @ w["up"]) @ w["down"], None)), x, params)[0]

    params = {"up": normal(16, 512, 2048) / 32, "down": normal(16, 2048, 512) / 64}
    print_header("Scratch of a scanned, checkpointed int4 step", "jaxq", "float32", "Ratio")
    for rows in 256, 2048:
        steps = both_steps(layers, params, normal(rows, 512), jaxq.Recipe(jaxq.Spec(jaxq.qint4)))
        ours, theirs = (step.lower(*state).compile().memory_analysis().temp_size_in_bytes for _, step, state in steps)
        print_row(f"{rows} rows", f"{ours / 1e6:.0f} MB", f"{theirs / 1e6:.0f} MB", f"{ours / theirs:.2f}")


def loss(options):
    text, held_out = train.load_text()

    def final_loss(recipe, seed):
        forward, start = train.transformer, train.init(seed, options.width)
        if recipe is not None:
            _, forward, start = train.quantized(start, held_out[:1, :-1], recipe)
        trained, _ = train.train("Training", forward, start, text, train.STEPS, seed)
        return float(train.loss_of(jax.jit(forward), trained, held_out))

    print_header("Held-out loss", "By seed", "Mean over float32's")
    in_float = [final_loss(None, seed) for seed in range(options.seeds)]
    for name, recipe in {"float32": None, **RECIPES}.items():
        found = [final_loss(recipe, seed) for seed in range(options.seeds)] if recipe else in_float
        print_row(name, ", ".join(f"{x:.3f}" for x in found), f"{np.mean(found) / np.mean(in_float):.4f}")


def main():
    tables = {table.__name__: table for table in (speed, scratch, loss)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="table", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--width", type=int, default=train.WIDTH, help="of the transformer whose loss is compared")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    for name in sections(parser, options.tables, tables, "table"):
        tables[name](options)


if __name__ == "__main__":
    main()

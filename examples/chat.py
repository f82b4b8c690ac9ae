"""Quantize SmolLM2-135M-Instruct's weights, and stream its answer to a prompt on whichever device JAX finds.

    python examples/chat.py "Why is the sky blue?"

The model is Hugging Face's HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), downloaded on first use.
"""

import argparse
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

import jaxq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
END_OF_TURN, CONTEXT = 2, 8192

# Weight-only. The embedding is also the output layer, and keeps eight bits.
INT8 = jaxq.Recipe(jaxq.Spec(jaxq.qint8), activations=None)
INT4 = jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=32), activations=None, rules=[("embed_tokens", INT8)])


class Config(NamedTuple):
    layers: int = 30
    kv_heads: int = 3
    head_size: int = 64
    rope_theta: float = 100_000


SMOLLM2 = Config()


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, name)


def load_params(dtype):
    """The checkpoint in its own `[out, in]` layout, with the layers stacked for `scan`."""
    arrays = load_file(download("model.safetensors"))
    arrays = {name.removeprefix("model.").removesuffix(".weight"): array for name, array in arrays.items()}
    names = [name.removeprefix("layers.0.") for name in arrays if name.startswith("layers.0.")]
    layers = {name: np.stack([arrays.pop(f"layers.{i}.{name}") for i in range(SMOLLM2.layers)]) for name in names}
    return jax.tree.map(lambda array: jnp.asarray(array, dtype), arrays | {"layers": layers})


def empty_cache(length, dtype, config=SMOLLM2):
    """Keys and values, each `[layer, head, position, head_size]`."""
    return tuple(jnp.zeros((config.layers, config.kv_heads, length, config.head_size), dtype) for _ in range(2))


def llama(params, tokens, start, cache, config=SMOLLM2):
    """The logits that follow `tokens`, the first of which has position `start`, and the cache with them added.

    An ordinary float model. Nothing in it knows about quantization.
    """
    positions = start + jnp.arange(len(tokens))
    visible = jnp.arange(cache[0].shape[2]) <= positions[:, None]
    angles = positions[:, None] * config.rope_theta ** (-np.arange(0, config.head_size, 2) / config.head_size)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def norm(x, gain):
        mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
        return (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype) * gain

    def linear(x, weight):
        return jnp.einsum("...i,oi->...o", x, weight)

    def heads(x):
        return x.reshape(len(x), -1, config.head_size).swapaxes(0, 1)

    def rotate(x):
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    def layer(carry, index_and_weights):
        (x, cache), (index, w) = carry, index_and_weights
        h = norm(x, w["input_layernorm"])
        q, k, v = (heads(linear(h, w[f"self_attn.{name}_proj"])) for name in "qkv")
        # The whole cache rides in the carry, so that each layer writes its new rows in place.
        keys, values = cache = tuple(
            jax.lax.dynamic_update_slice(old, new[None], (index, 0, start, 0))
            for old, new in zip(cache, (rotate(k), v))
        )
        q = rotate(q).reshape(config.kv_heads, -1, *q.shape[1:])
        scores = jnp.einsum("hgtd,hsd->hgts", q, keys[index]).astype(jnp.float32) * config.head_size**-0.5
        attention = jax.nn.softmax(scores, where=visible).astype(x.dtype)
        attended = jnp.einsum("hgts,hsd->thgd", attention, values[index]).reshape(len(x), -1)
        x += linear(attended, w["self_attn.o_proj"])
        h = norm(x, w["post_attention_layernorm"])
        x += linear(jax.nn.silu(linear(h, w["mlp.gate_proj"])) * linear(h, w["mlp.up_proj"]), w["mlp.down_proj"])
        return (x, cache), None

    x = params["embed_tokens"][tokens]
    (x, cache), _ = jax.lax.scan(layer, (x, cache), (jnp.arange(config.layers), params["layers"]))
    return linear(norm(x[-1], params["norm"]), params.get("lm_head", params["embed_tokens"])), cache


def quantize(params, recipe, config=SMOLLM2):
    """A function like `llama`, and the converted model to pass it in place of `params`."""
    cache = jax.eval_shape(lambda: empty_cache(1, params["norm"].dtype, config))
    model = functools.partial(llama, config=config)
    plan = jaxq.prepare(model, params, np.int32([0]), np.int32(0), cache, recipe=recipe)
    return plan.infer, plan.convert(params, plan.calibrate(params))


@functools.partial(jax.jit, static_argnames="forward", donate_argnames="cache")
def step(forward, model, tokens, start, cache):
    """The likeliest next token, its position, and the cache, whose buffers are reused."""
    logits, cache = forward(model, tokens, start, cache)
    return logits.argmax(keepdims=True), start + len(tokens), cache


def generate(forward, model, prompt, length, dtype):
    """`length` tokens that follow `prompt`, one at a time."""
    state = np.int32(prompt), np.int32(0), empty_cache(len(prompt) + length, dtype)
    for _ in range(length):
        state = step(forward, model, *state)
        yield state[0].item()


def tokens_per_second(tokens, count=32):
    next(tokens), next(tokens)  # these read the prompt, and compile
    start = time.perf_counter()
    decoded = sum(1 for _ in zip(range(count), tokens))
    return decoded / (time.perf_counter() - start)


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--pallas", action="store_true", help="use the Pallas kernels on a Hopper GPU or a TPU")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    prompt = tokenizer.encode(TEMPLATE.format(options.prompt)).ids
    if not 3 <= options.tokens <= CONTEXT - len(prompt):
        parser.error(f"--tokens must be at least 3, and with the prompt's {len(prompt)} at most {CONTEXT}")

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    params = load_params(dtype)
    infer, qmodel = quantize(params, INT4 if options.bits == 4 else INT8)

    with jaxq.use_pallas(options.pallas):
        stream = tokenizer.decode_stream()
        for token in generate(infer, qmodel, prompt, options.tokens, dtype):
            if token == END_OF_TURN:
                break
            print(stream.step(token) or "", end="", flush=True)

        print(f"\n\nOn {jax.devices()[0].device_kind}:")
        for name, forward, model in (f"int{options.bits}", infer, qmodel), (dtype.__name__, llama, params):
            size = sum(array.nbytes for array in jax.tree.leaves(model))
            speed = tokens_per_second(generate(forward, model, prompt, options.tokens, dtype))
            print(f"{name:>8}: {size:>11,} bytes, {speed:.1f} tokens per second")


if __name__ == "__main__":
    main()

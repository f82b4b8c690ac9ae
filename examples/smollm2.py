"""SmolLM2-135M-Instruct as an ordinary JAX model with scanned layers and a KV cache, for `jaxq.prepare` to work on.

The weights are Hugging Face's HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0). `qlora.py` fine-tunes this model. To
quantize a checkpoint and chat with it, you need no model of your own: see `chat.py`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 256

# Weight-only. The embedding is also the output layer, and keeps eight bits.
INT8 = jaxq.Recipe(jaxq.Spec(jaxq.qint8), activations=None)
INT4 = jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=32), activations=None, rules=[("embed_tokens", INT8)])


class Config(NamedTuple):
    layers: int = 30
    kv_heads: int = 3
    head_size: int = 64
    rope_theta: float = 100_000


SMOLLM2 = Config()


def download(name, model=MODEL):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def load_params(dtype, source=MODEL):
    """A checkpoint in its own `[out, in]` layout, with the layers stacked for `scan`. Its QTensors stay as they are."""
    tensors = {
        name.removeprefix("model.").removesuffix(".weight"): x if isinstance(x, jaxq.QTensor) else x.astype(dtype)
        for name, x in jaxq.hf.load(source).items()
        if name.endswith(".weight")
    }
    names = [name.removeprefix("layers.0.") for name in tensors if name.startswith("layers.0.")]
    count = sum(name.endswith("input_layernorm") for name in tensors)
    layers = [{name: tensors.pop(f"layers.{i}.{name}") for name in names} for i in range(count)]
    return tensors | {"layers": jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)}


def load_tokenizer(model=MODEL):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json", model))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Version 1 has this extra step.


def load_windows(paths):
    """The texts' tokens, with white space collapsed, as a row for each full window."""
    try:
        words = [word for path in paths for word in path.read_text(encoding="utf-8-sig").split()]
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {', '.join(map(str, paths))} as UTF-8 text: {error}") from None
    if len(tokens := np.int32(load_tokenizer().encode(" ".join(words)).ids)) < WINDOW:
        raise SystemExit(f"{', '.join(map(str, paths))} has only {len(tokens)} tokens. It needs {WINDOW} or more.")
    return tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)


def empty_cache(length, dtype, config=SMOLLM2):
    """Keys and values, each `[layer, head, position, head_size]`. With `jaxq.qint8`, each row has its own scale."""
    shape = config.layers, config.kv_heads, length, config.head_size
    if isinstance(dtype, jaxq.QType):
        return tuple(jaxq.quantize(jnp.zeros(shape), dtype=dtype, axis=(0, 1, 2)) for _ in range(2))
    return tuple(jnp.zeros(shape, dtype) for _ in range(2))


def llama(params, tokens, start=0, cache=None, config=SMOLLM2, scored=-1, adapters=None):
    """The logits that follow `tokens`, the first of which has position `start`, and the cache with them added.

    Without a cache the tokens see only each other. `scored` indexes the tokens that get logits, and `adapters` has
    low-rank pairs by weight. An ordinary float model: nothing in it knows that its weights may be quantized.
    """
    positions = start + jnp.arange(len(tokens))
    visible = (positions if cache is None else jnp.arange(cache[0].shape[2])) <= positions[:, None]
    angles = positions[:, None] * config.rope_theta ** (-np.arange(0, config.head_size, 2) / config.head_size)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    is_quantized = cache is not None and isinstance(cache[0], jaxq.QTensor)
    write, read = (
        (jaxq.dynamic_update_slice, jaxq.einsum) if is_quantized else (jax.lax.dynamic_update_slice, jnp.einsum)
    )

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
        (x, cache), (index, w, pairs) = carry, index_and_weights

        def project(x, name):
            y = linear(x, w[name])
            return y + x @ pairs[name][0] @ pairs[name][1] if name in pairs else y

        h = norm(x, w["input_layernorm"])
        q, k, v = (heads(project(h, f"self_attn.{name}_proj")) for name in "qkv")
        keys, values = rotate(k), v
        if cache is not None:  # it rides whole in the carry, so that each layer writes its new rows in place
            cache = tuple(write(old, new[None], (index, 0, start, 0)) for old, new in zip(cache, (keys, values)))
            keys, values = (stack[index] for stack in cache)
        q = rotate(q).reshape(config.kv_heads, -1, *q.shape[1:])
        scores = read("hgtd,hsd->hgts", q, keys).astype(jnp.float32) * config.head_size**-0.5
        attention = jax.nn.softmax(scores, where=visible).astype(x.dtype)
        attended = read("hgts,hsd->thgd", attention, values).reshape(len(x), -1)
        x += project(attended, "self_attn.o_proj")
        h = norm(x, w["post_attention_layernorm"])
        x += project(jax.nn.silu(project(h, "mlp.gate_proj")) * project(h, "mlp.up_proj"), "mlp.down_proj")
        return (x, cache), None

    x = params["embed_tokens"][tokens]
    (x, cache), _ = jax.lax.scan(layer, (x, cache), (jnp.arange(config.layers), params["layers"], adapters or {}))
    return linear(norm(x[scored], params["norm"]), params.get("lm_head", params["embed_tokens"])), cache


def logits(params, tokens):
    """For every position, with no cache."""
    return llama(params, tokens, scored=slice(None))[0]


def quantize(params, recipe, config=SMOLLM2):
    """A function like `llama`, and the converted model to pass it in place of `params`. It is rounded to nearest."""
    cache = jax.eval_shape(lambda: empty_cache(1, params["norm"].dtype, config))
    model = functools.partial(llama, config=config)
    plan = jaxq.prepare(model, params, np.int32([0]), np.int32(0), cache, recipe=recipe)
    return plan.infer, plan.convert(params, plan.calibrate(params))


@functools.partial(jax.jit, static_argnames="forward", donate_argnames="cache")
def step(forward, model, tokens, start, cache):
    """The likeliest next token, its position, and the cache, whose buffers are reused."""
    scores, cache = forward(model, tokens, start, cache)
    return scores.argmax(keepdims=True), start + len(tokens), cache

"""A whole decoder in memory, and the tokens that it generates."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.progress import progress
from jaxq.core.qtensor import QTensor
from jaxq.llm import decoder
from jaxq.llm.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture
from jaxq.llm.checkpoint import Checkpoint, for_decoder
from jaxq.llm.decoder import Cache, Weights
from jaxq.llm.products import OnCodes
from jaxq.ops.prepack import prepack
from jaxq.ops.quantize import dequantize

Pick: TypeAlias = Callable[[Array, Any], Array]  # It takes the logits and their position, and gives tokens.

_PROMPT_CHUNK = 256  # A long prompt is read this many tokens at a time, so that its attention scores stay small.
_STACK_BYTES = 2**30  # While a stack of layers is made, it is in memory twice.
# A CPU copies each layer out of its stack. For a larger layer than this, that costs more than a call of its own.
_CPU_LAYER_BYTES = 6 * 2**20


@jax.jit
def embed(outer: Weights, tokens: Array) -> Array:
    rows = outer[EMBEDDING][tokens]
    return dequantize(rows, outer[FINAL_NORM].dtype) if isinstance(rows, QTensor) else rows


@functools.partial(jax.jit, static_argnames=("model", "linear"))
def logits(model: Architecture, outer: Weights, x: Array, linear: OnCodes) -> Array:
    name = (EMBEDDING if model.is_tied else HEAD).removesuffix(".weight")
    return linear(decoder.norm(model, x, outer[FINAL_NORM]), outer, name, None).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("model", "linear"), donate_argnames="cache")
def _run_stack(model: Architecture, stack: Weights, x: Array, linear: OnCodes, start: Array, cache: Cache) -> Any:
    """The cache is in the loop's carry, so that each layer writes its new rows in place."""

    if cache.keys.ndim == 4:  # XLA would copy a cache several times if it were a stack of one layer.
        return decoder.layer(model, jax.tree.map(lambda leaf: leaf[0], stack), x, linear, start, cache)

    def step(carry: Any, w: Weights) -> Any:
        x, cache = decoder.layer(model, w, carry[0], linear, start, carry[1])
        return (x, cache and cache._replace(layer=cache.layer + 1)), None

    x, cache = lax.scan(step, (x, cache._replace(layer=np.int32(0))), stack)[0]
    return x, cache._replace(layer=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Consecutive layers that are alike, and that lie on one device."""

    weights: Weights
    layers: int = dataclasses.field(metadata={"static": True})
    device: Any = dataclasses.field(metadata={"static": True})


def _next_tokens(
    model: Architecture,
    linear: OnCodes,
    pick: Pick,
    outer: Weights,
    stacks: list[Stack],
    caches: list[Cache],
    tokens: Any,
    start: Any,
) -> tuple[Array, list[Cache]]:
    def moved(x: Array, source: Stack, target: Stack) -> Array:
        return x if source.device == target.device else jax.device_put(x, target.device)

    x, written = embed(outer, tokens), []
    for before, stack, cache in zip([stacks[0], *stacks], stacks, caches):
        x, cache = _run_stack(model, stack.weights, moved(x, before, stack), linear, start, cache)
        written.append(cache)
    last = moved(x if x.shape[1] == 1 else x[:, -1:], stacks[-1], stacks[0])
    return pick(logits(model, outer, last, linear), start + x.shape[1]), written


# With one stack, one call for the whole token is faster than one for each of its parts.
_in_one_call = jax.jit(_next_tokens, static_argnames=("model", "linear", "pick"), donate_argnames="caches")


class Loaded(NamedTuple):
    model: Architecture
    outer: Weights  # These are on the device of the first stack.
    stacks: list[Stack]
    linear: OnCodes

    def generate(self, prompts: np.ndarray, count: int, pick: Pick) -> Iterator[Array]:
        """Yield `count` columns of tokens that follow `prompts`."""
        model, (batch, length), dtype = self.model, prompts.shape, self.outer[FINAL_NORM].dtype
        shape = batch, model.kv_heads, length + count, model.head_size

        def zeros(stack: Stack) -> Array:
            return jnp.zeros(shape if stack.layers == 1 else (stack.layers, *shape), dtype, device=stack.device)

        run = _in_one_call if len(self.stacks) == 1 else _next_tokens
        step = functools.partial(run, model, self.linear, pick, self.outer, self.stacks)
        caches = [Cache(zeros(stack), zeros(stack)) for stack in self.stacks]
        for start in range(0, length, _PROMPT_CHUNK):
            chunk = jax.device_put(prompts[:, start : start + _PROMPT_CHUNK], self.stacks[0].device)
            tokens, caches = step(caches, chunk, np.int32(start))
        yield tokens
        for position in range(length, length + count - 1):
            tokens, caches = step(caches, tokens, np.int32(position))
            yield tokens


def float_type() -> Any:
    """A CPU may have no fast bfloat16."""
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def load(
    checkpoint: Checkpoint, change: Callable[[dict[str, Any]], dict[str, Any]] = lambda w: w, joins_layers: bool = True
) -> Loaded:
    """Read all layers, and give each device a run of them. `change` is applied to each layer as it is read.

    Joining layers into stacks saves a call for each, which matters only for a few rows.
    """
    model, devices = checkpoint.model, jax.local_devices()
    done, alike, kind = list[Stack](), list[Weights](), None

    def close(device: Any) -> None:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *alike)
        done.append(Stack(_prepacked(stacked), len(alike), device))
        alike.clear()

    for i in progress(range(model.layers), "Loading"):
        device = devices[i * len(devices) // model.layers]
        w = jax.device_put(for_decoder(change(checkpoint.layer(i)), float_type()), device)
        size = sum(x.nbytes for x in jax.tree.leaves(w))
        before, kind = kind, (device, jax.eval_shape(lambda w: w, w))
        may_join = (
            joins_layers and size * len(alike) < _STACK_BYTES and (device.platform != "cpu" or size < _CPU_LAYER_BYTES)
        )
        if before is not None and not (may_join and jax.tree.flatten(before) == jax.tree.flatten(kind)):
            close(before[0])
        alike.append(w)
    close(device)
    outer = jax.device_put(for_decoder(checkpoint.outer(), float_type()), devices[0])
    return Loaded(model, _prepacked(outer), done, checkpoint.linear)


def _prepacked(w: Weights) -> Weights:
    """Tables that are looked up, and experts, gain nothing from it."""
    own = {name: x for name, x in w.items() if name != EMBEDDING and ".experts." not in name}
    return jax.block_until_ready({**w, **prepack(own)})

"""How close a quantized checkpoint's predictions are to the float model's. Both are read a layer at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.progress import progress
from jaxq.llm import decoder, generation
from jaxq.llm.architecture import EMBEDDING, FINAL_NORM
from jaxq.llm.checkpoint import Checkpoint, for_decoder

_LOGITS = 2**22  # About this many are compared at a time.
run_layer = jax.jit(decoder.layer, static_argnames=("model", "linear"))


class Score(NamedTuple):
    divergence: float  # The mean KL divergence from the float model, in nats for each token.
    agreement: float  # The share of positions at which both models have the same likeliest token.
    perplexity: float


def embedded(checkpoint: Checkpoint, windows: np.ndarray) -> np.ndarray:
    tensors = {EMBEDDING: checkpoint.tensors[EMBEDDING].read(), FINAL_NORM: np.ones(1, np.float32)}
    return np.asarray(generation.embed(tensors, windows), np.float32)


def last_states(checkpoint: Checkpoint, windows: np.ndarray, title: str) -> np.ndarray:
    x = list(embedded(checkpoint, windows)[:, None])
    for index in progress(range(checkpoint.model.layers), title):
        w = for_decoder(checkpoint.layer(index), jnp.float32)
        x = [np.asarray(run_layer(checkpoint.model, w, window, checkpoint.linear)[0]) for window in x]
    return np.concatenate(x)


def score(exact: Checkpoint, quantized: Checkpoint, windows: np.ndarray, first: int = 0) -> Score:
    """Compare the predictions of the tokens of `windows` that come after position `first`."""
    both = {"Running the float model": exact, "Running the result": quantized}
    states = [
        last_states(each, windows, title)[:, first:-1].reshape(-1, each.model.width) for title, each in both.items()
    ]
    outers = [for_decoder(each.outer(), jnp.float32) for each in both.values()]
    following, size, sums = windows[:, first + 1 :].ravel(), max(1, _LOGITS // exact.model.vocabulary), np.zeros(3)
    for at in (slice(start, start + size) for start in range(0, len(following), size)):
        logits = [generation.logits(c.model, w, x[at], c.linear) for c, w, x in zip(both.values(), outers, states)]
        sums += np.asarray(compared(*logits, following[at]))
    divergence, agreement, loss = (sums / len(following)).tolist()
    return Score(divergence, agreement, float(np.exp(loss)))


@jax.jit
def compared(exact: Array, found: Array, following: Array) -> Array:
    """The divergence, the agreement and the loss of `found`, each summed over the rows of logits."""
    exact, found = jax.nn.log_softmax(exact), jax.nn.log_softmax(found)
    loss = -jnp.take_along_axis(found, following[:, None], 1).sum()
    return jnp.stack([(jnp.exp(exact) * (exact - found)).sum(), (exact.argmax(-1) == found.argmax(-1)).sum(), loss])

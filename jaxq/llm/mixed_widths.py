"""Which matrices of a decoder get wider schemes, for a size in bytes.

A weight's squared gradient says how much its error adds to the divergence (the diagonal of the Fisher information). One
backward pass over a few windows finds it for all weights, a layer at a time.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.progress import progress
from jaxq.llm import decoder, generation
from jaxq.llm.architecture import Architecture
from jaxq.llm.checkpoint import Checkpoint, for_decoder
from jaxq.llm.decoder import Weights
from jaxq.llm.folded_smoothing import smoothed
from jaxq.llm.products import OnCodes
from jaxq.llm.rounding import GROUPS
from jaxq.llm.schemes import SCHEMES, Scheme
from jaxq.llm.scoring import embedded, run_layer
from jaxq.methods.widths import Width, spend

_TOKENS = 2048
_BYTES_PER_TENSOR = 512  # A file's entries for one tensor take less than this.


def least_bytes(model: Architecture, scheme: Scheme, float_type: Any) -> int:
    """The size of the tensors in their files if no matrix is wider, or a little more."""

    def size(name: str, shape: tuple[int, ...]) -> int:
        if name.endswith("_proj.weight"):
            return scheme.bytes(shape, float_type)
        if not scheme.gguf_type:
            return math.prod(shape) * float_type.itemsize
        return (
            SCHEMES["q8_0"].bytes(shape, float_type)
            if name in model.outer_shapes() and shape[1:]
            else 4 * math.prod(shape)
        )

    return sum(size(*each) + _BYTES_PER_TENSOR for each in model.shapes().items())


def widened(
    source: Checkpoint, scheme: Scheme, windows: np.ndarray, room: float, float_type: Any
) -> list[dict[str, str]]:
    """For each layer, the names of the wider schemes by the first name of each group that gets one.

    Experts keep their scheme, since servers want one for all of them.
    """
    model, ladder, options = source.model, [scheme, *(SCHEMES[name] for name in scheme.wider)], {}
    for index, harms in _harms(source, windows[: max(1, _TOKENS // windows.shape[1])], float_type).items():
        shapes = model.layer_shapes(index)
        for group in (group for group in GROUPS if group[0] in shapes):
            harm = sum(harms[name] for name in group)
            sizes = (sum(each.bytes(shapes[name], float_type) for name in group) for each in ladder)
            options[index, group[0]] = [Width(size, harm * each.noise) for size, each in zip(sizes, ladder)]
    chosen = spend(room, options)
    return [
        {name: scheme.wider[step - 1] for (layer, name), step in chosen.items() if step and layer == index}
        for index in range(model.layers)
    ]


def _harms(source: Checkpoint, windows: np.ndarray, float_type: Any) -> dict[int, dict[str, float]]:
    """For each layer and matrix, what it would add to the divergence if its noise were as large as its weights."""
    model, inputs, found = source.model, [embedded(source, windows)], {}
    for index in progress(range(model.layers), "Choosing widths, forwards"):
        inputs.append(np.asarray(run_layer(model, for_decoder(source.layer(index), jnp.float32), inputs[-1])[0]))
    outer = for_decoder(source.outer(), jnp.float32)
    gradient = np.stack([_gradient_of_logits(model, outer, x, seed) for seed, x in enumerate(inputs.pop())])
    for index in progress(range(model.layers)[::-1], "Choosing widths, backwards"):
        w = smoothed(model, for_decoder(source.layer(index), jnp.float32), inputs[-1], float_type, False)
        harms, gradient = _backward(model, w, inputs.pop(), gradient)
        found[index] = {name: float(harm) for name, harm in harms.items()}
    return found


@functools.partial(jax.jit, static_argnames="model")
def _gradient_of_logits(model: Architecture, outer: Weights, x: Array, seed: int) -> Array:
    """The gradient of the log-likelihood of tokens that are drawn from the model's own predictions."""
    logits, pull_back = jax.vjp(lambda x: generation.logits(model, outer, x, OnCodes()), x)
    drawn = jax.nn.one_hot(jax.random.categorical(jax.random.key(seed), logits), model.vocabulary, dtype=jnp.float32)
    return pull_back(drawn - jax.nn.softmax(logits))[0]


@functools.partial(jax.jit, static_argnames="model")
def _backward(model: Architecture, w: Weights, x: Array, gradient: Array) -> tuple[Mapping[str, Array], Array]:
    matrices = {name: w[name] for group in GROUPS for name in group if name in w}
    slopes, gradient = jax.vjp(lambda own, x: decoder.layer(model, {**w, **own}, x)[0], matrices, x)[1](gradient)
    # A weight's noise is in proportion to the size of the weights in its row.
    return {name: (slopes[name] ** 2 * (m * m).mean(1, keepdims=True)).sum() for name, m in matrices.items()}, gradient

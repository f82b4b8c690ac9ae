"""Windows of tokens to calibrate on and to score on: from the user's files, or written by the model itself."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.core.progress import progress
from jaxq.core.qtype import qint4, qint8
from jaxq.llm import generation
from jaxq.llm.checkpoint import Checkpoint
from jaxq.llm.tokenizer import Tokenizer
from jaxq.ops.packing import pack
from jaxq.ops.quantize import quantize

HELD_OUT = 8  # At most this many windows are kept for scoring.
_CHARACTERS_PER_TOKEN = 16  # Ordinary text has about four.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_COMMON_TOKENS = 20, 8000  # In the usual tokenizers the first ids are special, and the next are the most frequent.


def read_windows(paths: Sequence[Path], tokenizer: Tokenizer, count: int, length: int) -> np.ndarray:
    """Up to `count` windows from all over the files, in a fixed random order. Only what is needed is tokenized."""
    text, start = "\n\n".join(map(_read, paths)), tokenizer.start
    own, piece = length - len(start), length * _CHARACTERS_PER_TOKEN
    starts = np.linspace(0, len(text) - piece, count, dtype=int)
    parts = [text[at : at + piece] for at in starts] if len(text) > count * piece else [text]
    windows = [
        start + tokens[at : at + own]
        for tokens in map(tokenizer.encode, parts)
        for at in range(0, len(tokens) - own + 1, own)
    ]
    if len(windows) < 2:
        raise ValueError(
            f"{', '.join(map(str, paths))} has fewer than {2 * own} tokens, which is one window to calibrate on and "
            "one to score on. Pass more text, or none, so that the model writes its own."
        )
    return np.random.default_rng(0).permutation(np.array(windows, np.int32))[:count]


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def write_windows(checkpoint: Checkpoint, tokenizer: Tokenizer, count: int, length: int) -> np.ndarray:
    """Sample `count` windows at temperature 1, each from a random common token."""
    model, start, memory = checkpoint.model, tokenizer.start, _memory()
    item_bytes = jnp.dtype(generation.float_type()).itemsize
    shrink = _shrinker(sum(map(math.prod, model.shapes().values())), item_bytes, memory)
    loaded = generation.load(checkpoint, shrink, joins_layers=False)
    cache_bytes = 2 * model.layers * model.kv_heads * length * model.head_size * item_bytes
    rounds = math.ceil(count * cache_bytes / (memory / 8))
    batch = math.ceil(count / min(rounds, count))

    low, high = _COMMON_TOKENS if model.vocabulary > _COMMON_TOKENS[1] else (0, model.vocabulary)
    rng, windows = np.random.default_rng(0), []
    for first in range(0, count, batch):
        prompts = np.array([[*start, token] for token in rng.integers(low, high, batch)], np.int32)
        steps = length - prompts.shape[1]
        tokens = loaded.generate(prompts, steps, functools.partial(_sample, first))
        columns = [np.asarray(next(tokens)) for _ in progress(range(steps), "Writing the calibration text")]
        windows.append(np.column_stack([prompts, *columns]))
    return np.concatenate(windows)[:count].astype(np.int32)


@jax.jit
def _sample(seed: int, logits: jax.Array, position: int) -> jax.Array:
    """One uniform number for each row is far cheaper than `jax.random.categorical`'s one for each token."""
    shares = jnp.cumsum(jax.nn.softmax(logits), -1)
    key = jax.random.fold_in(jax.random.key(seed), position)
    drawn = jax.random.uniform(key, shares.shape[:-1], jnp.float32) * shares[..., -1]
    return (shares < drawn[..., None]).sum(-1, jnp.int32)


def _memory() -> int:
    """The bytes that all devices hold together. A CPU's devices share the memory of the machine or its container."""
    if all(limits := [(device.memory_stats() or {}).get("bytes_limit", 0) for device in jax.local_devices()]):
        return sum(limits)
    import psutil  # It belongs to an extra.

    machine = psutil.virtual_memory().total
    container = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return machine if container == "max" else min(machine, int(container))


def _shrinker(weights: int, item_bytes: int, memory: int) -> Any:
    """The function that makes a layer as small as it must be for the whole model to fit: floats, int8 or int4."""
    sizes = {None: item_bytes, qint8: 1, qint4: 0.625}
    if not (fitting := [dtype for dtype, size in sizes.items() if weights * size < 0.7 * memory]):
        raise ValueError(
            f"To write its own calibration text, the model needs {weights * sizes[qint4] / 0.7e9:.3g} GB even at 4 "
            f"bits, and there are {memory / 1e9:.3g}. Pass a text, with which one layer at a time is enough."
        )
    dtype, blocks = fitting[0], {1: 32} if fitting[0] == qint4 else None

    def shrink(name: str, x: Any) -> Any:
        is_matrix = dtype is not None and name.endswith("_proj.weight")
        return pack(quantize(x, dtype=dtype, axis=0, block_size=blocks)) if is_matrix else x

    return lambda layer: {name: shrink(name, x) for name, x in layer.items()}

"""Batches of many lengths are padded to a few, so that calibration does not compile the model for each.

That is right only for a model that ignores what is added, as a causal or a masked one does. So each bucket is tried
first, along each axis: one batch must give every site the same values with the padding as without.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate import ranges
from jaxq.core.checks import is_tracer
from jaxq.core.granularity import Shape
from jaxq.core.warn import warn
from jaxq.model.batches import arrays_in_first_argument
from jaxq.model.evaluate import Scope, Tap, evaluate
from jaxq.model.prepared import PreparedModel
from jaxq.model.trees import Partitioned

_EXACT_SHAPES = 4  # so many are compiled as they are
_MANY_SHAPES = 32

Summary = tuple[np.ndarray, float]  # of each value that is observed; and how closely two runs can agree


def in_buckets(calls: Iterable[Partitioned], summarize: Callable[[Partitioned], Summary]) -> Iterator[Partitioned]:
    exact: dict[Any, set[tuple[Shape, ...]]] = collections.defaultdict(set)
    usable: dict[Any, dict[tuple[int, int], bool]] = collections.defaultdict(dict)  # by bucket, then array and axis
    for call in calls:
        shapes = tuple(x.shape for x in call.arrays)
        seen = exact[call.structure, *((x.ndim, x.dtype) for x in call.arrays)]
        if shapes not in seen and len(seen) >= _EXACT_SHAPES and (padded := _padded(call, seen)):
            tried, shares = (
                usable[padded.structure, *((x.shape, x.dtype) for x in padded.arrays)],
                _shares(call, padded),
            )
            # An axis that a batch nearly fills would hardly show what padding does, so it decides nothing.
            untried = [axis for axis, share in shares.items() if axis not in tried and share <= 0.9]
            if untried and all(tried.values()):
                tried |= dict.fromkeys(untried, _agree(call, padded, summarize))
            if tried and all(tried.values()) and shares.keys() <= tried.keys():
                yield padded
                continue
        if shapes not in seen and len(seen) + 1 == _MANY_SHAPES:
            warn(
                "The batches have many shapes, and the model is compiled for each, since zeros at their ends would "
                "change its values. Pad them to a few lengths as the model expects, and mark that in jaxq.Batch."
            )
        seen.add(shapes)
        yield call


def _shares(call: Partitioned, padded: Partitioned) -> dict[tuple[int, int], float]:
    """How much the batch fills of each axis that is padded, by the array's number and the axis."""
    pairs = enumerate(zip(call.arrays[: -1 if call.structure.padding else None], padded.arrays))
    return {(i, a): n / full.shape[a] for i, (x, full) in pairs for a, n in enumerate(x.shape) if n < full.shape[a]}


def _padded(call: Partitioned, seen: set[tuple[Shape, ...]]) -> Partitioned | None:
    """With zeros up to a power of two, along each axis whose length has varied. Keys have no zero."""
    if not arrays_in_first_argument(call) or any(map(is_tracer, call.arrays)) or not all(x.size for x in call.arrays):
        return None
    widths = [
        [(0, (1 << (n - 1).bit_length()) - n if any(s[i][a] != n for s in seen) else 0) for a, n in enumerate(x.shape)]
        for i, x in enumerate(call.arrays)
    ]
    if any(np.any(own) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x, own in zip(call.arrays, widths)):
        return None
    first, arrays = call.arrays[0], call.arrays[: -1 if call.structure.padding else None]
    rank = max((a + 1 for a, n in enumerate(first.shape) if any(s[0][a] != n for s in seen)), default=0)
    marked = np.asarray(call.arrays[-1]) if call.structure.padding else np.False_
    rank = max(rank, marked.ndim)
    marked = np.broadcast_to(np.expand_dims(marked, tuple(range(marked.ndim, rank))), first.shape[:rank])
    # On the host, since JAX would compile a program for each shape.
    arrays = [np.pad(x, own) if any(width for _, width in own) else x for x, own in zip(arrays, widths)]
    structure = call.structure._replace(padding=call.structure.padding or "added")
    return Partitioned([*arrays, np.pad(marked, widths[0][:rank], constant_values=True)], structure) if rank else None


def _agree(call: Partitioned, padded: Partitioned, summarize: Callable[[Partitioned], Summary]) -> bool:
    try:
        (wanted, tolerance), (found, _) = summarize(call), summarize(padded)
    except Exception:  # the model cannot take this length, or under `jit` there are no values to compare
        return False
    same_counts = found.shape == wanted.shape and np.array_equal(found[:, 0], wanted[:, 0])
    return same_counts and np.allclose(found, wanted, tolerance, 0)


def summary(model: PreparedModel, params: Partitioned, call: Partitioned) -> Summary:
    """For each value that calibration observes: how many of its elements count, their energy, and the largest."""
    program = model.program(params, call)
    values = list(map(program.observed, program.inputs_and_grids()))

    def add(x: Array, sums: Array, scope: Scope) -> tuple[Array, Array]:
        size, kept = ranges.counted(x)
        size = abs(jnp.where(kept, size, 0))
        return x, sums + jnp.stack([kept.sum(dtype=jnp.float32), (size * size).sum(), size.max(initial=0)])

    taps = {value: Tap(str(i), (), add) for i, value in enumerate(values)}
    sums = {tap.name: np.zeros(3, np.float32) for tap in taps.values()}
    run = functools.partial(evaluate, program.graph, taps=taps, states=sums)
    sums = jax.jit(lambda params, call: run(program.inputs(params.arrays, call))[1])(params, call)
    is_narrow = jax.default_backend() != "cpu" or any(value.dtype.itemsize < 4 for value in values)
    return np.reshape(list(sums.values()), (-1, 3)), 1e-2 if is_narrow else 1e-4

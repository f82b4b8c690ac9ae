"""Keeping NaN in the results of training. Integer codes cannot hold it, so a run that diverged would look sound.

No op is added among the model's own, because that would change how XLA fuses them. `tanh`, for one, gives other bits in
another fusion, and `apply` would no longer equal `infer`.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.devices import varying_like
from jaxq.graph.evaluate import evaluate
from jaxq.graph.trees import Partitioned, is_qtensor
from jaxq.planning.program import Program


def with_nan(program: Program, outputs: list[Any], params: Partitioned, call: Partitioned, rounded: Any) -> list[Any]:
    """The outputs with NaN where the float model has it, and everywhere if a leaf of `rounded` is not finite."""
    places = [i for i, value in enumerate(program.graph.outputs) if value.is_float]
    floats = lax.optimization_barrier([outputs[i] for i in places])
    # NaN or infinity minus itself is NaN. A CPU sums that as it reads, whereas it would write a mask to memory.
    diverged = _any(jnp.isnan((x - x).sum()) for x in jax.tree.leaves(lax.stop_gradient(rounded)))
    lost: Sequence[Any] = [False] * len(floats)
    # A weight-only model needs no check, because its float activations keep their NaN.
    if any(site.activations for site in program.sites) or program.flow.grids:
        lost = _lost_in_float(program, places, floats, params, call, rounded)
    # A factor, unlike a select, also makes the gradients NaN.
    marked = {i: x * jnp.where(diverged | at, np.nan, 1).astype(x.dtype) for i, x, at in zip(places, floats, lost)}
    return [marked.get(i, x) for i, x in enumerate(outputs)]


def _lost_in_float(
    program: Program, places: list[int], like: list[Array], params: Partitioned, call: Partitioned, checked: Any
) -> list[Array]:
    """Marks the outputs that are finite in the quantized model but not in the float one.

    The float model runs only if an input holds NaN or plus infinity. Minus infinity is taken to be a mask. The arrays
    in `checked` are not looked at again.
    """

    def frozen(arrays: list[Any]) -> list[Any]:
        return [lax.stop_gradient(x) if _is_float(x) else x for x in arrays]

    def nowhere() -> list[Array]:
        return [jnp.zeros_like(x, bool) for x in like]

    def in_float() -> list[Array]:
        inputs = program.float_inputs(frozen(params.arrays), Partitioned(frozen(call.arrays), call.structure))
        found = evaluate(program.graph, inputs)[0]
        return [jnp.isfinite(x) & ~jnp.isfinite(found[i]) for x, i in zip(like, places)]

    known = set(map(id, jax.tree.leaves(checked)))
    arrays = [x for x in (*params.arrays, *call.arrays) if _is_float(x) and id(x) not in known]
    if any(map(is_qtensor, params.arrays)):  # Even a branch that is never taken would reserve a float copy of these.
        return [_any(map(jnp.isnan, arrays))] * len(like)
    is_suspect = _any(jnp.isnan(x) | (x == np.inf) for x in arrays)
    if axes := jax.sharding.get_abstract_mesh().manual_axes:  # The model's collectives need all devices in one branch.
        is_suspect = lax.psum(varying_like(is_suspect.astype(jnp.int32), lax.axis_index(axes)), axes) > 0
    return lax.cond(is_suspect, in_float, nowhere)


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.Ref) and jnp.issubdtype(x.dtype, jnp.floating)


def _any(flags: Iterable[Array]) -> Array:
    return functools.reduce(jnp.logical_or, (x.any() for x in flags), jnp.zeros((), bool))

"""Post-training calibration: a model's first scales, from its float weights and the activations that they give."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxq.calibrate.observers import ObserverState
from jaxq.core import checks
from jaxq.core.warn import warn
from jaxq.model import qstate
from jaxq.model.background import compiling
from jaxq.model.evaluate import Scope, States, Tap, evaluate
from jaxq.model.mistakes import listed
from jaxq.model.prepared import PreparedModel
from jaxq.model.progress import progress
from jaxq.model.recipe import Spec
from jaxq.model.sites import Activation, Site
from jaxq.model.trees import Partitioned


def calibrate(
    model: PreparedModel, params: Partitioned, batches: Iterable[Partitioned], observe: Callable[..., States]
) -> dict[str, Any]:
    """`observe` is `observe_batch`, compiled for this model."""
    states = {name: _fresh(activation) for name, activation in model.activations.items()}
    arrays = dict(zip(model.avals, params.arrays))
    with compiling(qstate.weight_entry, {weight: (arrays[path],) for path, weight in model.weights.items()}):
        for call in batches if states else ():
            states = jax.block_until_ready(observe(call, params, states))
    _check_observed(model, states)
    _check_tied(model, arrays)
    weights = {
        path: jax.block_until_ready(qstate.weight_entry(arrays[path], weight=weight))
        for path, weight in progress(model.weights.items(), "Choosing the weights' ranges")
    }
    activations = {name: qstate.activation_entry(states[name], spec=a.spec) for name, a in model.activations.items()}
    return {"weights": weights, "activations": activations}


@functools.lru_cache(maxsize=64)
def _state_shapes(spec: Spec) -> ObserverState:
    return jax.eval_shape(qstate.observer_for(spec).init)


def _fresh(activation: Activation) -> ObserverState:
    like = _state_shapes(activation.spec)
    return jax.tree.map(lambda leaf: np.zeros(activation.stack + activation.counts + leaf.shape, leaf.dtype), like)


def observe_batch(model: PreparedModel, call: Partitioned, params: Partitioned, states: States) -> States:
    program = model.program(params, call)
    taps = {site.input: Tap(site.name, site.layer, functools.partial(_observe, site)) for site in program.sites}
    return evaluate(program.graph, program.inputs(params.arrays, call), taps, states)[1]


def _observe(site: Site, x: Array, state: ObserverState, scope: Scope) -> tuple[Array, ObserverState]:
    assert site.activations is not None
    observer = qstate.observer_for(site.activations, site.activation.of_activation(site.activations))
    laid_out = jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), state, observer.init(site.input.shape))
    return x, jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), observer.update(laid_out, x), state)


def _check_observed(model: PreparedModel, states: States) -> None:
    unseen, idle = [], []
    for name, state in states.items():
        seen, low, high = (checks.readable(leaf, wait=True) for leaf in (state.seen, state.low, state.high))
        if seen is None or low is None or high is None:
            continue
        unseen += [] if seen.all() else [name]
        for layer in np.ndindex(model.activations[name].stack):
            if (zeros := (low[layer] == 0) & (high[layer] == 0)).any():
                share = "" if zeros.all() else f" ({zeros.sum()} of {zeros.size} scales)"
                idle.append(f"{name}{list(layer) or ''}{share}")
    if unseen:
        raise ValueError(
            f"batches gave no finite value to the activations of {', '.join(unseen)}. Pass at least one batch that "
            "reaches each site (a generator can be read only once), or make these activations dynamic."
        )
    if idle:
        warn(
            f"These sites saw only zeros, so their range is a guess: {listed(idle)}. Unless they are to be trained, "
            "calibrate with batches that reach them, or add a rule that makes their activations dynamic."
        )


def _check_tied(model: PreparedModel, arrays: dict[str, Any]) -> None:
    for path, owner in model.tied.items():
        a, b = (None if arrays[path] is arrays[owner] else checks.readable(arrays[p], wait=True) for p in (path, owner))
        if a is not None and b is not None and not np.array_equal(a, b):
            warn(
                f"{path} was the same array as {owner} at prepare, so it gets that weight's scales, but now they "
                "differ. Prepare a plan with these params."
            )

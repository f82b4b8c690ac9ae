"""The first grids of a model, from its float weights and the activations that they give."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.observers import ObserverState
from jaxq.core import checks
from jaxq.core.jit import compiled
from jaxq.model import grids
from jaxq.model.blueprint import Blueprint
from jaxq.model.interpret import States, bind, run
from jaxq.model.progress import progress
from jaxq.model.sites import Site
from jaxq.model.trees import Split


def calibrate(blueprint: Blueprint, params: Split, batches: Iterable[Split]) -> dict[str, Any]:
    states = {name: _fresh(activation) for name, activation in blueprint.activations.items()}
    for call in batches if states else ():
        states = jax.block_until_ready(_observe(params, call, states, blueprint=blueprint))
    seen = {name: checks.readable(state.seen, wait=True) for name, state in states.items()}
    if blind := [name for name, counts in seen.items() if counts is not None and not counts.all()]:
        raise ValueError(
            f"batches gave no finite value to the activations of {', '.join(blind)}. Pass at least one batch that "
            "reaches each site (a generator can be read only once), or make these activations dynamic."
        )
    arrays = dict(zip(blueprint.paths, params.arrays))
    weights = {
        path: jax.block_until_ready(grids.weight_entry(arrays[path], weight=weight))
        for path, weight in progress(blueprint.weights.items(), "Choosing the weights' ranges")
    }
    activations = {name: grids.activation_entry(states[name], spec=a.spec) for name, a in blueprint.activations.items()}
    return {"weights": weights, "activations": activations}


def _fresh(activation: grids.Activation) -> ObserverState:
    state = grids.observer_for(activation.spec).init()
    return jax.tree.map(lambda leaf: jnp.zeros(activation.stack + activation.counts + leaf.shape, leaf.dtype), state)


@compiled
def _observe(params: Split, call: Split, states: States, *, blueprint: Blueprint) -> States:
    def visit(site: Site, weight: Array, x: Array, layer: Any, state: Any) -> tuple[Array, Any]:
        if state is not None and site.activations is not None:
            observer = grids.observer_for(site.activations, site.activation_groups(site.activations))
            laid_out = jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), state, observer.init(x.shape))
            state = jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), observer.update(laid_out, x), state)
        return bind(site.eqn, site.operands(weight, x))[0], state

    return run(blueprint.program(params, call).body, params.arrays + call.arrays, visit, states)[1]

"""Post-training calibration: a model's first scales, from its float weights and the activations that they give."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate.observers import ObserverState
from jaxq.core import checks
from jaxq.core.progress import progress
from jaxq.core.warn import warn
from jaxq.model import qstate, smoothing
from jaxq.model.background import compiling
from jaxq.model.coarse_grids import Extremes, Watch, mended_specs
from jaxq.model.evaluate import Scope, States, Tap, evaluate
from jaxq.model.factors import Factors
from jaxq.model.folding import Folder
from jaxq.model.graph import Value
from jaxq.model.integer_ops import widest
from jaxq.model.meshes import in_whole_blocks
from jaxq.model.mistakes import listed
from jaxq.model.outliers import Bulk, add_to_bulk, find_outliers
from jaxq.model.pipeline import Program
from jaxq.model.prepared import PreparedModel
from jaxq.model.recipe import Spec
from jaxq.model.sites import Activation, Site, row_name
from jaxq.model.trees import Partitioned

Taps: TypeAlias = Callable[[Program, Any], Sequence[tuple[Site | Value, Tap]]]  # on sites' inputs, or other values
Observed: TypeAlias = tuple[ObserverState, Bulk]

_CALLS_PER_CACHE = 16  # shapes, beyond which their compiled programs are dropped
# At 8 bits, normally distributed values get about 16. A shared grid that gives fewer than this is widened.
_STEPS_FOR_A_TYPICAL_VALUE = 4


def calibrate(
    model: PreparedModel,
    params: Partitioned,
    batches: Iterable[Partitioned],
    run: Any,
    folder: Callable[[Any], Folder],
) -> tuple[dict[str, Any], dict[str, float]]:
    """`qstate`, and the ranges that are mostly an outlier. `run` is `run_with_taps`, compiled for this model."""
    arrays, shapes, extremes = model.arrays(params), set[Any](), list[Extremes]()
    weighted = {path for path, weight in model.weights.items() if weight.spec.method == "weighted"}
    batches = list(batches) if weighted or model.smoothing else batches

    def collect(description: str, taps: Taps, states: States, given: Any = None) -> States:
        for call in progress(batches, description) if states else ():
            if (shape := (taps, *map(np.shape, call.arrays))) not in shapes and len(shapes) == _CALLS_PER_CACHE:
                run.clear_cache()
                shapes.clear()
            shapes.add(shape)
            states, seen = jax.block_until_ready(run(call, params, states, given, taps=taps))
            extremes.extend(seen)
        return states

    layouts = {
        name: each for name, each in model.inputs.items() if name in model.smoothing or each.view.path in weighted
    }
    if layouts and not batches:
        raise ValueError(
            "batches is empty, but smooth and method='weighted' need the activations. "
            "Pass at least one tuple of arguments (a generator is read only once)."
        )
    moments = {name: smoothing.no_moments(layout) for name, layout in layouts.items()}
    moments = collect("Measuring the inputs", smoothing.moment_taps, moments)
    found = {"smoothing": _smoothing(model, arrays, moments, collect)} if model.smoothing else {}
    folded = folder(found)

    states: States = {name: _fresh(activation) for name, activation in model.activations.items()}
    with compiling(qstate.weight_entry, {w: (arrays[p],) for p, w in model.weights.items() if p not in weighted}):
        states = collect("Calibrating", _observer_taps, states, folded.multipliers)
    _check_observed(model, {name: state for name, (state, _) in states.items()})
    _check_tied(model, arrays)

    def weight_entry(path: str) -> qstate.Entry:
        own = [name for name, layout in layouts.items() if layout.view.path == path and path in weighted]
        energies = [moments[name].energy * folded.multipliers.get(name, 1) ** 2 for name in own]
        importance = [Factors.of(zip(map(layouts.get, own), energies))] if own else []
        entry = qstate.weight_entry(folded.fold(path, arrays[path]), *importance, weight=model.weights[path])
        return jax.block_until_ready(entry)

    weights = {path: weight_entry(path) for path in progress(model.weights, "Choosing the weights' ranges")}
    activations, outliers = _activations(model, states, extremes)
    return {"weights": weights, "activations": activations, **found}, outliers


def _activations(
    model: PreparedModel, states: States, extremes: list[Extremes]
) -> tuple[dict[str, qstate.Entry], dict[str, float]]:
    """The entries, and their outliers. A shared grid with too few codes for its values gets 16 bits, or is left out."""

    def entry(name: str, activation: Activation) -> qstate.Entry:
        return qstate.activation_entry(states[name][0], spec=activation.spec, shared=activation.shared)

    grids, bulks = dict(model.activations), {name: bulk for name, (_, bulk) in states.items()}
    entries = {name: entry(name, activation) for name, activation in grids.items()}
    shared = {name: activation for name, activation in grids.items() if activation.shared}
    widened = {
        name: widest(activation.spec)
        for name, activation in shared.items()
        if find_outliers({name: activation}, entries, bulks, _STEPS_FOR_A_TYPICAL_VALUE)
    }
    for name, spec in (widened | mended_specs({name: a.spec for name, a in shared.items()}, extremes)).items():
        if spec is None:
            del grids[name], entries[name]
        else:
            grids[name] = grids[name]._replace(spec=spec)
            entries[name] = entry(name, grids[name])
    return entries, find_outliers(grids, entries, bulks)


def run_with_taps(
    model: PreparedModel, call: Partitioned, params: Partitioned, states: States, given: Any, taps: Taps
) -> tuple[States, list[Extremes]]:
    """The float model on one batch, for whatever `taps(program, given)` add up.

    Where the observers of a full-integer model run, the extremes of its values are taken too.
    """
    program = model.program(params, call)
    placed = {program.observed(at.input if isinstance(at, Site) else at): tap for at, tap in taps(program, given)}
    inputs = program.inputs(params.arrays, call)
    if taps is not _observer_taps or not program.flow.grids:
        return evaluate(program.graph, inputs, placed, states)[1], []
    watch = Watch(program)
    placed |= {value: tap._replace(then=placed.get(value)) for value, tap in watch.taps.items()}
    found = evaluate(program.graph, inputs, placed, states | watch.fresh())[1]
    return {name: found[name] for name in states}, [watch.extremes(found)]


def _smoothing(
    model: PreparedModel, arrays: Mapping[str, Array], moments: States, collect: Callable[..., States]
) -> dict[str, qstate.Entry]:
    candidates = {}
    for name, strength in progress(model.smoothing.items(), "Smoothing the weights"):
        path, layout = model.inputs[name].view.path, model.inputs[name].unnamed()
        options: dict[str, Any] = {"layout": layout, "spec": model.weights[path].spec, "strength": strength}
        candidates[name] = jax.block_until_ready(smoothing.candidates(arrays[path], moments[name], **options))
    errors = {name: jnp.zeros_like(each.weight_error) for name, each in candidates.items()}
    searched = (name for name, strength in model.smoothing.items() if strength is True)
    rounded = {name: errors[name] for name in searched if any(model.uses[model.inputs[name].view.path])}
    errors |= collect("Smoothing the activations", smoothing.error_taps, rounded, candidates)
    return {name: {"log_scale": smoothing.best(each, errors[name])} for name, each in candidates.items()}


@functools.lru_cache(maxsize=64)
def _state_shapes(spec: Spec) -> ObserverState:
    return jax.eval_shape(qstate.observer_for(spec).init)


def _fresh(activation: Activation) -> Observed:
    like, zeros = _state_shapes(activation.spec), np.zeros(activation.stack, np.float32)
    state = jax.tree.map(lambda leaf: np.zeros(activation.stack + activation.counts + leaf.shape, leaf.dtype), like)
    return state, Bulk(zeros, zeros)  # type: ignore[arg-type]


def _observer_taps(program: Program, multipliers: Mapping[str, Array]) -> list[tuple[Site | Value, Tap]]:
    def of_site(site: Site, spec: Spec, x: Array, so_far: Observed, scope: Scope) -> tuple[Array, Observed]:
        seen, (state, bulk) = x, so_far
        if site.smoothing:
            seen = site.smoothed(x, multipliers[site.smoothing][tuple(scope[counter] for counter in site.layer)])
        granularity = site.activation.of_activation(spec)
        observer, seen = qstate.observer_for(spec, granularity), in_whole_blocks(seen, granularity)
        laid_out = jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), state, observer.init(site.input.shape))
        state = jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), observer.update(laid_out, seen), state)
        return x, (state, add_to_bulk(bulk, seen))

    def of_value(spec: Spec, x: Array, so_far: Observed, scope: Scope) -> tuple[Array, Observed]:
        return x, (qstate.observer_for(spec).update(so_far[0], x), add_to_bulk(so_far[1], x))

    taps: list[tuple[Site | Value, Tap]] = [
        (site, Tap(site.name, site.layer, functools.partial(of_site, site, site.activations)))
        for site in program.own_grids()
        if site.activations
    ]
    for grid in program.flow.distinct_grids():
        tap = Tap(grid.name, grid.layers.counters, functools.partial(of_value, grid.spec))
        taps += [(value, tap) for value in grid.observed]
    return taps


def _check_observed(model: PreparedModel, states: States) -> None:
    unseen, idle = [], []
    for name, state in states.items():
        seen, low, high = (checks.readable(leaf, wait=True) for leaf in (state.seen, state.low, state.high))
        if seen is None or low is None or high is None:
            continue
        layers = model.activations[name].layers()
        unseen += [] if all(seen[layer].all() for layer in layers) else [name]
        for layer in layers:
            if (zeros := (low[layer] == 0) & (high[layer] == 0)).any():
                share = "" if zeros.all() else f" ({zeros.sum()} of {zeros.size} scales)"
                idle.append(row_name(name, layer) + share)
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

"""The static facts of a prepared model, and the checks of what is later handed in against them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.core import checks
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.model.grids import Activation, Weight, activation_of, describe_entry
from jaxq.model.progress import progress
from jaxq.model.recipe import Recipe, Spec, matches
from jaxq.model.trace import Program, Skipped, trace
from jaxq.model.trees import Split, Structure, split


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Only the recipe and the paths are hashed, as that happens on every call."""

    recipe: Recipe
    paths: tuple[str, ...]
    fn: Callable[..., Any] = dataclasses.field(hash=False)
    structure: Structure = dataclasses.field(hash=False)
    avals: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(hash=False)
    weights: dict[str, Weight] = dataclasses.field(hash=False)
    activations: dict[str, Activation] = dataclasses.field(hash=False)
    sites: tuple[str, ...] = dataclasses.field(hash=False)
    uses: dict[str, list[Spec | None]] = dataclasses.field(hash=False)  # see `_uses`
    skipped: tuple[Skipped, ...] = dataclasses.field(hash=False)

    def program(self, params: Split, call: Split) -> Program:
        """The model traced for this call, whose shapes and flags may differ from the example's."""
        program = trace(self.fn, self.recipe, params, self.paths, call, {p: p in self.weights for p in self.uses})
        for site in program.body.sites():
            planned = site.view.path in self.weights
            if site.activations is not None and site.is_static:
                planned &= self.activations.get(site.name) == activation_of(site, site.activations)
            if not planned:
                raise ValueError(
                    f"This call reaches the site {site.name!r} in a way that the example given to prepare did not. "
                    "Prepare with an example that uses every layer, or add a rule that leaves this site in float."
                )
        _check_shared_weights(program, self.weights)
        self._check_uses(program)
        return program

    def _check_uses(self, program: Program) -> None:
        """Sites are told apart by their order, so with one missing the next would get its grid."""
        expected = {*program.layouts, *dict(self.skipped)}
        lost = {path for name, path in program.candidates if name not in expected}
        for path, found in _uses(program).items():
            planned = self.uses.get(path, [])
            if path in lost and planned:
                raise ValueError(
                    f"This call would leave a product with {path!r} in float, which the example given to prepare did "
                    "not. Prepare with a batch of more than one, or add a rule that leaves this weight in float."
                )
            alike = len({*found, *planned}) == 1 and all(spec is None or spec.dynamic for spec in found)
            if found != planned and not alike:
                raise ValueError(
                    f"This call has {len(found)} of the sites of {path!r}, where the example given to prepare had "
                    f"{len(planned)}, so their grids cannot be told apart. Prepare and calibrate a plan for this "
                    "call, or add a rule that makes their activations dynamic."
                )

    def split_params(self, params: Any) -> Split:
        found = split(params, "params")
        paths = self.paths if found.structure == self.structure else found.structure.paths()
        expected = {path: aval.shape for path, aval in zip(self.paths, self.avals)}
        cure = "Prepare a plan for them, with arrays for any Python numbers that jit will trace"
        _check_shapes("params", dict(zip(paths, map(np.shape, found.arrays))), expected, cure)
        if paths != self.paths:
            raise ValueError("params has its arrays in another order than at prepare. Prepare a plan for them.")
        # A converted weight has no weak type, and the model's results must have the same type with either.
        weak = (path in self.weights and getattr(x, "weak_type", False) for path, x in zip(paths, found.arrays))
        return Split([x.astype(x.dtype) if is_weak else x for x, is_weak in zip(found.arrays, weak)], found.structure)

    def check_as_prepared(self, params: Split) -> None:
        """A converted model is traced with the example's static leaves, and with its weights' float types."""
        triples = zip(self.paths, params.arrays, self.avals)
        recast = any(path in self.weights and jax.typeof(x).dtype != aval.dtype for path, x, aval in triples)
        if recast or params.structure != self.structure:
            raise ValueError(
                "params differ from those given to prepare in a weight's float type or in a setting such as an "
                "inference flag, which infer would not see. Prepare a plan with these params: qstate fits it too."
            )

    def check_finite(self, params: Split, qstate: Any) -> None:
        """NaN has a code like any number, so a run that diverged would convert to a model that looks sound."""
        weights = {path: x for path, x in zip(self.paths, params.arrays) if path in self.weights}
        for keys, x in jax.tree.leaves_with_path({"params": weights, "qstate": qstate}):
            if (finite := checks.readable(_is_finite(x), wait=True)) is not None and not finite:
                raise ValueError(
                    f"{jax.tree_util.keystr(keys, simple=True, separator='/')} holds NaN or infinity. "
                    "If training diverged, convert an earlier step."
                )

    def check_qstate(self, qstate: Any) -> None:
        cure = "Pass what this plan's calibrate returned"
        try:
            found = {f"{kind}/{name}": describe_entry(e) for kind in qstate for name, e in qstate[kind].items()}
        except (TypeError, KeyError, AttributeError, IndexError):
            raise TypeError(f"qstate must be a dict of grids, got {_sketch(qstate)}. {cure}.") from None
        expected = {f"weights/{path}": (str(w.spec.dtype), w.counts) for path, w in self.weights.items()}
        expected |= {f"activations/{n}": (str(a.spec.dtype), a.stack + a.counts) for n, a in self.activations.items()}
        _check_shapes("qstate", found, expected, cure)

    def check_qmodel(self, qmodel: Any) -> None:
        cure = "Pass what convert returned, from a plan with the same model and recipe"
        if not (isinstance(qmodel, Mapping) and set(qmodel) == {"params", "activations"}):
            raise TypeError(f"qmodel must be a dict of 'params' and 'activations', got {_sketch(qmodel)}. {cure}.")

        def describe(value: Any) -> Any:
            if isinstance(value, QTensor):
                return f"{value.dtype}{list(value.shape)} with {list(grid_of(value).counts)} scales"
            return f"{value.dtype}{list(value.scale.shape)}" if isinstance(value, QParams) else np.shape(value)

        expected: dict[str, Any] = {f"params/{path}": aval.shape for path, aval in zip(self.paths, self.avals)}
        for path, weight in self.weights.items():
            expected[f"params/{path}"] = f"{weight.spec.dtype}{list(weight.shape)} with {list(weight.counts)} scales"
        for name, activation in self.activations.items():
            expected[f"activations/{name}"] = f"{activation.spec.dtype}{list(activation.stack + activation.counts)}"
        found = {f"{kind}/{name}": describe(value) for kind in qmodel for name, value in qmodel[kind].items()}
        _check_shapes("qmodel", found, expected, cure)


def draw_up(fn: Callable[..., Any], recipe: Recipe, params: Split, call: Split) -> Blueprint:
    paths = params.structure.paths()
    if twice := [path for path, count in collections.Counter(paths).items() if count > 1]:
        raise ValueError(f"params has two arrays with the path {twice[0]!r}. Rename a key.")
    program = trace(fn, recipe, params, paths, call, {})
    if not program.candidates:
        reasons = "".join(f"\n  {site}: {reason}" for site, reason in program.skipped)
        raise ValueError(
            "fn has no dot or convolution with an array of params, so there is nothing to quantize. "
            f"It is called as fn(params, *args), and must multiply its weights as they are stored there.{reasons}"
        )
    for glob, _ in recipe.rules:
        if not any(matches(glob, *candidate) for candidate in program.candidates):
            listed = "".join(f"\n  {name}" for name, _ in program.candidates)
            raise ValueError(f"The rule {glob!r} matches no site. Change it to match one of:{listed}")
    sites = list(program.body.sites())
    weights: dict[str, Weight] = {}
    for site in sites:
        weights.setdefault(site.view.path, Weight(site.weights, *program.layouts[site.name], site.fan_in))
    _check_shared_weights(program, weights)
    activations = {s.name: activation_of(s, s.activations) for s in sites if s.activations and s.is_static}
    avals = tuple(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True)) for x in params.arrays)
    names, skipped = tuple(site.name for site in sites), tuple(program.skipped)
    return Blueprint(recipe, paths, fn, params.structure, avals, weights, activations, names, _uses(program), skipped)


def _uses(program: Program) -> dict[str, list[Spec | None]]:
    """For each parameter that is multiplied, the activations of its sites in their order."""
    uses: dict[str, list[Spec | None]] = {path: [] for _, path in program.candidates}
    for site in program.body.sites():
        uses[site.view.path].append(site.activations)
    return uses


def _check_shared_weights(program: Program, weights: dict[str, Weight]) -> None:
    sites = {site.name: site for site in program.body.sites()}
    for name, path in program.candidates:
        ruled_out = any(site == name and reason.startswith("the rule") for site, reason in program.skipped)
        if path in weights and (ruled_out or (name in sites and sites[name].weights != weights[path].spec)):
            raise ValueError(
                f"The rules give the uses of {path!r} different weights, at {name!r}, but a parameter is stored "
                "once. Match it by its path, or let the rules differ only in activations."
            )


def calls(batches: Iterable[Any], kwargs: dict[str, Any], description: str) -> Iterator[Split]:
    """Each batch as the arguments of one call. A batch that is no tuple or list is the only argument."""
    if isinstance(batches, jax.Array | np.ndarray | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of argument tuples, got {_sketch(batches)}. Write [(x,)].")
    for batch in progress(batches, description):
        yield split((tuple(batch) if isinstance(batch, tuple | list) else (batch,), kwargs), "batches")


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def _sketch(value: Any) -> str:
    return f"a dict with the keys {list(value)[:4]}" if isinstance(value, Mapping) else type(value).__name__


def _check_shapes(name: str, found: dict[str, Any], expected: Mapping[str, Any], cure: str) -> None:
    for key in (*expected, *found):
        if found.get(key) != expected.get(key):
            has, needs = (shapes.get(key, "nothing") for shapes in (found, expected))
            raise ValueError(f"{name} does not fit this plan: at {key!r} it has {has}, where {needs} belongs. {cure}.")

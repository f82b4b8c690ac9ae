"""What `prepare` decides from the example, and tracing the model again so that those decisions hold."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.core.grid import Grid
from jaxq.core.qtensor import QTensor, assemble
from jaxq.model import mistakes, pipeline, printing
from jaxq.model.pipeline import Program
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import Recipe, Spec, matches
from jaxq.model.sites import Activation, Weight
from jaxq.model.trace import holds_qtensor
from jaxq.model.trees import Partitioned, Structure
from jaxq.ops.packing import pack


@dataclasses.dataclass(frozen=True)
class PreparedModel:
    """It holds no array. Two are equal if they are one function, which traced to one graph."""

    recipe: Recipe
    fingerprint: str
    fn: Callable[..., Any] = dataclasses.field(hash=False)
    structure: Structure = dataclasses.field(hash=False)
    avals: dict[str, jax.ShapeDtypeStruct] = dataclasses.field(hash=False)  # of every array of params, by path
    tied: dict[str, str] = dataclasses.field(hash=False)  # the other paths of a weight's own array -> the weight's
    weights: dict[str, Weight] = dataclasses.field(compare=False)
    activations: dict[str, Activation] = dataclasses.field(compare=False)
    sites: tuple[str, ...] = dataclasses.field(compare=False)
    # For each parameter that is multiplied, its sites' activations.
    uses: dict[str, list[Spec | None]] = dataclasses.field(compare=False)
    in_float: tuple[InFloat, ...] = dataclasses.field(compare=False)
    state: frozenset[str] = dataclasses.field(compare=False)
    returns_qtensors: bool = dataclasses.field(compare=False)
    graph_text: str = dataclasses.field(compare=False)

    def program(self, params: Partitioned, call: Partitioned) -> Program:
        """The model traced for this call, whose shapes and flags may differ from the example's."""
        known = {path: path in self.weights for path in self.uses}
        program = pipeline.build(self.fn, self.recipe, params, call, self.state, known)
        for site in program.sites:
            calibrated = site.calibrated()
            if site.view.path not in self.weights or (calibrated and calibrated != self.activations.get(site.name)):
                raise ValueError(
                    f"This call reaches the site {site.name!r} in a way that the example given to prepare did not. "
                    "Prepare with an example that uses every layer, or add a rule that leaves this site in float."
                )
        _check_shared_weights(program, self.weights)
        self._check_uses(program)
        return program

    def _check_uses(self, program: Program) -> None:
        """Sites are told apart by their order, so with one missing the next would get its grid."""
        expected = {*(site.name for site in program.sites), *(entry.site for entry in self.in_float)}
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


def prepare_model(fn: Callable[..., Any], recipe: Recipe, params: Partitioned, call: Partitioned) -> PreparedModel:
    paths = params.structure.paths()
    if twice := [path for path, count in collections.Counter(paths).items() if count > 1]:
        raise ValueError(f"params has two arrays with the path {twice[0]!r}. Rename a key.")
    program = pipeline.build(fn, recipe, params, call)
    _check_candidates(program, recipe)
    weights: dict[str, Weight] = {}
    for site in program.sites:
        weights.setdefault(site.view.path, site.stored)
    _check_shared_weights(program, weights)
    mistakes.warn_of_lost_updates(fn, call, program.lost_updates)

    tied = _tied(dict(zip(paths, params.arrays)), weights, program)
    quantized = program.quantized({path: _shapes(weights[tied.get(path, path)]) for path in (*weights, *tied)})
    names = {quantized.codes.get(value, value): path for path, value in program.parameters.items()}
    names |= dict(zip(program.graph.inputs[len(paths) :], mistakes.argument_names(fn, call)))
    names |= {value: f"grid of {site}" for site, value in quantized.grids.items()}
    dequantized = {entry.site for entry in quantized.in_float}
    return PreparedModel(
        recipe,
        printing.fingerprint(program.graph),
        fn,
        params.structure,
        {
            path: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))
            for path, x in zip(paths, params.arrays)
        },
        tied,
        weights,
        {site.name: calibrated for site in program.sites if (calibrated := site.calibrated())},
        tuple(site.name for site in program.sites if site.name not in dequantized),
        _uses(program),
        in_float_of(program, quantized.in_float, tied),
        program.state,
        holds_qtensor(program.result.skeleton()),
        printing.as_text(quantized.graph, names),
    )


def in_float_of(program: Program, dequantized: list[InFloat], tied: dict[str, str]) -> tuple[InFloat, ...]:
    """All that stays in float, once the last pass has named the `dequantized` sites."""

    def retold(entry: InFloat) -> InFloat:
        is_tied_table = entry.reason is Reason.LOOKED_UP and entry.site in tied
        return InFloat(entry.site, Reason.LOOKED_UP_TIED, (tied[entry.site],)) if is_tied_table else entry

    return *map(retold, program.in_float), *dequantized


def _tied(arrays: dict[str, Any], weights: dict[str, Weight], program: Program) -> dict[str, str]:
    """A path that is multiplied has its own rule and grid, and a shape that two paths share is no array."""
    owners = {
        id(arrays[path]): path for path in reversed(weights) if not isinstance(arrays[path], jax.ShapeDtypeStruct)
    }
    apart = program.state | {path for _, path in program.candidates}
    return {path: owners[id(array)] for path, array in arrays.items() if id(array) in owners and path not in apart}


@functools.lru_cache(maxsize=256)
def _shapes(weight: Weight) -> QTensor:
    """A converted weight with no data."""
    (counts, blocks), dtype = weight.granularity.layout(weight.shape), weight.spec.dtype

    def make() -> QTensor:
        grid = Grid(jnp.ones(counts, jnp.float32), jnp.zeros(counts, jnp.int32), dtype, blocks)
        return pack(assemble(jnp.zeros(weight.shape, grid.element.storage), grid))

    return jax.eval_shape(make)


def _uses(program: Program) -> dict[str, list[Spec | None]]:
    uses: dict[str, list[Spec | None]] = {path: [] for _, path in program.candidates}
    for site in program.sites:
        uses[site.view.path].append(site.activations)
    return uses


def _check_candidates(program: Program, recipe: Recipe) -> None:
    if not program.candidates:
        reasons = "".join("\n  {}: {}".format(*entry.skipped()) for entry in program.in_float)
        raise ValueError(
            "fn has no dot or convolution with an array of params, so there is nothing to quantize. "
            f"It is called as fn(params, *args), and must multiply its weights as they are stored there.{reasons}"
        )
    for glob, _ in recipe.rules:
        if not any(matches(glob, *candidate) for candidate in program.candidates):
            listed = "".join(f"\n  {name}" for name, _ in program.candidates)
            raise ValueError(f"The rule {glob!r} matches no site. Change it to match one of:{listed}")


def _check_shared_weights(program: Program, weights: dict[str, Weight]) -> None:
    specs = {site.name: site.stored.spec for site in program.sites}
    ruled_out = {entry.site for entry in program.in_float if entry.reason is Reason.RULE}
    for name, path in program.candidates:
        if path in weights and (name in ruled_out or specs.get(name, weights[path].spec) != weights[path].spec):
            raise ValueError(
                f"The rules give the uses of {path!r} different weights, at {name!r}, but a parameter is stored "
                "once. Match it by its path, or let the rules differ only in activations."
            )

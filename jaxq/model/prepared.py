"""What `prepare` decides from the example, and tracing the model again so that those decisions hold."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QType
from jaxq.model import mistakes, pipeline, printing
from jaxq.model.given import as_floats, traced_in_place_of
from jaxq.model.integer_ops import FoldLayout, bias_key, smoothing_key
from jaxq.model.mostly_float import warn_if_mostly_float
from jaxq.model.moves import View
from jaxq.model.pipeline import Program
from jaxq.model.qstate import converted_weight
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import Recipe, Spec, matches
from jaxq.model.sites import Activation, InputLayout, Weight
from jaxq.model.stored import AS_PLANNED, Stored
from jaxq.model.tables import choose_tables
from jaxq.model.trace import holds_qtensor
from jaxq.model.trees import Partitioned, Structure


@dataclasses.dataclass(frozen=True)
class PreparedModel:
    """It holds no array. Two are equal if they are one function, which traced to one graph."""

    recipe: Recipe
    fingerprint: str
    stored: Stored  # how the model that it was fitted to differs from the recipe's own
    fn: Callable[..., Any] = dataclasses.field(hash=False)
    structure: Structure = dataclasses.field(hash=False)
    avals: dict[str, jax.ShapeDtypeStruct] = dataclasses.field(hash=False)  # of every array of params, by path
    tied: dict[str, str] = dataclasses.field(hash=False)  # the other paths of a weight's own array -> the weight's
    given: dict[str, QType] = dataclasses.field(hash=False)  # the weights that are QTensors already
    weights: dict[str, Weight] = dataclasses.field(compare=False)
    activations: dict[str, Activation] = dataclasses.field(compare=False)
    sites: tuple[str, ...] = dataclasses.field(compare=False)
    # For each parameter that is multiplied, its sites' activations.
    uses: dict[str, list[Spec | None]] = dataclasses.field(compare=False)
    tables: tuple[str, ...] = dataclasses.field(compare=False)  # the weights that are only looked up
    in_float: tuple[InFloat, ...] = dataclasses.field(compare=False)
    state: frozenset[str] = dataclasses.field(compare=False)
    returns_qtensors: bool = dataclasses.field(compare=False)
    graph_text: str = dataclasses.field(compare=False)
    # Of a full-integer model. `convert` traces the example's shapes again, to learn how to fold.
    folds: dict[str, FoldLayout] = dataclasses.field(compare=False)
    wiring: dict[str, Any] = dataclasses.field(compare=False)
    # The shapes that `prepare` got, of the call and of params, and for each path the first with the very same array.
    example: Partitioned = dataclasses.field(compare=False)
    example_params: Partitioned = dataclasses.field(compare=False)
    same_array: dict[str, str] = dataclasses.field(compare=False)
    # By the site's name or, if it is smoothed, its vector's.
    inputs: dict[str, InputLayout] = dataclasses.field(compare=False)
    smoothing: dict[str, float] = dataclasses.field(compare=False)  # what the recipe asks of each vector
    apart: dict[str, tuple[View, Shape]] = dataclasses.field(compare=False)  # the last of `avals`: single layers
    _fitted: dict[Stored, "PreparedModel"] = dataclasses.field(compare=False, default_factory=dict, init=False)

    def fitted(self, stored: Stored) -> "PreparedModel":
        """The example prepared again, for a stored model that differs from this one in this way."""
        if stored == AS_PLANNED:
            return self
        if stored not in self._fitted:
            example = self.example_params, self.example, self.same_array
            self._fitted[stored] = _prepared(self.fn, self.recipe, *example, stored)
        return self._fitted[stored]

    def arrays(self, params: Partitioned) -> dict[str, Any]:
        """By path, with the layers that are stored apart."""
        arrays = dict(zip(self.avals, params.arrays))
        return arrays | {path: view.at(arrays[view.path], layer) for path, (view, layer) in self.apart.items()}

    def program(self, params: Partitioned, call: Partitioned) -> Program:
        """The model traced for this call, whose shapes and flags may differ from the example's."""
        quantized = self.weights.keys() | self.given.keys()
        known = {path: path in quantized for path in self.uses}
        smoothed = {self.inputs[name].view.path for name in self.smoothing}
        params = Partitioned(list(map(traced_in_place_of, params.arrays, self.avals.values())), params.structure)
        decided = self.given, self.stored, self.state, known, smoothed
        program = pipeline.build(self.fn, self.recipe, params, call, *decided)
        self._check_smoothing(program, smoothed)
        activations = program.activations()
        self._check_wiring(program, activations)
        for site in program.sites:
            calibrated = activations.get(site.name)
            if site.view.path not in quantized or (calibrated and calibrated != self.activations.get(site.name)):
                raise ValueError(
                    f"This call reaches the site {site.name!r} in a way that the example given to prepare did not. "
                    "Prepare with an example that uses every layer, or add a rule that leaves this site in float."
                )
        _check_shared_weights(program, self.weights)
        self._check_uses(program)
        return pipeline.with_padding(program, call) if call.structure.padding else program

    def _check_smoothing(self, program: Program, smoothed: set[str]) -> None:
        planned = {self.inputs[name]: name for name in self.smoothing}
        read = {value for node in program.graph.nodes for value in node.reads()}.union(program.graph.outputs)
        wrong = [path for path in smoothed - program.only_multiplied if program.parameters.get(path) in read]
        unknown = [site for site in program.sites if site.layout not in self.inputs.values()] if smoothed else []
        wrong += [site.view.path for site in unknown if site.view.path in smoothed]
        if wrong := wrong + list(program.assigned.apart.keys() - self.apart.keys()):
            raise ValueError(
                f"This call reads {wrong[0]!r} in a way that the example given to prepare did not, and it is stored "
                "for that example's use. Prepare with an example that has every use, or a plan for this call."
            )
        for site in program.sites:  # a call may reach only the later one of two sites that share a vector
            site.product.attributes["smoothing"] = planned.get(site.layout)

    def _check_wiring(self, program: Program, activations: dict[str, Activation]) -> None:
        shared = [{name: a for name, a in found.items() if a.shared} for found in (activations, self.activations)]
        for found, planned in (program.flow.wiring(), self.wiring), shared:
            if differing := [name for name in found | planned if found.get(name) != planned.get(name)]:
                raise ValueError(
                    f"This call differs at {differing[0]!r} from the example given to prepare, but a full-integer "
                    "plan fixes its ops and what is folded into them. Use the example's flags and Python numbers, "
                    "with batch norm's statistics frozen in training too, or prepare a plan for this call."
                )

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
    # Ties are found by array identity, so ShapeDtypeStructs never tie.
    arrays = {path: x for path, x in zip(paths, params.arrays) if not isinstance(x, jax.ShapeDtypeStruct)}
    first = {id(x): path for path, x in reversed(arrays.items())}
    return _prepared(fn, recipe, params, call, {path: first[id(x)] for path, x in arrays.items()}, AS_PLANNED)


def _prepared(
    fn: Callable[..., Any],
    recipe: Recipe,
    params: Partitioned,
    call: Partitioned,
    same_array: dict[str, str],
    stored: Stored,
) -> PreparedModel:
    paths = params.structure.paths()
    with carriers_are_leaves(False):
        example_params = jax.eval_shape(lambda params: params, params)
    with carriers_are_leaves(True):
        example = jax.eval_shape(lambda call: call, call)
    given = {path: x for path, x in zip(paths, params.arrays) if isinstance(x, QTensor)}
    if given and recipe.full_integer:
        raise ValueError(
            f"full_integer folds into float weights, but {min(given)!r} is a QTensor. Dequantize it in params, or "
            "multiply it with jaxq.matmul, which the plan then runs as it is."
        )
    params, types = as_floats(params, call), {path: q.dtype for path, q in given.items()}
    program = pipeline.build(fn, recipe, params, call, types, stored)
    weights: dict[str, Weight] = {}
    for site in (site for site in program.sites if site.view.path not in given):
        weights.setdefault(site.view.path, site.stored)
    multiplied = {path for _, path in program.candidates}
    lookups = {path: lookup for path, lookup in program.lookups.items() if path not in multiplied}
    float_lookups = {path: lookup for path, lookup in lookups.items() if path not in given}
    chosen, impossible = choose_tables(float_lookups, recipe, _tied(same_array, weights, program), stored)
    weights, tables = chosen | weights, (*chosen, *(path for path in lookups if path in given))
    _check_shared_weights(program, weights)

    folds = program.flow.folds()
    smoothing = {site.smoothing: site.smooth for site in reversed(program.sites) if site.smoothing}
    if taken := set(paths).intersection([*map(bias_key, folds), *map(smoothing_key, smoothing)]):
        needs = "a folded bias" if folds else "smoothing"
        raise ValueError(f"params has an array with the path {min(taken)!r}, which {needs} needs. Rename a key.")
    tied = _tied(same_array, weights, program)
    quantized = program.quantized({path: _shapes(weights[tied.get(path, path)]) for path in (*weights, *tied)} | given)
    names = {quantized.codes.get(value, value): path for path, value in program.parameters.items()}
    names |= dict(zip(program.graph.inputs[len(program.parameters) :], mistakes.argument_names(fn, call)))
    names |= {value: f"grid of {site}" for site, value in quantized.grids.items()}
    names |= {value: key for key, value in quantized.vectors.items()}
    sites = [op.name for op in program.flow.ops if op.name] or [site.name for site in program.sites]
    apart = program.assigned.apart
    dequantized = {entry.site for entry in quantized.in_float}
    in_float = in_float_of(program, quantized.in_float, tied, tables, impossible)
    model = PreparedModel(
        recipe,
        printing.fingerprint(program.graph),
        stored,
        fn,
        params.structure,
        {
            path: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))
            for path, x in [*zip(paths, params.arrays), *((path, x.value) for path, x in apart.items())]
        },
        tied,
        types,
        weights,
        program.activations(),
        tuple(name for name in (*tables, *sites) if name not in dequantized),
        _uses(program),
        tables,
        in_float,
        program.state,
        holds_qtensor(program.result.skeleton()),
        printing.as_text(quantized.graph, names),
        folds,
        program.flow.wiring(),
        example,
        example_params,
        same_array,
        {site.smoothing or site.name: site.layout for site in program.sites if not site.view.has_traced_index},
        smoothing,
        {path: (view, layer) for path, (view, layer, _) in apart.items()},
    )
    if stored == AS_PLANNED:  # Otherwise the recipe and fn were checked when the plan was made.
        _check_candidates(program, recipe, bool(tables) or holds_qtensor(params.structure.skeleton()))
        mistakes.warn_of_lost_updates(fn, call, program.lost_updates)
        warn_if_mostly_float(model, program.candidates)
    return model


def in_float_of(
    program: Program,
    dequantized: list[InFloat],
    tied: dict[str, str],
    tables: Collection[str],
    planned: Iterable[InFloat],
) -> tuple[InFloat, ...]:
    """All that stays in float, once the last pass has named the `dequantized` sites.

    `planned` names, among others, the tables that a rule asked for in vain.
    """
    scattered = {entry.site: entry for entry in planned if entry.reason is Reason.SCATTERED}

    def retold(entry: InFloat) -> InFloat:
        if entry.site in tied and entry.site in program.lookups:
            return InFloat(entry.site, Reason.LOOKED_UP_TIED, (tied[entry.site],))
        return scattered.get(entry.site, entry) if entry.reason is Reason.LOOKED_UP else entry

    return *(retold(entry) for entry in program.in_float if entry.site not in tables), *dequantized


def _tied(same_array: dict[str, str], weights: dict[str, Weight], program: Program) -> dict[str, str]:
    """A path that is multiplied has its own rule and grid, so it is tied to no other."""
    scaled = {layout.view.path for layout in program.flow.folds().values() if layout.scales}
    scaled |= {site.view.path for site in program.sites if site.smoothing}
    scaled |= {view.path for view, *_ in program.assigned.apart.values()}
    owners = {same_array[path]: path for path in reversed(weights) if path not in scaled and path in same_array}
    apart = program.state | weights.keys() | {path for _, path in program.candidates}
    return {path: owners[first] for path, first in same_array.items() if first in owners and path not in apart}


@functools.lru_cache(maxsize=256)
def _shapes(weight: Weight) -> QTensor:
    """A converted weight with no data."""
    entry = {"log_scale": jax.ShapeDtypeStruct(weight.counts, jnp.float32)}
    floats = jax.ShapeDtypeStruct(weight.shape, jnp.float32)
    return jax.eval_shape(functools.partial(converted_weight, weight=weight), floats, entry)


def _uses(program: Program) -> dict[str, list[Spec | None]]:
    uses: dict[str, list[Spec | None]] = {path: [] for _, path in program.candidates}
    for site in program.sites:
        uses[site.view.path].append(site.activations)
    return uses


def _check_candidates(program: Program, recipe: Recipe, has_other_codes: bool) -> None:
    if not program.candidates and not has_other_codes:
        reasons = "".join("\n  {}: {}".format(*entry.skipped()) for entry in program.in_float)
        raise ValueError(
            "fn has no dot or convolution with an array of params, so there is nothing to quantize. "
            f"It is called as fn(params, *args), and must multiply its weights as they are stored there.{reasons}"
        )
    candidates = list(dict.fromkeys(program.candidates + [(x, x) for x in (*program.flow.names, *program.lookups)]))
    # A rule of None may also name a parameter that stays in float anyway, which says that this is meant.
    in_float = [(entry.site, entry.site) for entry in program.in_float if entry.site in program.parameters]
    for glob, own in recipe.rules:
        named = candidates if own else candidates + in_float
        if glob not in program.assigned.matched and not any(matches(glob, *candidate) for candidate in named):
            if left := [entry for entry in program.in_float if matches(glob, entry.site, entry.site)]:
                site, reason = left[0].skipped()
                raise ValueError(f"The rule {glob!r} matches no site, since {site!r} stays in float: {reason}.")
            stacks = {site.name: f", or a layer of its {list(site.stack)}" for site in program.sites if site.stack}
            listed = "".join(f"\n  {name}{stacks.get(name, '')}" for name, _ in candidates)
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

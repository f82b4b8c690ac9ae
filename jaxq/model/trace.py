"""Reading a model's jaxpr: which products have a weight, and which stay in float."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, primitives

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.granularity import Shape
from jaxq.model.recipe import Recipe, rule_for
from jaxq.model.sites import Site, roles
from jaxq.model.trees import Split, Structure, split
from jaxq.model.unfuse import unfused
from jaxq.model.views import Groups, Move, View, is_float, moves_of, shape_of, stored_layout

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot")
_CALLS = {
    primitives.jit_p: "call",
    primitives.closed_call_p: "call",
    primitives.remat_p: "checkpoint",
    primitives.scan_p: "scan",
    primitives.while_p: "while",
    primitives.cond_p: "cond",
}


class Skipped(NamedTuple):
    """A product or a lookup table that stays in float."""

    site: str
    reason: str


class Derived(NamedTuple):
    """A value computed from parameters alone, but not by moving one about."""

    paths: tuple[str, ...]
    how: str


Origin = View | Derived | None


class Step(NamedTuple):
    """An equation with what the interpreter must know about it. With no `kind` it is bound as it is."""

    eqn: JaxprEqn
    kind: str = ""
    site: Site | None = None
    bodies: tuple["Body", ...] = ()


class Body(NamedTuple):
    """One use of a jaxpr. Two calls of one jitted layer share a jaxpr, but not their sites."""

    jaxpr: Any
    steps: list[Step]

    def sites(self) -> Iterator[Site]:
        for step in self.steps:
            if step.site is not None:
                yield step.site
            for body in step.bodies:
                yield from body.sites()


class Program(NamedTuple):
    """A model, traced for one signature."""

    body: Body
    output: Structure
    skipped: list[Skipped]
    candidates: list[tuple[str, str]]  # the name and path of all that a rule can match
    layouts: dict[str, tuple[Shape, Groups]]  # by site
    returned: dict[int, int]  # the outputs that are a parameter itself, and which


def trace(
    fn: Callable[..., Any], recipe: Recipe, params: Split, paths: Sequence[str], call: Split, known: Mapping[str, bool]
) -> Program:
    """`call` holds the arguments and keyword arguments. `known` says which paths an earlier trace quantized."""
    outputs = []

    def flat(params: Split, call: Split) -> list[Any]:
        args, kwargs = call.merge()
        outputs.append(split(fn(params.merge(), *args, **kwargs), "fn's result"))
        return outputs[0].arrays

    with carriers_are_leaves(True):
        jaxpr = jax.make_jaxpr(flat)(params, call)
    origins: list[Origin] = [View(path) if is_float(var) else None for path, var in zip(paths, jaxpr.jaxpr.invars)]
    reader = _Reader(recipe, known)
    body, _ = reader.read(jaxpr, origins + [None] * len(call.arrays), 0, None)
    multiplied = {path for _, path in reader.candidates}
    skipped = reader.skipped + [Skipped(*pair) for pair in reader.other_uses.items() if pair[0] not in multiplied]
    given = dict(zip(map(id, jaxpr.jaxpr.invars), range(len(paths))))
    returned = {i: given[id(var)] for i, var in enumerate(jaxpr.jaxpr.outvars) if id(var) in given}
    return Program(body, outputs[0].structure, skipped, reader.candidates, reader.layouts, returned)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it was closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carried)


@dataclasses.dataclass
class _Reader:
    recipe: Recipe
    known: Mapping[str, bool]
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    candidates: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    layouts: dict[str, tuple[Shape, Groups]] = dataclasses.field(default_factory=dict)
    other_uses: dict[str, str] = dataclasses.field(default_factory=dict)  # by path, as a reason to stay in float
    uses: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def read(self, closed: Any, given: Sequence[Origin], depth: int, sealed: str | None) -> tuple[Body, list[Origin]]:
        """`depth` counts the enclosing scans. `sealed` names an enclosing primitive that cannot be rebuilt."""
        jaxpr, _ = opened(closed)
        origins: dict[Any, Origin] = dict(zip(jaxpr.invars, given))
        from_data = {var for var, origin in origins.items() if origin is None}
        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

        def origin_of(var: Any) -> Origin:
            return None if isinstance(var, Literal) else origins.get(var)

        steps = []
        for eqn in jaxpr.eqns:
            eqn = eqn if sealed else unfused(eqn, makers, lambda var: isinstance(origin_of(var), View))
            found = list(map(origin_of, eqn.invars))
            step, results = self.step(eqn, found, depth, sealed)
            reads_data = any(not isinstance(var, Literal) and var in from_data for var in eqn.invars)
            if results is None:
                results = [None if reads_data else _derived(found, eqn.primitive.name)] * len(eqn.outvars)
            if reads_data:
                from_data.update(var for var, origin in zip(eqn.outvars, results) if origin is None)
            origins.update(zip(eqn.outvars, results))
            steps.append(step)
        return Body(closed, steps), list(map(origin_of, jaxpr.outvars))

    def step(
        self, eqn: JaxprEqn, found: list[Origin], depth: int, sealed: str | None
    ) -> tuple[Step, list[Origin] | None]:
        name, params, first = eqn.primitive.name, eqn.params, found[0] if found else None
        if name in _PRODUCTS:
            site = self.site(eqn, found[:2], sealed)
            return Step(eqn, "" if site is None else "site", site), None
        if isinstance(first, View) and (moves := moves_of(eqn)) is not None:
            return Step(eqn, "view"), [first.then(*made) for made in moves]
        if isinstance(first, View) and name == "gather":
            self.other_uses[first.path] = "it is looked up by index, and never multiplied as it is stored"
            return Step(eqn, "gather"), None

        kind = None if params.get("branches_platforms") else _CALLS.get(eqn.primitive)
        inner: list[tuple[Any, Sequence[Origin]]]
        if kind == "scan":
            constants, carried = scan_counts(eqn)
            inside = found[:constants] + [_derived([origin], "a loop") for origin in found[constants:][:carried]]
            for origin, var in list(zip(found, eqn.invars))[constants + carried :]:
                layer = Move("scan", shape_of(var), shape_of(var)[1:], depth)
                inside.append(origin.then(layer) if isinstance(origin, View) else origin)
            inner, depth = [(params["jaxpr"], inside)], depth + 1
        elif kind == "while":
            tested, used = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = [_derived([origin], "a loop") for origin in found[used:]]
            self.read(params["cond_jaxpr"], found[:tested] + carry, depth, "the condition of a while loop")
            inner = [(params["body_jaxpr"], found[tested:used] + carry)]
        elif kind == "cond":
            inner = [(branch, found[1:]) for branch in params["branches"]]
        elif kind:
            inner = [(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], found)]
        else:
            for jaxpr in jaxprs_in_params(params):
                count = len(jaxpr.invars)
                self.read(jaxpr, found if count == len(found) else [None] * count, depth, name)
            return Step(eqn), None

        bodies, results = zip(*(self.read(jaxpr, given, depth, sealed) for jaxpr, given in inner))
        has_sites = any(True for body in bodies for _ in body.sites())
        if kind == "call":
            return Step(
                eqn, kind if has_sites or any(isinstance(o, View) for o in found) else "", None, bodies
            ), results[0]
        return Step(eqn, kind if has_sites else "", None, bodies), None

    def named(self, base: str) -> str:
        self.uses[base] += 1
        return base if self.uses[base] == 1 else f"{base}#{self.uses[base]}"

    def site(self, eqn: JaxprEqn, found: list[Origin], sealed: str | None) -> Site | None:
        def rank(side: int) -> tuple[Any, ...]:
            origin, shape = found[side], shape_of(eqn.invars[side])
            is_view = isinstance(origin, View)
            is_kernel = side == 1 and eqn.primitive.name != "dot_general"
            known = isinstance(origin, View) and self.known.get(origin.path, False)
            batch_of_one = len(shape) > 2 and shape[0] == 1  # as learned queries are, when broadcast to the example
            return is_view, origin is not None, is_kernel, known, not batch_of_one, math.prod(shape), side

        side = max(0, 1, key=rank)
        origin = found[side]
        if origin is None:
            shapes = " and ".join(str(list(shape_of(var))) for var in eqn.invars[:2])
            place = f", after {self.candidates[-1][0]}" if self.candidates else ""
            reason = f"neither operand is a float array of params ({shapes}{place})"
            self.skipped.append(Skipped(self.named(f"({eqn.primitive.name})"), reason))
            return None
        path, *inputs = origin.paths if isinstance(origin, Derived) else (origin.path,)
        self.other_uses |= dict.fromkeys(inputs, f"a weight is computed from it and {path}")
        if isinstance(other := found[1 - side], View):
            self.other_uses[other.path] = f"it is multiplied by {path}, which is taken as the weight"
        name = self.named(path if isinstance(origin, View) else f"{path} (computed)")
        self.candidates.append((name, path))
        glob, recipe = rule_for(self.recipe, name, path)
        if recipe is None:
            reason = f"the rule {glob!r} leaves it in float"
        elif isinstance(origin, Derived):
            reason = f"the weight is computed, by {origin.how}: store the result in params to quantize it"
        elif sealed is not None:
            reason = f"it is inside {sealed}, which is run as it is"
        elif not (reason := _unsupported(eqn, side)):
            site = Site(name, eqn, side, origin, recipe.weights, recipe.activations)
            if (layout := stored_layout(origin, site.weight.shape, site.weight_groups())) is None:
                reason = "a reshape scatters the values that would share a scale: use granularity='tensor'"
            elif self.known.get(path, True):
                self.layouts[name] = layout
                return site
            else:
                reason = "it stayed in float for the example given to prepare"
        self.skipped.append(Skipped(name, reason))
        return None


def _derived(origins: Iterable[Origin], how: str) -> Derived | None:
    """What an op called `how` makes of them. The first op to compute keeps the blame."""
    found = [Derived((origin.path,), how) if isinstance(origin, View) else origin for origin in filter(None, origins)]
    paths = dict.fromkeys(path for origin in found for path in origin.paths)
    return Derived(tuple(paths), found[0].how) if found else None


def _unsupported(eqn: JaxprEqn, side: int) -> str:
    """Why a product with a weight cannot be quantized, if it cannot."""
    name = eqn.primitive.name
    if name not in _PRODUCTS[:2]:
        return f"{name} has no integer form"
    if not all(map(is_float, (*eqn.invars, *eqn.outvars))):
        return "its operands are not both real floats"
    if name != "dot_general" and (side == 0 or eqn.params["batch_group_count"] != 1 or len(roles(eqn, 1).shape) < 3):
        return "only a convolution's kernel can be a weight, with a spatial axis and no batch groups"
    if not roles(eqn, side).contracted or not math.prod(roles(eqn, side).shape):
        return "it sums over nothing"
    return ""

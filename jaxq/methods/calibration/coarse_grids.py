"""Finding, in calibration, the shared grids whose steps would erase a part of their values.

A grid is as wide as its largest values. But a slice of it, a part of a concatenation or what is left after a relu may
be far narrower. And a softmax tells its scores apart on a scale of one, however far down a mask has pushed some of
them. The *detail* of a value is the narrowest such range that depends on it, in the value's own units.
"""

import collections
import dataclasses
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate import ranges
from jaxq.calibrate.spec import Spec
from jaxq.collect.statistic import Statistic
from jaxq.core import checks
from jaxq.core.devices import replicated
from jaxq.core.warn import listed, warn
from jaxq.graph.evaluate import Scope, States
from jaxq.graph.nodes import ControlFlow, Graph, Node, Value
from jaxq.graph.uses import rearranges, region_edges
from jaxq.planning.activation_grids import Layers
from jaxq.planning.integer.ops import IntegerGroup, widest
from jaxq.planning.integer.rounded_readers import CURVES, PLACES_VALUES, SUMS
from jaxq.planning.program import Program

# This limits the ratio of a grid's width to its detail. At 8 bits, it leaves 4 bits for the detail.
_LARGEST_RATIO = 16
BATCHES = "batches"  # Under this key, the states of `ValueExtremes` hold a list of each batch's `Extremes`.
_EXPONENTIALS = ("softmax", "sigmoid", "logistic", "exp")
_DETAIL_OF_AN_EXPONENT = 4.0  # A sigmoid's slope is a quarter at most, and its values span one.


class Link(NamedTuple):
    """An edge along which an error in `source` reaches `result`."""

    source: Value
    result: Value
    node: Node


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extremes:
    """The extremes of one batch. Values are named by their row in `table`, so that this can pass through a callback."""

    # How far each value reaches below and above zero, and whether it holds an infinity on either side.
    table: Any
    # The source, the result and the op of each link, and over how many values that op sums.
    links: tuple[tuple[int, int, str, int], ...] = dataclasses.field(metadata={"static": True})
    # Each grid's name, the values that set its range, and all the values on it.
    grids: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})


class _Watched(NamedTuple):
    observed: list[Value]
    layers: Layers = Layers()  # All layers of a stack share one state.


@dataclasses.dataclass(frozen=True)
class ValueExtremes(Statistic[_Watched]):
    """Collects the extremes of each value that a full-integer model holds as codes, and of those its errors reach."""

    def subjects(self, program: Program) -> Iterable[tuple[str, _Watched]]:
        return _watch_of(program).subjects.items() if program.flow.grids else ()

    def shapes(self, subject: _Watched) -> Any:
        return jax.ShapeDtypeStruct((4,), jnp.float32)

    def update(self, subject: _Watched, state: Array, x: Array, given: None, scope: Scope) -> Array:
        values, finite = ranges.counted(replicated(x))
        sides = jnp.where(finite, -values, 0), jnp.where(finite, values, 0), ~finite & (values < 0), values == np.inf
        # One reduction for all four compiles several times faster than one for each.
        floats, axes = tuple(side.astype(jnp.float32) for side in sides), tuple(range(values.ndim))
        found = lax.reduce(floats, (np.float32(0),) * 4, lambda a, b: tuple(map(jnp.maximum, a, b)), axes)
        return jnp.maximum(state, jnp.stack(found))

    def after_batch(self, program: Program, states: States) -> States:
        """Keeps each batch's extremes apart, so that one with infinities of both signs cannot hide another's mask."""
        return (
            {BATCHES: [*states.get(BATCHES, []), _watch_of(program).extremes(states)]} if program.flow.grids else states
        )


_WATCHES: "weakref.WeakKeyDictionary[Program, _Watch]" = weakref.WeakKeyDictionary()


def _watch_of(program: Program) -> "_Watch":
    return _WATCHES.get(program) or _WATCHES.setdefault(program, _Watch(program))


class _Watch:
    """The values to watch in one program, and the links between them."""

    def __init__(self, program: Program) -> None:
        self._flow, self._links = program.flow, list[Link]()
        self._rows = {value: row for row, value in enumerate(program.flow.grids)}
        on_codes = {node for op in program.flow.ops for node in op.nodes}
        for link in _links(program.graph):
            # A sum in float is a statistic, such as a norm's mean. It may be near zero, but that calls for no finer
            # grid.
            if link.source in self._rows and (link.node.name != "reduce_sum" or link.node in on_codes):
                self._links.append(link)
                self._rows.setdefault(link.result, len(self._rows))
        self._keys = {value: f"value {row}" for value, row in self._rows.items()}
        self.subjects = {key: _Watched([value]) for value, key in self._keys.items()}
        # A rearranged value has the extremes of its source, so it need not be watched.
        for link in (link for link in self._links if rearranges(link.node)):
            del self.subjects[self._keys[link.result]]
            self._keys[link.result] = self._keys[link.source]

    def extremes(self, states: States) -> Extremes:
        def rows(values: Iterable[Value]) -> tuple[int, ...]:
            return tuple(map(self._rows.__getitem__, values))

        def terms(node: Node) -> int:
            axes = node.params["axes"] if node.name == "reduce_sum" else ()
            return math.prod(node.inputs[0].shape[axis] for axis in axes)

        on_grid = collections.defaultdict(list)
        for value, grid in self._flow.grids.items():
            on_grid[grid].append(value)
        return Extremes(
            [states.get(key, np.zeros(4, np.float32)) for key in self._keys.values()],
            tuple((self._rows[x], self._rows[y], node.name, terms(node)) for x, y, node in self._links),
            tuple((grid.name, rows(grid.observed), rows(values)) for grid, values in on_grid.items()),
        )


def _links(region: Graph) -> Iterator[Link]:
    """Yields the links in the model's order. A dot or a convolution ends a chain, as it mixes all of its input."""
    for node in region.nodes:
        if isinstance(node, ControlFlow | IntegerGroup):
            edges = [Link(source, result, node) for result, source in region_edges(node)]
            yield from (edge for edge in edges if edge.source in node.inputs)
            for inner in node.regions:
                yield from _links(inner)
            yield from (edge for edge in edges if edge.result in node.outputs)
        elif node.name in (*PLACES_VALUES, *SUMS, *CURVES, "mul", "div", "alias"):
            sources = node.inputs[:1] if node.name == "div" else node.inputs
            yield from (Link(x, y, node) for x in sources for y in node.outputs if x.is_float and y.is_float)


def _widths_and_details(extremes: Extremes) -> dict[str, tuple[float, float]]:
    """The width and the detail of each grid. The detail is zero if the batch gave it only zeros."""
    table = np.asarray(extremes.table, np.float64)
    widths = table[:, 0] + table[:, 1]
    details = np.where(widths > 0, widths, np.inf)
    for source, result, op, terms in reversed(extremes.links):
        if op in _EXPONENTIALS:
            asked = _DETAIL_OF_AN_EXPONENT
        elif op in ("mul", "div"):  # The ratio of the two widths estimates the factor.
            asked = details[result] * widths[source] / widths[result] if widths[source] * widths[result] else np.inf
        else:  # The errors of a sum's terms mostly cancel, as the terms do.
            asked = details[result] / math.sqrt(terms or 1)
        details[source] = min(details[source], asked)

    found = {}
    for name, observed, values in extremes.grids:
        below, above, masked, overflowed = table[list(observed)].max(0)
        # Infinities of both signs come from a bad batch, and are left out as they are from every range.
        width = np.inf if masked > overflowed else below + above
        found[name] = width, np.nan_to_num(details[list(values)].min(), posinf=0)
    return found


def _coarse(batches: list[Extremes]) -> dict[str, float]:
    """The grids whose width is too large for their detail, with the ratio of the two."""
    largest: dict[str, Any] = collections.defaultdict(float)
    for extremes in batches:
        for name, spread in _widths_and_details(extremes).items():
            largest[name] = np.maximum(largest[name], spread)
    return {name: width / detail for name, (width, detail) in largest.items() if width > _LARGEST_RATIO * detail > 0}


def mended_specs(specs: Mapping[str, Spec], batches: list[Extremes]) -> dict[str, Spec | None]:
    """Returns a new Spec for each grid that is too coarse, or None to leave the grid out.

    A grid gets 16 bits if its detail then has as many bits as its own Spec asks for.
    """
    if any(map(checks.is_tracer, jax.tree.leaves(batches))):
        jax.debug.callback(_warn_if_coarse, batches)
        return {}
    return {
        name: widest(specs[name]) if ratio <= 2 ** (16 - specs[name].dtype.bits) else None
        for name, ratio in _coarse(batches).items()
    }


def _warn_if_coarse(batches: list[Extremes]) -> None:
    """Only warns, because under `jit` the structure of `qstate` is fixed before any value is known."""
    if coarse := _coarse(batches):
        warn(
            f"The grids {listed(list(coarse))} erase a part of their values. Call calibrate outside jit, where it "
            "gives such grids 16 bits or leaves them out."
        )

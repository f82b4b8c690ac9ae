"""Finding, in calibration, the shared grids whose steps would erase a part of their values.

A grid is as wide as its largest values. But a slice of it, a part of a concatenation or what is left after a relu may
be far narrower. And a softmax tells its scores apart on a scale of one, however far down a mask has pushed some of
them. The *detail* of a value is the narrowest such range that depends on it, in the value's own units.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate import ranges
from jaxq.core import checks
from jaxq.core.warn import warn
from jaxq.kernels.devices import replicated
from jaxq.model.evaluate import Scope, States, Tap
from jaxq.model.graph import CONTROL_FLOW, Graph, Node, Value
from jaxq.model.integer_ops import widest
from jaxq.model.mistakes import listed
from jaxq.model.passes.rounded_readers import CURVES, PLACES_VALUES, SUMS
from jaxq.model.passes.uses import rearranges, region_edges
from jaxq.model.pipeline import Program
from jaxq.model.recipe import Spec

_LARGEST_RATIO = 16  # of a grid's width to its detail. At 8 bits, that leaves the detail half of them
_EXPONENTIALS = ("softmax", "sigmoid", "logistic", "exp")
_DETAIL_OF_AN_EXPONENT = 4.0  # A sigmoid's slope is a quarter at most, and its values span one.


class Link(NamedTuple):
    """An error in `source` goes on to `result`."""

    source: Value
    result: Value
    node: Node


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extremes:
    """What one batch showed. Values are known by their row in `table`, so that this can leave the compiled program."""

    # How far each value reaches below and above zero, and whether it holds an infinity on either side.
    table: Any
    # The source, the result and the op of each link, and over how many values that op sums.
    links: tuple[tuple[int, int, str, int], ...] = dataclasses.field(metadata={"static": True})
    # Each grid's name, the values that set its range, and all the values on it.
    grids: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})


class Watch:
    """The taps for one traced batch: on each value that is held as codes, and on those that its errors go on to."""

    def __init__(self, program: Program) -> None:
        self._flow, self._links = program.flow, list[Link]()
        self._rows = {value: row for row, value in enumerate(program.flow.grids)}
        on_codes = {node for op in program.flow.ops for node in op.nodes}
        for link in _links(program.graph):
            # A sum in float is a statistic, such as a norm's mean, which is near zero without being any detail.
            if link.source in self._rows and (link.node.name != "reduce_sum" or link.node in on_codes):
                self._links.append(link)
                self._rows.setdefault(link.result, len(self._rows))
        self._states = {value: f"extremes of value {row}" for value, row in self._rows.items()}
        self.taps = {value: Tap(name, (), _extend) for value, name in self._states.items()}
        for link in (link for link in self._links if rearranges(link.node)):  # It has the extremes of its source.
            self._states[link.result] = self._states[link.source]
            del self.taps[link.result]
        self.taps = {program.padding.copies.get(value, value): tap for value, tap in self.taps.items()}

    def fresh(self) -> States:
        return {tap.name: (np.float32(0),) * 4 for tap in self.taps.values()}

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
            [states[name] for name in self._states.values()],
            tuple((self._rows[x], self._rows[y], node.name, terms(node)) for x, y, node in self._links),
            tuple((grid.name, rows(grid.observed), rows(values)) for grid, values in on_grid.items()),
        )


def _extend(x: Array, extremes: tuple[Array, ...], scope: Scope) -> tuple[Array, tuple[Array, ...]]:
    values, finite = ranges.counted(replicated(x))
    sides = jnp.where(finite, -values, 0), jnp.where(finite, values, 0), ~finite & (values < 0), values == np.inf
    # One reduction for all four compiles several times faster than one for each.
    floats, axes = tuple(side.astype(jnp.float32) for side in sides), tuple(range(values.ndim))
    return x, lax.reduce(floats, extremes, lambda a, b: tuple(map(jnp.maximum, a, b)), axes)


def _links(region: Graph) -> Iterator[Link]:
    """In the model's order. A product with another tensor ends a chain, as it mixes all of its input."""
    for node in region.nodes:
        if node.op in (*CONTROL_FLOW, "integer_group"):
            edges = [Link(source, result, node) for result, source in region_edges(node)]
            yield from (edge for edge in edges if edge.source in node.inputs)
            for inner in node.regions:
                yield from _links(inner)
            yield from (edge for edge in edges if edge.result in node.outputs)
        elif node.name in (*PLACES_VALUES, *SUMS, *CURVES, "mul", "div", "alias"):
            sources = node.inputs[:1] if node.name == "div" else node.inputs
            yield from (Link(x, y, node) for x in sources for y in node.outputs if x.is_float and y.is_float)


def _spreads(extremes: Extremes) -> dict[str, tuple[float, float]]:
    """The width and the detail of each grid. The detail is zero if the batch gave it only zeros."""
    table = np.asarray(extremes.table, np.float64)
    widths = table[:, 0] + table[:, 1]
    details = np.where(widths > 0, widths, np.inf)
    for source, result, op, terms in reversed(extremes.links):
        if op in _EXPONENTIALS:
            asked = _DETAIL_OF_AN_EXPONENT
        elif op in ("mul", "div"):  # The two widths show the factor.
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
        for name, spread in _spreads(extremes).items():
            largest[name] = np.maximum(largest[name], spread)
    return {name: width / detail for name, (width, detail) in largest.items() if width > _LARGEST_RATIO * detail > 0}


def mended_specs(specs: Mapping[str, Spec], batches: list[Extremes]) -> dict[str, Spec | None]:
    """For each grid that is too coarse: 16 bits if that gives its detail the bits of its own Spec, or else None."""
    if any(map(checks.is_tracer, jax.tree.leaves(batches))):
        jax.debug.callback(_warn_if_coarse, batches)
        return {}
    return {
        name: widest(specs[name]) if ratio <= 2 ** (16 - specs[name].dtype.bits) else None
        for name, ratio in _coarse(batches).items()
    }


def _warn_if_coarse(batches: list[Extremes]) -> None:
    """Under `jit` the structure of `qstate` is fixed before any value is known."""
    if coarse := _coarse(batches):
        warn(
            f"The grids {listed(list(coarse))} erase a part of their values. Call calibrate outside jit, where it "
            "gives such grids 16 bits or leaves them out."
        )

"""Tables that are only looked up, such as embeddings. They have no product, so only their storage is quantized."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxq.calibrate.spec import Spec
from jaxq.graph.gathers import indexed_axes
from jaxq.graph.moves import View
from jaxq.graph.nodes import Graph, Lookup, Value
from jaxq.graph.origins import Origin
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import Recipe, matches
from jaxq.planning.roles import Roles, Weight
from jaxq.planning.stored import Stored


class TableUse(NamedTuple):
    node: Lookup
    view: View


def find_lookups(graph: Graph, origins: Mapping[Value, Origin]) -> dict[str, TableUse]:
    """The first lookup in each parameter, by path."""
    found: dict[str, TableUse] = {}
    for node in graph.walk():
        if isinstance(node, Lookup) and isinstance(view := origins.get(node.inputs[0]), View):
            found.setdefault(view.path, TableUse(node, view))
    return found


def choose_tables(
    lookups: Mapping[str, TableUse], recipe: Recipe, tied: Mapping[str, str], stored: Stored
) -> tuple[dict[str, Weight], list[InFloat]]:
    """Returns the tables that a rule asks for, and those of them that cannot be stored as it says.

    `tied` has the tables that are the same array as a weight. A glob that matches both lets them share their codes.
    """
    tables, impossible = {}, []
    for path, lookup in lookups.items():
        rules = [(glob, own) for glob, own in recipe.rules if matches(glob, path, path)]
        if path in stored.weights:  # The stored codes show which of the rules made them.
            layouts = (_layout(lookup, own.weights) for _, own in rules if own)
            if found := [weight for weight in layouts if weight and stored.allows_weight(path, weight)]:
                tables[path] = found[0]
                continue
        glob, chosen = rules[0] if rules else ("", None)
        if chosen is None or path in stored.left_out or (path in tied and matches(glob, tied[path], tied[path])):
            continue
        if weight := _layout(lookup, chosen.weights):
            tables[path] = weight
        else:
            impossible.append(InFloat(path, Reason.SCATTERED))
    return tables, impossible


def _layout(lookup: TableUse, spec: Spec) -> Weight | None:
    """Returns how to store a table. Each row is a channel, and blocks run along it.

    If each row is a single number, the rows share their scales.
    """
    shape, indexed = lookup.node.inputs[0].shape, indexed_axes(lookup.node)
    along = tuple(axis for axis, n in enumerate(shape) if axis not in indexed and n != 1)
    roles = (
        Roles(shape, along, indexed) if along else Roles(shape, (max(range(len(shape)), key=shape.__getitem__),), ())
    )
    return roles.stored(lookup.view, spec) if math.prod(shape) else None

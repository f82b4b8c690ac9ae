"""Tables that are only looked up, such as embeddings. They have no product, so only their storage is quantized."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxq.model.graph import Graph, Node, Value
from jaxq.model.moves import View
from jaxq.model.origins import Origin
from jaxq.model.passes.gathers import indexed_axes
from jaxq.model.recipe import Recipe, Spec, matches
from jaxq.model.sites import Roles, Weight


class Lookup(NamedTuple):
    node: Node
    view: View
    of_experts: bool  # whether what it gives is multiplied, as an expert's matrix


def find_lookups(graph: Graph, origins: Mapping[Value, Origin], experts: Collection[str]) -> dict[str, Lookup]:
    """The first lookup in each parameter, by path."""
    found: dict[str, Lookup] = {}
    for node in graph.walk():
        if node.op == "lookup" and isinstance(view := origins.get(node.inputs[0]), View):
            found.setdefault(view.path, Lookup(node, view, view.path in experts))
    return found


def choose_tables(lookups: Mapping[str, Lookup], recipe: Recipe, sites: list[tuple[str, str]]) -> dict[str, Weight]:
    """The tables that a rule asks for. `sites` has the name and path of everything else that rules match.

    A rule that also matches a site, as "*" does, passes over tables: models that were saved with it hold them in float.
    """
    rules = [rule for rule in recipe.rules if not any(matches(rule[0], *site) for site in sites)]
    multiplied, tables = {path for _, path in sites}, {}
    for path, lookup in lookups.items():
        glob, chosen = next((rule for rule in rules if matches(rule[0], path, path)), ("", None))
        if chosen is None or path in multiplied:
            continue
        if lookup.of_experts:
            raise ValueError(f"The rule {glob!r} matches the experts {path!r}. Add experts=True to its Recipe.")
        tables[path] = _stored(lookup, chosen.weights)
    return tables


def _stored(lookup: Lookup, spec: Spec) -> Weight:
    """A row is a channel, and blocks run along it. A row of one number shares its scale with the others."""
    shape, indexed = lookup.node.inputs[0].shape, indexed_axes(lookup.node)
    along = tuple(axis for axis, n in enumerate(shape) if axis not in indexed and n != 1)
    roles = (
        Roles(shape, along, indexed) if along else Roles(shape, (max(range(len(shape)), key=shape.__getitem__),), ())
    )
    if (weight := roles.stored(lookup.view, spec)) is None or not math.prod(shape):
        raise ValueError(
            f"The table {lookup.view.path!r} is empty, or a reshape scatters the values that would share a scale. "
            "Use granularity='tensor' in its rule, or remove the rule."
        )
    return weight

"""Which sites are smoothed. A smoothed weight is stored scaled, so every reader of it must undo that."""

import collections
import itertools
from collections.abc import Collection, Mapping

from jaxq.model.graph import CONTROL_FLOW, Graph, Passing, Value
from jaxq.model.moves import View
from jaxq.model.origins import Origin
from jaxq.model.sites import Site


def only_multiplied(graph: Graph, origins: Mapping[Value, Origin]) -> set[str]:
    """The parameters of which each value is read by nothing but sites, and by those in one way."""
    read = [value for region in graph.regions() for value in region.outputs]
    layouts = collections.defaultdict(set)
    for node in graph.walk(into_opaque=False):
        if node.op == "product" and (site := node.attributes.get("site")) and not site.view.has_traced_index:
            layouts[site.view.path].add(site.layout)
        elif node.op in CONTROL_FLOW:
            read += [x for x, (_, passing) in zip(node.inputs, node.regions[-1].bindings) if passing != Passing.SLICED]
        elif node.op != "move":
            read += node.inputs
    for view in (origins.get(value) for value in read):
        layouts.pop(view.path if isinstance(view, View) else None, None)
    return {
        path
        for path, found in layouts.items()
        if not any(a.view.overlaps(b.view) for a, b in itertools.combinations(found, 2))
    }


def smooth(graph: Graph, sites: list[Site], paths: Collection[str]) -> None:
    """Give each site of `paths` that asks for it the name of its vector. Sites that read the same values share one."""
    unasked = {site.layout for site in sites if not site.smooth}
    names = {site.layout: site.name for site in reversed(sites)}
    frozen = _behind_stop_gradient(graph)
    for site in sites:
        site.product.attributes["has_frozen_weight"] = site.product.inputs[site.side] in frozen
        if site.view.path in paths and site.layout not in unasked:
            site.product.attributes["smoothing"] = names[site.layout]


def _behind_stop_gradient(graph: Graph) -> set[Value]:
    """The results of `stop_gradient`, and what shape ops and scans make of them."""
    found: set[Value] = set()
    for node in graph.walk(into_opaque=False):
        if node.op == "move" and (node.name == "stop_gradient" or node.inputs[0] in found):
            found.update(node.outputs)
        for region in node.regions if node.op in CONTROL_FLOW else ():
            passed = zip(region.inputs, region.bindings)
            found.update(x for x, (operand, _) in passed if operand is not None and node.inputs[operand] in found)
    return found

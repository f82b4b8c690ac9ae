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


def smooth(sites: list[Site], paths: Collection[str]) -> None:
    """Give each site of `paths` that asks for it the name of its vector. Sites that read the same values share one."""
    unasked = {site.layout for site in sites if not site.smooth}
    names = {site.layout: site.name for site in reversed(sites)}
    for site in sites:
        if site.view.path in paths and site.layout not in unasked:
            site.product.attributes["smoothing"] = names[site.layout]

"""Decide which sites get the transforms that their recipe asks for, such as smoothing.

The codes of a transformed weight are of use only to a product that transforms its input to match. So a weight is left
alone if anything else reads it.
"""

import collections
import dataclasses
import itertools
from collections.abc import Mapping

from jaxq.core.transforms import TRANSFORMS
from jaxq.graph.moves import View
from jaxq.graph.nodes import ControlFlow, Graph, Group, Passing, ShapeOp, Value
from jaxq.graph.origins import Origin
from jaxq.planning.context import Context
from jaxq.planning.roles import InputLayout
from jaxq.planning.sites import OfSite, Site, SiteProduct, sites_of, with_site


def assign_transforms(graph: Graph, origins: Mapping[Value, Origin], context: Context) -> Graph:
    """Returns the graph with each site's `input_name` and `transforms` filled in."""
    sharing: dict[InputLayout, list[Site]] = collections.defaultdict(list)
    for site in (site for site in sites_of(graph) if not site.view.has_traced_index):
        sharing[site.layout].append(site)
    frozen, allowed, changed = _behind_stop_gradient(graph), only_multiplied(graph, origins), {}
    for layout, sites in sharing.items():
        if context.is_example:
            name, transforms = sites[0].name, _asked_by_all(sites) if layout.view.path in allowed else ()
        elif (first := context.first_sites.get(layout)) is not None:  # A call may reach only the later of two sites.
            name, transforms = first.name, first.transforms
        else:
            continue
        for site in sites:
            is_frozen = site.product.inputs[site.side] in frozen
            changed[site] = dataclasses.replace(
                site, input_name=name, transforms=transforms, has_frozen_weight=is_frozen
            )
    return graph.rewritten(
        lambda node: [
            with_site(node, changed[node.site]) if isinstance(node, OfSite) and node.site in changed else node
        ]
    )


def _asked_by_all(sites: list[Site]) -> tuple[str, ...]:
    """Returns the transforms that all of `sites` ask for and can have.

    Those that mix the inputs come last, which lets GPTQ treat all the others as one factor.
    """
    can_mix = sites[0].layout.stored_axis is not None
    asked = [
        name for name, _ in sites[0].recipe.transforms if all(name in dict(site.recipe.transforms) for site in sites)
    ]
    possible = (name for name in asked if can_mix or not TRANSFORMS[name].mixes_inputs)
    return tuple(sorted(possible, key=lambda name: TRANSFORMS[name].mixes_inputs))


def only_multiplied(graph: Graph, origins: Mapping[Value, Origin]) -> set[str]:
    """Returns the parameters that only sites read, and of which no value is read in two different layouts."""
    read = [value for region in graph.regions() for value in region.outputs]
    layouts = collections.defaultdict(set)
    for node in graph.walk(into_opaque=False):
        if isinstance(node, SiteProduct) and not node.site.view.has_traced_index:
            layouts[node.site.view.path].add(node.site.layout)
        elif isinstance(node, ControlFlow):
            passings = (passing for _, passing in node.regions[-1].bindings)
            read += [x for x, passing in zip(node.inputs, passings) if passing not in (Passing.SLICED, Passing.SHARDED)]
        elif not isinstance(node, ShapeOp | Group):
            read += node.inputs
    for view in (origins.get(value) for value in read):
        if isinstance(view, View):
            layouts.pop(view.path, None)
    return {
        path
        for path, found in layouts.items()
        if not any(a.view.overlaps(b.view) for a, b in itertools.combinations(found, 2))
    }


def _behind_stop_gradient(graph: Graph) -> set[Value]:
    """The results of `stop_gradient`, and what shape ops and scans make of them."""
    found: set[Value] = set()
    for node in graph.walk(into_opaque=False):
        if isinstance(node, ShapeOp) and (node.name == "stop_gradient" or node.inputs[0] in found):
            found.update(node.outputs)
        for region in node.regions if isinstance(node, ControlFlow) else ():
            passed = zip(region.inputs, region.bindings)
            found.update(x for x, (operand, _) in passed if operand is not None and node.inputs[operand] in found)
    return found

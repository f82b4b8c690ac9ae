"""Rules for one layer of a scanned stack, as in `layers/down[11]`. The product becomes a `cond` on the counter."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.graph.moves import View
from jaxq.graph.nodes import CondOnCounters, Graph, Lookup, Node, Pick, Product, Value
from jaxq.graph.origins import Origin
from jaxq.graph.uses import Uses
from jaxq.planning.activation_grids import Layers, numbered
from jaxq.planning.recipe import Recipe, matches

_ONE_LAYER = re.compile(r"(.+)\[(\d+(?:, ?\d+)*)\]")


class SeparateLayer(NamedTuple):
    """A layer that is stored by itself, because its weights are not to be quantized as the rest of its stack is."""

    view: View
    layer: Shape
    value: Value


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LayerChoice(CondOnCounters):
    """A product over a stack of which some layers have their own rules. Each of those layers is a branch."""

    recipes: Mapping[str, Recipe | None]  # What those rules say, by the name of the layer's site.
    separate_layers: Mapping[str, SeparateLayer]  # By the path under which each is stored.


def separate_layers(graph: Graph) -> dict[str, SeparateLayer]:
    return {path: layer for node in graph.find(LayerChoice) for path, layer in node.separate_layers.items()}


def as_layer_glob(glob: str) -> tuple[str, Shape]:
    """Splits a glob such as `down[11]` into `down` and the index `(11,)`. With no brackets the index is empty."""
    match = _ONE_LAYER.fullmatch(glob)
    return (glob, ()) if match is None else (match[1], tuple(map(int, match[2].split(","))))


def is_in_stack(layer: Shape, stack: Shape) -> bool:
    return bool(layer) and len(layer) == len(stack) and all(i < n for i, n in zip(layer, stack))


def layer_globs(recipe: Recipe, graph: Graph, origins: Mapping[Value, Origin]) -> dict[str, tuple[str, Shape]]:
    """Maps each glob that names one layer to its `as_layer_glob`. A glob that matches a name as written is left out."""
    if not (found := [glob for glob, _ in recipe.rules if as_layer_glob(glob)[1]]):
        return {}
    read = [
        origins[x] for node in graph.walk() if isinstance(node, Product | Lookup) for x in node.inputs if x in origins
    ]
    uses = collections.Counter(origin.path if isinstance(origin, View) else origin.paths[0] for origin in read)
    names = [(numbered(path, use + 1), path) for path, count in uses.items() for use in range(count)]
    return {glob: as_layer_glob(glob) for glob in found if not any(matches(glob, *name) for name in names)}


def choice(product: Node, layers: Layers, regions: Mapping[Shape, Graph], **decided: Any) -> list[Node]:
    """Returns the nodes that replace the product. The first of `regions` is for the layers that have no rule."""
    branches, table = {layer: i for i, layer in enumerate(regions) if i}, np.zeros(layers.stack, np.int32)
    for layer, number in branches.items():
        table[layer] = number
    index = Value(layers.counters[0].aval)
    fields = {"counters": layers.counters, "branches": branches, "context": product.context, **decided}
    return [
        Pick([Value(index.aval.update(shape=layers.stack), table), *layers.counters], [index]),
        LayerChoice([index], product.outputs, tuple(regions.values()), **fields),
    ]


def as_multiplied(stored: Value, operand: Value, uses: Uses) -> Graph:
    """Repeats, on a separate layer, the casts and `stop_gradient`s that lie between its stack and `operand`."""
    between = [
        node for node in uses.leading_to(operand) if node.name in ("convert_element_type", "stop_gradient", "pvary")
    ]
    nodes, value = [], stored
    for node in reversed(between):
        result = Value(stored.aval.update(dtype=node.outputs[0].dtype))
        nodes.append(dataclasses.replace(node, inputs=[value], outputs=[result]))
        value = result
    return Graph([], nodes, [value])

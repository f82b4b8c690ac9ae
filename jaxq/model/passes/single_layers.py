"""Rules for one layer of a scanned stack, as in `layers/down[11]`. The product becomes a `cond` on the counter."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxq.core.granularity import Shape
from jaxq.model.graph import Graph, Node, Value
from jaxq.model.moves import View
from jaxq.model.origins import Origin
from jaxq.model.passes.uses import Uses
from jaxq.model.recipe import Recipe, matches

_ONE_LAYER = re.compile(r"(.+)\[(\d+(?:, ?\d+)*)\]")


class Apart(NamedTuple):
    """A layer that is stored by itself, since its weights are not to be quantized as the rest of its stack is."""

    view: View
    layer: Shape
    value: Value


def layer_globs(recipe: Recipe, graph: Graph, origins: Mapping[Value, Origin]) -> dict[str, tuple[str, Shape]]:
    """The globs that name a layer, each as a glob and an index. Brackets that match a character of a name are none."""
    if not (found := {glob: match for glob, _ in recipe.rules if (match := _ONE_LAYER.fullmatch(glob))}):
        return {}
    read = [
        origins[x] for node in graph.walk() if node.op in ("product", "lookup") for x in node.inputs if x in origins
    ]
    uses = collections.Counter(origin.path if isinstance(origin, View) else origin.paths[0] for origin in read)
    names = [(f"{path}#{use + 1}" if use else path, path) for path, count in uses.items() for use in range(count)]
    return {
        glob: (match[1], tuple(map(int, match[2].split(","))))
        for glob, match in found.items()
        if not any(matches(glob, *name) for name in names)
    }


def choice(product: Node, counters: tuple[Value, ...], stack: Shape, branches: Mapping[Shape, Graph]) -> list[Node]:
    """The nodes that take the product's place. The first of `branches` is for the layers that have none."""
    numbers, table = {layer: i for i, layer in enumerate(branches) if i}, np.zeros(stack, np.int32)
    for layer, number in numbers.items():
        table[layer] = number
    index, attributes = Value(counters[0].aval), {"layers": numbers, "counters": counters}
    return [
        Node("pick", [Value(index.aval.update(shape=stack), table), *counters], [index]),
        Node("cond", [index], product.outputs, attributes, tuple(branches.values()), context=product.context),
    ]


def as_multiplied(stored: Value, operand: Value, uses: Uses) -> Graph:
    """For a layer that is stored apart, the casts and `stop_gradient`s that lie between its stack and `operand`."""
    between: list[Node] = []
    while (node := uses.makers.get(operand)) or operand in uses.outside:
        between += [node] if node and node.name in ("convert_element_type", "stop_gradient", "pvary") else []
        operand = node.inputs[0] if node else uses.outside[operand]
    graph = Graph([], [], [stored])
    for node in reversed(between):
        result = Value(stored.aval.update(dtype=node.outputs[0].dtype))
        graph.nodes.append(dataclasses.replace(node, inputs=graph.outputs, outputs=[result]))
        graph.outputs = [result]
    return graph

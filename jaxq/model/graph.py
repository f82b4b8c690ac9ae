"""A model as a graph: values, the nodes that compute them, and regions for the bodies of loops and branches.

A region reads the values around it directly, as a closure does. Only what changes from one iteration to the next is
an input of the region. So one dict over values describes the whole model.
"""

import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq.core.granularity import Shape

CONTROL_FLOW = ("scan", "while", "cond", "checkpoint")


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the model. A quantized one keeps the `aval` of the floats that it stands for."""

    aval: Any
    constant: Any = None
    quantized: str | None = None  # its element type and granularity, in words

    @property
    def shape(self) -> Shape:
        return tuple(self.aval.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def is_float(self) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.dtype, jnp.floating)


class Passing(enum.Enum):
    """How a region gets an operand of its node."""

    WHOLE = enum.auto()
    CARRIED = enum.auto()  # a loop's starting value
    SLICED = enum.auto()  # one index of the first axis per iteration


class Binding(NamedTuple):
    operand: int | None  # None if the region's input matches none
    passing: Passing


@dataclasses.dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list["Node"]
    outputs: list[Value]
    bindings: list[Binding] = dataclasses.field(default_factory=list)  # of a region, one per input

    def walk(self, into_opaque: bool = True) -> Iterator["Node"]:
        """Every node in order, each ahead of those in its regions."""
        for node in self.nodes:
            yield node
            for region in node.regions if into_opaque or node.op != "opaque" else ():
                yield from region.walk(into_opaque)

    def regions(self) -> Iterator["Graph"]:
        """This graph and the regions that passes may change."""
        yield self
        for node in self.nodes:
            for region in node.regions if node.op != "opaque" else ():
                yield from region.regions()


@dataclasses.dataclass(eq=False)
class Node:
    """An op. An "opaque" one is a JAX primitive that runs as it is, and its regions are only there to be read."""

    op: str
    inputs: list[Value]
    outputs: list[Value]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    regions: tuple[Graph, ...] = ()
    primitive: Any = None  # with `params` and `context`, the JAX equation that the node came from
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    context: Any = None
    in_jaxq_op: bool = False  # whether the model made it by calling one of jaxq's own ops
    sources: tuple[Any, ...] = ()  # JAX's records of the line that made it, and of the calls around that

    @property
    def name(self) -> str:
        """What a user calls it."""
        return self.primitive.name if self.primitive is not None and self.op not in ("checkpoint", "scan") else self.op

    def reads(self) -> list[Value]:
        """Its inputs, and all that its regions read."""
        inner = (value for region in self.regions for node in region.nodes for value in node.reads())
        return [*self.inputs, *inner, *(value for region in self.regions for value in region.outputs)]

    def in_context(self) -> contextlib.AbstractContextManager[Any]:
        """The mesh and the other settings under which the equation was traced."""
        return contextlib.nullcontext() if self.context is None else self.context.manager


def depending_on(graph: Graph, sources: list[Value]) -> set[Value]:
    """`sources` and every value that is computed from one of them."""
    found = set(sources)

    def follow(region: Graph) -> None:
        for node in region.nodes:
            for inner in node.regions:
                # A loop can mix anything that it reads into its carry.
                mixed = not found.isdisjoint(node.reads())
                for value, (operand, passing) in zip(inner.inputs, inner.bindings):
                    if operand is None or node.inputs[operand] in found or (mixed and passing is Passing.CARRIED):
                        found.add(value)
                follow(inner)
            if not found.isdisjoint(node.reads()):
                found.update(node.outputs)

    follow(graph)
    return found


def live_nodes(graph: Graph, kept: Callable[[Node], bool] = lambda node: False) -> dict[Node, list[bool]]:
    """The nodes that the outputs, an effect or a `kept` node need, and which of their results."""
    nodes, values = {}, set(graph.outputs)

    def sweep(region: Graph) -> None:
        for node in reversed(region.nodes):
            has_effect = not node.outputs or any(isinstance(value.aval, jax.ref.AbstractRef) for value in node.reads())
            if has_effect or not values.isdisjoint(node.outputs) or kept(node):
                regions = node.regions if node.op in CONTROL_FLOW else ()
                carried = sum(passing is Passing.CARRIED for inner in regions[-1:] for _, passing in inner.bindings)
                nodes[node] = [not regions or i < carried or value in values for i, value in enumerate(node.outputs)]
                values.update(node.inputs)
                for inner in regions:
                    values.update(yielded(node, inner, nodes[node]))
                    sweep(inner)

    sweep(graph)
    return nodes


def yielded(node: Node, region: Graph, wanted: list[bool]) -> list[Value]:
    """The outputs of a region that give the `wanted` results of its node."""
    return region.outputs if node.op == "while" else list(itertools.compress(region.outputs, wanted))

"""Who makes each value of a graph and who reads it, for passes that follow the data."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from jaxq.core import checks
from jaxq.graph.dependence import depending_on
from jaxq.graph.nodes import CondOnCounters, ControlFlow, Graph, Node, Passing, Pick, Product, Scan, Value
from jaxq.graph.numpy_probe import ELEMENTWISE

CASTS = ("convert_element_type", "copy", "name", "pvary", "sharding_constraint", "reshard")
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
SELECTIONS = ("transpose", "slice", "dynamic_slice", "rev", "split", "unstack", "gather", "reduce_max", "reduce_min")


class Uses:
    """An index of a graph's data flow. A recognised layer counts as one node, and opaque nodes are not entered."""

    def __init__(self, graph: Graph, varying: list[Value]) -> None:
        """`varying` are the inputs that can change from call to call: arguments, and the state that is updated."""
        self.graph, self.activations = graph, depending_on(graph, varying)
        # This maps each node to its region. The keys are in the model's order, with a loop ahead of its body.
        self.regions: dict[Node, Graph] = {}
        self.makers: dict[Value, Node] = {}
        # A control-flow node counts as the reader of its regions' outputs, and None as that of the model's results.
        self.readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        # This maps a scan's input to the stack that it is sliced from, and the scan's counter.
        self.sliced: dict[Value, tuple[Value, Value]] = {}
        # This maps a region's input to the operand that it starts as, or is a slice of.
        self.outside: dict[Value, Value] = {}
        self.noise: set[Value] = set()  # These values are random, and depend on no activation.
        # For a region's input or the result of a loop or a branch, the values that it can be.
        self.across_regions: dict[Value, list[Value]] = collections.defaultdict(list)
        self._numbers: dict[Value, float | None] = {}
        self._visit(graph, None)

    def _visit(self, region: Graph, owner: Node | None) -> None:
        for node in region.nodes:
            self.regions[node] = region
            self.makers |= dict.fromkeys(node.outputs, node)
            for value in node.inputs:
                self.readers[value].append(node)
            mixed = [value in self.noise for value in node.inputs if value in self.noise or value in self.activations]
            # A layer makes activations of noise, as in a generator that draws its own input.
            stays_noise = mixed and all(mixed) and not isinstance(node, Product)
            if node.name in ("random_bits", "rng_bit_generator") or stays_noise:
                self.noise.update(node.outputs)
            self._numbers |= {value: self._computed_number(node) for value in node.outputs if value.is_float}
            for value, source in region_edges(node):
                self.across_regions[value].append(source)
            for inner in node.regions if isinstance(node, ControlFlow) else ():
                for value, (operand, passing) in zip(inner.inputs, inner.bindings):
                    if operand is not None:
                        self.outside[value] = node.inputs[operand]
                    if isinstance(node, Scan) and passing is Passing.SLICED and operand is not None:
                        self.sliced[value] = node.inputs[operand], node.counter
                self._visit(inner, node)
        for value in region.outputs:
            self.readers[value].append(owner)

    def is_activation(self, value: Value) -> bool:
        return value in self.activations and value.is_float and value not in self.noise

    def following(self, node: Node) -> Iterator[tuple[Value, Node]]:
        """The nodes after `node` in its region, each with its operand, for as long as each is the only reader."""
        # A `CondOnCounters` may have a padding mask as a second output.
        while len(node.outputs) == 1 or isinstance(node, CondOnCounters):
            readers = self.readers[node.outputs[0]]
            if len(readers) != 1 or (reader := readers[0]) is None or self.regions[reader] is not self.regions[node]:
                return
            yield node.outputs[0], reader
            node = reader

    def after_moves(self, node: Node) -> tuple[list[Node], Node | None]:
        """The shape ops that follow `node`, and the next node after them."""
        moves: list[Node] = []
        for _, reader in self.following(node):
            if not rearranges(reader):
                return moves, reader
            moves.append(reader)
        return moves, None

    def number(self, value: Value) -> float | None:
        """Returns the number that every element of `value` equals, or None if that is not a known constant."""
        if value.constant is not None:
            known = checks.readable(value.constant, wait=True) if math.prod(value.shape) == 1 else None
            return None if known is None else float(np.asarray(known, float).item())
        return self._numbers.get(value)

    def _computed_number(self, node: Node) -> float | None:
        if node.outputs[0] in self.activations:
            return None
        if node.name in (*CASTS, *RESHAPES, "stop_gradient"):
            return self.number(node.inputs[0])
        if node.name not in ELEMENTWISE or None in (numbers := list(map(self.number, node.inputs))):
            return None
        with np.errstate(all="ignore"):
            return float(ELEMENTWISE[node.name](*map(np.float64, numbers)))

    def leading_to(self, value: Value) -> Iterator[Node]:
        """The nodes between a weight and its parameter, starting from the weight."""
        while (node := self.makers.get(value)) or value in self.outside:
            yield from [node] if node else []
            value = node.inputs[0] if node else self.outside[value]

    def computation(self, value: Value, counters: tuple[Value, ...] = ()) -> Graph | None:
        """Returns the graph that makes `value` from parameters and constants alone, or None if there is none.

        The graph may slice a stack by the scans of `counters`.
        """
        graph, seen = Graph([], [], [value]), set[Value]()
        waiting: list[Value | Node] = [value]
        while waiting:
            if isinstance(step := waiting.pop(), Node):  # All of its inputs have been added by now.
                seen.update(step.outputs)
                graph.nodes.append(step)
            elif checks.is_tracer(step.constant) or step in self.activations or step in self.noise:
                return None
            elif step not in seen and step.constant is None:
                node = self.makers.get(step)
                if step in self.sliced and self.sliced[step][1] in counters:
                    node = Pick(list(self.sliced[step]), [step])
                if node is not None and not isinstance(node, ControlFlow | Product) and node.name != "dim_as_value":
                    waiting += [node, *reversed(node.inputs)]
                elif step in self.graph.inputs or step in counters:
                    seen.add(step)
                    graph.inputs.append(step)
                else:
                    return None
        return graph


def region_edges(node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs each region input and each result of a loop or a branch with every value that can flow into it."""
    if not isinstance(node, ControlFlow):
        return
    for region in node.regions:
        bound = list(zip(region.inputs, region.bindings))
        yield from ((value, node.inputs[operand]) for value, (operand, _) in bound if operand is not None)
        carried = [value for value, (_, passing) in bound if passing is Passing.CARRIED]
        yield from zip(carried, node.regions[-1].outputs)
        yield from zip(node.outputs, carried)  # A loop may not run at all.
        if region in node.bodies:
            yield from zip(node.outputs, region.outputs)


def is_own_rounding(node: Node) -> bool:
    """Whether a node casts to an integer or to float8, which is a rounding that the model means."""
    result = node.outputs[0]
    return node.name == "convert_element_type" and not (result.is_float and result.dtype.itemsize > 1)


def rearranges(node: Node) -> bool:
    """Whether a node's result holds each value of its float operand exactly once."""
    if node.name not in (*CASTS, *RESHAPES, "transpose") or (node.name == "reshape" and node.params["dimensions"]):
        return False
    before, after = node.inputs[0], node.outputs[0]
    return (
        len(node.inputs) == 1
        and before.is_float
        and not is_own_rounding(node)
        and math.prod(before.shape) == math.prod(after.shape)
    )

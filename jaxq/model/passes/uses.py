"""Who makes each value of a graph and who reads it, for passes that follow the data."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from jaxq.core import checks
from jaxq.model.graph import CONTROL_FLOW, Graph, Node, Passing, Value, depending_on
from jaxq.model.passes.probe import ELEMENTWISE

CASTS = ("convert_element_type", "copy", "name", "pvary", "sharding_constraint", "reshard")
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
SELECTIONS = ("transpose", "slice", "dynamic_slice", "rev", "split", "unstack", "gather", "reduce_max", "reduce_min")
_PASS_ZEROS = (
    *CASTS,
    *RESHAPES,
    *SELECTIONS,
    "add",
    "mul",
    "div",
    "neg",
    "sqrt",
    "reduce_sum",
    "concatenate",
    "select_n",
)


class Uses:
    """Recognised layers count as one node. What is inside an opaque one is not seen."""

    def __init__(self, graph: Graph, varying: list[Value]) -> None:
        """`varying` are the inputs that can change from call to call: arguments, and the state that is updated."""
        self.graph, self.activations = graph, depending_on(graph, varying)
        self.regions: dict[Node, Graph] = {}  # in the model's order, a loop ahead of its body
        self.makers: dict[Value, Node] = {}
        # Control flow reads what its regions yield, and None reads the model's results.
        self.readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        self.sliced: dict[Value, tuple[Value, Value]] = {}  # a scan's input -> the stack, and the counter
        self.outside: dict[Value, Value] = {}  # a region's input -> the operand that it starts as, or is a slice of
        self.noise: set[Value] = set()  # what is random, and made of no activation
        self._visit(graph, None)
        self.unrounded = self._kept_from_zero()

    def _visit(self, region: Graph, owner: Node | None) -> None:
        for node in region.nodes:
            self.regions[node] = region
            self.makers |= dict.fromkeys(node.outputs, node)
            for value in node.inputs:
                self.readers[value].append(node)
            mixed = [value in self.noise for value in node.inputs if value in self.noise or value in self.activations]
            if node.name in ("random_bits", "rng_bit_generator") or (mixed and all(mixed)):
                self.noise.update(node.outputs)
            for inner in node.regions if node.op in CONTROL_FLOW else ():
                for value, (operand, passing) in zip(inner.inputs, inner.bindings):
                    if operand is not None:
                        self.outside[value] = node.inputs[operand]
                    if passing is Passing.SLICED and operand is not None:
                        self.sliced[value] = node.inputs[operand], node.attributes["counter"]
                self._visit(inner, node)
        for value in region.outputs:
            self.readers[value].append(owner)

    def _kept_from_zero(self) -> set[Value]:
        """What a logarithm or a division reads, and the values whose zeros would reach it. Rounding would make some."""
        found: set[Value] = set()
        for node in reversed(self.regions):
            operands = list(filter(self.is_activation, node.inputs))
            if node.name in ("log", "log1p", "atanh", "rsqrt", "pow", "div") or (
                node.name == "integer_pow" and node.params["y"] < 0
            ):
                found.update(filter(self.is_activation, node.inputs[node.name == "div" :]))
            is_square = len(set(operands)) < len(operands)  # of a variance, which one rounded value does not make zero
            passes = node.name in _PASS_ZEROS or (node.name in ("sub", "max", "min", "clamp") and len(operands) == 1)
            if passes and not is_square and not found.isdisjoint(node.outputs):
                found.update(operands)
        return found

    def is_activation(self, value: Value) -> bool:
        return value in self.activations and value.is_float and value not in self.noise

    def following(self, node: Node) -> Iterator[tuple[Value, Node]]:
        """The nodes after `node` in its region, each with its operand, for as long as each is the only reader."""
        while len(node.outputs) == 1 or "layers" in node.attributes:  # a choice of layer may also give a padding mask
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
        """What every element of `value` is, if that is a constant."""
        if value.constant is not None:
            known = checks.readable(value.constant, wait=True) if math.prod(value.shape) == 1 else None
            return None if known is None else float(np.asarray(known, float).item())
        if (node := self.makers.get(value)) is None or not value.is_float or value in self.activations:
            return None
        if node.name in (*CASTS, *RESHAPES, "stop_gradient"):
            return self.number(node.inputs[0])
        if node.name not in ELEMENTWISE or None in (numbers := list(map(self.number, node.inputs))):
            return None
        with np.errstate(all="ignore"):
            return float(ELEMENTWISE[node.name](*map(np.float64, numbers)))

    def computation(self, value: Value, counters: tuple[Value, ...] = ()) -> Graph | None:
        """How `value` is made from parameters and constants alone, if it is. It may be sliced by `counters`' scans."""
        graph, seen = Graph([], [], [value]), set()

        def add(value: Value) -> bool:
            if value in seen or value.constant is not None:
                return not checks.is_tracer(value.constant)
            if value in self.activations or value in self.noise:
                return False
            node = self.makers.get(value)
            if value in self.sliced and self.sliced[value][1] in counters:
                node = Node("pick", list(self.sliced[value]), [value])
            if node is None:
                seen.add(value)
                graph.inputs.append(value)
                return value in self.graph.inputs or value in counters
            if node.op in (*CONTROL_FLOW, "product") or node.name == "dim_as_value" or not all(map(add, node.inputs)):
                return False
            seen.update(node.outputs)
            graph.nodes.append(node)
            return True

        return graph if add(value) else None


def rearranges(node: Node) -> bool:
    """Whether a node's result is its float operand's values, each once."""
    if node.name not in (*CASTS, *RESHAPES, "transpose") or (node.name == "reshape" and node.params["dimensions"]):
        return False
    before, after = node.inputs[0], node.outputs[0]
    return (
        len(node.inputs) == 1
        and before.is_float
        and after.is_float
        and math.prod(before.shape) == math.prod(after.shape)
    )

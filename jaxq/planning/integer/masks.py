"""Telling a layer's result from a value that may hold an additive mask.

Calibration sees every constant and parameter, and mends a grid that a mask among them would spoil. What it cannot see
is a mask that its batches never switch on, so an op gets no grid if its operand could be one.
"""

from collections.abc import Callable, Collection, Iterator

from jaxq.graph.nodes import ControlFlow, Passing, Value
from jaxq.graph.uses import CASTS, RESHAPES, SELECTIONS, Uses

# The results of these ops are about as large as their first operand.
_PICKS = (*CASTS, *RESHAPES, *SELECTIONS, "stop_gradient", "neg", "div", "tile")
_MIXES = ("add", "sub", "mul", "select_n", "concatenate", "stack", "pad", "dynamic_update_slice", "scatter")
# A mask is added for the sake of these ops, so it is not followed past them.
_BOUNDED = ("softmax", "exp", "reduce_max", "reduce_min")


def mixed_into(value: Value, uses: Uses, stop: Callable[[Value], bool] = lambda value: False) -> Iterator[Value]:
    """Yields `value` and the floats that reach it through ops that do not bound their size.

    The search does not include or go past a value for which `stop` is true.
    """
    waiting, seen = [value], set()
    while waiting:
        if (value := waiting.pop()) not in seen and value.is_float and not stop(value):
            seen.add(value)
            yield value
            waiting += _made_of(value, uses)


def is_switched(value: Value, uses: Uses) -> bool:
    """Whether the data decides where `value` takes a constant: it is a flag cast to float, or a `where` with one."""
    node = uses.makers.get(value)
    if node is None or not uses.is_activation(value):
        return False
    if node.name == "select_n":
        constants = [case for case in node.inputs[1:] if not uses.is_activation(case)]
        return node.inputs[0] in uses.activations and any(uses.number(case) != 0 for case in constants)
    return node.name == "convert_element_type" and not node.inputs[0].is_float


def _made_of(value: Value, uses: Uses) -> list[Value]:
    if (node := uses.makers.get(value)) is None:
        return [uses.outside[value]] if value in uses.outside else []
    if isinstance(node, ControlFlow):
        return [region.outputs[node.outputs.index(value)] for region in node.bodies]
    if node.name in ("max", "min", "clamp"):  # A constant bound is skipped, since a huge one is never reached.
        return [operand for operand in node.inputs if uses.number(operand) is None]
    return node.inputs if node.name in _MIXES else node.inputs[:1] if node.name in _PICKS else []


def is_skip_connection(value: Value, to: Collection[Value], uses: Uses) -> bool:
    """Whether one of `to` is computed from `value`. Paths through a softmax do not count, as a mask has those too."""
    waiting, seen = [value], set()
    while waiting:
        if (value := waiting.pop()) in to:
            return True
        if value not in seen:
            seen.add(value)
            waiting += _reached_from(value, uses)
    return False


def _reached_from(value: Value, uses: Uses) -> list[Value]:
    found = []
    for node in filter(None, uses.readers[value]):
        if not isinstance(node, ControlFlow):
            found += [] if node.name in _BOUNDED else node.outputs
            continue
        for region in node.bodies:
            found += [inner for inner in region.inputs if uses.outside.get(inner) is value]
            found += [result for result, inner in zip(node.outputs, region.outputs) if inner is value]
            carried = [x for x, (_, passing) in zip(region.inputs, region.bindings) if passing is Passing.CARRIED]
            found += [next_turn for next_turn, inner in zip(carried, region.outputs) if inner is value]
    return found

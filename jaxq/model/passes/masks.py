"""Telling a layer's result from an additive mask, whose huge numbers would leave a grid no step for the scores."""

from collections.abc import Callable, Collection

import numpy as np

from jaxq.core import checks
from jaxq.model.graph import CONTROL_FLOW, Passing, Value
from jaxq.model.passes.uses import CASTS, RESHAPES, SELECTIONS, Uses

HUGE = 1e4  # and above, in size: what models put in place of the scores that a softmax is to leave out

_PICKS = (*CASTS, *RESHAPES, *SELECTIONS, "stop_gradient", "neg", "div", "tile")  # as large as their first operand
_MIXES = ("add", "sub", "mul", "select_n", "concatenate", "stack", "pad", "dynamic_update_slice", "scatter")
_BOUNDED = ("softmax", "exp", "reduce_max", "reduce_min")  # what a mask is added for


def may_be_a_mask(
    value: Value,
    uses: Uses,
    is_ordinary: Callable[[Value], bool] = lambda value: False,
    is_unknown: Callable[[Value], bool] = lambda value: False,
) -> bool:
    """Whether a huge constant, or a value that `is_unknown`, reaches `value` with nothing on the way to bound it."""
    waiting, seen = [value], set()
    while waiting:
        if (value := waiting.pop()) in seen or not value.is_float or is_ordinary(value):
            continue
        seen.add(value)
        if is_unknown(value) or _is_huge(value):
            return True
        waiting += _made_of(value, uses)
    return False


def _is_huge(value: Value) -> bool:
    known = None if value.constant is None else checks.readable(value.constant, wait=True)
    return known is not None and bool((abs(known.astype(np.float64)) >= HUGE).any())


def _made_of(value: Value, uses: Uses) -> list[Value]:
    if (node := uses.makers.get(value)) is None:
        return [uses.outside[value]] if value in uses.outside else []
    if node.op in CONTROL_FLOW:
        return [region.outputs[node.outputs.index(value)] for region in node.regions[node.op == "while" :]]
    if node.name in ("max", "min", "clamp"):  # a huge bound is not reached
        return [operand for operand in node.inputs if uses.number(operand) is None]
    return node.inputs if node.name in _MIXES else node.inputs[:1] if node.name in _PICKS else []


def is_skip_connection(value: Value, to: Collection[Value], uses: Uses) -> bool:
    """Whether one of `to` is computed from `value`. A mask reaches later scores too, but through a softmax."""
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
        if node.op not in CONTROL_FLOW:
            found += [] if node.name in _BOUNDED else node.outputs
            continue
        for region in node.regions[node.op == "while" :]:
            found += [inner for inner in region.inputs if uses.outside.get(inner) is value]
            found += [result for result, inner in zip(node.outputs, region.outputs) if inner is value]
            carried = [x for x, (_, passing) in zip(region.inputs, region.bindings) if passing is Passing.CARRIED]
            found += [next_turn for next_turn, inner in zip(carried, region.outputs) if inner is value]
    return found

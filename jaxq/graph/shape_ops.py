"""Reading a primitive as moves."""

import numpy as np

from jaxq.core.sizes import is_symbolic
from jaxq.graph.moves import Move
from jaxq.graph.nodes import Node
from jaxq.graph.uses import CASTS, RESHAPES
from jaxq.ops.sharding import axis_names

_SAME_VALUES = (*CASTS, "stop_gradient")
_GATHERS = ("all_gather", "all_gather_invariant")


def moves_of(node: Node) -> list[tuple[Move, ...]] | None:
    """Returns the moves that make each result from the first operand, or None if `node` is not a shape op on floats."""
    name, params = node.name, node.params
    if not node.inputs or not node.outputs or not all(value.is_float for value in (node.inputs[0], *node.outputs)):
        return None
    before, after = node.inputs[0].shape, node.outputs[0].shape

    def cut(kept: dict[int, range]) -> Move:
        ranges = tuple(kept.get(axis, range(n)) for axis, n in enumerate(before))
        return Move("slice", before, tuple(map(len, ranges)), ranges)

    if name in _SAME_VALUES:
        return [()]
    if is_symbolic(*before, *after):
        return None
    if name in RESHAPES and np.prod(before) == np.prod(after):
        if (order := params["dimensions"] if name == "reshape" else None) is None:
            return [(Move("reshape", before, after),)]
        turned = tuple(before[axis] for axis in order)
        return [(Move("transpose", before, turned, tuple(order)), Move("reshape", turned, after))]
    if name == "transpose":
        return [(Move(name, before, after, tuple(params["permutation"])),)]
    if name == "dynamic_slice":
        return [(Move(name, before, after),)]
    if name in _GATHERS and params["tiled"] and params.get("axis_index_groups") is None:
        return [(Move("gather", before, after, (params["all_gather_dimension"], axis_names(params["axis_name"]))),)]
    if name == "slice":
        bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(before)
        return [(cut(dict(enumerate(map(range, *bounds)))),)]
    if name == "rev":
        return [(cut({axis: range(before[axis])[::-1] for axis in params["dimensions"]}),)]
    if name == "split":
        ends = np.cumsum(params["sizes"]).tolist()
        return [(cut({params["axis"]: range(start, end)}),) for start, end in zip([0, *ends], ends)]
    if name == "unstack":
        rows = [cut({params["axis"]: range(i, i + 1)}) for i in range(len(node.outputs))]
        return [(row, Move("reshape", row.after, after)) for row in rows]
    return None

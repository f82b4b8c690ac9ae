"""Fit a full-integer model to the grids that a `qstate` or a `qmodel` holds.

Calibration may give a grid 16 bits, or leave it out. The ops that would have read a missing grid run in float, and
their result is rounded again at the next grid that there is.
"""

import dataclasses
from collections.abc import Mapping

from jaxq.core.qtype import QType
from jaxq.planning.integer.ops import Dataflow, IntegerOp, widest


def keep_held_grids(flow: Dataflow, held: Mapping[str, QType]) -> list[IntegerOp]:
    """Changes `flow` in place to use only the `held` grids, and returns the ops that no longer run on codes."""
    missing = {grid for grid in flow.distinct_grids() if grid.name not in held}
    for grid in flow.distinct_grids():
        if held.get(grid.name) == widest(grid.spec).dtype != grid.spec.dtype:
            grid.spec = widest(grid.spec)

    in_float = []
    for op in flow.ops:
        reads_floats = any(flow.grids[value] in missing for value in op.operands)
        if not reads_floats and op.grid not in missing:
            continue
        if op.grid is not None:
            flow.entries.update(op.outputs)
            op.grid = None
        if op.site is None and (reads_floats or not op.can_give_floats):
            in_float.append(op)
        elif reads_floats:
            # The product keeps its weight's codes and what is folded into it.
            op.site, op.operands = op.site and dataclasses.replace(op.site, activations=None), []
    flow.ops = [op for op in flow.ops if op not in in_float]
    flow.grids = {value: grid for value, grid in flow.grids.items() if grid not in missing}
    flow.entries &= flow.grids.keys()
    return in_float

"""Two choices that fix the keys and the biases of stored full-integer models, and so can never change.

No result depends on them. Whichever way they go, `rounded_readers.py` and calibration decide what is safe to round. But
a model stored with format version 2 would get another op's grid, or lose a part of its bias, if they were made anew.
"""

import numpy as np

from jaxq.core import checks
from jaxq.graph.nodes import Value
from jaxq.graph.uses import CASTS, RESHAPES, SELECTIONS, Uses
from jaxq.planning.integer.masks import mixed_into

_DIVERGE_AT_ZERO = ("log", "log1p", "atanh", "rsqrt", "pow", "div")
_PASS_ZEROS = (*CASTS, *RESHAPES, *SELECTIONS, *"add mul div neg sqrt reduce_sum concatenate select_n".split())  # noqa: SIM905
_LARGEST_FOLDED_CONSTANT = 1e4


def guards(uses: Uses) -> set[Value]:
    """Finds the values on their way to a logarithm or a divisor.

    An add or a clamp that makes such a value, as one with an epsilon does, gets no name and is not folded into a bias.
    """
    found: set[Value] = set()
    for node in reversed(uses.regions):
        operands = list(filter(uses.is_activation, node.inputs))
        if node.name in _DIVERGE_AT_ZERO or (node.name == "integer_pow" and node.params["y"] < 0):
            found.update(filter(uses.is_activation, node.inputs[node.name == "div" :]))
        is_square = len(set(operands)) < len(operands)
        passes = node.name in _PASS_ZEROS or (node.name in ("sub", "max", "min", "clamp") and len(operands) == 1)
        if passes and not is_square and not found.isdisjoint(node.outputs):
            found.update(operands)
    return found


def is_left_out_of_bias(shift: Value, uses: Uses) -> bool:
    """Whether a vector that is added to a product is kept out of its stored bias, because it holds a huge constant."""
    constants = (value.constant for value in mixed_into(shift, uses) if value.constant is not None)
    known = (checks.readable(constant, wait=True) for constant in constants)
    return any(x is not None and (abs(x.astype(np.float64)) >= _LARGEST_FOLDED_CONSTANT).any() for x in known)

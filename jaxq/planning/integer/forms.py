"""The integer form of each op that has one. A form starts at one node, and may take in those that follow it."""

import math
from collections.abc import Collection

import numpy as np
from jax import lax

from jaxq.core.sizes import at_most
from jaxq.graph import numpy_probe
from jaxq.graph.derivatives import has_own_derivative
from jaxq.graph.nodes import Layer, Node, Value
from jaxq.graph.patterns import ACTIVATIONS
from jaxq.graph.uses import CASTS, RESHAPES, SELECTIONS, Uses, is_own_rounding
from jaxq.planning.integer.ops import IntegerOp
from jaxq.planning.integer.resizing import linear_resize
from jaxq.planning.reasons import Reason
from jaxq.planning.sites import FloatProduct

_BOUNDS: dict[str, list[float | None]] = {"relu": [0, math.inf], "relu6": [0, 6], "hardtanh": [-1, 1]}


def form_of(node: Node, uses: Uses, guards: Collection[Value]) -> IntegerOp | None:
    if not (node.outputs and all(value.is_float for value in node.outputs)):
        return None
    if node.outputs[0] in guards and node.name in ("add", "max", "min", "clamp"):
        return None
    found = (op for form in _FORMS if (op := form(node, uses)) is not None)
    op = next((op for op in found if all(map(uses.is_activation, op.operands))), None)
    if op is not None and any(map(has_own_derivative, op.nodes)):
        op.stays_float = Reason.OWN_DERIVATIVE
    return op


def take_in_clamps(op: IntegerOp, uses: Uses, guards: Collection[Value]) -> None:
    """Merges the clamps after an op, such as a relu, into it. The op then rounds straight onto the clamp's grid."""
    while not op.keeps_grid and op.kind != "concatenate":
        moves, node = uses.after_moves(op.nodes[-1])
        if node is None or has_own_derivative(node):
            return
        if (found := form_of(node, uses, guards)) is None or found.clamp is None:
            return
        low, high = (float(np.clip(bound, *found.clamp)) for bound in op.clamp or (-math.inf, math.inf))
        op.nodes, op.moves, op.clamp = [*op.nodes, *moves, node], op.moves + moves, (low, high)


def _op(kind: str, node: Node, operands: list[Value], **options: object) -> IntegerOp:
    return IntegerOp(kind, [node], operands, node.outputs, options)


def _move(node: Node, uses: Uses) -> IntegerOp | None:
    """Matches an op whose results are some of its operand's values."""
    if node.name not in (*CASTS, *RESHAPES, *SELECTIONS, "stop_gradient") or is_own_rounding(node):
        return None
    if node.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:  # The fill value may be NaN, which has no code.
        return None
    return IntegerOp("move", [node], node.inputs[:1], node.outputs, others=node.inputs[1:])


def _clamp(node: Node, uses: Uses) -> IntegerOp | None:
    operands = [value for value in node.inputs if value in uses.activations]
    if len(operands) != 1 or node.name not in (*_BOUNDS, "max", "min", "clamp"):
        return None
    numbers = [uses.number(value) for value in node.inputs if value is not operands[0]]
    bounds = {"max": [*numbers, math.inf], "min": [-math.inf, *numbers], "clamp": numbers, **_BOUNDS}
    low, high = bounds[node.name]
    if low is None or high is None or not low <= high or operands[0].shape != node.outputs[0].shape:
        return None
    if node.name == "clamp" and node.inputs[1] is not operands[0]:
        return None
    # Every grid holds zero. So a clamp toward zero stays on its operand's grid, and any other may leave it.
    stays_float = None if low <= 0 <= high else Reason.BOUND_OUTSIDE
    return IntegerOp("clamp", [node], operands, node.outputs, clamp=(low, high), stays_float=stays_float)


def _activation(node: Node, uses: Uses) -> IntegerOp | None:
    if node.name == "leaky_relu":
        return _op("leaky_relu", node, node.inputs, slope=numpy_probe.slope_below_zero(node))
    return (
        _op("elementwise", node, node.inputs, function=node.name)
        if isinstance(node, Layer) and node.name in ACTIVATIONS
        else None
    )


def _arithmetic(node: Node, uses: Uses) -> IntegerOp | None:
    if node.name == "neg":
        return _op("affine", node, node.inputs, factor=-1.0, shift=0.0)
    if node.name not in ("add", "sub", "mul", "div"):
        return None
    a, b = map(uses.number, node.inputs)
    if a is None and b is None:
        # A square needs twice the bits, and is nearly always on its way to a variance.
        is_square = node.name == "mul" and node.inputs[0] is node.inputs[1]
        return None if node.name == "div" or is_square else _op(node.name, node, node.inputs)
    x, c = (node.inputs[0], b) if a is None else (node.inputs[1], a)
    if c is None or not math.isfinite(c) or x.shape != node.outputs[0].shape:
        return None
    if node.name == "div":
        return _op("affine", node, [x], factor=1 / c, shift=0.0) if a is None and c else None
    factor, shift = {"add": (1.0, c), "mul": (c, 0.0), "sub": (1.0, -c) if a is None else (-1.0, c)}[node.name]
    return _op("affine", node, [x], factor=factor, shift=shift)


def _window(node: Node) -> dict[str, object] | None:
    size, padding = node.params["window_dimensions"], node.params["padding"]
    if {*node.params["base_dilation"], *node.params["window_dilation"]} != {1}:
        return None
    if any(at_most(pad, -1) or at_most(n, pad) for pair, n in zip(padding, size) for pad in pair):
        return None
    return {"window": tuple(size), "strides": tuple(node.params["window_strides"]), "padding": tuple(padding)}


def _max_pool(node: Node, uses: Uses) -> IntegerOp | None:
    window = _window(node.regions[0].nodes[0]) if node.name == "max_pool" else None
    return None if window is None else _op("max_pool", node, node.inputs, **window)


def _average(node: Node, uses: Uses) -> IntegerOp | None:
    """Matches a sum that is then divided by its count."""
    if node.name == "avg_pool":
        window = _window(node.regions[0].nodes[0])
        return None if window is None else _op("avg_pool", node, node.inputs, **window, count_include_pad=True)
    if node.name not in ("reduce_sum", "reduce_window_sum"):
        return None
    moves, division = uses.after_moves(node)
    if division is None or division.name != "div" or division.inputs[0] is not [node, *moves][-1].outputs[0]:
        return None
    count = uses.number(division.inputs[1])
    if node.name == "reduce_sum":
        axes = tuple(map(int, node.params["axes"]))
        op = _op("mean", node, node.inputs, axis=axes)
        matches = count is not None and _is_count(count, math.prod(node.inputs[0].shape[axis] for axis in axes))
    elif (window := _window(node)) is not None:
        op = _op("avg_pool", node, node.inputs, **window, count_include_pad=count is not None)
        ones = uses.makers.get(division.inputs[1])
        counts_ones = ones and (ones.name, ones.params) == (node.name, node.params) and uses.number(ones.inputs[0]) == 1
        matches = count == math.prod(node.params["window_dimensions"]) or bool(counts_ones and not moves)
    else:
        return None
    op.nodes, op.moves = [node, *moves, division], moves
    return op if matches and division.outputs[0].shape == division.inputs[0].shape else None


def _is_count(number: float, count: int) -> bool:
    return number.is_integer() and int(number) == count


def _join(node: Node, uses: Uses) -> IntegerOp | None:
    if node.name not in ("concatenate", "stack"):
        return None
    stacks = node.name == "stack"
    return _op("concatenate", node, node.inputs, axis=node.params["axis" if stacks else "dimension"], stacks=stacks)


def _pad(node: Node, uses: Uses) -> IntegerOp | None:
    if node.name != "pad" or uses.number(node.inputs[1]) != 0:
        return None
    config = node.params["padding_config"]
    if any(at_most(low, -1) or at_most(high, -1) or gap for low, high, gap in config):
        return None
    return _op("pad", node, node.inputs[:1], pad_width=[(low, high) for low, high, _ in config])


def _selected(node: Node, uses: Uses) -> tuple[Value, bool, float] | None:
    """Matches a `where` between values and a number.

    It returns the values, the mask's value at which they are kept, and the number.
    """
    if node.name != "select_n" or len(node.inputs) != 3 or node.inputs[0].dtype != bool:
        return None
    for kept in True, False:
        if (filler := uses.number(node.inputs[2 - kept])) is not None and filler < math.inf:
            return node.inputs[1 + kept], kept, filler
    return None


def _softmax(node: Node, uses: Uses) -> IntegerOp | None:
    """Matches a softmax, together with any `where` that masks its scores.

    The mask's fill value need not lie on the scores' grid, so the softmax applies the mask itself.
    """
    if node.name == "softmax":
        return _op("softmax", node, node.inputs, axis=numpy_probe.summed_axes(node))
    if (masked := _selected(node, uses)) is None:
        return None
    moves, softmax = uses.after_moves(node)
    if softmax is None or softmax.name != "softmax" or any(move.name not in CASTS for move in moves):
        return None
    scores, kept, filler = masked
    options = {
        "axis": numpy_probe.summed_axes(softmax),
        "kept": kept,
        "filler": max(filler, float(np.finfo(np.float32).min)),
    }
    return IntegerOp("softmax", [node, *moves, softmax], [scores], softmax.outputs, options, node.inputs[:1])


def dropout(node: Node, uses: Uses) -> IntegerOp | None:
    """Matches dropout. It zeroes codes and stretches their scale, so a model has the same grids with and without it."""
    if node.name not in ("mul", "div") or node.outputs[0].shape != node.inputs[0].shape:
        return None
    x, other = node.inputs
    if (number := uses.number(other)) and number > 0 and (following := next(uses.following(node), None)):
        scaled, select = following
        found = _selected(select, uses)
        if found is None or found[0] is not scaled or found[2] != 0 or select.inputs[0] not in uses.noise:
            return None
        options = {"factor": number if node.name == "mul" else 1 / number, "kept": found[1]}
        return IntegerOp("dropout", [node, select], [x], select.outputs, options, select.inputs[:1])
    # Dropout may also be written as one multiplication by `mask / rate`.
    if node.name != "mul" or other not in uses.noise or (division := uses.makers[other]).name != "div":
        return None
    cast, rate = uses.makers.get(division.inputs[0]), uses.number(division.inputs[1])
    if cast is None or cast.name != "convert_element_type" or cast.inputs[0].dtype != bool or not rate or rate < 0:
        return None
    return IntegerOp("dropout", [node], [x], node.outputs, {"factor": 1 / rate, "kept": True}, cast.inputs)


def _product_of_activations(node: Node, uses: Uses) -> IntegerOp | None:
    if node.name != "dot_general" or not isinstance(node, FloatProduct) or node.candidate is not None:
        return None
    return _op("product", node, node.inputs)


_FORMS = (
    *(_move, _clamp, _activation, dropout, _arithmetic, _max_pool, _average),
    *(_join, _pad, _softmax, linear_resize, _product_of_activations),
)

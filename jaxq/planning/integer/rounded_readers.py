"""Which values of a full-integer model may be rounded, judged by the ops that read them.

Rounding moves a value by up to half a step, and makes exact zeros and ties. The ops listed here turn such an error into
one of like size. Any other op, such as a logarithm, a divisor, a comparison or `top_k`, gets values that were never
rounded, all the way back to the last product with a weight.
"""

from collections.abc import Collection

from jaxq.graph.derivatives import has_own_derivative
from jaxq.graph.nodes import ControlFlow, Node, Product, Value
from jaxq.graph.patterns import ACTIVATIONS
from jaxq.graph.uses import CASTS, RESHAPES, SELECTIONS, Uses, is_own_rounding
from jaxq.planning.sites import FloatProduct, SiteProduct

PLACES_VALUES = (
    *(*CASTS, *RESHAPES, *SELECTIONS, "stop_gradient", "alias", "tile", "pad", "concatenate", "stack", "select_n"),
    *("dynamic_update_slice", "scatter", "max", "min", "clamp", "max_pool", "reduce_window_max", "reduce_window_min"),
)
SUMS = ("add", "add_any", "sub", "neg", "abs", "scatter-add", "cumsum", "reduce_sum", "reduce_window_sum", "avg_pool")
CURVES = (*ACTIVATIONS, "leaky_relu", "softmax", "logistic", "erf", "erfc", "exp", "expm1")
_FROM_SUMS_TO_A_VARIANCE = (*CASTS, *RESHAPES, "sub", "mul", "div", "max", "relu", "select_n")


def unrounded_values(uses: Uses, may_be_rounded: Collection[Value]) -> set[Value]:
    """The values that must not be rounded. Those in `may_be_rounded` are known to be held as codes."""
    waiting = [value for node in uses.regions for value in _needs_unrounded(node, uses)]
    found: set[Value] = set()
    while waiting:
        if (value := waiting.pop()) in found or value in may_be_rounded or not uses.is_activation(value):
            continue
        found.add(value)
        node = uses.makers.get(value)
        if node is None or isinstance(node, ControlFlow):
            waiting += uses.across_regions[value]
        elif name_of_weighted(node) is None and not _is_deviation(node, uses):
            waiting += node.inputs
    return found


def _needs_unrounded(node: Node, uses: Uses) -> list[Value]:
    if isinstance(node, Product | ControlFlow) or _is_deviation(node, uses):
        return []
    if node.name == "div":
        return node.inputs[1:]
    if is_own_rounding(node):
        return node.inputs
    is_power = node.name in ("mul", "square") or (node.name == "integer_pow" and node.params["y"] > 0)
    is_listed = is_power or node.name in (*PLACES_VALUES, *SUMS, *CURVES)
    return [] if is_listed and not has_own_derivative(node) else node.inputs


def _is_deviation(node: Node, uses: Uses) -> bool:
    """Whether `node` is a norm's root of a variance plus an epsilon. It stays away from zero whatever is rounded."""
    total = uses.makers.get(node.inputs[0]) if node.name in ("sqrt", "rsqrt") else None
    while total is not None and total.name in (*CASTS, *RESHAPES):
        total = uses.makers.get(total.inputs[0])
    if total is None or total.name != "add" or not any((uses.number(value) or 0) > 0 for value in total.inputs):
        return False
    sums = [other for other in _sources(total, uses) if other.name == "reduce_sum"]
    return any(_is_square(term) for summed in sums for term in _sources(summed, uses, (*CASTS, *RESHAPES)))


def _sources(node: Node, uses: Uses, through: Collection[str] = _FROM_SUMS_TO_A_VARIANCE) -> set[Node]:
    """The nodes that the operands of `node` come from, past any ops named in `through`."""
    waiting, seen = [node], set[Node]()
    while waiting:
        makers = {uses.makers[value] for value in waiting.pop().inputs if value in uses.makers} - seen
        seen |= makers
        waiting += [maker for maker in makers if maker.name in through]
    return {maker for maker in seen if maker.name not in through}


def _is_square(node: Node) -> bool:
    if node.name == "integer_pow":
        return node.params["y"] == 2
    return node.name == "square" or (node.name == "mul" and node.inputs[0] is node.inputs[1])


def name_of_weighted(node: Node) -> str | None:
    """Names a product with a weight, even one left in float, so that no rule changes the names that rules match."""
    return node.candidate.name if isinstance(node, SiteProduct | FloatProduct) and node.candidate else None

"""What a full-integer model leaves in float, and the report's words for it."""

from collections.abc import Callable, Iterable, Mapping

from jaxq.graph.nodes import ControlFlow, Node, Product, Value
from jaxq.graph.uses import Uses
from jaxq.planning.reasons import InFloat, Reason


def normalizations(uses: Uses) -> set[Node]:
    """Finds the nodes that take a statistic of some values and apply it to those values, as a layer norm does.

    Some of them have an integer form, but eight bits do not hold a variance. A gate whose statistic passes through a
    dot or a convolution does not count.
    """
    depths: dict[Value, int] = {}  # This counts the reductions since the last product.
    found: set[Node] = set()

    def mark(value: Value, above: int) -> None:
        waiting = [value]
        while waiting:
            if depths.get(value := waiting.pop(), 0) > above and (node := uses.makers[value]) not in found:
                found.add(node)
                waiting += node.inputs

    def is_broadcast(value: Value, to: Value) -> bool:
        maker = uses.makers.get(value)
        return value.shape != to.shape or (maker is not None and maker.name == "broadcast_in_dim")

    for node in uses.regions:
        operands = sorted(filter(uses.is_activation, node.inputs), key=lambda value: depths.get(value, 0))
        if not operands or isinstance(node, Product | ControlFlow):
            continue
        least, most = depths.get(operands[0], 0), depths.get(operands[-1], 0)
        if least < most and node.name in ("add", "sub", "mul", "div") and is_broadcast(operands[-1], node.outputs[0]):
            found.add(node)
            mark(operands[-1], least)
        depths |= dict.fromkeys(node.outputs, least + ("axes" in node.params and node.name.startswith("reduce_")))
    return found


def float_runs(
    nodes: Iterable[Node], uses: Uses, reasons: Mapping[Node, Reason], name: Callable[[Node], str]
) -> list[InFloat]:
    """One entry for each connected run of float `nodes`, so that a layer norm is one line and not twelve.

    Shape ops have no entry in `reasons`. They connect a run, and are not listed.
    """
    run_of: dict[Node, list[Node]] = {}
    for node in nodes:
        earlier = (run_of.get(uses.makers[v]) for v in filter(uses.is_activation, node.inputs) if v in uses.makers)
        joined = [other for run in {id(run): run for run in earlier if run}.values() for other in run] + [node]
        run_of |= dict.fromkeys(joined, joined)
    entries = []
    for run in {id(run): run for run in run_of.values()}.values():
        if listed := [node for node in run if node in reasons]:
            cause = min(listed, key=lambda node: list(Reason).index(reasons[node]))
            names = ", ".join(dict.fromkeys(node.name for node in listed))
            entries.append(InFloat(name(listed[0]), reasons[cause], (names, cause.name)))
    return entries

"""Which values of a graph are parameters, moved about or computed with."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from jaxq.model.graph import Graph, Passing, Value, depending_on
from jaxq.model.moves import Move, View


class Computed(NamedTuple):
    """A value that depends on parameters alone, but is no view of one."""

    paths: tuple[str, ...]
    by: str  # the first op that is no shape op, for the skip message


Origin: TypeAlias = View | Computed


def find_origins(graph: Graph, paths: Mapping[Value, str]) -> dict[Value, Origin]:
    """`paths` names the inputs that are parameters. Activations and constants have no entry in the result."""
    origins: dict[Value, Origin] = {value: View(path) for value, path in paths.items() if value.is_float}
    activations = depending_on(graph, [value for value in graph.inputs if value not in origins])

    def record(values: Iterable[Value], sources: Iterable[Value], op: str) -> None:
        found = [origins[source] for source in sources if source in origins]
        computed = [Computed((origin.path,), op) if isinstance(origin, View) else origin for origin in found]
        for value in values if computed else ():
            if value not in activations:
                origins[value] = Computed(tuple(dict.fromkeys(p for c in computed for p in c.paths)), computed[0].by)

    def follow(region: Graph, scan_depth: int) -> None:
        for node in region.nodes:
            for inner in node.regions:
                for value, (operand, passing) in zip(inner.inputs, inner.bindings):
                    if operand is None or (origin := origins.get(outer := node.inputs[operand])) is None:
                        continue
                    if passing is Passing.CARRIED:
                        record([value], [outer], "a loop")
                    elif passing is Passing.SLICED and isinstance(origin, View):
                        origins[value] = origin.then(Move("scan", outer.shape, value.shape, scan_depth))
                    else:
                        origins[value] = origin
                follow(inner, scan_depth + (node.op == "scan"))
            if node.op == "move" and isinstance(view := origins.get(node.inputs[0]), View):
                origins.update(zip(node.outputs, (view.then(*moves) for moves in node.attributes["moves"])))
            else:
                record(node.outputs, node.reads(), node.name)

    follow(graph, 0)
    return origins

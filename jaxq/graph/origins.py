"""Finding which values of a graph are views of a parameter, and which are computed from parameters alone."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from jaxq.graph.dependence import depending_on
from jaxq.graph.moves import Move, View
from jaxq.graph.nodes import Graph, Passing, Scan, ShapeOp, ShardMap, Value
from jaxq.ops.sharding import axis_names


class Computed(NamedTuple):
    """A value that depends on parameters alone, but is not a view of one."""

    paths: tuple[str, ...]
    by: str  # This names the first op on the way that is not a shape op.


Origin: TypeAlias = View | Computed


def find_origins(graph: Graph, paths: Mapping[Value, str]) -> dict[Value, Origin]:
    """Finds where each value comes from. `paths` names the parameters. Activations and constants get no entry."""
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
                    elif isinstance(node, ShardMap) and isinstance(origin, View) and outer.shape != value.shape:
                        entries = (*node.in_specs[operand], *(None,) * len(outer.shape))[: len(outer.shape)]
                        split = Move("shard", outer.shape, value.shape, tuple(map(axis_names, entries)))
                        origins[value] = origin.then(split)
                    else:
                        origins[value] = origin
                follow(inner, scan_depth + isinstance(node, Scan))
            view = origins.get(node.inputs[0]) if isinstance(node, ShapeOp) else None
            if isinstance(node, ShapeOp) and isinstance(view, View) and all(map(view.can_follow, node.moves[0])):
                origins.update(zip(node.outputs, (view.then(*moves) for moves in node.moves)))
            else:
                record(node.outputs, node.reads(), node.name)

    follow(graph, 0)
    return origins

"""A model cut at its weights, so that calibration can run every batch up to one, change it, and go on."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax

from jaxq.model.graph import CONTROL_FLOW, Graph, Node, Passing, Value
from jaxq.model.sites import Site


@dataclasses.dataclass(eq=False)
class Stage:
    """Nodes that are compiled together. They hold every use of their sites' weights."""

    graph: Graph  # its outputs are what later steps read
    sites: list[Site]
    kept: set[Value]  # all that later steps read

    @property
    def runs_once(self) -> bool:
        """Whether it is one product, in no loop or branch."""
        return len(self.sites) == 1 and not any(node.op in CONTROL_FLOW for node in self.graph.walk(into_opaque=False))


class Control(NamedTuple):
    """A scan over layers, or a choice between them, which the host runs."""

    node: Node
    regions: list[list["Step"]]
    results: list[Value]  # those of the node's outputs that are needed


Step: TypeAlias = Stage | Control


def whole(graph: Graph) -> list[Step]:
    return [Stage(Graph(_read(graph.nodes), graph.nodes, []), _sites(graph.nodes), set())]


def by_layer(graph: Graph, tapped: set[Value]) -> list[Step]:
    """What follows the last site is left out. The `tapped` values are computed though nothing reads them."""
    if any(isinstance(value.aval, jax.ref.AbstractRef) for node in graph.nodes for value in node.reads()):
        return whole(graph)  # a reference cannot leave a compiled function
    return _Cutter(tapped).steps(graph.nodes, set())[0]


def outline(steps: list[Step]) -> list[object]:
    """Equal for two traces of a model if they can go through their sites in step."""
    return [
        [site.name for site in step.sites] if isinstance(step, Stage) else [*map(outline, step.regions)]
        for step in steps
        if isinstance(step, Control) or step.sites
    ]


def carried(scan: Node) -> int:
    return sum(binding.passing is Passing.CARRIED for binding in scan.regions[0].bindings)


def _sites(nodes: Sequence[Node]) -> list[Site]:
    found = (node.attributes.get("site") for node in Graph([], list(nodes), []).walk(into_opaque=False))
    return list(dict.fromkeys(filter(None, found)))


def _read(nodes: Sequence[Node]) -> list[Value]:
    """What the nodes take from around them."""
    made: set[Value] = set()
    for node in Graph([], list(nodes), []).walk():
        made.update(node.outputs, *(region.inputs for region in node.regions))
        made.update([node.attributes["counter"]] if node.op == "scan" else [])
    read = (value for node in nodes for value in node.reads() if value.constant is None and value not in made)
    return list(dict.fromkeys(read))


def _aliases(values: Sequence[Value], names: Sequence[Value]) -> list[Node]:
    return [Node("alias", [value], [name]) for value, name in zip(values, names, strict=True)]


def _without_checkpoints(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.op == "checkpoint":
            yield from _without_checkpoints(node.regions[0].nodes)
            yield from _aliases(node.regions[0].outputs, node.outputs)
        else:
            yield node


def _runs(nodes: list[Node]) -> Iterator[list[Node]]:
    """The shortest runs that hold all the uses of a weight, and those between them."""
    views = [{site.view for site in _sites([node])} for node in nodes]
    last = {view: i for i, used in enumerate(views) for view in used}
    start = end = 0
    for i, used in enumerate(views):
        if i > end and (used or views[start]):
            yield nodes[start:i]
            start = i
        end = max([end, *(last[view] for view in used)])
    yield nodes[start:]


def _goes_through_layers(node: Node) -> bool:
    if node.op != "scan":
        return "layers" in node.attributes
    counter = node.attributes["counter"]
    inside = list(node.regions[0].walk(into_opaque=False))
    apart = _sites([inner for inner in inside if counter in inner.attributes.get("counters", ())])
    return all(counter in site.layer or site in apart for site in _sites([node]))


@dataclasses.dataclass
class _Cutter:
    tapped: set[Value]
    # Each stage slices and reshapes for itself, so it sees a weight as it is by then, and no batch keeps a copy.
    repeated: dict[Value, Node] = dataclasses.field(default_factory=dict)

    def steps(self, nodes: list[Node], needed: set[Value]) -> tuple[list[Step], set[Value]]:
        """`needed` is what must be there after the nodes. The second result is what must be there before."""
        nodes = list(_without_checkpoints(nodes))
        self.repeated |= {value: node for node in nodes if node.op == "move" for value in node.outputs}
        steps = collections.deque[Step]()
        for run in reversed(list(_runs([node for node in nodes if node.op != "move"]))):
            if len(run) == 1 and _sites(run) and _goes_through_layers(run[0]):
                control, needed, run = self.control(run[0], needed)
                steps.appendleft(control)
            stage = self.stage(run, needed)
            needed = needed.difference(stage.graph.outputs).union(stage.graph.inputs)
            steps.extendleft([stage] if stage.graph.nodes else [])
        return list(steps), needed

    def stage(self, run: list[Node], needed: set[Value]) -> Stage:
        live, wanted = collections.deque[Node](), needed | self.tapped
        for node in reversed(run):
            if _sites([node]) or not wanted.isdisjoint(node.outputs):
                live.extendleft(reversed(nodes := self.with_moves(node)))
                wanted.update(_read(nodes))
        nodes = list(dict.fromkeys(live))
        outputs = [value for node in run for value in node.outputs if value in needed]
        return Stage(Graph(_read(nodes), nodes, outputs), _sites(nodes), needed)

    def with_moves(self, node: Node) -> list[Node]:
        makers = (self.repeated[value] for value in _read([node]) if value in self.repeated)
        return [*itertools.chain.from_iterable(map(self.with_moves, makers)), node]

    def control(self, node: Node, needed: set[Value]) -> tuple[Control, set[Value], list[Node]]:
        """The step, what it needs, and the nodes that give a scan its first carry."""
        count = carried(node) if node.op == "scan" else 0
        results = [value for i, value in enumerate(node.outputs) if i < count or value in needed]
        around, body = needed.difference(node.outputs), node.regions[0]
        if node.op == "scan":
            counter, stacks = node.attributes["counter"], node.inputs[count:]
            self.repeated |= {x: Node("pick", [stack, counter], [x]) for x, stack in zip(body.inputs[count:], stacks)}
            around.update(_read(self.with_moves(dataclasses.replace(node, inputs=stacks))), [counter])
        bodies = [region.nodes + _aliases(region.outputs, node.outputs) for region in node.regions]
        regions, reads = zip(*(self.steps(nodes, around.union(results)) for nodes in bodies))
        before = around.union(*reads).difference(body.inputs).union(node.outputs[:count])
        return Control(node, list(regions), results), before, _aliases(node.inputs[:count], node.outputs[:count])

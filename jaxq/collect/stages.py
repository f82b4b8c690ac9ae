"""A model cut at its weights, so that a method can run every batch up to one of them, change it, and go on."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

from jaxq.graph.dependence import reads_reference
from jaxq.graph.nodes import Alias, Checkpoint, CondOnCounters, ControlFlow, Graph, Node, Pick, Scan, ShapeOp, Value
from jaxq.planning.program import Program
from jaxq.planning.sites import Site, sites_of


class Slice(NamedTuple):
    """A parameter, or the layer of it that the scans over its first axes have reached."""

    path: str
    counters: tuple[Value, ...] = ()


@dataclasses.dataclass(eq=False)
class Stage:
    """Nodes that are compiled together. They include every use of their sites' weights."""

    graph: Graph  # Its outputs are what later steps read.
    slices: Mapping[Value, Slice]  # This tells which parameter, and which layer of it, an input comes from.
    kept: set[Value]  # These are all the values that later steps read, whichever stage made them.

    @functools.cached_property
    def sites(self) -> list[Site]:
        return sites_of(self.graph)

    @functools.cached_property
    def values(self) -> set[Value]:
        return _defined_values(self.graph.nodes).union(self.graph.inputs)

    @property
    def runs_once(self) -> bool:
        """Whether it is one product, in no loop or branch."""
        return len(self.sites) == 1 and not any(isinstance(x, ControlFlow) for x in self.graph.walk(into_opaque=False))


class HostControl(NamedTuple):
    """A scan over layers, or a choice between them. The host runs it, so that it can stop inside."""

    node: Scan | CondOnCounters
    regions: list[list["Step"]]
    results: list[Value]  # Those of the node's outputs that are needed.


Step: TypeAlias = Stage | HostControl


def whole(program: Program) -> Stage:
    """Returns the whole model as one stage."""
    nodes = program.graph.nodes
    return Stage(Graph(_external_inputs(nodes), nodes, []), _parameters(program), set())


def by_layer(program: Program) -> list[Step]:
    """Cuts the model into steps at its weights. The nodes after the last site are left out."""
    if any(map(reads_reference, program.graph.nodes)):
        return [whole(program)]  # A reference cannot leave a compiled function.
    observed = {program.without_padding(site.input) for site in program.sites}
    return _Cutter(observed, _parameters(program)).steps(program.graph.nodes, set())[0]


def outline(steps: list[Step]) -> list[object]:
    """Returns a summary that is equal for two traces if they reach the same sites in the same stages."""
    return [
        [site.name for site in step.sites] if isinstance(step, Stage) else [*map(outline, step.regions)]
        for step in steps
        if isinstance(step, HostControl) or step.sites
    ]


def _parameters(program: Program) -> dict[Value, Slice]:
    return {value: Slice(path) for path, value in program.parameters.items()}


def _sites(nodes: Sequence[Node]) -> list[Site]:
    return sites_of(Graph([], list(nodes), []))


def _defined_values(nodes: Sequence[Node]) -> set[Value]:
    made: set[Value] = set()
    for node in Graph([], list(nodes), []).walk():
        made.update(node.outputs, *(region.inputs for region in node.regions))
        made.update([node.counter] if isinstance(node, Scan) else [])
    return made


def _external_inputs(nodes: Sequence[Node]) -> list[Value]:
    """Returns the values that the nodes read but do not make themselves."""
    made = _defined_values(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.reads() if x.constant is None and x not in made))


def _aliases(values: Sequence[Value], names: Sequence[Value]) -> list[Node]:
    return [Alias([value], [name]) for value, name in zip(values, names, strict=True)]


def _without_checkpoints(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(node, Checkpoint):
            yield from _without_checkpoints(node.regions[0].nodes)
            yield from _aliases(node.regions[0].outputs, node.outputs)
        else:
            yield node


def _split_at_weights(nodes: list[Node]) -> Iterator[list[Node]]:
    """Splits `nodes` into the shortest runs that each hold all the uses of a weight, and the runs between those."""
    views = [{site.view for site in _sites([node])} for node in nodes]
    last = {view: i for i, used in enumerate(views) for view in used}
    start = end = 0
    for i, used in enumerate(views):
        if i > end and (used or views[start]):
            yield nodes[start:i]
            start = i
        end = max([end, *(last[view] for view in used)])
    yield nodes[start:]


def _goes_through_layers(node: Node) -> TypeGuard[Scan | CondOnCounters]:
    """Whether each step of a scan has weights of its own, or a branch is for one layer of such a scan."""
    if not isinstance(node, Scan):
        return isinstance(node, CondOnCounters)
    choices = [choice for choice in node.regions[0].find(CondOnCounters) if node.counter in choice.counters]
    in_choices = _sites(choices)
    return all(node.counter in site.layers.counters or site in in_choices for site in _sites([node]))


@dataclasses.dataclass
class _Cutter:
    observed: set[Value]  # These are computed even if nothing reads them.
    slices: dict[Value, Slice]
    # Each stage repeats the shape ops that it needs. That way it sees a weight after a method has changed it, and no
    # batch keeps a copy of the weight.
    repeated: dict[Value, Node] = dataclasses.field(default_factory=dict)

    def steps(self, nodes: list[Node], needed: set[Value]) -> tuple[list[Step], set[Value]]:
        """Returns the steps for `nodes` and the values that they need. `needed` has the values read after them."""
        nodes = list(_without_checkpoints(nodes))
        self.repeated |= {value: node for node in nodes if isinstance(node, ShapeOp) for value in node.outputs}
        steps = collections.deque[Step]()
        for run in reversed(list(_split_at_weights([node for node in nodes if not isinstance(node, ShapeOp)]))):
            if len(run) == 1 and _sites(run) and _goes_through_layers(node := run[0]):
                control, needed, run = self.control(node, needed)
                steps.appendleft(control)
            stage = self.stage(run, needed)
            needed = needed.difference(stage.graph.outputs).union(stage.graph.inputs).difference(self.slices)
            steps.extendleft([stage] if stage.graph.nodes else [])
        return list(steps), needed

    def stage(self, run: list[Node], needed: set[Value]) -> Stage:
        """Makes a stage of the nodes in `run` that are sites, are observed, or lead to a `needed` value."""
        live, wanted = collections.deque[Node](), set(needed)
        for node in reversed(run):
            if _sites([node]) or any(value in wanted or value in self.observed for value in node.outputs):
                live.extendleft(reversed(nodes := self.with_shape_ops(node)))
                wanted.update(_external_inputs(nodes))
        nodes = list(dict.fromkeys(live))
        outputs = [value for node in run for value in node.outputs if value in needed]
        return Stage(Graph(_external_inputs(nodes), nodes, outputs), self.slices, needed)

    def with_shape_ops(self, node: Node) -> list[Node]:
        makers = (self.repeated[value] for value in _external_inputs([node]) if value in self.repeated)
        return [*itertools.chain.from_iterable(map(self.with_shape_ops, makers)), node]

    def control(self, node: Scan | CondOnCounters, needed: set[Value]) -> tuple[HostControl, set[Value], list[Node]]:
        """Returns the step for `node`, the values that it needs, and the nodes that give a scan its first carry."""
        count, body, around = node.carried, node.regions[0], needed.difference(node.outputs)
        results = [value for i, value in enumerate(node.outputs) if i < count or value in needed]
        if isinstance(node, Scan):
            for layer, stack in zip(body.inputs[count:], node.inputs[count:]):
                if outer := self.slices.get(stack):
                    self.slices[layer] = Slice(outer.path, (*outer.counters, node.counter))
                else:
                    self.repeated[layer] = Pick([stack, node.counter], [layer])
            without_carry = dataclasses.replace(node, inputs=node.inputs[count:])
            around.update(_external_inputs(self.with_shape_ops(without_carry)), [node.counter])
        bodies = [region.nodes + _aliases(region.outputs, node.outputs) for region in node.regions]
        regions, reads = zip(*(self.steps(nodes, around.union(results)) for nodes in bodies))
        before = around.union(*reads).difference(body.inputs).union(node.outputs[:count])
        return HostControl(node, list(regions), results), before, _aliases(node.inputs[:count], node.outputs[:count])

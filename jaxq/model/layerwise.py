"""Running all calibration batches through a model together, a stage at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.model import stages
from jaxq.model.evaluate import Replace, States, Tap, evaluate
from jaxq.model.graph import Value
from jaxq.model.pipeline import Program
from jaxq.model.stages import Stage, Step
from jaxq.model.trees import Partitioned

T = TypeVar("T")


@dataclasses.dataclass
class Stream:
    """One version of the model, such as the float one. Its `arrays` may be changed between stages."""

    arrays: dict[str, Any]  # by path
    grids: Any = None
    replacements: Callable[[Program, Any], dict[Value, Replace]] = lambda program, grids: {}  # given `grids`


class Run(NamedTuple):
    """A stage with the inputs of one batch in one stream, while it is being compiled."""

    program: Program
    stage: Stage
    inputs: dict[Value, Any]
    replacements: dict[Value, Replace]

    def __call__(self, taps: dict[Value, Tap] | None = None, states: States | None = None) -> tuple[list[Any], States]:
        graph = self.stage.graph
        own = {value: replace for value, replace in self.replacements.items() if value not in graph.inputs}
        return evaluate(graph, self.inputs, taps, states, own)


@dataclasses.dataclass
class _Batch:
    program: Program
    values: list[dict[Value, Any]]  # for each stream
    counters: dict[Value, int] = dataclasses.field(default_factory=dict)

    def walk(self, steps: list[Step]) -> Iterator[Stage]:
        """Each stage in turn. The caller runs it before asking for the next."""
        for step in steps:
            if isinstance(step, Stage):
                yield step
            elif step.node.op == "scan":
                yield from self._scan(step)
            else:
                options = step.node.attributes
                layer = tuple(self.counters[counter] for counter in options["counters"])
                yield from self.walk(step.regions[options["layers"].get(layer, 0)])

    def _scan(self, scan: stages.Control) -> Iterator[Stage]:
        node, count = scan.node, stages.carried(scan.node)
        order = range(node.attributes["length"])[:: -1 if node.attributes["reverse"] else 1]
        stacked: list[dict[Value, list[Array]]] = [{out: [] for out in scan.results[count:]} for _ in self.values]
        for layer in order:
            self.counters[node.attributes["counter"]] = layer
            for values in self.values:
                values |= {inner: values.pop(out) for inner, out in zip(node.regions[0].inputs, node.outputs[:count])}
            yield from self.walk(scan.regions[0])
            for values, stacks in zip(self.values, stacked):
                for out, stack in stacks.items():
                    stack.append(values.pop(out))
        self.counters.pop(node.attributes["counter"], None)
        for values, stacks in zip(self.values, stacked):
            values |= {out: jnp.stack(stack[:: order.step]) for out, stack in stacks.items()}


class Layerwise:
    """Iterating stops ahead of each stage that has sites. Only the values that cross that point are held."""

    def __init__(self, calls: Sequence[tuple[Program, Partitioned]], streams: list[Stream], cut: bool) -> None:
        """Without `cut` the model is one stage, as it is if the batches reach different sites."""
        programs = list({id(program): program for program, _ in calls}.values())
        steps = (
            [stages.by_layer(p.graph, {p.observed(site.input) for site in p.sites}) for p in programs] if cut else []
        )
        if not steps or any(stages.outline(each) != stages.outline(steps[0]) for each in steps):
            steps = [stages.whole(program.graph) for program in programs]
        of_program = dict(zip(map(id, programs), steps))
        self._streams, self._compiled = streams, dict[Any, Any]()
        self._batches = [_Batch(program, [program.arguments(call) for _ in streams]) for program, call in calls]
        self._walks = [self._stops(batch, of_program[id(batch.program)]) for batch in self._batches]
        self._stages: Sequence[Stage] = ()

    def __iter__(self) -> Iterator[tuple[list[Stage], dict[Value, int]]]:
        """The batches' stages, one for each trace of the model, and the layers that the scans around them are at."""
        for reached in zip(*self._walks):
            self._stages = reached
            counters = {counter: layer for batch in self._batches for counter, layer in batch.counters.items()}
            yield list(dict.fromkeys(self._stages)), counters

    def collect(self, add_batch: Callable[[list[Run], T], T], sums: T) -> T:
        """Sum a statistic over the batches, at the stage that is about to run. `sums` is donated."""
        for batch, stage in zip(self._batches, self._stages):
            sums = self._call(add_batch, batch, stage, sums)
        return sums

    def _stops(self, batch: _Batch, steps: list[Step]) -> Iterator[Stage]:
        for stage in batch.walk(steps):
            if stage.sites:
                yield stage
            results = self._call(_outputs, batch, stage, None) if stage.graph.outputs else [[]] * len(self._streams)
            for values, outputs in zip(batch.values, results):
                values.update(zip(stage.graph.outputs, outputs))
                for value in values.keys() - stage.kept:
                    del values[value]

    def _call(self, fn: Callable[[list[Run], Any], Any], batch: _Batch, stage: Stage, state: Any) -> Any:
        if (fn, stage) not in self._compiled:
            names = [*stage.graph.inputs, *batch.counters]
            traced = functools.partial(_with_runs, fn, batch.program, stage, names, self._streams)
            self._compiled[fn, stage] = jax.jit(traced, donate_argnums=0)
        paths = {value: path for path, value in batch.program.parameters.items()}
        inputs = [
            [stream.arrays[paths[x]] if x in paths else values.get(x) for x in stage.graph.inputs]
            + list(map(np.int32, batch.counters.values()))
            for stream, values in zip(self._streams, batch.values)
        ]
        # Waiting keeps the host from running ahead and holding every batch's temporaries at once.
        return jax.block_until_ready(self._compiled[fn, stage](state, inputs, [s.grids for s in self._streams]))


def _with_runs(
    fn: Any, program: Program, stage: Stage, names: list[Value], streams: list[Stream], state: Any, *given: list[Any]
) -> Any:
    runs = [
        Run(program, stage, dict(zip(names, arrays)), stream.replacements(program, grids))
        for stream, arrays, grids in zip(streams, *given)
    ]
    return fn(runs, state)


def _outputs(runs: list[Run], _: None) -> list[list[Any]]:
    return [run()[0] for run in runs]

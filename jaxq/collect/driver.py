"""The loop that runs calibration batches through a model, for every method.

It has two modes. By layer, all batches run up to one weight, the method changes that weight, and they go on. Only the
values that cross that point are held, and only that layer's weights are read. Otherwise the model is compiled whole,
which is quicker, and needs only one batch in memory at a time.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq.collect import stages
from jaxq.collect.batch_state import BatchState
from jaxq.collect.run_stage import Job, Replacements, run_stage
from jaxq.collect.stages import Stage, Step
from jaxq.collect.statistic import Request
from jaxq.collect.traces import Traces
from jaxq.collect.weight_sources import WeightSource
from jaxq.core.progress import progress
from jaxq.graph.evaluate import States
from jaxq.graph.nodes import Value
from jaxq.graph.trees import Partitioned
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.program import Program


class Version(NamedTuple):
    """One version of the model, such as the float one."""

    weights: WeightSource
    replacements: Replacements | None = None
    arrays: Any = None  # This is passed to `replacements` as a traced argument.


class Stop(NamedTuple):
    """A pause just before a stage that has sites, which all batches have reached."""

    stages: list[Stage]  # One for each trace of the model.
    counters: dict[Value, int]  # The current layer of each enclosing scan.
    collect: Callable[[Request], States]  # This sums a statistic here. The states have no axes for the enclosing scans.


class Driver:
    """Runs batches through one or more versions of a model, and sums statistics over them.

    It reads only the shapes of `params`. The values come from the weights of the `versions`.

    The first version must not change. A method may change the weights of the others at each stop.
    """

    def __init__(
        self,
        model: PreparedModel,
        params: Partitioned,
        calls: Iterable[Partitioned],
        versions: Sequence[Version],
        by_layer: bool = False,
        rewrite: Callable[[Program], Program] | None = None,
    ) -> None:
        """`rewrite` is a pass that a method needs before the model is cut into layers."""
        self._model, self._params, self._versions, self._rewrite = model, params, versions, rewrite
        self._calls, self._by_layer = list(calls) if by_layer else calls, by_layer
        self._traces = Traces.of(model)
        self._compiled_stages: dict[Job, Any] = {}  # There are many of these, so they are freed with the driver.
        self._weight_cache: list[dict[Any, Any]] = [{} for _ in versions]

    def collect(self, description: str, *requests: Request) -> list[States]:
        """Sums each statistic over all batches. A subject of the example that no batch reaches keeps its zeros."""
        states = [
            {
                key: _zeros(statistic.shapes(each), each.layers.stack)
                for key, each in statistic.subjects(self._model.program)
            }
            for statistic, _ in requests
        ]
        if not any(states):
            return states
        members = itertools.chain.from_iterable(self._groups(is_streamed=True))
        return self._accumulate(progress(members, description), requests, states, whole_stacks=True)

    def stops(self) -> Iterator[Stop]:
        """Pauses before each stage that has sites. If the model is compiled whole, there is only one stop."""
        for members in map(list, self._groups(is_streamed=False)):

            def collect(request: Request, members: Any = members) -> States:
                return self._accumulate(members, [request], [{}], whole_stacks=False)[0]

            counters = {counter: layer for batch, _ in members for counter, layer in batch.counters.items()}
            yield Stop(list(dict.fromkeys(stage for _, stage in members)), counters, collect)

    def programs(self) -> list[Program]:
        """Returns the distinct programs of the batches. The model is traced once for each signature."""
        return list(dict.fromkeys(self._traces.get(self._params, call).program for call in self._calls))

    def _started(self, program: Program, call: Partitioned, compiled: dict[Job, Any]) -> BatchState:
        return BatchState(program, [program.argument_values(call) for _ in self._versions], compiled)

    def _on_the_whole_model(self, is_streamed: bool) -> Iterator[tuple[BatchState, Stage]]:
        for call in self._calls:
            trace = self._traces.get(self._params, call)
            yield self._started(trace.program, call, trace.compiled), trace.whole
            if is_streamed:
                self._traces.forget_if_many()

    @functools.cached_property
    def _steps_by_program(self) -> dict[Program, tuple[Program, list[Step]]]:
        """Maps each program to its rewritten form and its steps.

        If the batches reach different sites, they cannot advance together, so each program becomes one stage.
        """
        programs = {program: self._rewrite(program) if self._rewrite else program for program in self.programs()}
        steps = [stages.by_layer(program) for program in programs.values()]
        if any(stages.outline(each) != stages.outline(steps[0]) for each in steps):
            steps = [[stages.whole(program)] for program in programs.values()]
        return dict(zip(programs, zip(programs.values(), steps)))

    def _groups(self, is_streamed: bool) -> Iterator[Iterable[tuple[BatchState, Stage]]]:
        """Yields, for each stop, every batch with the stage that it has reached."""
        if not self._by_layer:
            yield self._on_the_whole_model(is_streamed)
            return
        cut = [self._steps_by_program[self._traces.get(self._params, call).program] for call in self._calls]
        batches = [self._started(program, call, self._compiled_stages) for (program, _), call in zip(cut, self._calls)]
        for reached in zip(*(self._stages_with_sites(batch, steps) for batch, (_, steps) in zip(batches, cut))):
            self._weight_cache = [{} for _ in self._versions]
            yield list(zip(batches, reached))
            self._weight_cache[1:] = [{} for _ in self._versions[1:]]

    def _stages_with_sites(self, batch: BatchState, steps: list[Step]) -> Iterator[Stage]:
        for stage in batch.walk(steps):
            if stage.sites:
                yield stage
            job = self._job(batch, stage)
            batch.advance(stage, self._call(job, batch, [], []) if stage.graph.outputs else [[]] * len(self._versions))

    def _job(self, batch: BatchState, stage: Stage) -> Job:
        return Job(batch.program, stage, tuple(batch.counters), tuple(each.replacements for each in self._versions))

    def _accumulate(
        self,
        members: Iterable[tuple[BatchState, Stage]],
        requests: Sequence[Request],
        states: list[States],
        whole_stacks: bool,
    ) -> list[States]:
        statistics, given = tuple(each.statistic for each in requests), [dict(each.given) for each in requests]
        for batch, stage in members:
            job = self._job(batch, stage)._replace(statistics=statistics, whole_stacks=whole_stacks)
            own = [
                {
                    key: so_far[key] if key in so_far else _zeros(statistic.shapes(each), job.state_axes(each).values())
                    for key, each in job.subjects(statistic)
                }
                for statistic, so_far in zip(statistics, states)
            ]
            if any(own):
                updated = zip(statistics, states, self._call(job, batch, own, given))
                states = [statistic.after_batch(batch.program, old | new) for statistic, old, new in updated]
        return states

    def _call(self, job: Job, batch: BatchState, states: list[States], given: list[Any]) -> Any:
        inputs = [
            [self._input(number, batch, job.stage, value) for value in job.stage.graph.inputs]
            + list(map(np.int32, batch.counters.values()))
            for number in range(len(self._versions))
        ]
        if job not in batch.compiled:
            batch.compiled[job] = jax.jit(functools.partial(run_stage, job=job), donate_argnums=0)
        results = batch.compiled[job](states, inputs, [version.arrays for version in self._versions], given)
        # Waiting keeps the host from running ahead and holding every batch's temporaries at once.
        return jax.block_until_ready(results)

    def _input(self, version: int, batch: BatchState, stage: Stage, value: Value) -> Any:
        if (part := stage.slices.get(value)) is None:
            # A scan's counter gives None here. `_call` passes the counters after the inputs.
            return batch.values[version].get(value)
        key = part.path, tuple(batch.counters[counter] for counter in part.counters)
        if key not in self._weight_cache[version]:
            self._weight_cache[version][key] = self._versions[version].weights.read(*key)
        return self._weight_cache[version][key]


def _zeros(shapes: Any, stack: Iterable[int]) -> Any:
    """Makes a starting state on the host, since on the device each shape would compile a program of its own."""
    stack = tuple(stack)
    return jax.tree.map(lambda leaf: np.zeros(stack + leaf.shape, leaf.dtype), shapes)

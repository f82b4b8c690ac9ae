"""The compiled function behind every method. It runs one stage on one batch, and can update statistics."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array

from jaxq.collect.stages import Stage
from jaxq.collect.statistic import Run, Statistic, Subject
from jaxq.core.qtensor import QTensor
from jaxq.graph.evaluate import Replace, Scope, States, Tap
from jaxq.graph.nodes import Value
from jaxq.ops.quantize import dequantize
from jaxq.planning.program import Program
from jaxq.runtime.qstate import of_layer

# This takes a program and some arrays, and returns what replaces the program's values. It is how a version of the model
# is quantized.
Replacements: TypeAlias = Callable[[Program, Any], dict[Value, Replace]]


class Job(NamedTuple):
    """All that is static about one call of `run_stage`."""

    program: Program
    stage: Stage
    counters: tuple[Value, ...]  # These count the scans that the host runs. They follow the stage's inputs.
    replacements: tuple[Replacements | None, ...]  # There is one for each version of the model.
    statistics: tuple[Statistic[Any], ...] = ()
    whole_stacks: bool = False  # Whether the states also have axes for the scans that the host runs.

    def subjects(self, statistic: Statistic[Any]) -> list[tuple[str, Subject]]:
        found = statistic.subjects(self.program)
        return [(key, subject) for key, subject in found if not self.stage.values.isdisjoint(subject.observed)]

    def state_axes(self, subject: Subject) -> dict[Value, int]:
        """The counter and the length of each leading axis of a subject's state."""
        axes = zip(subject.layers.counters, subject.layers.stack)
        return {counter: n for counter, n in axes if self.whole_stacks or counter not in self.counters}


def run_stage(states: list[States], inputs: list[list[Any]], arrays: list[Any], given: list[Any], *, job: Job) -> Any:
    """Returns the new states or, if the job has no statistics, the stage's outputs in each version.

    `states` and `given` have an entry for each statistic, and `inputs` and `arrays` have one for each version.
    """
    runs = [_run(job, *version) for version in zip(inputs, arrays, job.replacements)]
    if not job.statistics:
        return [run()[0] for run in runs]
    taps: dict[Value, Tap] = {}
    for number, statistic in enumerate(job.statistics):
        for key, subject in job.subjects(statistic):
            runs[-1].inputs[own_given := Value(None)] = given[number].get(key)
            update = functools.partial(_update, statistic, subject, own_given)
            for value in map(job.program.without_padding, subject.observed):
                taps[value] = Tap((number, key), tuple(job.state_axes(subject)), update, taps.get(value))
    _, found = runs[-1](taps, {(number, key): own[key] for number, own in enumerate(states) for key in own})
    return [
        statistic.compare(runs, {key: found[number, key] for key in own})
        for number, (statistic, own) in enumerate(zip(job.statistics, states))
    ]


def _run(job: Job, inputs: list[Any], arrays: Any, replacements: Replacements | None) -> Run:
    values = {
        value: dequantize(x, value.dtype) if isinstance(x, QTensor) else x
        for value, x in zip((*job.stage.graph.inputs, *job.counters), inputs)
    }
    return Run(job.program, job.stage, values, replacements(job.program, arrays) if replacements else {})


def _update(statistic: Statistic[Any], subject: Subject, given: Value, x: Array, state: Any, scope: Scope) -> Any:
    layer = scope.layer(subject.layers.counters)
    return x, statistic.update(subject, state, x, jax.tree.map(lambda leaf: of_layer(leaf, layer), scope[given]), scope)

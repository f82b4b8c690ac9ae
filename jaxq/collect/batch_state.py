"""One batch on its way through the stages of a model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxq.collect.run_stage import Job
from jaxq.collect.stages import HostControl, Stage, Step
from jaxq.graph.nodes import Scan, Value
from jaxq.planning.program import Program


@dataclasses.dataclass
class BatchState:
    program: Program
    values: list[dict[Value, Any]]  # For each version of the model, the values that later stages read.
    compiled: dict[Job, Any]  # The jitted stages, which it shares with the batches that have the same program.
    counters: dict[Value, int] = dataclasses.field(default_factory=dict)  # The current layer of each enclosing scan.

    def walk(self, steps: list[Step]) -> Iterator[Stage]:
        """Yields each stage in turn. The caller must hand its results to `advance` before it asks for the next."""
        for step in steps:
            if isinstance(step, Stage):
                yield step
            elif isinstance(step.node, Scan):
                yield from self._scan(step.node, step)
            else:
                layer = tuple(self.counters[counter] for counter in step.node.counters)
                yield from self.walk(step.regions[step.node.branches.get(layer, 0)])

    def advance(self, stage: Stage, results: list[list[Any]]) -> None:
        """Records a stage's results in each version, and drops the values that no later stage reads."""
        for values, outputs in zip(self.values, results):
            values.update(zip(stage.graph.outputs, outputs))
            for value in values.keys() - stage.kept:
                del values[value]

    def _scan(self, scan: Scan, step: HostControl) -> Iterator[Stage]:
        count, order = scan.carried, range(scan.length)[:: -1 if scan.reverse else 1]
        stacked: list[dict[Value, list[Array]]] = [{out: [] for out in step.results[count:]} for _ in self.values]
        for layer in order:
            self.counters[scan.counter] = layer
            for values in self.values:
                values |= {inner: values.pop(out) for inner, out in zip(scan.regions[0].inputs, scan.outputs[:count])}
            yield from self.walk(step.regions[0])
            for values, stacks in zip(self.values, stacked):
                for out, stack in stacks.items():
                    stack.append(values.pop(out))
        self.counters.pop(scan.counter, None)
        for values, stacks in zip(self.values, stacked):
            values |= {out: jnp.stack(stack[:: order.step]) for out, stack in stacks.items()}

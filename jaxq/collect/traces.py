"""A model's traces for calibration, one for each signature of a batch, with the programs that were compiled from them.

The model owns them, so a second `calibrate` compiles nothing, and they are freed with the plan. No graph is handed to
JAX as a static value, because JAX's own caches would then keep its constants alive.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax

from jaxq.collect import stages
from jaxq.collect.padding import with_padding
from jaxq.collect.run_stage import Job
from jaxq.collect.stages import Stage
from jaxq.graph.trees import Partitioned
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.program import Program

_MOST_TRACES = 16  # A stream of batches with more shapes than this starts again with an empty cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    program: Program
    whole: Stage
    compiled: dict[Job, Any] = dataclasses.field(
        default_factory=dict
    )  # The jitted `run_stage` for each job on `whole`.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Number:
    value: int


class Traces:
    """`jit` decides which calls share a trace. It remembers the trace's number as the function's static result."""

    def __init__(self, make: Callable[[Partitioned, Partitioned], Trace]) -> None:
        found, numbers = dict[int, Trace](), itertools.count()

        def numbered(params: Partitioned, call: Partitioned) -> _Number:
            found[number := next(numbers)] = make(params, call)
            return _Number(number)

        self._found = found
        self._numbered: Any = jax.jit(numbered)

    @staticmethod
    def of(model: PreparedModel) -> "Traces":
        return model.bound(_make_trace, Traces)

    def get(self, params: Partitioned, call: Partitioned) -> Trace:
        return self._found[self._numbered.eval_shape(params, call).value]

    def forget_if_many(self) -> None:
        if len(self._found) >= _MOST_TRACES:
            self._numbered.clear_cache()
            self._found.clear()


def _make_trace(model: PreparedModel, params: Partitioned, call: Partitioned) -> Trace:
    program = with_padding(model.trace(params, call), call)
    return Trace(program, stages.whole(program))

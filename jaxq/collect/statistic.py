"""The interface between methods and the driver. A method names the statistics it wants, and the driver sums them."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from jax import Array

from jaxq.collect.stages import Stage
from jaxq.graph.evaluate import Replace, Scope, States, Tap, evaluate
from jaxq.graph.nodes import Value
from jaxq.planning.activation_grids import Layers
from jaxq.planning.program import Program


class Subject(Protocol):
    """What a statistic is taken of, such as a `Site` or an `ActivationGrid`."""

    @property
    def observed(self) -> list[Value]: ...

    @property
    def layers(self) -> Layers: ...


S = TypeVar("S", bound=Subject)


class Run(NamedTuple):
    """A stage and its traced inputs, for one batch in one version of the model. Calling it evaluates the stage."""

    program: Program
    stage: Stage
    inputs: dict[Value, Any]
    replacements: dict[Value, Replace]

    def __call__(self, taps: dict[Value, Tap] | None = None, states: States | None = None) -> tuple[list[Any], States]:
        graph = self.stage.graph
        own = {value: replace for value, replace in self.replacements.items() if value not in graph.inputs}
        return evaluate(graph, self.inputs, taps, states, own)


class Statistic(abc.ABC, Generic[S]):
    """A state for each subject and each of its layers, which starts as zeros and is updated by every batch.

    A statistic is a static argument of a compiled function, so make it a frozen dataclass. Arrays go in `given`.
    """

    @abc.abstractmethod
    def subjects(self, program: Program) -> Iterable[tuple[str, S]]:
        """Returns each subject with the key of its state. Subjects that have the same key share one state."""

    @abc.abstractmethod
    def shapes(self, subject: S) -> Any:
        """Returns the shapes of one layer's state, as a pytree of `jax.ShapeDtypeStruct`s."""

    @abc.abstractmethod
    def update(self, subject: S, state: Any, x: Array, given: Any, scope: Scope) -> Any:
        """Returns one layer's state after it has seen `x`, which is NaN at padding.

        `given` is this layer's part of what the method gave under the subject's key, or None.
        """

    def compare(self, runs: list[Run], states: States) -> States:
        """A hook for a statistic that needs several versions of the model. `update` sees only the last one."""
        return states

    def after_batch(self, program: Program, states: States) -> States:
        """A hook that runs on the host after each batch. A state that it drops starts from zeros again."""
        return states


class Request(NamedTuple):
    statistic: Statistic[Any]
    # These are arrays for `update`, under the subjects' keys. Each starts with the axes of its subject's stack.
    given: Mapping[str, Any] = {}

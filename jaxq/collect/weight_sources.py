"""Where the driver gets a model's parameters from."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jaxq.core.granularity import Shape
from jaxq.planning.prepared import PreparedModel


class WeightSource(Protocol):
    def read(self, path: str, layer: Shape = ()) -> Any:
        """Returns a parameter or, given an index into its first axes, that layer of it."""


class InMemory(NamedTuple):
    arrays: dict[str, Any]  # The keys are paths. A method may replace the arrays between stages.

    def read(self, path: str, layer: Shape = ()) -> Any:
        return self.arrays[path][layer] if layer else self.arrays[path]


class OnDemand(NamedTuple):
    """Parameters that need not fit in memory together. The driver fetches each when it needs it, and then drops it."""

    model: PreparedModel
    fetch: Callable[[str, Shape], Any]  # This works as `read` does, but is only asked for the paths of `params`.

    def read(self, path: str, layer: Shape = ()) -> Any:
        if (separate := self.model.program.separate_layers.get(path)) is None:
            return self.fetch(path, layer)
        view, index, axes = separate.view, separate.layer, separate.view.leading_scans
        return view.of_slice(axes).at(self.fetch(view.path, index[:axes]), index[axes:])

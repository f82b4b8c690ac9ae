"""Where the driver gets a model's parameters from."""

from typing import Any, NamedTuple

from jaxq.core.granularity import Shape


class WeightSource(NamedTuple):
    arrays: dict[str, Any]  # The keys are paths. A method may replace the arrays between stages.

    def read(self, path: str, layer: Shape = ()) -> Any:
        """Returns a parameter or, given an index into its first axes, that layer of it."""
        return self.arrays[path][layer] if layer else self.arrays[path]

"""How a `qstate` or `qmodel` differs from what its plan would make today. The passes follow the stored model."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from jaxq.core.granularity import Shape
from jaxq.core.qtype import QType
from jaxq.model.sites import Activation, Weight


class Scales(NamedTuple):
    """A stored grid without its values."""

    dtype: QType | None  # None if the entry of a `qstate` names no type
    shape: Shape

    @classmethod
    def of_weight(cls, weight: Weight) -> "Scales":
        return cls(weight.spec.dtype, weight.counts)

    @classmethod
    def of_activation(cls, activation: Activation) -> "Scales":
        return cls(activation.spec.dtype, activation.stack + activation.counts)


@dataclasses.dataclass(frozen=True)
class Stored:
    """`Stored()` stands for a model that holds exactly what the plan would make."""

    # The plan's weights that the stored model has in float.
    left_out: frozenset[str] = frozenset()
    # By path, the weights that it has as codes, where the plan has floats or another layout.
    weights: Mapping[str, Scales] = dataclasses.field(default_factory=dict, hash=False)
    # By name, all of its activations' grids, or None if those are the plan's own.
    grids: Mapping[str, Scales] | None = dataclasses.field(default=None, hash=False)

    def allows_weight(self, path: str, weight: Weight) -> bool:
        return path not in self.weights or self.weights[path] == Scales.of_weight(weight)

    def allows_grid(self, name: str, grid: Activation) -> bool:
        return self.grids is None or name not in self.grids or self.grids[name] == Scales.of_activation(grid)

    def lacks_grid(self, name: str) -> bool:
        return self.grids is not None and name not in self.grids

    def grid_types(self) -> dict[str, QType] | None:
        return None if self.grids is None else {name: dtype for name, (dtype, _) in self.grids.items() if dtype}


AS_PLANNED = Stored()

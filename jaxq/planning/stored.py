"""How a `qstate` or `qmodel` differs from what its plan would make. The passes follow the stored model."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from jaxq.core.granularity import Shape
from jaxq.core.qtype import QType
from jaxq.planning.activation_grids import ActivationGrid
from jaxq.planning.roles import Weight


class Scales(NamedTuple):
    """A stored grid without its values."""

    dtype: QType | None  # This is None if the entry of a `qstate` names no known type.
    shape: Shape

    @classmethod
    def of_weight(cls, weight: Weight) -> "Scales":
        return cls(weight.spec.dtype, weight.counts)

    @classmethod
    def of_activation(cls, grid: ActivationGrid) -> "Scales":
        return cls(grid.spec.dtype, grid.stored_shape)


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

    def allows_grid(self, grid: ActivationGrid) -> bool:
        return self.grids is None or grid.name not in self.grids or self.grids[grid.name] == Scales.of_activation(grid)

    def lacks_grid(self, name: str) -> bool:
        return self.grids is not None and name not in self.grids

    def grid_types(self) -> dict[str, QType] | None:
        return None if self.grids is None else {name: dtype for name, (dtype, _) in self.grids.items() if dtype}


AS_PLANNED = Stored()

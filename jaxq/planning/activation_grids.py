"""The grid of an activation. A site's input has one, and so has each value that a full-integer model holds as codes."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxq.calibrate.spec import Spec
from jaxq.core.granularity import Granularity, Shape
from jaxq.graph.nodes import Value
from jaxq.planning.roles import Roles


class Layers(NamedTuple):
    """The scans over stacked weights that surround a site or a value. Each layer has its own grids and statistics."""

    counters: tuple[Value, ...] = ()
    stack: Shape = ()  # The lengths of those scans.
    skipped: frozenset[Shape] = frozenset()  # The layers that rules give to other sites.

    def indices(self) -> list[Shape]:
        return [layer for layer in np.ndindex(self.stack) if layer not in self.skipped]


@dataclasses.dataclass(eq=False)
class ActivationGrid:
    name: str  # Its key in `qstate` and `qmodel`, unless it is dynamic.
    spec: Spec
    observed: list[Value]  # Its range must cover these, which are one value or the parts of a concatenation.
    layers: Layers
    # How the product reads it, if it is the grid of one site's input. Other grids have one scale, and any reader.
    roles: Roles | None = None
    # These two are copied from the `Site`. The grid applies to the input after these transforms.
    input_name: str | None = None
    transforms: tuple[str, ...] = ()
    of_softmax: bool = False
    target: str | None = None  # This is the runtime whose rules for grids it follows.

    @property
    def is_shared(self) -> bool:
        """Whether integer ops hand its codes on. Such a grid is affine by default, and calibration may widen it."""
        return self.roles is None

    @property
    def granularity(self) -> Granularity:
        return Granularity() if self.roles is None else self.roles.of_activation(self.spec)

    @property
    def counts(self) -> Shape:
        """The number of scales along each axis of the activation."""
        return self.granularity.layout(self.observed[0].shape)[0]

    @property
    def layer_shape(self) -> Shape:
        """The shape of one layer's scales as they are stored, without the axes that share a scale."""
        return tuple(n for n in self.counts if n != 1)

    @property
    def stored_shape(self) -> Shape:
        return self.layers.stack + self.layer_shape

    def signature(self) -> Any:
        """Returns a key that is equal for the grids of two traces if one entry of `qstate` serves both."""
        return self.spec, self.stored_shape, self.layers.skipped, self.is_shared, self.of_softmax


def numbered(name: str, use: int) -> str:
    """The name of a site that is the `use`-th to want `name`, counted from 1. Stored models have these as keys."""
    return name if use == 1 else f"{name}#{use}"


def row_name(name: str, layer: Shape) -> str:
    """Names one layer of a stack, as the report and rules do. A site for a single layer has that name already."""
    return name if not layer or name.endswith(str(list(layer))) else f"{name}{list(layer)}"

"""The settings and the earlier decisions that every planning pass reads."""

import dataclasses
from collections.abc import Mapping

from jaxq.core.qtype import QType
from jaxq.planning.recipe import Recipe
from jaxq.planning.roles import InputLayout
from jaxq.planning.sites import Site
from jaxq.planning.stored import Stored


@dataclasses.dataclass(frozen=True)
class Context:
    recipe: Recipe
    stored: Stored
    prequantized: Mapping[str, QType]  # The weights that are QTensors in `params` already, by path.

    # When the model is traced again for another call, the fields below repeat the decisions of `prepare`.
    is_example: bool = True
    state: frozenset[str] = frozenset()  # The paths that are never weights.
    # This tells, for each path that the example multiplied, whether it was quantized.
    was_quantized: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    # This has the example's first site for each way of reading a weight.
    first_sites: Mapping[InputLayout, Site] = dataclasses.field(default_factory=dict)

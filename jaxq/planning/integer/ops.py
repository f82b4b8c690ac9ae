"""What a full-integer model is made of: ops from codes to codes, the grids between them, and what is folded."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.spec import Spec
from jaxq.core.granularity import Shape, on_axes
from jaxq.core.qtype import QType
from jaxq.graph.moves import View
from jaxq.graph.nodes import Graph, Group, Node, Value
from jaxq.planning.activation_grids import ActivationGrid, Layers
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import Recipe, rule_for
from jaxq.planning.sites import Site


class Step(NamedTuple):
    """One op of a bias or a batch norm, whose other operand has a value per channel."""

    op: str  # This is "add", "sub", "mul", "div", or "rsub" for `operand - x`.
    operand: Value
    dims: Shape  # These are the positions of the operand's axes in `shape`.
    shape: Shape  # This is the shape of `x`, with 1 on every axis but the channels.
    channels: Shape  # These are the channel axes, in the order of the product's result.

    @property
    def scales(self) -> bool:
        return self.op not in ("add", "sub")


class FoldLayout(NamedTuple):
    """How a site's vectors of one value per channel relate to its stored weight. It holds no part of a graph."""

    view: View
    shape: Shape  # This is the shape of the weight as it is multiplied.
    channels: Shape  # These are the weight's axes that reach the result, in the result's order.
    stack: Shape
    scales: bool  # Whether the weight is multiplied by a vector.
    shifts: bool  # Whether there is a bias.
    formula: Any  # Two folds have equal formulas only if they compute the same from the same parameters.
    input_grid: str | None = None  # If this is set, the bias is int32, and its scale is this grid's times the weight's.

    def unnamed(self) -> "FoldLayout":
        """Drops the fields that only tell sites apart, so that layers of one shape share a compiled program."""
        return self._replace(view=self.view.unnamed(), formula=None, input_grid=None)

    def spread(self, vector: Array) -> Array:
        """Broadcasts a vector of shape `[..., channels]` to `[..., *shape]`."""
        lead = vector.shape[:-1]
        axes = *range(len(lead)), *(len(lead) + axis for axis in self.channels)
        lengths = *lead, *(self.shape[axis] for axis in self.channels)
        moved = on_axes(vector.reshape(lengths), axes, len(lead) + len(self.shape))
        return jnp.broadcast_to(moved, lead + self.shape)


class Fold(NamedTuple):
    """The steps that follow a product, which become a factor on its weight and a bias."""

    steps: tuple[Step, ...]
    operands: Graph  # This computes the steps' operands from parameters and the site's counters.
    layout: FoldLayout


class UpdatingNorm(NamedTuple):
    """A batch norm in training, after a product. It runs in float, with any clamp that follows it."""

    nodes: frozenset[Node]
    result: Value


@dataclasses.dataclass(eq=False)
class IntegerOp:
    """Some float nodes as one op on codes: `clamp(kind(operands, others))`, and then `moves`."""

    kind: str
    nodes: list[Node]
    operands: list[Value]  # These are read as codes.
    results: list[Value]  # These are the results before `moves` are applied.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    others: list[Value] = dataclasses.field(default_factory=list)  # These indices and masks are read as they are.
    moves: list[Node] = dataclasses.field(default_factory=list)  # These are the shape ops among `nodes`.
    clamp: tuple[float, float] | None = None
    site: Site | None = None  # Only a product with a weight has a site.
    fold: Fold | None = None
    name: str = ""  # Shape ops and dropout have no name.
    layers: Layers = dataclasses.field(default_factory=Layers)
    grid: ActivationGrid | None = None  # This is None if the result keeps its operand's grid, or is float.
    stays_float: Reason | None = None  # This is set if codes would change the op's values or its gradient.
    gradients: Spec | None = None  # This is the type of the backward pass of a product that has no site.
    norm: UpdatingNorm | None = None  # If this is set, the op gives floats, and the norm's result is rounded.
    target: str | None = None  # This is the runtime whose arithmetic it has.

    @property
    def outputs(self) -> list[Value]:
        return self.nodes[-1].outputs

    @property
    def rounded(self) -> list[Value]:
        """The values that later ops get from it."""
        return [self.norm.result] if self.norm else self.outputs

    @property
    def keeps_grid(self) -> bool:
        return self.kind in ("move", "clamp", "max_pool", "avg_pool", "resize", "pad", "dropout", "join")

    @property
    def can_give_floats(self) -> bool:
        return self.kind in ("product", "add", "sub", "mul", "affine", "elementwise", "softmax")

    def rule(self, recipe: Recipe) -> tuple[str, Recipe | None]:
        return rule_for(recipe, self.name, self.site.view.path if self.site else self.name)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class IntegerGroup(Group):
    """The float nodes of one integer op."""

    kind_name = "integer_group"

    op: IntegerOp


@dataclasses.dataclass
class Dataflow:
    """Where a model passes codes. It is empty unless the recipe is full-integer."""

    ops: list[IntegerOp] = dataclasses.field(default_factory=list)  # They are in the model's order.
    # This has the grid of each value that is held as codes.
    grids: dict[Value, ActivationGrid] = dataclasses.field(default_factory=dict)
    entries: set[Value] = dataclasses.field(default_factory=set)  # These values are quantized from floats.
    names: list[str] = dataclasses.field(default_factory=list)  # Rules can match these, besides the products.
    unrounded: set[Value] = dataclasses.field(default_factory=set)  # Float ops must read these values unrounded.
    # These are the paths of the weights whose `stop_gradient` is applied before folding.
    frozen: set[str] = dataclasses.field(default_factory=set)
    in_float: list[InFloat] = dataclasses.field(default_factory=list)  # The runs of ops that do not run on codes.

    def distinct_grids(self) -> list[ActivationGrid]:
        return list(dict.fromkeys(self.grids.values()))

    def folds(self) -> dict[str, FoldLayout]:
        return {op.name: op.fold.layout for op in self.ops if op.fold}

    def normalized_weights(self) -> set[str]:
        """The paths of the weights that are followed by a batch norm in training."""
        return {op.site.view.path for op in self.ops if op.site and op.norm}

    def wiring(self) -> dict[str, Any]:
        """What a `qstate` and a `qmodel` rely on: the grids that each op rounds between, and what is folded into it."""
        return {
            op.name: ([self.grids[value].name for value in op.operands], bool(op.grid), op.fold and op.fold.layout)
            for op in self.ops
            if not op.keeps_grid
        }


def widest(spec: Spec) -> Spec:
    """Returns the 16-bit Spec that calibration gives a value for which `spec` has too few codes."""
    return dataclasses.replace(spec, dtype=QType(16, spec.dtype.signed, spec.dtype.narrow), method="minmax")


def input_key(op: str, operand: int) -> str:
    """Names the grid of a value that is quantized from floats. `op` is the first op that reads it."""
    return f"{op}/input" + f"#{operand + 1}" * (operand > 0)


def output_key(op: str) -> str:
    return f"{op}/output"


def normalized_key(site: str) -> str:
    """Names the grid after a batch norm that was calibrated in training. It keeps this name once the norm is folded."""
    return f"{site}/normalized"


def bias_key(site: str) -> str:
    """Where `qmodel["params"]` holds a site's folded bias."""
    return f"{site}/bias"

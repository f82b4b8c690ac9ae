"""What a full-integer model is made of: ops from codes to codes, the grids between them, and what is folded."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxq.core.granularity import Shape
from jaxq.core.qtype import QType
from jaxq.model.graph import Graph, Node, Value
from jaxq.model.moves import View
from jaxq.model.reasons import Reason
from jaxq.model.recipe import Spec
from jaxq.model.sites import Site


class Layers(NamedTuple):
    """The scans over stacked weights around a value. It has a grid for each of their layers."""

    counters: tuple[Value, ...] = ()
    stack: Shape = ()


@dataclasses.dataclass(eq=False)
class SharedGrid:
    """The one grid of a value, whoever reads it. Shape ops, padding, pools, resizing and clamps hand it on."""

    name: str
    observed: list[Value]  # one value, or the parts of a concatenation
    layers: Layers
    spec: Spec
    of_softmax: bool = False


class Step(NamedTuple):
    """One op of a bias or a batch norm, whose other operand has a value per channel."""

    op: str  # "add", "sub", "mul", "div", or "rsub" for `operand - x`
    operand: Value
    dims: Shape  # where the operand's axes lie in `shape`
    shape: Shape  # that of `x`, with 1 for all but the channels
    channels: Shape  # those axes, in the order of the product's result

    @property
    def scales(self) -> bool:
        return self.op not in ("add", "sub")


class FoldLayout(NamedTuple):
    """How a site's vectors of one value per channel relate to its stored weight. It holds no part of a graph."""

    view: View
    shape: Shape  # of the weight as it is multiplied
    channels: Shape  # its axes that reach the result, in the result's order
    stack: Shape
    scales: bool  # whether the weight is multiplied by a vector
    shifts: bool  # whether there is a bias
    formula: Any  # equal only for folds that compute the same from the same parameters
    input_grid: str | None = None  # set if the bias is int32, on this grid's scale times the weight's

    def unnamed(self) -> "FoldLayout":
        """Without what only tells sites apart, so that layers of one shape share a compiled program."""
        return self._replace(view=self.view._replace(path=""), formula=None, input_grid=None)

    def spread(self, vector: Array) -> Array:
        """`[..., channels]` as `[..., *shape]`."""
        lead = vector.shape[:-1]
        lengths = [self.shape[axis] for axis in self.channels] + [1] * (len(self.shape) - len(self.channels))
        places = [len(lead) + axis for axis in self.channels]
        moved = jnp.moveaxis(vector.reshape(*lead, *lengths), range(len(lead), len(lead) + len(places)), places)
        return jnp.broadcast_to(moved, lead + self.shape)


class Fold(NamedTuple):
    """The steps that follow a product, which become a factor on its weight and a bias."""

    steps: tuple[Step, ...]
    operands: Graph  # computes the steps' operands from parameters and the site's counters
    layout: FoldLayout


@dataclasses.dataclass(eq=False)
class IntegerOp:
    """Some float nodes as one op on codes: `clamp(kind(operands, others))`, and then `moves`."""

    kind: str
    nodes: list[Node]
    operands: list[Value]  # read as codes
    results: list[Value]  # ahead of `moves`
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    others: list[Value] = dataclasses.field(default_factory=list)  # read as they are: indices and masks
    moves: list[Node] = dataclasses.field(default_factory=list)  # shape ops that stood among the nodes
    clamp: tuple[float, float] | None = None
    site: Site | None = None  # of a product with a weight
    fold: Fold | None = None
    name: str = ""  # shape ops have none
    layers: Layers = dataclasses.field(default_factory=Layers)
    grid: SharedGrid | None = None  # None if it hands on its operand's, or gives floats
    stays_float: Reason | None = None  # set if codes would change its values or its gradient

    @property
    def outputs(self) -> list[Value]:
        return self.nodes[-1].outputs

    @property
    def keeps_grid(self) -> bool:
        return self.kind in ("move", "clamp", "max_pool", "avg_pool", "resize", "pad", "dropout", "join")

    @property
    def can_give_floats(self) -> bool:
        return self.kind in ("product", "add", "sub", "mul", "affine", "elementwise", "softmax")


@dataclasses.dataclass
class Dataflow:
    """Where a model passes codes. It is empty unless the recipe is full-integer."""

    ops: list[IntegerOp] = dataclasses.field(default_factory=list)  # in the model's order
    grids: dict[Value, SharedGrid] = dataclasses.field(default_factory=dict)  # of each value that is held as codes
    entries: set[Value] = dataclasses.field(default_factory=set)  # those that are quantized from floats
    names: list[str] = dataclasses.field(default_factory=list)  # all that rules can match, besides the products
    unrounded: set[Value] = dataclasses.field(default_factory=set)  # what float ops must read as it was computed
    frozen: set[str] = dataclasses.field(default_factory=set)  # weights whose `stop_gradient` comes before folding

    def distinct_grids(self) -> list[SharedGrid]:
        return list(dict.fromkeys(self.grids.values()))

    def folds(self) -> dict[str, FoldLayout]:
        return {op.name: op.fold.layout for op in self.ops if op.fold}

    def wiring(self) -> dict[str, Any]:
        """What a `qstate` and a `qmodel` rely on: the grids that each op rounds between, and what is folded into it."""
        return {
            op.name: ([self.grids[value].name for value in op.operands], bool(op.grid), op.fold and op.fold.layout)
            for op in self.ops
            if not op.keeps_grid
        }


def widest(spec: Spec) -> Spec:
    """What calibration gives a value for which `spec` has too few codes."""
    return dataclasses.replace(spec, dtype=QType(16, spec.dtype.signed, spec.dtype.narrow), method="minmax")


def input_key(op: str, operand: int) -> str:
    """The name of the grid of a value that comes from floats, after the first op that reads it."""
    return f"{op}/input" + f"#{operand + 1}" * (operand > 0)


def output_key(op: str) -> str:
    return f"{op}/output"


def bias_key(site: str) -> str:
    """Where `qmodel["params"]` holds a site's folded bias."""
    return f"{site}/bias"


def smoothing_key(name: str) -> str:
    """Where `qmodel["params"]` holds what a smoothed site's input is multiplied by."""
    return f"{name}/smoothing"

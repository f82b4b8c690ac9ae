"""Following a parameter through the shape ops between it and its product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxq.core.granularity import Granularity, Shape, block_sizes
from jaxq.core.grid import Grid
from jaxq.core.qtensor import assemble, grid_of
from jaxq.core.qtype import qint8

# Along each axis, how many neighbours share a scale. SHARED means all of them.
Groups = tuple[int, ...]
SHARED = 0

_SAME_VALUES = ("convert_element_type", "copy", "name", "sharding_constraint", "reshard", "stop_gradient")
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


class Move(NamedTuple):
    """One shape op. `detail` is a permutation, a range per axis, or the depth of a scan over the first axis."""

    kind: str  # "reshape", "transpose", "slice", "dynamic_slice" or "scan"
    before: Shape
    after: Shape
    detail: Any = None

    def apply(self, x: Any) -> Any:
        """A reshape, transpose or slice of an array or a QTensor."""
        if self.kind == "reshape":
            return x.reshape(self.after)
        x = x.reshape(self.before)
        if self.kind == "transpose":
            return x.transpose(self.detail)
        return x[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in self.detail)]


class View(NamedTuple):
    """A parameter's values, moved about."""

    path: str
    moves: tuple[Move, ...] = ()

    def then(self, *moves: Move) -> "View":
        return View(self.path, self.moves + moves)

    @property
    def scans(self) -> tuple[Move, ...]:
        return tuple(move for move in self.moves if move.kind == "scan")


def shape_of(var: Any) -> Shape:
    return tuple(var.aval.shape)


def dtype_of(var: Any) -> Any:
    return var.aval.dtype


def typed_as(var: Any, x: Array) -> Array:
    """`x` with the shape and dtype of `var` and, on an explicit mesh, its sharding."""
    x, sharding = x.astype(dtype_of(var)).reshape(shape_of(var)), var.aval.sharding
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def moves_of(eqn: JaxprEqn) -> list[tuple[Move, ...]] | None:
    """For each result, how it is made from the first operand, if `eqn` only moves floats about."""
    name, params = eqn.primitive.name, eqn.params
    if not eqn.invars or not eqn.outvars or not all(map(is_float, (eqn.invars[0], *eqn.outvars))):
        return None
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])

    def cut(kept: dict[int, range]) -> Move:
        ranges = tuple(kept.get(axis, range(n)) for axis, n in enumerate(before))
        return Move("slice", before, tuple(map(len, ranges)), ranges)

    if name in _SAME_VALUES:
        return [()]
    if name in _RESHAPES and np.prod(before) == np.prod(after):
        if (order := params["dimensions"] if name == "reshape" else None) is None:
            return [(Move("reshape", before, after),)]
        turned = tuple(before[axis] for axis in order)
        return [(Move("transpose", before, turned, tuple(order)), Move("reshape", turned, after))]
    if name == "transpose":
        return [(Move(name, before, after, tuple(params["permutation"])),)]
    if name == "dynamic_slice":
        return [(Move(name, before, after),)]
    if name == "slice":
        bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(before)
        return [(cut(dict(enumerate(map(range, *bounds)))),)]
    if name == "rev":
        return [(cut({axis: range(before[axis])[::-1] for axis in params["dimensions"]}),)]
    if name == "split":
        ends = np.cumsum(params["sizes"]).tolist()
        return [(cut({params["axis"]: range(start, end)}),) for start, end in zip([0, *ends], ends)]
    if name == "unstack":
        rows = [cut({params["axis"]: range(i, i + 1)}) for i in range(len(eqn.outvars))]
        return [(row, Move("reshape", row.after, after)) for row in rows]
    return None


def is_float(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.floating)


def as_granularity(groups: Groups) -> Granularity:
    axes = tuple(axis for axis, size in enumerate(groups) if size == 1)
    return Granularity(axes, tuple((axis, size) for axis, size in enumerate(groups) if size > 1))


def stored_layout(view: View, shape: Shape, groups: Groups) -> tuple[Shape, Groups] | None:
    """The shape and groups to store a parameter with, so that `view`, of `shape`, has `groups`.

    That is the parameter's own shape, unless only the result of its first reshape can hold the scales.
    """
    for position, move in reversed(list(enumerate(view.moves))):
        if move.kind == "scan":
            groups = (1, *groups)
        elif move.kind == "transpose":
            groups = tuple(groups[move.detail.index(axis)] for axis in range(len(groups)))
        elif move.kind != "reshape":  # a layer picked from a stack has scales of its own
            groups = tuple(1 if n == 1 else size for n, size in zip(move.after, groups))
        elif (earlier := _before_reshape(move, groups)) is not None:
            groups = earlier
        else:
            return None if position else (shape, groups)
        shape = move.before
    return shape, groups


def _before_reshape(move: Move, groups: Groups) -> Groups | None:
    found: list[int] = []

    def undo() -> None:
        counts, blocks = as_granularity(groups).layout(move.after)
        grid = Grid(jnp.ones(counts, jnp.float32), jnp.zeros(counts, jnp.int32), qint8, blocks)
        grid = grid_of(assemble(jnp.zeros(move.after, jnp.int8), grid).reshape(move.before))
        found.extend(
            SHARED if n == 1 else size for n, size in zip(grid.counts, block_sizes(grid.blocks, len(move.before)))
        )

    try:
        jax.eval_shape(undo)
    except ValueError:
        return None
    return tuple(found)

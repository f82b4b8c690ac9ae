"""Following a parameter through the shape ops between it and its product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.granularity import Granularity, Shape
from jaxq.core.sizes import is_symbolic
from jaxq.model.graph import Node
from jaxq.ops.shape import reshaped_granularity

_SAME_VALUES = ("convert_element_type", "copy", "name", "pvary", "sharding_constraint", "reshard", "stop_gradient")
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


class Move(NamedTuple):
    """One shape op. `detail` is a permutation, a range per axis, or the depth of a scan over the first axis."""

    kind: str  # "reshape", "transpose", "slice", "dynamic_slice" or "scan"
    before: Shape
    after: Shape
    detail: Any = None

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in self.detail)

    def apply(self, x: Any, starts: Sequence[Any] = ()) -> Any:
        """Any move but a scan, of an array or a QTensor. A dynamic slice needs its `starts`."""
        if self.kind == "reshape":
            return x.reshape(self.after)
        x = x.reshape(self.before)
        if self.kind == "transpose":
            return x.transpose(self.detail)
        if self.kind == "slice":
            return x[self.slices]
        for axis, (start, size) in enumerate(zip(starts, self.after)):
            if size != x.shape[axis]:
                first = jnp.clip(jnp.asarray(start, jnp.int32), 0, x.shape[axis] - size)
                picked = (first, None) if size == 1 else (first + np.arange(size, dtype=np.int32),)
                x = x[(slice(None),) * axis + picked]
        return x


class View(NamedTuple):
    """A parameter's values, moved about."""

    path: str
    moves: tuple[Move, ...] = ()

    def then(self, *moves: Move) -> "View":
        return View(self.path, self.moves + moves)

    @property
    def shape(self) -> Shape:
        """After the last move."""
        return self.moves[-1].after

    @property
    def scans(self) -> tuple[Move, ...]:
        return tuple(move for move in self.moves if move.kind == "scan")

    @property
    def has_traced_index(self) -> bool:
        return any(move.kind == "dynamic_slice" for move in self.moves)

    def apply(self, x: Any) -> Any:
        """The view of an array of the parameter's shape, with a leading axis for each scan."""
        if not self.moves:
            return x
        first, rest = self.moves[0], self._replace(moves=self.moves[1:])
        if first.kind == "scan":
            return jax.vmap(rest.apply)(x)
        return rest.apply(first.apply(x))

    def at(self, x: Any, layer: Sequence[Any]) -> Any:
        """The view in one layer, which has an index for each scan."""
        indices = iter(layer)
        for move in self.moves:
            x = x[next(indices)] if move.kind == "scan" else move.apply(x)
        return x

    def updated(self, x: Array, layer: Sequence[Any], new: Array) -> Array:
        """`x` with `new` in the place of `at(x, layer)`."""
        if not self.moves:
            return new
        first, rest = self.moves[0], self._replace(moves=self.moves[1:])
        if first.kind == "scan":
            return x.at[layer[0]].set(rest.updated(x[layer[0]], layer[1:], new))
        new = rest.updated(first.apply(x), layer, new)
        if first.kind == "slice":
            return x.at[first.slices].set(new)
        return new.reshape(x.shape) if first.kind == "reshape" else new.transpose(np.argsort(first.detail).tolist())

    def overlaps(self, other: "View") -> bool:
        """False only if the two cannot share a value: they are slices of one array that do not meet."""
        a, b = next(((a, b) for a, b in zip(self.moves, other.moves) if a != b), (None, None))
        if a is None or b is None or not a.kind == b.kind == "slice":
            return self.path == other.path
        return self.path == other.path and not any(set(i).isdisjoint(j) for i, j in zip(a.detail, b.detail))


def moves_of(node: Node) -> list[tuple[Move, ...]] | None:
    """For each result, how it is made from the first operand, if `node` only moves floats about."""
    name, params = node.name, node.params
    if not node.inputs or not node.outputs or not all(value.is_float for value in (node.inputs[0], *node.outputs)):
        return None
    before, after = node.inputs[0].shape, node.outputs[0].shape

    def cut(kept: dict[int, range]) -> Move:
        ranges = tuple(kept.get(axis, range(n)) for axis, n in enumerate(before))
        return Move("slice", before, tuple(map(len, ranges)), ranges)

    if name in _SAME_VALUES:
        return [()]
    if is_symbolic(*before, *after):
        return None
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
        rows = [cut({params["axis"]: range(i, i + 1)}) for i in range(len(node.outputs))]
        return [(row, Move("reshape", row.after, after)) for row in rows]
    return None


def stored_layout(view: View, shape: Shape, granularity: Granularity) -> tuple[Shape, Granularity] | None:
    """The shape and granularity to store a parameter with, so that `view`, of `shape`, has `granularity`.

    That is the parameter's own shape, unless only the result of its first reshape can hold the scales.
    """
    for position, move in reversed(list(enumerate(view.moves))):
        sizes = _group_sizes(granularity)
        if move.kind == "scan":
            sizes = {0: 1} | {axis + 1: size for axis, size in sizes.items()}
        elif move.kind == "transpose":
            sizes = {move.detail[axis]: size for axis, size in sizes.items()}
        elif move.kind != "reshape":  # a layer picked from a stack has scales of its own
            sizes |= {axis: 1 for axis, n in enumerate(move.after) if n == 1}
        elif (earlier := reshaped_granularity(move.after, *granularity.layout(move.after), move.before)) is not None:
            sizes = {axis: size for axis, size in _group_sizes(earlier).items() if size < move.before[axis]}
        else:
            return None if position else (shape, granularity)
        shape, granularity = move.before, Granularity.of_sizes(sizes)
    return shape, granularity


def _group_sizes(granularity: Granularity) -> dict[int, int]:
    """The reverse of `Granularity.of_sizes`."""
    return dict.fromkeys(granularity.axes, 1) | dict(granularity.blocks)

"""Following a parameter through the shape ops between it and its product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.granularity import Shape


class Move(NamedTuple):
    """One shape op. `detail` is a permutation, a range per axis, or the depth of a scan over the first axis.

    For a "shard" it has the mesh axes that split each axis. For a "gather" it has one axis, and its mesh axes.
    """

    kind: str  # This is "reshape", "transpose", "slice", "dynamic_slice", "scan", "shard" or "gather".
    before: Shape
    after: Shape
    detail: Any = None

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in self.detail)

    def apply(self, x: Any, starts: Sequence[Any] = ()) -> Any:
        """Applies a reshape, a transpose or a slice to an array or a QTensor. A dynamic slice needs its `starts`."""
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
    """A parameter's values after a sequence of shape ops."""

    path: str
    moves: tuple[Move, ...] = ()

    def then(self, *moves: Move) -> "View":
        return View(self.path, self.moves + moves)

    @property
    def shape(self) -> Shape:
        """The shape after the last move."""
        return self.moves[-1].after

    @property
    def scans(self) -> tuple[Move, ...]:
        return tuple(move for move in self.moves if move.kind == "scan")

    @property
    def stack(self) -> Shape:
        """The lengths of the scans that slice it."""
        return tuple(scan.before[0] for scan in self.scans)

    def unnamed(self) -> "View":
        """Drops the path, so that layers of one shape can share a compiled program."""
        return self._replace(path="")

    @property
    def has_traced_index(self) -> bool:
        """Whether the part that it holds is known only when the model runs, as a device's shard is."""
        return any(move.kind in ("dynamic_slice", "shard") for move in self.moves)

    def can_follow(self, move: Move) -> bool:
        """A gather must join the shards as they were split. Any other would put values beside the wrong scales."""
        if move.kind != "gather":
            return True
        axis, names = move.detail
        for earlier in reversed(self.moves):
            if earlier.kind == "shard":
                return bool(earlier.detail[axis] == names)
            if earlier.kind == "scan":
                axis += 1
            elif earlier.kind == "transpose":
                axis = earlier.detail[axis]
            elif earlier.kind != "gather" or earlier.detail[0] == axis:
                return False
        return False

    def apply(self, x: Any) -> Any:
        """Applies the moves to an array of the parameter's shape. The result has a leading axis for each scan."""
        if not self.moves:
            return x
        first, rest = self.moves[0], self._replace(moves=self.moves[1:])
        if first.kind == "scan":
            return jax.vmap(rest.apply)(x)
        return rest.apply(first.apply(x))

    def at(self, x: Any, layer: Sequence[Any]) -> Any:
        """Applies the moves for one layer. `layer` has an index for each scan."""
        indices = iter(layer)
        for move in self.moves:
            x = x[next(indices)] if move.kind == "scan" else move.apply(x)
        return x

    def updated(self, x: Array, layer: Sequence[Any], new: Array) -> Array:
        """Returns `x` with `new` in the place of `at(x, layer)`."""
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
        """Whether the two may share a value. Views of one parameter do, unless they are disjoint slices of it."""
        a, b = next(((a, b) for a, b in zip(self.moves, other.moves) if a != b), (None, None))
        if a is None or b is None or not a.kind == b.kind == "slice":
            return self.path == other.path
        return self.path == other.path and not any(set(i).isdisjoint(j) for i, j in zip(a.detail, b.detail))

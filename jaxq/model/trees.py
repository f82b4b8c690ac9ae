"""Pytrees whose leaves are not all arrays, as Equinox modules and keyword flags make them."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Structure(NamedTuple):
    """All of a tree but its arrays. It is hashable if the other leaves are."""

    treedef: Any
    others: tuple[tuple[type, Any] | None, ...]  # None stands for an array; the type tells 1 from True

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return self.treedef.unflatten([next(remaining) if other is None else other[1] for other in self.others])

    def paths(self) -> tuple[str, ...]:
        """A name such as `layers/0/kernel` for each array."""
        keyed = jax.tree_util.tree_leaves_with_path(self.treedef.unflatten(range(len(self.others))))
        names = (jax.tree_util.keystr(keys, simple=True, separator="/") or "params" for keys, _ in keyed)
        return tuple(name for name, other in zip(names, self.others, strict=True) if other is None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A tree in a form that crosses `jit`: arrays are traced, and the rest is static."""

    arrays: list[Any]
    structure: Structure = dataclasses.field(metadata={"static": True})

    def merge(self) -> Any:
        return self.structure.fill(self.arrays)


def split(tree: Any, name: str) -> Split:
    leaves, treedef = jax.tree.flatten(tree)
    others = tuple(None if isinstance(leaf, _ARRAYS) else (type(leaf), leaf) for leaf in leaves)
    for kind, _ in filter(None, others):
        if kind.__hash__ is None or kind.__module__.startswith("torch"):
            raise TypeError(
                f"{name} holds a {kind.__name__}, which is neither a JAX or NumPy array nor a constant. "
                "Convert it to an array, or close over it in fn."
            )
    return Split([leaf for leaf in leaves if isinstance(leaf, _ARRAYS)], Structure(treedef, others))

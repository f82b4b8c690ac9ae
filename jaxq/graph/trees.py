"""Pytrees whose leaves are not all arrays, as Equinox modules and keyword flags make them."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq.core.qtensor import QTensor

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, QTensor)


def is_qtensor(node: Any) -> bool:
    return isinstance(node, QTensor)


def path_of(keys: Any) -> str:
    """A name such as `layers/0/kernel`."""
    return jax.tree_util.keystr(keys, simple=True, separator="/") or "params"


def sketch(value: Any) -> str:
    """Describes a value briefly, for an error message."""
    return f"a dict with the keys {list(value)[:4]}" if isinstance(value, Mapping) else type(value).__name__


class Structure(NamedTuple):
    """Everything in a tree except its arrays. It is hashable if the other leaves are."""

    treedef: Any
    others: tuple[tuple[type, Any] | None, ...]  # None stands for an array. The type tells 1 from True.
    padding: bool = False  # If true, the last array is not a leaf of the tree, but marks a batch's padding.

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return self.treedef.unflatten([next(remaining) if other is None else other[1] for other in self.others])

    def skeleton(self) -> Any:
        """The tree with a number in the place of each leaf."""
        return self.treedef.unflatten(range(len(self.others)))

    def paths(self) -> tuple[str, ...]:
        """A name for each array."""
        keyed = jax.tree.leaves_with_path(self.skeleton())
        return tuple(path_of(keys) for (keys, _), other in zip(keyed, self.others, strict=True) if other is None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partitioned:
    """A tree in a form that crosses `jit`: arrays are traced, and the rest is static."""

    arrays: list[Any]
    structure: Structure = dataclasses.field(metadata={"static": True})

    def combine(self) -> Any:
        return self.structure.fill(self.arrays)


def partition(tree: Any, name: str, whole: Collection[str] = ()) -> Partitioned:
    """Splits a tree into its arrays and the rest. The QTensors at the paths in `whole` count as one array each."""
    if whole:
        keyed, treedef = jax.tree.flatten_with_path(
            tree, lambda keys, x: is_qtensor(x) and path_of(keys) in whole, True
        )
        leaves = [leaf for _, leaf in keyed]
    else:
        leaves, treedef = jax.tree.flatten(tree)
    others = tuple(None if isinstance(leaf, _ARRAYS) else (type(leaf), leaf) for leaf in leaves)
    for kind, _ in filter(None, others):
        if kind.__hash__ is None or kind.__module__.startswith("torch"):
            raise TypeError(
                f"{name} holds a {kind.__name__}, which is neither a JAX or NumPy array nor a constant. "
                "Convert it to an array, or close over it in fn."
            )
    return Partitioned([leaf for leaf, other in zip(leaves, others) if other is None], Structure(treedef, others))

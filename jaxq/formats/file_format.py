"""What the writer and the reader of jaxq files agree on. docs/files.md specifies the format."""

import zlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.core import checks
from jaxq.core.granularity import Shape
from jaxq.core.grid import Grid
from jaxq.core.two_level import multipliers_of

VERSIONS = "1", "2"  # those that are read. The last one is written
METADATA_KEY = "jaxq"  # the only one: safetensors writes several in a random order

Node: TypeAlias = dict[str, Any]
Keys: TypeAlias = tuple[Any, ...]

SCALARS = {"bool": bool, "int": int, "str": str, "float": float, "complex": complex}
SAFETENSORS_TYPES = {"bool": "BOOL", "bfloat16": "BF16"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def describe(keys: Keys) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in keys)


def dtype_named(name: str) -> np.dtype:
    """One of JAX's array types."""
    if not isinstance(getattr(jnp, name, None), type(jnp.float32)):
        raise ValueError(f"JAX has no arrays of type {name!r}.")
    return np.dtype(getattr(jnp, name))


def as_stored(dtype: np.dtype, shape: Shape) -> tuple[np.dtype, Shape]:
    """Types that not every safetensors reader knows are stored as their bytes."""
    return (dtype, shape) if dtype.name in SAFETENSORS_TYPES else (np.dtype(np.uint8), (*shape, dtype.itemsize))


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def children_of(node: Any) -> tuple[dict[Any, Any], Any] | None:
    """A pytree node's children by key, and the treedef that rebuilds it. None for a leaf."""
    if type(node) in (list, tuple) or not jax.tree_util.all_leaves([node]):
        inside = iter([False])  # JAX asks about the node itself first
        children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(inside, True))
        return {_key_of(path[0]): child for path, child in children}, treedef
    return None


def _key_of(entry: Any) -> Any:
    return next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), str(entry))


def check_order(indices: np.ndarray, axis: int) -> None:
    if indices.dtype != np.int32 or (np.moveaxis(np.sort(indices, axis), axis, -1) != range(indices.shape[axis])).any():
        raise ValueError("an act-order must hold each index once, as int32.")


def check_grid(grid: Grid, of_tensor: bool) -> None:
    """Run on both sides, so that what was saved loads.

    The scale and zero point of a QParams may be anything: training moves them, and using them clamps them.
    """
    scale, zero_point, *_ = map(np.asarray, grid.leaves)
    if of_tensor:
        stored = np.dtype(np.float32) if grid.scale_dtype is None else grid.scale_dtype
        if scale.dtype != stored or zero_point.dtype != np.int32:
            raise ValueError(
                f"a QTensor has a {stored} scale and an int32 zero point, got {scale.dtype} and {zero_point.dtype}. "
                "Leave QTensors out when casting a tree."
            )
        checks.as_scale(scale, "scale", wait=True)
        checks.as_zero_point(zero_point, grid.dtype, "zero_point", wait=True)
    if grid.multiplier is not None:
        if grid.multiplier.dtype not in (np.uint8, np.uint16):
            raise ValueError(f"multipliers must be uint8 or uint16, got {grid.multiplier.dtype}.")
        multipliers_of(grid.multiplier_type).check(grid.dtype, np.asarray(grid.multiplier), zero_point)

"""Which arrays of `params` are state, such as a cache or batch statistics, and so are never weights."""

from collections.abc import Collection
from typing import Any

import jax

from jaxq.graph.trees import Structure, path_of

# Frameworks are known by their classes' names, so that none is imported.
_NNX_STATE = {"BatchStat", "Cache", "Intermediate", "RngState"}
_LINEN_STATE = {"batch_stats", "cache", "intermediates"}


def _classes(node: Any, package: str) -> set[str]:
    return {kind.__name__ for kind in type(node).__mro__ if kind.__module__.partition(".")[0] == package}


def is_equinox_state(node: Any) -> bool:
    return "State" in _classes(node, "equinox")


def state_paths(params: Structure, updated: Collection[str] = ()) -> set[str]:
    """Returns the paths of the arrays that are state.

    These are the ones that the framework calls state, and those in its other non-parameter collections that `fn` has
    `updated`.
    """
    paths = params.paths()
    declared: list[str] = []
    undeclared: list[str] = []

    def is_holder(node: Any) -> bool:
        return "Variable" in _classes(node, "flax") or is_equinox_state(node)

    for keys, node in jax.tree.leaves_with_path(params.skeleton(), is_leaf=is_holder):
        if is_holder(node) and "Param" not in (classes := _classes(node, "flax")):
            (declared if not classes or classes & _NNX_STATE else undeclared).append(path_of(keys) + "/")
    # Linen's collections stand beside "params".
    roots = {path[: f"/{path}".index("/params/")] for path in paths if "/params/" in f"/{path}"}
    for root in roots:
        for name in {path.removeprefix(root).partition("/")[0] for path in paths if path.startswith(root)} - {"params"}:
            (declared if name in _LINEN_STATE else undeclared).append(f"{root}{name}/")
    return {
        path
        for path in paths
        if path.startswith(tuple(declared)) or (path in updated and path.startswith(tuple(undeclared)))
    }

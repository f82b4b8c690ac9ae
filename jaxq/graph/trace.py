"""Tracing the user's function, and seeing what it does to its inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.qtensor import QTensor
from jaxq.core.real import live
from jaxq.graph.model_state import is_equinox_state
from jaxq.graph.trees import Partitioned, Structure, is_qtensor, partition, path_of


class Traced(NamedTuple):
    # The inputs are the arrays of params and of the call. The outputs are the result's arrays, and then `written`.
    jaxpr: Any
    result: Structure
    # These are the arrays that fn assigned to. A key is 0 for params or 1 for the call, and then a path. Its value is
    # the position of the input that was there before.
    written: dict[tuple[int, str], int | None]


def trace(fn: Callable[..., Any], params: Partitioned, call: Partitioned, state: frozenset[str]) -> Traced:
    """Traces `fn` to a jaxpr. `call` holds the arguments and keyword arguments."""
    found = []

    def flat(params: Partitioned, call: Partitioned) -> list[Any]:
        numbers = {id(array): i for i, array in enumerate(params.arrays + call.arrays)}
        trees = (
            _with_carriers(params.combine(), lambda path: f"{path}/int_repr" in state),
            _with_carriers(call.combine()),
        )
        before = _arrays(trees)
        result = partition(fn(trees[0], *trees[1][0], **trees[1][1]), "fn's result")
        written = {key: x for key, x in _arrays(trees).items() if key in before and x is not before[key]}
        found.append((result.structure, {key: numbers.get(id(before[key])) for key in written}))
        return result.arrays + list(written.values())

    with carriers_are_leaves(True):
        return Traced(jax.make_jaxpr(flat)(params, call), *found[0])


def _arrays(trees: tuple[Any, Any]) -> dict[tuple[int, str], Any]:
    # Equinox's `State` is kept as a leaf, because it refuses to be read once it has been used.
    keyed = jax.tree.leaves_with_path(trees, is_leaf=is_equinox_state)
    return {(keys[0].idx, path_of(keys[1:])): leaf for keys, leaf in keyed if isinstance(leaf, jax.Array)}


def _with_carriers(tree: Any, chosen: Callable[[str], bool] = bool) -> Any:
    """Gives a grad carrier to each QTensor whose path is `chosen`.

    The tensors that `fn` makes have one, so a tensor that it is given, such as a cache, needs one to match their
    structure.
    """

    def give(keys: Any, leaf: Any) -> Any:
        return live(leaf) if isinstance(leaf, QTensor) and chosen(path_of(keys)) else leaf

    return jax.tree.map_with_path(give, tree, is_leaf=is_qtensor) if holds_qtensor(tree) else tree


def holds_qtensor(tree: Any) -> bool:
    return any(map(is_qtensor, jax.tree.leaves(tree, is_leaf=is_qtensor)))

"""The names that a user's function gives its arguments, for messages and for the inputs of exported graphs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxq.graph.trees import Partitioned, path_of


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters of `fn` after `params`, or none if Python cannot inspect it."""
    try:
        return list(inspect.signature(fn).parameters.values())[1:]
    except (TypeError, ValueError):  # Some builtins have no signature.
        return []


def takes(fn: Callable[..., Any], name: str) -> bool:
    return any(p.name == name and p.kind is not p.POSITIONAL_ONLY for p in parameters_of(fn))


def by_name(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [p.name for p in parameters_of(fn) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{i}]" for i in range(len(names), len(args))]
    return dict(zip(names, args)) | kwargs


def leaf_names(fn: Callable[..., Any], call: Partitioned) -> dict[str, str]:
    """Maps the path of each leaf in `(args, kwargs)` to a name that starts with `fn`'s name for the argument."""
    args, kwargs = call.structure.skeleton()
    numbered = {number: path_of(keys) for keys, number in jax.tree.leaves_with_path(by_name(fn, args, kwargs))}
    return {path_of(keys): numbered.get(number, "?") for keys, number in jax.tree.leaves_with_path((args, kwargs))}


def argument_names(fn: Callable[..., Any], call: Partitioned) -> list[str]:
    """A name for each array of the call."""
    return [name for name, other in zip(leaf_names(fn, call).values(), call.structure.others) if other is None]

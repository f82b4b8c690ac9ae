"""Warnings about uses of a plan that are legal, but seldom meant."""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxq.core.warn import warn
from jaxq.model.trees import Partitioned, path_of

_RETRACES = 4  # values of one Python number, each of which compiled the model
_MANY_SHAPES = 32  # of batches, each of which compiled the model


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those of `fn` after `params`, as far as Python can tell."""
    try:
        return list(inspect.signature(fn).parameters.values())[1:]
    except (TypeError, ValueError):  # a builtin
        return []


def takes(fn: Callable[..., Any], name: str) -> bool:
    return any(p.name == name and p.kind is not p.POSITIONAL_ONLY for p in _parameters(fn))


def _by_name(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [p.name for p in _parameters(fn) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{i}]" for i in range(len(names), len(args))]
    return dict(zip(names, args)) | kwargs


def _leaf_names(fn: Callable[..., Any], call: Partitioned) -> dict[str, str]:
    """For the path of each leaf in `(args, kwargs)`, its name in `fn`'s own words."""
    args, kwargs = call.structure.skeleton()
    numbered = {number: path_of(keys) for keys, number in jax.tree.leaves_with_path(_by_name(fn, args, kwargs))}
    return {path_of(keys): numbered.get(number, "?") for keys, number in jax.tree.leaves_with_path((args, kwargs))}


def argument_names(fn: Callable[..., Any], call: Partitioned) -> list[str]:
    """A name for each array of the call."""
    return [name for name, other in zip(_leaf_names(fn, call).values(), call.structure.others) if other is None]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def warn_of_lost_updates(fn: Callable[..., Any], call: Partitioned, lost: list[tuple[int, str]]) -> None:
    if lost:
        names = [_leaf_names(fn, call).get(path, path) if in_call else path for in_call, path in lost]
        warn(
            f"fn changes state that it does not return, so every call will start from the old values: {listed(names)}. "
            "Return the state, as in `lambda model, x: (model(x), model)`, or switch the model to inference first."
        )


def warn_of_lost_padding(masks: dict[str, Any]) -> None:
    """`masks` has, by site, its mask, the op at which that was lost, or None if no padding leads there."""
    for op in dict.fromkeys(mask for mask in masks.values() if mask is None or isinstance(mask, str)):
        cause = f"it cannot be followed through {op}" if op else "their input does not come from the first argument"
        warn(
            f"Any padding counts as data at {listed([name for name, mask in masks.items() if mask == op])}, because "
            f"{cause}. If padding reaches these sites, calibrate on batches that have none."
        )


def warn_of_many_shapes(calls: Iterable[Partitioned]) -> Iterator[Partitioned]:
    """Hands on `calls` one at a time, so that the warning comes while there is still time to save."""
    seen = set()
    for call in calls:
        if (shapes := tuple(x.shape for x in call.arrays)) not in seen:
            seen.add(shapes)
            if len(seen) == _MANY_SHAPES:
                warn(
                    "The batches have many shapes, and the model is compiled for each. Pad them to a few lengths as "
                    "the model expects, and mark the padding with jaxq.Batch(x, padding=...)."
                )
        yield call


@dataclasses.dataclass
class CallWatcher:
    """Sees the calls for which a plan is compiled. Each mistake is reported once."""

    fn: Callable[..., Any]
    flags: dict[str, Any]  # the example's settings that fn would not have by default
    numbers: dict[str, set[Any]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))

    @classmethod
    def of_example(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> "CallWatcher":
        defaults = {p.name: p.default for p in _parameters(fn)}
        flags = {name: x for name, x in _by_name(fn, args, kwargs).items() if isinstance(x, int | float | str | None)}
        # With no default, leaving it out is fn's own error.
        kept = (name for name, x in flags.items() if defaults.get(name) is not inspect.Parameter.empty)
        return cls(
            fn,
            {name: flags[name] for name in kept if name not in defaults or repr(defaults[name]) != repr(flags[name])},
        )

    def see(self, call: Partitioned) -> None:
        given = _by_name(self.fn, *call.structure.skeleton())
        for name in [name for name in self.flags if name not in given]:
            warn(
                f"The plan was prepared with {name}={self.flags.pop(name)!r}, but this call leaves {name} out, so fn "
                f"runs with its default. Pass {name} to every call, or bind it in fn."
            )
        for name, other in zip(_leaf_names(self.fn, call).values(), call.structure.others):
            if other is not None and other[0] in (int, float) and other[1] not in self.numbers[name]:
                self.numbers[name].add(other[1])
                if len(self.numbers[name]) == _RETRACES:
                    warn(
                        f"{name} is a Python {other[0].__name__}, so each new value compiles the model again. "
                        f"Pass it as an array, as in jnp.asarray({other[1]})."
                    )

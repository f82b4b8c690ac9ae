"""Warnings about uses of a plan that are legal, but seldom meant."""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jaxq.core.warn import listed, warn
from jaxq.graph.argument_names import by_name, leaf_names, parameters_of
from jaxq.graph.trees import Partitioned

_RETRACES = 4  # Each value of a Python number compiles the model again, so this many values give a warning.


def warn_of_lost_updates(fn: Callable[..., Any], call: Partitioned, lost: list[tuple[int, str]]) -> None:
    if lost:
        names = [leaf_names(fn, call).get(path, path) if in_call else path for in_call, path in lost]
        warn(
            f"fn changes state that it does not return, so every call will start from the old values: {listed(names)}. "
            "Return the state, as in `lambda model, x: (model(x), model)`, or switch the model to inference first."
        )


@dataclasses.dataclass
class CallWatcher:
    """Sees the calls for which a plan is compiled. Each mistake is reported once."""

    fn: Callable[..., Any]
    flags: dict[str, Any]  # These are the example's settings that differ from the defaults of fn.
    numbers: dict[str, set[Any]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))

    @classmethod
    def of_example(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> "CallWatcher":
        defaults = {p.name: p.default for p in parameters_of(fn)}
        flags = {name: x for name, x in by_name(fn, args, kwargs).items() if isinstance(x, int | float | str | None)}
        # If a setting has no default, fn itself raises an error when it is left out.
        kept = (name for name, x in flags.items() if defaults.get(name) is not inspect.Parameter.empty)
        return cls(
            fn,
            {name: flags[name] for name in kept if name not in defaults or repr(defaults[name]) != repr(flags[name])},
        )

    def see(self, call: Partitioned) -> Partitioned:
        """Warns of any mistake in `call`, and returns it unchanged."""
        given = by_name(self.fn, *call.structure.skeleton())
        for name in [name for name in self.flags if name not in given]:
            warn(
                f"The plan was prepared with {name}={self.flags.pop(name)!r}, but this call leaves {name} out, so fn "
                f"runs with its default. Pass {name} to every call, or bind it in fn."
            )
        for name, other in zip(leaf_names(self.fn, call).values(), call.structure.others):
            if other is not None and other[0] in (int, float) and other[1] not in self.numbers[name]:
                self.numbers[name].add(other[1])
                if len(self.numbers[name]) == _RETRACES:
                    warn(
                        f"{name} is a Python {other[0].__name__}, so each new value compiles the model again. "
                        f"Pass it as an array, as in jnp.asarray({other[1]})."
                    )
        return call

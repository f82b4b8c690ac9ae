"""Compiling in threads. Each shape of weight has its own program, which takes longer to compile than to run."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxq.core.checks import is_tracer
from jaxq.planning.roles import Weight


@contextlib.contextmanager
def compiling(fn: Any, calls: Mapping[Weight, tuple[Any, ...]]) -> Iterator[None]:
    """Compiles each `fn(*args, weight=weight)` in the background, and waits for them at the end of the block.

    `fn` must be decorated with `compiled`.

    Nothing is run, and an error is left for the call itself to raise.
    """
    traced = any(map(is_tracer, jax.tree.leaves(list(calls.values()))))
    with ThreadPoolExecutor(4) as pool:
        # A thread would not see the mesh, which is part of the cache's key.
        for weight, args in calls.items() if not traced and jax.sharding.get_abstract_mesh().empty else ():
            pool.submit(fn.__wrapped__.lower(*args, weight=weight).compile)
        yield


def compile_in_parallel(fn: Any, calls: Mapping[Weight, tuple[Any, ...]]) -> None:
    """Compiles the calls as `compiling` does, and waits for them at once."""
    with compiling(fn, calls):
        pass

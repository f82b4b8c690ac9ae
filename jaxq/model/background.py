"""Each shape of weight has its own program. Compiling them takes longer than running them, so it is done in threads."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxq.core.checks import is_tracer
from jaxq.model.sites import Weight


@contextlib.contextmanager
def compiling(fn: Any, calls: Mapping[Weight, tuple[Any, ...]]) -> Iterator[None]:
    """Fill JAX's cache for each `fn(*args, weight=weight)` by the end of the block. `fn` is `compiled`.

    Nothing is run, and an error is left for the call itself to raise.
    """
    traced = any(map(is_tracer, jax.tree.leaves(list(calls.values()))))
    with ThreadPoolExecutor(4) as pool:
        # A thread would not see the mesh, which is part of the cache's key.
        for weight, args in calls.items() if not traced and jax.sharding.get_abstract_mesh().empty else ():
            pool.submit(fn.__wrapped__.lower(*args, weight=weight).compile)
        yield

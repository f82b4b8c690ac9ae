"""Helpers for lengths that may be symbolic, as under `jax.export`. Comparing those raises if it depends on the size."""

from typing import Any

import jax


def is_symbolic(*lengths: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, lengths))


def at_most(length: Any, limit: Any) -> bool:
    """Whether `length <= limit` is known to hold. It is False if undecided, so that branch must suit every size."""
    try:
        return bool(length <= limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False

"""Lengths that may be symbolic, as under `jax.export`, where `<` raises unless it holds for every size."""

from typing import Any

import jax


def is_symbolic(*lengths: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, lengths))


def at_most(length: Any, limit: Any) -> bool:
    """Whether `length <= limit` is known. Code for a symbolic length must be right at every size."""
    try:
        return bool(length <= limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False

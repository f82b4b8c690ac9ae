"""Primitives that runtimes lack, written in JAX with those that they have. A writer's `call` translates them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.graph.nodes import Node
from jaxq.io.lowering.tensor import Tensor, computed_as


def _log1p(x: Array) -> Array:
    rounded = 1 + x  # The quotient below makes up for the digits that this sum loses (Goldberg, 1991).
    return jnp.where(rounded == 1, x, jnp.log(rounded) * jnp.where(x < 1, x / (rounded - 1), 1))


FORMULAS: dict[str, Callable[..., Array]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "expm1": lambda x: jnp.tanh(x / 2) * (jnp.exp(x) + 1),  # Unlike `exp(x) - 1`, this is accurate near zero.
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
}


def integer_pow(b: Any, node: Node, x: Tensor) -> Tensor:
    def power(x: Array, n: int) -> Array:
        if n < 2:
            return x if n else jnp.ones_like(x)
        half = power(x, n // 2)
        return half * half * x if n % 2 else half * half

    n = node.params["y"]
    return b.call(lambda x: power(x, n) if n >= 0 else 1 / power(x, -n), x)


def convert(cast: Callable[..., Tensor], b: Any, node: Node, x: Tensor) -> Tensor:
    """XLA saturates a float that an integer type cannot hold, and makes NaN zero. A runtime's cast does not."""
    dtype = computed_as(node.outputs[0].dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return cast(b, x, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    beyond = x.dtype.type(high + 1)
    inside = cast(b, b.call(lambda x: jnp.where(x < beyond, jnp.maximum(x, float(low)), 0), x), dtype)
    return b.call(lambda x, inside: jnp.where(x >= beyond, dtype.type(high), inside), x, inside)

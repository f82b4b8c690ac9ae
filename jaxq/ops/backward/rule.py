"""The `custom_vjp` that gives a product a quantized backward pass, and seeds its stochastic rounding."""

import functools
from typing import Any, Protocol

import jax
from jax import Array, lax

from jaxq.core.devices import varying_like
from jaxq.core.noise import checksum
from jaxq.core.qtensor import QTensor, without_carrier
from jaxq.core.real import real


class Backward(Protocol):
    """The backward pass of one kind of product."""

    def keep(self, *operands: Any) -> tuple[Any, ...]:
        """Returns what to save of the operands, which have no gradient."""

    def cotangents(self, gradient: Array, seed: Array, *kept: Any) -> tuple[Array, Array]:
        """Returns the gradients of the two operands' real values, from that of the result."""


def with_quantized_gradient(backward: Backward, value: Array, a: Any, b: Any, *others: Array) -> Array:
    """Return `value`, the product of `a` and `b`, with the gradient that `backward` computes.

    The real values are passed only to take the cotangents, which go on to the floats and the scales that made them.
    Nothing reads them, so XLA deletes them.
    """
    operands = lax.stop_gradient([without_carrier(x) if isinstance(x, QTensor) else x for x in (a, b, *others)])
    # Inside `shard_map`, this sums the cotangent of an operand that the devices share.
    reals = [varying_like(real(x), value) for x in (a, b)]
    return _product(backward, lax.stop_gradient(value), reals, operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(backward: Backward, value: Array, reals: list[Array], operands: list[Any]) -> Array:
    return value


def _forward(backward: Backward, value: Array, reals: list[Array], operands: list[Any]) -> tuple[Array, Any]:
    return _refuse_derivative(value, *reals), backward.keep(*operands)


def _backward(backward: Backward, kept: tuple[Any, ...], gradient: Array) -> tuple[None, list[Array], None]:
    # There is no key to draw from. The operands change with every step and batch, and so does their hash.
    return None, list(backward.cotangents(_refuse_derivative(gradient), checksum(kept), *kept)), None


_product.defvjp(_forward, _backward)


@jax.custom_jvp
def _refuse_derivative(x: Array, *others: Array) -> Array:
    """Return `x`. The two rules are differentiated only for a second derivative, which codes would make zero."""
    return x


@_refuse_derivative.defjvp
def _raise(primals: Any, tangents: Any) -> Any:
    raise TypeError("A quantized backward pass has no derivative of its own. For a second one, leave gradients= out.")

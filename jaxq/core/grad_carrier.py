"""How a gradient passes through integers.

JAX gives an integer array no cotangent. So under a trace a QTensor also holds a float *route*, whose
derivative is that of the tensor's real value. No forward code reads it, so XLA deletes it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

P = ParamSpec("P")
T = TypeVar("T")

# While true, routes are pytree leaves. It is part of jit's cache key.
carriers_are_leaves = jax.make_user_context(False)


class TrainedCodes_UseJaxqLiveOnFrozenTensors(NamedTuple):
    """Codes with their route. JAX prints this name when only one side of a carry or `cond` has one."""

    codes: Any
    route: Any


Routed = TrainedCodes_UseJaxqLiveOnFrozenTensors


def differentiable(fn: Callable[P, T]) -> Callable[P, T]:
    """Let gradients follow QTensors across an inner `jit`, `scan`, `cond`, `vmap` or `checkpoint`.

    Plain `jax.grad` works through any chain of ops. Wrap the loss only if a QTensor is itself an argument
    or a result of one of those transformations; jaxq raises an error where it is needed and missing.

    >>> def loss(x):
    ...     q = jax.jit(jaxq.relu)(jaxq.quantize(x, 0.5))
    ...     return jaxq.dequantize(q).sum()
    >>> jax.grad(jaxq.differentiable(loss))(jnp.array([-1.0, 2.0])).tolist()
    [0.0, 1.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}. Write differentiable(loss)(x).")

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with carriers_are_leaves(True):
            return fn(*args, **kwargs)

    return wrapped


@jax.custom_vjp
def _straight_through(value: Array, meaning: Array) -> Array:
    return value


# Forward rules call their own function, or a second derivative would be zero.
_straight_through.defvjp(lambda *args: (_straight_through(*args), None), lambda _, grad: (None, grad))


def straight_through(value: Array, meaning: Array) -> Array:
    """`value` going forward, with the gradient of `meaning`."""
    return _straight_through(lax.stop_gradient(value), meaning)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _stand_in(meaning: Callable[..., Array], value: Array, *args: Any) -> Array:
    return value


_stand_in.defvjp(
    lambda meaning, value, *args: (_stand_in(meaning, value, *args), args),
    lambda meaning, args, grad: (None, *jax.vjp(meaning, *args)[1](grad)),
)


def stand_in(value: Array, meaning: Callable[..., Array], *args: Any) -> Array:
    """`straight_through(value, meaning(*args))`, for a costly meaning: only a backward pass holds it."""
    return _stand_in(meaning, lax.stop_gradient(value), *args)


@jax.custom_vjp
def _guard(scale: Array, route: Array) -> Array:
    """`scale`, which raises if a gradient arrives that `route` should have carried."""
    return scale


def _guard_forward(scale: Any, route: Any) -> tuple[Array, tuple[()] | None]:
    return _guard(scale.value, route.value), (() if route.perturbed else None)


def _guard_backward(route_was_live: tuple[()] | None, grad: Any) -> tuple[Array | None, None]:
    if isinstance(grad, SymbolicZero):
        return None, None
    if route_was_live is not None:
        raise TypeError(
            "A QTensor that is being differentiated crossed an inner jit, scan, cond, vmap, checkpoint, "
            "shard_map or tree.map, which would lose its gradient. "
            "Wrap the loss: jax.grad(jaxq.differentiable(loss))."
        )
    return grad, None


_guard.defvjp(_guard_forward, _guard_backward, symbolic_zeros=True)
guard_lost_carrier = jax.jit(_guard, inline=True)  # outside jit, shard_map cannot run a rule with symbolic zeros


@jax.custom_jvp
def refuse_gradient(codes: Array, *floats: Array) -> Array:
    """`codes`, which raises if any of `floats` is being differentiated."""
    return codes


@functools.partial(refuse_gradient.defjvp, symbolic_zeros=True)
def _refuse_gradient_jvp(primals: Any, tangents: Any) -> Any:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1:]):
        raise TypeError(
            "int_repr of a QTensor that is being differentiated has no gradient. Use jaxq.dequantize(q), "
            "or jax.lax.stop_gradient(q).int_repr if you want none."
        )
    return refuse_gradient(*primals), tangents[0]

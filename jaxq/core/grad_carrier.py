"""How a gradient passes through integers.

JAX gives an integer array no cotangent. So under a trace a QTensor also holds a float *carrier*, whose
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

# While this is true, grad carriers are pytree leaves. The setting is part of jit's cache key.
carriers_are_leaves = jax.make_user_context(False)


class TrainedCodes_UseJaxqLiveOnFrozenTensors(NamedTuple):
    """Codes with their grad carrier. JAX prints this name when only one side of a carry or `cond` has one."""

    codes: Any
    carrier: Any


WithCarrier = TrainedCodes_UseJaxqLiveOnFrozenTensors


def differentiable(fn: Callable[P, T]) -> Callable[P, T]:
    """Let gradients follow QTensors across an inner `jit`, `scan`, `cond`, `vmap` or `checkpoint`.

    Plain `jax.grad` works through any chain of ops. Wrap the loss only if a QTensor is itself an argument or a result
    of one of those transformations. jaxq raises an error where the wrapper is needed and missing.

    Args:
        fn: The function to be differentiated, usually a loss.

    Returns:
        A function with the same arguments and results as `fn`.

    Examples:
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
def _straight_through(value: Array, float_reference: Array) -> Array:
    return value


# Each forward rule calls its own custom function, because otherwise a second derivative would be zero.
_straight_through.defvjp(lambda *args: (_straight_through(*args), None), lambda _, grad: (None, grad))


def straight_through(value: Array, float_reference: Array) -> Array:
    """Return `value`, but give it the gradient of `float_reference`."""
    return _straight_through(lax.stop_gradient(value), float_reference)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lazy_straight_through(float_reference: Callable[..., Array], value: Array, *args: Any) -> Array:
    return value


_lazy_straight_through.defvjp(
    lambda float_reference, value, *args: (_lazy_straight_through(float_reference, value, *args), args),
    lambda float_reference, args, grad: (None, *jax.vjp(float_reference, *args)[1](grad)),
)


def lazy_straight_through(value: Array, float_reference: Callable[..., Array], *args: Any) -> Array:
    """Like `straight_through(value, float_reference(*args))`, but only the backward pass computes the reference."""
    return _lazy_straight_through(float_reference, lax.stop_gradient(value), *args)


@jax.custom_vjp
def _guard(scale: Array, carrier: Array) -> Array:
    """Return `scale`. The backward pass raises if it gets a gradient that should have gone through `carrier`."""
    return scale


def _guard_forward(scale: Any, carrier: Any) -> tuple[Array, tuple[()] | None]:
    return _guard(scale.value, carrier.value), (() if carrier.perturbed else None)


def _guard_backward(carrier_was_live: tuple[()] | None, grad: Any) -> tuple[Array | None, None]:
    if isinstance(grad, SymbolicZero):
        return None, None
    if carrier_was_live is not None:
        raise TypeError(
            "A QTensor that is being differentiated crossed an inner jit, scan, cond, vmap, checkpoint, "
            "shard_map or tree.map, which would lose its gradient. "
            "Wrap the loss: jax.grad(jaxq.differentiable(loss))."
        )
    return grad, None


_guard.defvjp(_guard_forward, _guard_backward, symbolic_zeros=True)
guard_lost_carrier = jax.jit(_guard, inline=True)  # Outside jit, shard_map cannot run a rule with symbolic zeros.


@jax.custom_vjp
def expecting_floats(carrier: Array) -> Array:
    """Return `carrier`. The backward pass raises if it gets the float0 cotangent that was meant for codes."""
    return carrier


def _check_cotangent(_: None, grad: Array) -> tuple[Array]:
    if grad.dtype == jax.dtypes.float0:
        raise TypeError(
            "The backward rule of a custom_vjp gave a QTensor no gradient, since it ran outside jaxq.differentiable. "
            "Wrap that rule too: f.defvjp(forward, jaxq.differentiable(backward))."
        )
    return (grad,)


expecting_floats.defvjp(lambda carrier: (expecting_floats(carrier), None), _check_cotangent)


@jax.custom_jvp
def refuse_gradient(codes: Array, *floats: Array) -> Array:
    """Return `codes`, but raise if any of `floats` is being differentiated."""
    return codes


@functools.partial(refuse_gradient.defjvp, symbolic_zeros=True)
def _refuse_gradient_jvp(primals: Any, tangents: Any) -> Any:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1:]):
        raise TypeError(
            "int_repr of a QTensor that is being differentiated has no gradient. Use jaxq.dequantize(q), "
            "or jax.lax.stop_gradient(q).int_repr if you want none."
        )
    return refuse_gradient(*primals), tangents[0]

"""What every op is made of: an integer kernel and a float meaning, joined here.

The kernel gives the codes. The meaning is the float op on real values, and only its gradient is used.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.grad_carrier import carriers_are_leaves, straight_through
from jaxq.core.grid import Grid
from jaxq.core.qparams import QParams, as_qparams, fit
from jaxq.core.qtensor import (
    QTensor,
    as_qtensor,
    assemble,
    codes_of,
    grad_carrier_of,
    grid_of,
    packing_of,
    stored_codes,
)
from jaxq.core.qtype import QType, qint8
from jaxq.core.rounding import (
    divide,
    finite_rounding_barrier,
    rounding_barrier,
    widen,
)

Operand: TypeAlias = QTensor | ArrayLike
Scale: TypeAlias = QParams | ArrayLike
F = TypeVar("F", bound=Callable[..., Any])


def _holds_tracer(values: tuple[Any, ...]) -> bool:
    for value in values:
        kind = type(value)
        if kind is QTensor:
            parts = (value._data, value._leaves[0])
        elif kind is QParams:
            parts = value._leaves
        elif isinstance(value, tuple):
            parts = value
        elif isinstance(value, Tracer):
            return True
        else:
            continue
        if _holds_tracer(parts):
            return True
    return False


def compiled(fn: F) -> F:
    """`jax.jit` that routes cross. Keyword-only parameters are static."""
    names = fn.__code__.co_varnames[fn.__code__.co_argcount :][: fn.__code__.co_kwonlyargcount]
    jitted = jax.jit(fn, static_argnames=names)

    @functools.wraps(fn)
    def call(*args: Any, **static: Any) -> Any:
        if not _holds_tracer(args):
            result = jitted(*args, **static)
            if not _holds_tracer((result,)):  # it does if a function among the arguments closes over a tracer
                return result
        with carriers_are_leaves(True):
            return jitted(*args, **static)

    return cast(F, call)


def as_operand(value: Any, name: str) -> Any:
    """A QTensor, an array, or a Python number, which stays weakly typed."""
    return value if isinstance(value, QTensor) else checks.as_number_or_array(value, name)


def output_qparams(scale: Any, zero_point: Any, dtype: Any, *operands: Any) -> QParams | None:
    """The grid that an op's `out_` arguments name, if any."""
    if scale is None and dtype is not None:
        raise ValueError("out_dtype was given without out_scale. Pass both, or neither.")
    default = next((x.dtype for x in operands if isinstance(x, QTensor)), qint8)
    numbers = type(scale) is float and type(zero_point) in (int, type(None)) and type(dtype) in (QType, type(None))
    if numbers and not _holds_tracer(operands) and jax.sharding.get_abstract_mesh().empty:
        return _on_device(scale, zero_point, dtype or default)
    return as_qparams(scale, zero_point, dtype, default, prefix="out_")


@functools.lru_cache(maxsize=1024)
def _on_device(scale: float, zero_point: int | None, dtype: QType) -> QParams:
    """Sending two numbers to the device takes as long as a small eager op, so do it once."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(as_qparams(scale, zero_point, dtype, prefix="out_"))


def integer_parts(q: QTensor) -> tuple[Array, Array]:
    """Whole numbers, as float32, and the scales that make them real. The two broadcast."""
    grid = grid_of(q).spread(q.shape)
    return grid.times_multiplier(grid.element.decode(codes_of(q), grid.zero_point)), grid.scale


def real(x: Any) -> Array:
    """An operand's float32 value, with its gradient."""
    if not isinstance(x, QTensor):
        return rounding_barrier(widen(x))
    whole, scale = integer_parts(x)
    value, route = finite_rounding_barrier(whole * scale), grad_carrier_of(x)
    return value if route is None else straight_through(value, route)


def ste_surrogate(meaning: Array, steps: Array, grid: Grid) -> Array:
    """A float whose gradient is the straight-through estimator of rounding `meaning` onto `grid`.

    `steps` is `meaning / scale` as the kernel computed it. The scale's gradient is the rounding error
    itself, not a difference of two large sums, so it keeps its digits at 16 bits.
    """
    grid, steps = grid.spread(steps.shape), lax.stop_gradient(steps)
    nearest = grid.element.nearest(steps, lax.stop_gradient(grid.zero_point).astype(jnp.float32))
    clipped = grid.element.clips(steps, nearest)
    error = nearest - steps
    if grid.zero_point.dtype == jnp.float32:  # a learned zero point moves the end codes' values
        nearest += lax.stop_gradient(grid.zero_point) - grid.zero_point
    return jnp.where(clipped, 0, meaning) + jnp.where(clipped, nearest, error) * grid.step


def from_scaled(steps: Array, meaning: Array, grid: Grid) -> QTensor:
    """The result of an op whose kernel gives `steps`: the value in units of the output's scale."""
    zero_point = grid.spread(steps.shape).zero_point.astype(jnp.int32)
    codes = grid.element.encode(lax.stop_gradient(steps), zero_point)
    return assemble(codes, grid, ste_surrogate(meaning, steps, grid))


def to_scaled(value: Array, grid: Grid) -> Array:
    return divide(lax.stop_gradient(value), lax.stop_gradient(grid.spread(value.shape).step))


def from_real(value: Array, grid: Grid | QParams) -> QTensor:
    """The result of an op that is its float meaning, quantized once."""
    grid = fit(grid, value.shape) if isinstance(grid, QParams) else grid
    return from_scaled(to_scaled(value, grid), jnp.where(value == value, value, np.float32(0)), grid)


def finish(value: Array, out: QParams | None) -> Any:
    """`value` on the output grid or, with none, as it is."""
    return rounding_barrier(value) if out is None else from_real(value, out)


def live(q: QTensor) -> QTensor:
    """Let a frozen tensor share a `scan` carry or a `cond` with a trained one, inside `differentiable`.

    >>> def loss(x):
    ...     start = jaxq.live(jaxq.QTensor(jnp.zeros(2, jnp.int8), 0.5))
    ...     total, _ = jax.lax.scan(lambda q, _: (jaxq.add(q, x, 0.5), None), start, length=3)
    ...     return jaxq.dequantize(total).sum()
    >>> jax.grad(jaxq.differentiable(loss))(jnp.ones(2)).tolist()
    [3.0, 3.0]
    """
    if grad_carrier_of(as_qtensor(q)) is not None:
        return q
    return assemble(stored_codes(q), grid_of(q), real(q), packing_of(q))

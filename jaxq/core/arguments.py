"""The operands and the output grid of an op, checked on entry."""

import functools
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.granularity import Granularity
from jaxq.core.jit import holds_tracer
from jaxq.core.qparams import QParams, as_qparams, unflatten_qparams
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QType, qint8

Operand: TypeAlias = QTensor | ArrayLike
Scale: TypeAlias = QParams | ArrayLike
MAX_FLOAT = float(np.finfo(np.float32).max)


def as_qtensor(q: Any, name: str = "q") -> QTensor:
    if not isinstance(q, QTensor):
        fix = checks.torch_fix(q) or "Make one with jaxq.quantize(x, scale), or use jax.numpy and jax.nn on floats"
        raise TypeError(f"{name} must be a QTensor, got {type(q).__name__}. {fix}.")
    return q


def as_operand(value: Any, name: str) -> Any:
    """Return a QTensor, an array or a Python number. A number stays weakly typed if it fits in 32 bits."""
    if isinstance(value, float):
        return checks.as_array(value, name) if MAX_FLOAT < abs(float(value)) < np.inf else value
    kept = isinstance(value, QTensor) or (isinstance(value, int) and abs(value) < 2**31)
    return value if kept else checks.as_array(value, name)


def as_factor(value: Any, name: str) -> Any:
    """Check a finite scalar, such as `alpha` or a slope. Python numbers stay weakly typed."""
    array = checks.as_array(value, name)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}. For arrays use mul or prelu.")
    if not isinstance(array, jax.Array) and not abs(float(array)) <= MAX_FLOAT:
        raise ValueError(f"{name} must be finite in float32, got {value}. Pass a finite number.")
    return value if type(value) is float else as_operand(value, name)


def output_qparams(scale: Any, zero_point: Any, dtype: Any, *operands: Any) -> QParams | None:
    """Return the grid that an op's `out_` arguments describe, or None if they describe none."""
    if scale is None and dtype is not None:
        raise ValueError("out_dtype was given without out_scale. Pass both, or neither.")
    if dtype is None and not isinstance(scale, QParams):
        dtype = next((x.dtype for x in operands if isinstance(x, QTensor)), qint8)
    numbers = type(scale) is float and type(zero_point) in (int, type(None)) and isinstance(dtype, QType)
    if numbers and not holds_tracer(operands) and jax.sharding.get_abstract_mesh().empty:
        return _cached_device_qparams(scale, zero_point, dtype)
    return as_qparams(scale, zero_point, dtype, Granularity(), "out_")


def has_open_zero_point(scale: Any, zero_point: Any) -> bool:
    """Whether an op was given an output scale but no zero point, so that it may choose one."""
    return scale is not None and zero_point is None and not isinstance(scale, QParams)


def from_lowest_code(out: QParams) -> QParams:
    """Move the zero point to the lowest code, so that a result that is never negative wastes no codes.

    Float types are left alone because they have no zero point. So are 32-bit types, where such a large offset would
    cost the small values all their precision.
    """
    if not out.dtype.is_integer or out.dtype.bits > 16:
        return out
    return unflatten_qparams(out._static, (out._leaves[0], np.int32(out.dtype.qmin)))


@functools.lru_cache(maxsize=1024)
def _cached_device_qparams(scale: float, zero_point: int | None, dtype: QType) -> QParams:
    """Cache the grid on the device, because sending two numbers there takes as long as a small eager op."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(as_qparams(scale, zero_point, dtype, Granularity(), "out_"))

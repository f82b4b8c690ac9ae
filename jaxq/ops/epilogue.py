"""What contractions share: their operands, and the bias, activation and requantization that follow."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.calibrate.spec import Spec, as_gradient_spec
from jaxq.core import checks
from jaxq.core.arguments import as_operand, from_lowest_code, has_open_zero_point, output_qparams
from jaxq.core.grad_carrier import lazy_straight_through
from jaxq.core.qparams import QParams, fit
from jaxq.core.qtensor import QTensor, assemble, codes_of, grad_carrier_of
from jaxq.core.real import real
from jaxq.core.rounding import rounding_barrier, widen
from jaxq.core.ste import from_real
from jaxq.kernels.requantize import output_codes
from jaxq.ops.backward.rule import Backward, with_quantized_gradient
from jaxq.ops.signs import is_never_negative

Activation: TypeAlias = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    bias: Any
    activation: Any  # This is a pytree, so that a module's arrays are traced.
    out: QParams | None
    float_type: Any = dataclasses.field(metadata={"static": True})  # This is the type of a result that has no grid.
    open_zero_point: bool = dataclasses.field(default=False, metadata={"static": True})
    # This is the type of the backward pass, or None for float.
    gradients: Spec | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, total: Array, channel_axis: int | None = None) -> Any:
        """Apply the bias, the activation and the output grid to `total`, which must come from a rounding barrier.

        A vector `bias` runs along `channel_axis` if that is given, and otherwise broadcasts.
        """
        if self.bias is not None:
            bias = real(self.bias)
            found = bias.shape
            if channel_axis is not None and bias.ndim == 1:
                bias = bias.reshape(-1, *(1,) * (total.ndim - channel_axis - 1))
            if not checks.broadcasts_to(bias.shape, total.shape):
                raise ValueError(
                    f"bias of shape {found} does not fit a result of shape {total.shape}. "
                    "Pass one value per output channel."
                )
            # Without the barrier, XLA could first add a constant bias to a constant in the activation.
            total += jnp.expand_dims(lax.optimization_barrier(bias), range(total.ndim - bias.ndim))
        shape = total.shape
        if self.activation is not None:
            total = widen(self.activation(total))
        if self.out is None:
            return (total if self.activation is None else rounding_barrier(total)).astype(self.float_type)
        uses_all_codes = self.open_zero_point and is_never_negative(self.activation, shape)
        grid = fit(from_lowest_code(self.out) if uses_all_codes else self.out, total.shape)
        q = from_real(rounding_barrier(total), grid)
        return assemble(output_codes(codes_of(q), total, grid), grid, grad_carrier_of(q))


def as_factor_operand(value: Any, name: str) -> Any:
    value = value if isinstance(value, QTensor) else checks.as_array(value, name)
    if isinstance(value, QTensor) and value.dtype.bits > 16:
        raise TypeError(f"{name} is {value.dtype}, but products take 2 to 16 bits. Requantize or dequantize it.")
    return value


def as_float_function(fn: Any, name: str) -> Any:
    """Check that `fn` is a float function, and return it as a pytree."""
    if not callable(fn) or str(getattr(fn, "__module__", "")).startswith("jaxq."):
        raise TypeError(f"{name} must be a float function such as jax.nn.relu, got {fn!r}.")
    return jax.tree_util.Partial(fn) if any(map(callable, jax.tree.leaves(fn))) else fn


def as_epilogue(
    a: Any, b: Any, scale: Any, zero_point: Any, dtype: Any, bias: Any, activation: Any, float_type: Any, gradients: Any
) -> Epilogue:
    activation = None if activation is None else as_float_function(activation, "activation")
    if float_type is not None and scale is not None:
        raise ValueError("preferred_element_type is for a float result, but out_scale asks for codes. Pass only one.")
    float_type = checks.as_float_type(jnp.float32 if float_type is None else float_type, "preferred_element_type")
    if len(getattr(scale, "shape", ())) == 1 and scale.size > 1:
        raise ValueError(
            f"out_scale is a vector of shape {scale.shape}. Pass a bias as bias=, "
            "or name the axis of the scales, as in QParams(scale, axis=-1)."
        )
    bias = None if bias is None else as_operand(bias, "bias")
    open_zero_point = activation is not None and has_open_zero_point(scale, zero_point)
    out = output_qparams(scale, zero_point, dtype, a, b)
    return Epilogue(bias, activation, out, float_type, open_zero_point, as_gradient_spec(gradients))


def with_gradient_of(
    float_reference: Callable[..., Array], backward: Backward | None, value: Array, a: Any, b: Any, *others: Array
) -> Array:
    """Return `value`, with the gradient of `float_reference` applied to the operands' real values.

    `backward`, if there is one, computes that gradient on codes. Without one, a frozen QTensor is still saved for the
    backward pass as codes, and is only dequantized there.
    """
    if backward is not None and 0 not in (a.size, b.size, value.size):
        return with_quantized_gradient(backward, value, a, b, *others)
    if not (isinstance(a, QTensor) or isinstance(b, QTensor)):
        return value  # A float product has its own gradient.
    kept = (x if isinstance(x, QTensor) and grad_carrier_of(x) is None else real(x) for x in (a, b))
    return lazy_straight_through(
        value, lambda *kept: float_reference(*(real(x) if isinstance(x, QTensor) else x for x in kept)), *kept, *others
    )


def as_float(x: Any) -> Any:
    """Convert a plain operand to a float type that the kernels take. A QTensor is returned as it is."""
    return x if isinstance(x, QTensor) or x.dtype in (jnp.bfloat16, jnp.float16) else real(x)

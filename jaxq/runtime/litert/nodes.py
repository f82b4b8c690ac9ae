"""What the nodes of a quantized graph give under this target: LiteRT's codes, with the gradient of jaxq's own op."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.qtensor import QTensor, assemble, codes_of, grad_carrier_of, grid_of
from jaxq.core.rounding import divide_as_a_cpu, widen
from jaxq.graph.nodes import Node
from jaxq.kernels.sliding import Window
from jaxq.ops.conv_lowering import Convolution
from jaxq.ops.epilogue import as_epilogue
from jaxq.planning.integer.ops import IntegerOp
from jaxq.planning.litert_limits import overflow_of
from jaxq.runtime import integer_kernels
from jaxq.runtime.litert import forms, products
from jaxq.runtime.litert.arithmetic import Arithmetic, on_grid
from jaxq.runtime.litert.forms import Affine, Coded


def _with_codes(q: QTensor, codes: Array, op: IntegerOp | None = None) -> QTensor:
    if op is not None:
        codes = codes_of(integer_kernels.clamped(op, assemble(codes, lax.stop_gradient(grid_of(q)))))
    return assemble(codes, grid_of(q), grad_carrier_of(q))


def quantized(x: Array, q: QTensor) -> QTensor:
    """`q` is `x` as jaxq quantizes it. LiteRT rounds ties away from zero."""
    grid = Affine.of(q)
    steps = lax.round(divide_as_a_cpu(lax.stop_gradient(widen(x)), grid.scale).clip(-(2**17), 2**17))
    return _with_codes(q, on_grid(steps.astype(jnp.int32), grid).codes)


def integer_op(op: IntegerOp, operands: Sequence[Any], result: Any) -> Any:
    """`result` is that of jaxq's own op. XLA computes it only if a gradient needs it."""
    if not forms.has_own_arithmetic(op):
        return result
    # Calibration may have widened a grid since `prepare` checked this, and a call may have larger inputs.
    if problem := overflow_of(op, max(q.dtype.bits for q in (*operands, result))):
        raise ValueError(f"LiteRT cannot run the site {op.name!r}: {problem}")
    coded = [Coded(codes_of(q), Affine.of(q)) for q in operands]
    return _with_codes(result, forms.on_codes(Arithmetic(), op, coded, Affine.of(result)).codes, op)


def takes_product(op: IntegerOp, weight: Any) -> bool:
    """Any other product runs in float, between its grids."""
    return op.grid is not None and (
        op.site is None or forms.channel_scales(weight, op.site.weight.contracted) is not None
    )


def product(node: Node, op: IntegerOp, a: QTensor, b: QTensor, bias: Any, options: dict[str, Any]) -> Any:
    """`bias` is as it is stored. `options` are the keywords for `jaxq.conv` that say what follows the sums."""
    params, activation = node.params, options.get("activation")
    form = params["dimension_numbers"]
    if node.name != "dot_general":
        size = tuple(b.shape[axis] for axis in form.rhs_spec[2:])
        window = Window(size, *(params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")))
        form = Convolution(window, form, params["feature_group_count"])
    epilogue = as_epilogue(
        a, b, options["out_scale"], None, None, options.get("bias"), activation, None, options["gradients"]
    )
    result = products.product(a, b, bias, epilogue, form=form, weight_side=None if op.site is None else op.site.side)
    return _with_codes(result, codes_of(result), op)

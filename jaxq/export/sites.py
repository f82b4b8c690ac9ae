"""The ops that quantization adds to a model's graph."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate import ranges
from jaxq.core.element import element_of
from jaxq.core.qparams import QParams, jitted_fit
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.scales import clamp_scale
from jaxq.core.sizes import is_symbolic
from jaxq.export import indexing, integer, products, shapes
from jaxq.export.builder import Unsupported
from jaxq.export.tensor import FLOAT, Tensor, Writer, arranged, array_of, cast, constant, elementwise, reshape
from jaxq.model import lowering
from jaxq.model.graph import Node
from jaxq.model.integer_ops import bias_key
from jaxq.model.qstate import activation_qparams
from jaxq.model.sites import Site


def _quantize(b: Writer, node: Node, x: Tensor, stored: QParams | None = None, *layer: Tensor) -> list[Any]:
    site: Site = node.attributes["site"]
    x = arranged(b, x, products.input_order(site.product, 1 - site.side, x))  # so that no Transpose follows
    if stored is None:
        return [_quantize_dynamic(b, site, x)]
    qparams = activation_qparams(site, jnp.zeros(()), stored, tuple(counter.data for counter in layer))
    grid = jitted_fit(qparams, tuple(1 if is_symbolic(n) else n for n in x.shape))
    return [b.quantizers.quantize(b, x, grid, f"{b.scope}/input")]


def _quantize_dynamic(b: Writer, site: Site, x: Tensor) -> Any:
    spec = site.activations
    assert spec is not None
    if spec.method not in ("minmax", "tight"):
        raise Unsupported(
            f"the site {site.name!r} finds its range with method={spec.method!r} in each call, which is not written "
            "in ONNX. Use method='minmax' or 'tight', or calibrate the range with dynamic=False."
        )
    if spec.scale_dtype is not None:
        raise Unsupported(
            f"the site {site.name!r} rounds its scales to {spec.scale_dtype} in each call, which is not written in "
            "ONNX. Leave scale_dtype out of the activations' Spec."
        )
    dtype, symmetric = spec.dtype, ranges.is_symmetric(spec.dtype, spec.symmetric)
    counts, blocks = site.activation.of_activation(spec).layout(x.shape)

    def grid(x: Array) -> tuple[Array, Array]:
        """`choose_qparams`, without the barriers and bit tricks that are there for XLA."""
        if site.input.dtype == jnp.float16:  # its lowest value is a mask, which float32 does not show
            x = jnp.where(x > float(jnp.finfo(jnp.float16).min), x, 0)
        low, high = ranges.finite_range(x, counts, blocks)
        low, high = ranges.tight_range(low, high, dtype, symmetric) if spec.method == "tight" else (low, high)
        if symmetric:
            element = element_of(dtype)
            return clamp_scale(jnp.maximum(-low, high) / element.largest), jnp.full((1,) * x.ndim, element.middle)
        scale = clamp_scale((high - low) / (dtype.qmax - dtype.qmin))
        return scale, jnp.minimum(jnp.round(-low / scale) + dtype.qmin, dtype.qmax)

    scale, zero_point = b.call(grid, cast(b, x, FLOAT))
    return b.quantizers.quantize_dynamic(b, x, scale, cast(b, zero_point, np.int32), dtype, blocks)


def _is_per_output(site: Site, weight: Tensor) -> bool:
    """Whether the weight's scales are one per output channel at most, as integer kernels take them."""
    if not isinstance(weight.data, QTensor) or not weight.data.dtype.is_integer:
        return False
    batch = site.product.params["dimension_numbers"][1][site.side] if site.product.name == "dot_general" else ()
    varying = {weight.order[axis] for axis, n in enumerate(grid_of(weight.data).counts) if n != 1}
    return varying <= set(site.weight.channels) - set(batch)


def _quantized_product(b: Writer, node: Node, lhs: Any, rhs: Any, *more: Any) -> list[Any]:
    """`more` has the folded bias and the result's grid, in a full-integer model that gives it those."""
    site, op = node.attributes["site"], node.attributes.get("op")
    if site is None:
        y = integer.product_of_activations(b, node, lhs, rhs)
    else:
        weight, x = (rhs, lhs) if site.side else (lhs, rhs)
        bias = constant(more[0], bias_key(b.scope)) if op and op.fold and op.fold.layout.shifts else None
        # ONNX Runtime would round a float bias to fit its integer kernel.
        fusable = _is_per_output(site, weight) and not (bias and bias.is_constant)
        token_scales = None
        if isinstance(x, integer.Coded):
            weight = weight.replace(beside_codes=fusable and x.grid.dtype.bits <= 8)
            x = integer.dequantize(b, x, products.input_order(node, 1 - site.side, x.q.codes), fusable)
        elif site.activations is not None:
            weight = weight.replace(
                beside_codes=fusable and site.activations.dtype.is_integer and site.activations.dtype.bits <= 8
            )
            if weight.beside_codes and bias is None and node.name == "dot_general":
                summed = node.params["dimension_numbers"][0][1 - site.side]
                x, token_scales = b.quantizers.without_scales(b, x, summed) or (x, None)
            x = b.quantizers.dequantize(b, x, fusable)
        lhs, rhs = site.operands(weight, x)
        y = products.product(b, node, lhs, rhs, bias)
        if token_scales is not None:
            y = elementwise(b, "Mul", y, products.beside_result(b, node, 1 - site.side, token_scales))
    return [integer.finish(b, op, y, more[-1] if op.grid else None) if op else y]


def _dequantize(b: Writer, node: Node, x: Any) -> Tensor:
    """A weight's tensor already stands for its real values."""
    if isinstance(x, integer.Coded):
        return b.quantizers.leave_codes(b, x.q)
    return cast(b, reshape(b, x, node.outputs[0].shape), node.outputs[0].dtype)


def _move_codes(b: Writer, node: Node, weight: Tensor, *starts: Tensor) -> Any:
    moves = node.attributes["moves"]
    if moves == [()]:  # a cast, a name or a sharding
        return weight
    if isinstance(weight.data, QTensor) and all(start.is_constant for start in starts):
        results = lowering.OPS["move_codes"](node, array_of(weight), *(start.data for start in starts))
        return [constant(q, weight.name) for q in results]
    return (shapes.OPS | indexing.OPS)[node.name](b, node, reshape(b, weight, node.inputs[0].shape), *starts)


OPS: dict[str, Callable[..., Any]] = {
    **integer.OPS,
    "batched": lambda b, node, weight: weight,
    "dequantize": _dequantize,
    "lookup_codes": indexing.gather,
    "move_codes": _move_codes,
    "smooth": lambda b, node, x, multiplier: b.call(node.attributes["site"].smoothed, x, constant(multiplier)),
    "quantize": _quantize,
    "quantized_product": _quantized_product,
    "quantizer": lambda b, node, x: x,
}

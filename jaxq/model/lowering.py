"""What each op of the graph is in JAX."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxq.core.qparams import QParams, QParamsStatic, unflatten_qparams
from jaxq.core.qtensor import QTensor
from jaxq.core.real import real
from jaxq.kernels.devices import replicated
from jaxq.model import integer_lowering
from jaxq.model.graph import Node, Value
from jaxq.model.passes.insert import placement_of
from jaxq.model.qstate import activation_qparams
from jaxq.ops.conv import conv
from jaxq.ops.epilogue import Epilogue
from jaxq.ops.matmul import dot_general
from jaxq.ops.quantize import dequantize, quantize
from jaxq.ops.ragged import expert_product
from jaxq.ops.shape import batched
from jaxq.ops.sharding import shard


def _bind(node: Node, *inputs: Any) -> list[Any]:
    """The equation as it stands, with any custom derivative that it has."""
    results = node.primitive.bind(*inputs, **node.primitive.get_bind_params(node.params))
    return list(results) if node.primitive.multiple_results else [results]


def _unchanged(node: Node, x: Any) -> list[Any]:
    return [x]


def _padding(node: Node, *inputs: Any) -> list[Any]:
    return list(node.attributes["fn"](*inputs))


def _product(node: Node, *inputs: Any) -> list[Any]:
    if (axes := node.params.get("experts")) is None:
        return _bind(node, *inputs)
    x, table, group_sizes = map(replicated, inputs)
    options = {"precision": node.params["precision"], "preferred_element_type": node.outputs[0].dtype}
    return [_typed_as(node.outputs[0], axes.float_product(x, table, group_sizes, **options))]


def _typed_as(value: Value, x: Array) -> Array:
    """`x` with the shape and dtype of `value` and, on an explicit mesh, its sharding."""
    x, sharding = x.astype(value.dtype).reshape(value.shape), value.aval.sharding
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def _quantize(node: Node, x: Array, grid: Any = None, *layer: Array) -> list[Any]:
    return [quantize(x, activation_qparams(node.attributes["site"], x, grid, layer))]


def _dequantize(node: Node, q: QTensor) -> list[Any]:
    mesh = node.outputs[0].aval.sharding.mesh  # its reader's may be the one that the value is about to move to
    with jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
        return [_typed_as(node.outputs[0], dequantize(q))]


def _move_codes(node: Node, q: QTensor, *starts: Array) -> list[Any]:
    if node.name in ("stop_gradient", "pvary"):
        return [jax.tree.map(lambda leaf: _bind(node, leaf)[0], q)]
    if (place := placement_of(node)) is not None:
        q = shard(q, cast(Mesh, place.mesh), place.spec)
    results = []
    for moves in node.attributes["moves"]:
        results.append(q)
        for move in moves:
            results[-1] = move.apply(results[-1], starts)
    return results


def _lookup_codes(node: Node, table: QTensor, indices: Array) -> list[Any]:
    """An embedding lookup reads its rows' codes, and dequantizes only those."""
    (out,), ids = node.outputs, jnp.asarray(indices, jnp.int32).reshape(-1)
    inside = jnp.clip(ids, 0, len(table) - 1)
    rows = dequantize(table[inside], out.dtype)
    if (mode := node.params["mode"]) != lax.GatherScatterMode.CLIP:  # a row out of range has no gradient
        filled = mode == lax.GatherScatterMode.FILL_OR_DROP
        fill = jnp.asarray(node.params["fill_value"], out.dtype) if filled else lax.stop_gradient(rows)
        rows = jnp.where(jnp.expand_dims(ids == inside, range(1, rows.ndim)), rows, fill)
    return [rows.reshape(out.shape)]


def pick(stacked: Any, *layer: Any) -> Any:
    if isinstance(stacked, QParams):
        leaves = (jnp.asarray(leaf)[layer] for leaf in (stacked.scale, stacked.zero_point))
        return unflatten_qparams(QParamsStatic(stacked.dtype), leaves)
    return (stacked if isinstance(stacked, QTensor) else jnp.asarray(stacked))[layer]


def _pick(node: Node, *inputs: Any) -> list[Any]:
    return [pick(*inputs)]


def _result(node: Node, result: Any) -> list[Any]:
    return [result if isinstance(result, QTensor) else _typed_as(node.outputs[0], result)]


def _quantized_product(node: Node, a: Any, b: Any, *more: Any) -> list[Any]:
    site, op, params, (out,) = node.attributes["site"], node.attributes.get("op"), node.params, node.outputs
    if site is not None and not isinstance(x := (b, a)[site.side], QTensor):
        # The result takes this type, so it must be no narrower than the one asked for.
        x = jnp.asarray(x)
        a, b = site.operands((a, b)[site.side], x if x.dtype == out.dtype else x.astype(jnp.float32))
    if "experts" in params:
        return _result(node, expert_product(a, b, more[0], params["experts"], Epilogue(None, None, None, jnp.float32)))
    epilogue: dict[str, Any] = {"out_scale": more[-1]} if op and op.grid else {}
    if op and op.fold and op.fold.layout.shifts:
        epilogue["bias"] = real(more[0]).reshape([n if i in site.result_axes else 1 for i, n in enumerate(out.shape)])
    if op and op.clamp:
        epilogue["activation"] = integer_lowering.clamp_function(*op.clamp)
    if node.name == "dot_general":
        return _result(node, dot_general(a, b, params["dimension_numbers"], **epilogue))
    result = conv(
        a,
        b,
        strides=params["window_strides"],
        padding=params["padding"],
        lhs_dilation=params["lhs_dilation"],
        rhs_dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
        dimension_numbers=params["dimension_numbers"],
        **epilogue,
    )
    return _result(node, result)


def _integer(node: Node, *inputs: Any) -> list[Any]:
    op = node.attributes["op"]
    if op.kind != "move":
        operands, out = list(inputs[: len(inputs) - bool(op.grid)]), inputs[-1] if op.grid else None
        return _result(node, integer_lowering.run(op, operands, out))
    if node.name == "convert_element_type":  # the float type comes back where the codes are dequantized
        return [inputs[0]]
    return integer_lowering.moved(inputs[0], lambda x: _bind(node, x, *inputs[1:]))


OPS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(["opaque", "move", "lookup"], _bind),
    **dict.fromkeys(["quantizer", "alias"], _unchanged),
    "product": _product,
    "padding": _padding,
    "pick": _pick,
}
# What only a quantized graph has.
OPS |= {
    "smooth": lambda node, x, multiplier: [node.attributes["site"].smoothed(x, multiplier)],
    "quantize": _quantize,
    "quantize_shared": lambda node, x, grid: [quantize(x, grid)],
    "integer": _integer,
    "dequantize": _dequantize,
    "move_codes": _move_codes,
    "batched": lambda node, q: [batched(q)],
    "lookup_codes": _lookup_codes,
    "quantized_product": _quantized_product,
}

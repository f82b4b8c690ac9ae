"""What each op of the graph is in JAX."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxq.core.qtensor import QTensor
from jaxq.model.graph import Node, Value
from jaxq.model.passes.insert import placement_of
from jaxq.model.qstate import activation_qparams
from jaxq.ops.conv import conv
from jaxq.ops.matmul import dot_general
from jaxq.ops.quantize import dequantize, quantize
from jaxq.ops.shape import batched
from jaxq.ops.sharding import shard


def _bind(node: Node, *inputs: Any) -> list[Any]:
    """The equation as it stands, with any custom derivative that it has."""
    results = node.primitive.bind(*inputs, **node.primitive.get_bind_params(node.params))
    return list(results) if node.primitive.multiple_results else [results]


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


def _quantized_product(node: Node, *operands: Any) -> list[Any]:
    site, params, (out,) = node.attributes["site"], node.params, node.outputs
    weight, x = operands[site.side], operands[1 - site.side]
    if not isinstance(x, QTensor):  # the result takes this type, so it must be no narrower than the one asked for
        x = jnp.asarray(x)
        x = x if x.dtype == out.dtype else x.astype(jnp.float32)
    if node.name == "dot_general":
        a, b = site.operands(weight, x)
        return [_typed_as(out, dot_general(a, b, params["dimension_numbers"]))]
    result = conv(
        x,
        weight,
        strides=params["window_strides"],
        padding=params["padding"],
        lhs_dilation=params["lhs_dilation"],
        rhs_dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
        dimension_numbers=params["dimension_numbers"],
    )
    return [_typed_as(out, result)]


OPS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(["opaque", "move", "lookup", "product"], _bind),
    "quantizer": lambda node, x: [x],
    "quantize": _quantize,
    "dequantize": _dequantize,
    "move_codes": _move_codes,
    "batched": lambda node, q: [batched(q)],
    "lookup_codes": _lookup_codes,
    "quantized_product": _quantized_product,
}

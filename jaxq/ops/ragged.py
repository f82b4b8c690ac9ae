"""The grouped matrix product of a mixture of experts."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.calibrate.spec import Spec
from jaxq.core import checks
from jaxq.core.arguments import Operand, Scale
from jaxq.core.jit import compiled
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QTypeLike
from jaxq.core.real import real
from jaxq.core.rounding import rounding_barrier
from jaxq.core.sizes import is_symbolic
from jaxq.kernels.tiles import clipped_sizes, over_tiles, tile_size
from jaxq.ops.backward.experts import ExpertsBackward
from jaxq.ops.dot_lowering import contract
from jaxq.ops.epilogue import Activation, Epilogue, as_epilogue, as_factor_operand, as_float, with_gradient_of
from jaxq.ops.expert_axes import ExpertAxes
from jaxq.ops.shape import untransposed
from jaxq.ops.sharding import with_result_axes


def ragged_dot(
    x: Operand,
    w: Operand,
    group_sizes: ArrayLike,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    *,
    bias: Operand | None = None,
    activation: Activation | None = None,
    out_dtype: QTypeLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    gradients: Spec | None = None,
) -> Any:
    """Multiply each group of rows by its own expert's matrix, as `lax.ragged_dot` does.

    The first `group_sizes[0]` rows are multiplied by `w[0]`, the next by `w[1]`, and so on. Rows that are left over
    give a product of zero. Only the experts that have rows are read, one at a time. Quantized and float operands are
    multiplied as in `matmul`.

    Args:
        x: The rows, a QTensor or an array of shape `[M, K]`.
        w: The experts, a QTensor or an array of shape `[E, K, N]`.
        group_sizes: The number of rows for each expert, as `E` integers that add up to at most `M`.
        out_scale: The scale of the result, or a `QParams`. If None, the result is not quantized.
        out_zero_point: The zero point of the result. Defaults to 0, or to the lowest code if `activation` is never
            negative.
        bias: Floats or a QTensor to add to the product. It broadcasts against the `[M, N]` result, so repeat an
            expert's own bias for each of its rows.
        activation: A float function, such as `jax.nn.relu`, that is applied after the bias.
        out_dtype: The type of the result's codes. Defaults to that of the first quantized operand, or `qint8`.
        preferred_element_type: The type of a float result, such as bfloat16. The result is rounded to it last. Defaults
            to float32, and cannot be combined with `out_scale`.
        gradients: The `Spec` in which both products of the backward pass run. By default they run in float.

    Returns:
        A QTensor on the output grid, or a float array if there is no `out_scale`.

    Examples:
        >>> w = jaxq.quantize(jnp.array([[[1.0], [1.0]], [[2.0], [3.0]]]), 0.5)
        >>> jaxq.ragged_dot(jnp.ones((3, 2)), w, jnp.array([1, 2])).tolist()
        [[2.0], [5.0], [5.0]]
    """
    rows, table = as_factor_operand(x, "x"), as_factor_operand(w, "w")
    if rows.ndim != 2 or table.ndim != 3 or rows.shape[1] != table.shape[1]:
        raise ValueError(
            f"Cannot multiply x of shape {rows.shape} by w of shape {table.shape}: they must be [M, K] and [E, K, N]. "
            "Flatten the tokens, and for experts in PyTorch's [E, N, K] layout pass w.transpose(0, 2, 1)."
        )
    sizes = _as_group_sizes(group_sizes, rows.shape[0], table.shape[0])
    epilogue = as_epilogue(
        x, w, out_scale, out_zero_point, out_dtype, bias, activation, preferred_element_type, gradients
    )
    return expert_product(rows, table, sizes, ExpertAxes((0,), (1,), (2,)), epilogue)


def _as_group_sizes(given: Any, rows: int, experts: int) -> Array:
    sizes = checks.as_array(given, "group_sizes", range_checked=True)
    fix = "Count each expert's rows, as jnp.bincount(ids, length=E) does."
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must hold integers, got {sizes.dtype}. {fix}")
    if sizes.shape != (experts,):
        raise ValueError(
            f"group_sizes must have shape ({experts},), as w has so many experts, got {sizes.shape}. {fix}"
        )
    known = None if is_symbolic(rows) else checks.readable(sizes, wait=True)
    if known is not None and ((known < 0).any() or sum(known.tolist()) > rows):
        raise ValueError(f"group_sizes must be 0 or more, and add up to x's {rows} rows at most, got {known}. {fix}")
    return sizes


def expert_product(x: Any, table: Any, group_sizes: Array, axes: ExpertAxes, epilogue: Epilogue) -> Any:
    """Compute `ragged_dot` of checked operands, for a table of any layout."""
    table, labels = untransposed(table, tuple(range(table.ndim)))
    stored = ExpertAxes(*(tuple(map(labels.index, part)) for part in axes))
    return _expert_product(x, table, group_sizes, epilogue, axes=stored)


@compiled
def _expert_product(x: Any, table: Any, group_sizes: Array, epilogue: Epilogue, *, axes: ExpertAxes) -> Any:
    def product(x: Any, table: Any, group_sizes: Array) -> Array:
        if 0 in (x.size, table.size):
            return jnp.zeros((x.shape[0], *(table.shape[axis] for axis in axes.free)), jnp.float32)
        sizes = clipped_sizes(group_sizes, x.shape[0])
        if isinstance(x, QTensor) or isinstance(table, QTensor):
            value = _tile_by_tile(*lax.stop_gradient((as_float(x), as_float(table))), sizes, axes)
        else:
            value = rounding_barrier(axes.float_product(real(x), real(table), sizes, precision=lax.Precision.HIGHEST))
        backward = ExpertsBackward(epilogue.gradients, axes) if epilogue.gradients else None
        return with_gradient_of(axes.float_product, backward, value, x, table, sizes)

    sources = [[(0, 0)], *([(1, axis)] for axis in axes.free)]
    return epilogue(with_result_axes(product, (x, table, group_sizes), sources))


def _tile_by_tile(x: Any, table: Any, group_sizes: Array, axes: ExpertAxes) -> Array:
    """Each tile is an ordinary product with one expert's codes, so it has `matmul`'s kernels and its exact sums."""
    rows, (dimensions, _) = x.shape[0], axes.dot_of_one_expert()
    size = tile_size(rows, len(group_sizes))

    def tile(expert: Array, first: Array) -> Array:
        matrix = table[axes.index_of(expert, table)]
        return contract(x[jnp.minimum(first + jnp.arange(size, dtype=jnp.int32), rows - 1)], matrix, dimensions)

    # A tile may write past its expert's rows, but the next tile overwrites that part.
    def step(result: Array, expert: Array, first: Array, end: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(result, tile(expert, first), first, 0)

    # The carry is modelled on a tile, so that under shard_map it varies over the same devices.
    like = tile(group_sizes[0], group_sizes[0])
    result = over_tiles(step, jnp.zeros_like(like, shape=(rows + size, *like.shape[1:])), group_sizes, rows, size)
    result = result[:rows].transpose(0, *(1 + sorted(axes.free).index(axis) for axis in axes.free))
    return rounding_barrier(without_spare_rows(result, group_sizes))


def without_spare_rows(x: Array, group_sizes: Array) -> Array:
    """Set the rows of `x` that belong to no expert to zero."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < group_sizes.sum(dtype=jnp.int32), x, 0)

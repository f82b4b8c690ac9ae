"""Matrix products."""

import string
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.combinator import Operand, Scale, compiled, real
from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor
from jaxq.core.qtype import QTypeLike
from jaxq.core.route import straight_through
from jaxq.ops.epilogue import Activation, Epilogue, as_epilogue, as_factor_operand, as_float
from jaxq.ops.product import Dimensions, contract, free_axes
from jaxq.ops.sharding import with_result_axes


def matmul(
    a: Operand,
    b: Operand,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    *,
    bias: Operand | None = None,
    activation: Activation | None = None,
    out_dtype: QTypeLike | None = None,
) -> Any:
    """`activation(a @ b + bias)`: a QTensor on the output grid or, with none, float32.

    Two QTensors of up to 16 bits multiply as integers, and the sum never wraps. A float operand with a
    quantized one is weight-only. `bias` is float or a QTensor, and `activation` is a float function.

    >>> a = jaxq.QTensor(jnp.array([[250, 250]], jnp.uint8), 1.0)
    >>> b = jaxq.QTensor(jnp.array([[120], [120]], jnp.int8), 1.0)
    >>> jaxq.matmul(a, b).tolist()
    [[60000.0]]
    """
    left, right = as_factor_operand(a, "a"), as_factor_operand(b, "b")
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(
            f"Cannot multiply a of shape {left.shape} by b of shape {right.shape}: they must be [..., M, K] and "
            "[..., K, N]. For a weight in PyTorch's [N, K] layout pass b.T; for a scalar use mul."
        )
    rows, columns = "m" * (left.ndim > 1), "n" * (right.ndim > 1)
    subscripts = f"...{rows}k,...k{columns}->...{rows}{columns}"
    epilogue = as_epilogue(a, b, out_scale, out_zero_point, out_dtype, bias, activation)
    return _einsum(left, right, epilogue, subscripts=subscripts)


def dot_general(
    a: Operand,
    b: Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    *,
    bias: Operand | None = None,
    activation: Activation | None = None,
    out_dtype: QTypeLike | None = None,
) -> Any:
    """`lax.dot_general`, with the operands and the other arguments of `matmul`.

    >>> w = jaxq.quantize(jnp.ones((3, 2)), 0.5)
    >>> jaxq.dot_general(jnp.ones((1, 2)), w, (((1,), (1,)), ((), ()))).tolist()
    [[2.0, 2.0, 2.0]]
    """
    left, right = as_factor_operand(a, "a"), as_factor_operand(b, "b")
    try:
        (a_contracted, b_contracted), (a_batch, b_batch) = dimension_numbers
        a_axes, b_axes = (*a_contracted, *a_batch), (*b_contracted, *b_batch)
    except (TypeError, ValueError):
        raise TypeError(
            "dimension_numbers must be ((a_contracted, b_contracted), (a_batch, b_batch)), as in lax.dot_general, "
            f"got {dimension_numbers!r}."
        ) from None
    a_axes = checks.as_axes(a_axes, left.ndim, "dimension_numbers' axis")
    b_axes = checks.as_axes(b_axes, right.ndim, "dimension_numbers' axis")
    count = len(a_contracted)
    if count != len(b_contracted) or [left.shape[i] for i in a_axes] != [right.shape[i] for i in b_axes]:
        raise ValueError(
            f"dimension_numbers {dimension_numbers} do not fit a of shape {left.shape} and b of shape {right.shape}. "
            "Pair axes of equal length."
        )
    dimensions = (a_axes[:count], b_axes[:count]), (a_axes[count:], b_axes[count:])
    epilogue = as_epilogue(a, b, out_scale, out_zero_point, out_dtype, bias, activation)
    return _dot_general(left, right, epilogue, dimensions=dimensions)


def einsum(
    subscripts: str,
    a: Operand,
    b: Operand,
    out_scale: Scale | None = None,
    out_zero_point: ArrayLike | None = None,
    *,
    bias: Operand | None = None,
    activation: Activation | None = None,
    out_dtype: QTypeLike | None = None,
) -> Any:
    """`jnp.einsum` of two operands, with the other arguments of `matmul`.

    >>> w = jaxq.quantize(jnp.ones((3, 2)), 0.5)
    >>> jaxq.einsum("bk,nk->bn", jnp.ones((1, 2)), w).tolist()
    [[2.0, 2.0, 2.0]]
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string such as 'bk,kn->bn', got {type(subscripts).__name__}.")
    left, right = as_factor_operand(a, "a"), as_factor_operand(b, "b")
    epilogue = as_epilogue(a, b, out_scale, out_zero_point, out_dtype, bias, activation)
    return _einsum(left, right, epilogue, subscripts=subscripts)


def _product(a: Any, b: Any, dimensions: Dimensions) -> Array:
    def product(a: Any, b: Any) -> Array:
        if not (isinstance(a, QTensor) or isinstance(b, QTensor)):
            return lax.dot_general(real(a), real(b), dimensions, lax.Precision.HIGHEST)
        value = contract(*lax.stop_gradient((as_float(a), as_float(b))), dimensions)
        return straight_through(value, lax.dot_general(real(a), real(b), dimensions))

    (a_contracted, b_contracted), (a_batch, b_batch) = dimensions
    sources = [[(0, i), (1, j)] for i, j in zip(a_batch, b_batch)]
    sources += [[(0, axis)] for axis in free_axes(a.ndim, a_contracted, a_batch)]
    sources += [[(1, axis)] for axis in free_axes(b.ndim, b_contracted, b_batch)]
    return with_result_axes(product, (a, b), sources)


@compiled
def _dot_general(a: Any, b: Any, epilogue: Epilogue, *, dimensions: Dimensions) -> Any:
    return epilogue(_product(a, b, dimensions))


def _labels(subscripts: str, a_shape: Shape, b_shape: Shape) -> tuple[list[Any], list[Any], list[Any]]:
    """A label for every axis of the operands and the result. Those under `...` are numbered from the end."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    refusal = ValueError(
        f"subscripts {subscripts!r} do not fit a of shape {a_shape} and b of shape {b_shape}. "
        "Write two terms with one letter per axis, as in 'bk,kn->bn'."
    )

    def parse(term: str, ndim: int) -> list[Any]:
        before, dots, after = term.partition("...")
        unnamed = ndim - len(before + after)
        if unnamed < 0 or (unnamed and not dots) or not set(before + after) <= set(string.ascii_letters):
            raise refusal
        return [*before, *range(-unnamed, 0), *after]

    if inputs.count(",") != 1:
        raise refusal
    a, b = map(parse, inputs.split(","), (len(a_shape), len(b_shape)))
    letters = [label for label in a + b if isinstance(label, str)]
    if not arrow:
        output = "..." + "".join(sorted(label for label in letters if letters.count(label) == 1))
    unnamed = len(set(a + b) - set(letters)) if "..." in output else 0
    result = parse(output, len(output.replace("...", "")) + unnamed)
    if len(set(result)) < len(result) or not set(result) <= set(a + b):
        raise refusal
    return a, b, result


def _without_repeats(x: Any, labels: list[Any]) -> tuple[Any, list[Any]]:
    """The diagonal, where a label stands twice."""
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return x, labels
    indices = jnp.indices([x.shape[labels.index(label)] for label in distinct], jnp.int32, sparse=True)
    return x[tuple(indices[distinct.index(label)] for label in labels)], distinct


@compiled
def _einsum(a: Any, b: Any, epilogue: Epilogue, *, subscripts: str) -> Any:
    a_labels, b_labels, result = _labels(subscripts, a.shape, b.shape)
    lengths: dict[Any, int] = {}
    for label, length in zip(a_labels + b_labels, a.shape + b.shape):
        if length != 1 and lengths.setdefault(label, length) != length:
            raise ValueError(
                f"a of shape {a.shape} and b of shape {b.shape} do not fit {subscripts!r}: {lengths[label]} meets "
                f"{length}. Make paired axes equal, or 1."
            )

    def prepared(x: Any, labels: list[Any]) -> tuple[Any, list[Any]]:
        # An axis of 1 that broadcasts is no axis at all.
        x, labels = _without_repeats(x, labels)
        kept = [axis for axis, label in enumerate(labels) if x.shape[axis] == lengths.get(label, 1)]
        if len(kept) < x.ndim:
            x = x[tuple(slice(None) if axis in kept else 0 for axis in range(x.ndim))]
        return x, [labels[axis] for axis in kept]

    (a, a_labels), (b, b_labels) = prepared(a, a_labels), prepared(b, b_labels)
    shared = [label for label in a_labels if label in b_labels]
    batch, contracted = [x for x in shared if x in result], [x for x in shared if x not in result]
    a_axes, b_axes = ([tuple(map(side.index, group)) for group in (contracted, batch)] for side in (a_labels, b_labels))
    total = _product(a, b, ((a_axes[0], b_axes[0]), (a_axes[1], b_axes[1])))
    labels = batch + [label for label in a_labels + b_labels if label not in shared]
    if lone := [axis for axis, label in enumerate(labels) if label not in result]:
        total, labels = total.sum(lone), [label for label in labels if label in result]
    return epilogue(total.transpose([labels.index(label) for label in result]))

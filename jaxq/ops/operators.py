"""Attaches QTensor's operators and methods. This is the only link from the core types back up to the ops."""

from typing import Any

from jaxq.card import card
from jaxq.core import checks
from jaxq.core.description import describe_tensor
from jaxq.core.qtensor import QTensor
from jaxq.ops import arithmetic, extremes, indexing, matmul, shape, writes


def _as_int_tuple(args: tuple[Any, ...], name: str) -> tuple[int, ...]:
    return checks.as_ints(args[0] if len(args) == 1 else args, name)


def reshape(self: QTensor, *new_shape: Any) -> QTensor:
    """Give the tensor a new shape without changing its values.

    Args:
        *new_shape: The new shape, as one tuple or as separate ints. One length may be -1.

    Returns:
        A QTensor of the new shape.

    Raises:
        ValueError: If values that share a scale would be scattered.
    """
    return shape.reshape(self, _as_int_tuple(new_shape, "shape"))


def transpose(self: QTensor, *axes: Any) -> QTensor:
    """Permute the axes, as in NumPy.

    Args:
        *axes: The new order of the axes, as one tuple or as separate ints. By default they are reversed.

    Returns:
        A QTensor with its codes and scales permuted.
    """
    reverse = not axes or axes[0] is None
    return shape.transpose(self, tuple(range(self.ndim))[::-1] if reverse else _as_int_tuple(axes, "axes"))


_METHODS = {
    "reshape": reshape,
    "transpose": transpose,
    "T": property(transpose, doc="The tensor with its axes reversed."),
    "at": property(
        writes.At, doc="`q.at[index].set(values)` writes floats or a QTensor, as `dynamic_update_slice` does."
    ),
    "__repr__": describe_tensor,
    "_repr_html_": card,
    "__getitem__": indexing.getitem,
    "__neg__": arithmetic.negative,
    "__abs__": arithmetic.absolute,
    "__truediv__": arithmetic.quotient,
    "__rtruediv__": lambda q, other: arithmetic.quotient(other, q),
    **{name: getattr(extremes, name) for name in ("argmax", "argmin", "max", "min")},
}
for _op in arithmetic.add, arithmetic.sub, arithmetic.mul, matmul.matmul:
    _METHODS |= {f"__{_op.__name__}__": _op, f"__r{_op.__name__}__": lambda q, other, op=_op: op(other, q)}
for _name, _method in _METHODS.items():
    setattr(QTensor, _name, _method)

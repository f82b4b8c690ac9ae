"""QTensor's operators and methods: the one tie from the types back up to the ops."""

from typing import Any

from jaxq.card import card
from jaxq.core import checks
from jaxq.core.qtensor import QTensor
from jaxq.ops import arithmetic, hints, indexing, matmul, shape, writes


def _unwrapped(args: tuple[Any, ...], name: str) -> tuple[int, ...]:
    return checks.as_ints(args[0] if len(args) == 1 else args, name)


def reshape(self: QTensor, *new_shape: Any) -> QTensor:
    """The same values in another shape. Refused if values that share a scale would be scattered."""
    return shape.reshape(self, _unwrapped(new_shape, "shape"))


def transpose(self: QTensor, *axes: Any) -> QTensor:
    """The axes in the given order, or reversed, as in NumPy."""
    reverse = not axes or axes[0] is None
    return shape.transpose(self, tuple(range(self.ndim))[::-1] if reverse else _unwrapped(axes, "axes"))


_METHODS = {
    "reshape": reshape,
    "transpose": transpose,
    "T": property(transpose, doc="The axes reversed."),
    "at": property(
        writes.At, doc="`q.at[index].set(values)` writes floats or a QTensor, as `dynamic_update_slice` does."
    ),
    "_repr_html_": card,
    "__getattr__": hints.missing_attribute,
    "__getitem__": indexing.getitem,
}
for _op in arithmetic.add, arithmetic.sub, arithmetic.mul, matmul.matmul:
    _METHODS |= {f"__{_op.__name__}__": _op, f"__r{_op.__name__}__": lambda q, other, op=_op: op(other, q)}
for _name, _method in (_METHODS | hints.REFUSED_OPERATORS).items():
    setattr(QTensor, _name, _method)

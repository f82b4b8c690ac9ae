"""An array on its way into ONNX. Transposes and broadcasts stay pending until an op needs them done.

That is how a channels-last model becomes channels-first throughout, and how a weight gets its reader's layout.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.sizes import is_symbolic
from jaxq.export.builder import Builder, Unsupported, ir_shape, ir_type
from jaxq.ops.shape import matching_axes, reshaped_granularity

if TYPE_CHECKING:
    from jaxq.export.qdq import QDQ

FLOAT = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    data: Any  # an `ir.Value`, an array that is known at export, or a QTensor that stands for its real values
    dtype: Any
    shape: Shape  # as JAX has it
    held: Shape  # `shape`, with 1 where a broadcast is pending
    order: Shape  # axis `i` of `data` is axis `order[i]` of `shape`
    name: str = ""  # of the parameter that it came from
    beside_codes: bool = False  # of a weight: whether it is multiplied by a quantized activation

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.data, ir.Value | QTensor)

    def replace(self, **changes: Any) -> "Tensor":
        return dataclasses.replace(self, **changes)


class Writer(Builder, abc.ABC):
    """What ops on tensors write to."""

    def __init__(self, quantizers: "QDQ") -> None:
        super().__init__()
        self.quantizers = quantizers
        self.reduced_orders: dict[Shape, Shape] = {}  # by shape, the order of the last tensor that was reduced

    @abc.abstractmethod
    def call(self, fn: Callable[..., Any], *inputs: Tensor) -> Any:
        """A JAX function, traced and translated. It gives a tensor for each array that `fn` returns."""

    @abc.abstractmethod
    def layer(self, counters: tuple[Any, ...]) -> str:
        """Where these unrolled scans now are, as in "[3]"."""


def computed_as(dtype: Any) -> Any:
    """Half precision is computed in float32, as ONNX Runtime's CPU has few kernels for it."""
    return FLOAT if dtype in (jnp.bfloat16, jnp.float16) else dtype


def has_onnx_type(dtype: Any) -> bool:
    """Whether ONNX computes with it, which is not so for random keys, complex numbers or float8."""
    return isinstance(dtype, np.dtype) and dtype.isbuiltin == 1 and dtype.kind in "biuf"


def constant(array: Any, name: str = "") -> Tensor:
    """A tensor for an array or a QTensor."""
    if not isinstance(array, QTensor) and isinstance(array.dtype, np.dtype):
        array = np.asarray(array, computed_as(array.dtype))
    dtype = FLOAT if isinstance(array, QTensor) else array.dtype
    return Tensor(array, dtype, array.shape, array.shape, tuple(range(array.ndim)), name)


def scalar(number: Any, dtype: Any) -> Tensor:
    return constant(np.asarray(number, dtype))


def permuted(items: Sequence[Any] | Mapping[int, Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in order)


def emit(
    b: Writer,
    op: str,
    inputs: Sequence[Any],
    dtype: Any,
    shape: Sequence[Any],
    order: Shape | None = None,
    **attrs: Any,
) -> Tensor:
    """A node's result, which has the axes of `shape` in this `order`."""
    order = tuple(range(len(shape)) if order is None else order)
    return Tensor(b.op(op, inputs, dtype, permuted(shape, order), **attrs), dtype, tuple(shape), tuple(shape), order)


def wrap(value: ir.Value, dtype: Any, shape: Shape) -> Tensor:
    return Tensor(value, computed_as(dtype), shape, shape, tuple(range(len(shape))))


def transpose(x: Tensor, permutation: Sequence[int]) -> Tensor:
    order = tuple(list(permutation).index(axis) for axis in x.order)
    return x.replace(shape=permuted(x.shape, permutation), held=permuted(x.held, permutation), order=order)


def untranspose(x: Tensor, places: Sequence[int]) -> Tensor:
    """Axis `i` becomes axis `places[i]`."""
    return transpose(x, np.argsort(places).tolist())


def arranged(b: Writer, x: Tensor, order: Sequence[int]) -> Tensor:
    """The same tensor, with its data's axes in this order."""
    if (order := tuple(order)) == x.order:
        return x
    permutation, shape = [x.order.index(axis) for axis in order], permuted(x.held, order)
    if not isinstance(x.data, ir.Value):
        data = x.data.transpose(permutation)
    elif [axis for axis in order if x.held[axis] != 1] == [axis for axis in x.order if x.held[axis] != 1]:
        data = _reshaped(b, x.data, x.dtype, shape)
    else:
        data = b.op("Transpose", [x.data], x.dtype, shape, perm=permutation)
    return x.replace(data=data, order=order)


def compact_value(b: Writer, x: Tensor) -> ir.Value:
    """Its data in the graph, with whatever is pending left undone."""
    if isinstance(x.data, QTensor):
        return b.quantizers.weight(b, x.data, x.name, x.beside_codes)
    if not has_onnx_type(x.dtype):
        raise Unsupported(f"ONNX does not compute with {x.dtype}. Use real floats, integers or booleans.")
    return b.constant(x.data, x.name, shared=False) if x.is_constant else x.data


def value(b: Writer, x: Tensor, order: Sequence[int] | None = None) -> ir.Value:
    """All of `x` in the graph, with its axes in `order` or else as JAX has them."""
    x = arranged(b, x, range(x.ndim) if order is None else order)
    if x.held == x.shape:
        return compact_value(b, x)
    lengths = [1 if held == n else n for held, n in zip(x.held, x.shape)]
    inputs = compact_value(b, x), b.integers(permuted(lengths, x.order))
    return b.op("Expand", inputs, x.dtype, permuted(x.shape, x.order))


def expanded(b: Writer, x: Tensor) -> Tensor:
    return x if x.held == x.shape else x.replace(data=value(b, x, x.order), held=x.shape)


def array_of(x: Tensor) -> Any:
    """A constant's data with JAX's order of axes. A pending broadcast is left undone."""
    return x.data if x.order == tuple(range(x.ndim)) else x.data.transpose(np.argsort(x.order).tolist())


def _reshaped(b: Writer, data: ir.Value, dtype: Any, shape: Shape) -> ir.Value:
    producer = data.producer()
    if producer is not None and producer.op_type == "Reshape" and data.shape != ir_shape(shape):
        data = producer.inputs[0] or data
    if data.shape == ir_shape(shape):
        return data
    inferred = sum(map(is_symbolic, shape)) == 1
    return b.op("Reshape", [data, b.integers([-1 if inferred and is_symbolic(n) else n for n in shape])], dtype, shape)


def reshape(b: Writer, x: Tensor, shape: Sequence[Any]) -> Tensor:
    """What is pending stays so, unless the reshape merges axes that it sets apart."""
    if (shape := tuple(shape)) == x.shape:
        return x
    if 0 in shape:
        return broadcast_to(constant(np.zeros([0 if n == 0 else 1 for n in shape], x.dtype)), shape)
    runs = list(matching_axes(x.shape, shape))
    if any(len({x.held[axis] == 1 for axis in olds}) > 1 for olds, _ in runs):
        x = expanded(b, x)
    stored = [axis for axis in x.order if x.shape[axis] != 1]
    if any(stored[stored.index(olds[0]) :][: len(olds)] != olds for olds, _ in runs):
        x = arranged(b, x, range(x.ndim))
    moved = (axis for _, news in sorted(runs, key=lambda run: x.order.index(run[0][0])) for axis in news)
    order = tuple(axis if n == 1 else next(moved) for axis, n in enumerate(shape))
    pending = {axis for olds, news in runs if x.held[olds[0]] == 1 for axis in news}
    held = tuple(1 if axis in pending else n for axis, n in enumerate(shape))
    if x.is_constant or (isinstance(x.data, QTensor) and _scales_follow(x.data, permuted(held, order))):
        data = x.data.reshape(permuted(held, order))
    else:
        data = _reshaped(b, compact_value(b, x), x.dtype, permuted(held, order))
    return x.replace(data=data, shape=shape, held=held, order=order)


def _scales_follow(q: QTensor, shape: Shape) -> bool:
    return reshaped_granularity(q.shape, grid_of(q).counts, grid_of(q).blocks, shape) is not None


def regroup(b: Writer, x: Tensor, *groups: Sequence[int]) -> Tensor:
    """One axis for each group of axes. An empty group gives an axis of one."""
    shape = [math.prod(permuted(x.shape, group)) for group in groups]
    return reshape(b, transpose(x, [axis for group in groups for axis in group]), shape)


def broadcast_to(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """`x` has the rank of `shape`."""
    return x.replace(shape=tuple(shape))


def broadcast_in_dim(b: Writer, x: Tensor, shape: Sequence[Any], axes: Sequence[int] = ()) -> Tensor:
    lengths = dict(zip(axes, x.shape))
    x = transpose(x, np.argsort(axes).tolist())
    return broadcast_to(reshape(b, x, [lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def common_shape(*shapes: Shape) -> Shape:
    """Of shapes that have one rank, or none."""
    return tuple(next((n for n in lengths if n != 1), 1) for lengths in zip(*filter(None, shapes)))


def common_order(*xs: Tensor) -> Shape:
    """That of the fullest operand, and among equals the one that a convolution has turned."""

    def claim(x: Tensor) -> tuple[Any, ...]:
        return x.ndim, isinstance(x.data, ir.Value), sum(n != 1 for n in x.held), x.order != tuple(range(x.ndim))

    return max(xs, key=claim).order


def elementwise(b: Writer, op: str, *xs: Tensor, dtype: Any = None, **attributes: Any) -> Tensor:
    """An ONNX op that broadcasts. The result has the type of the last operand, unless given another."""
    order, held, inputs = common_order(*xs), common_shape(*(x.held for x in xs)), []
    if all(x.held != held for x in xs):  # as a layer norm multiplies its statistics by its gain, and then by its input
        order = b.reduced_orders.get(held, order)
    for x in xs:
        x = arranged(b, x, order) if x.ndim else x
        if x.is_constant and any(other.ndim == x.ndim and not other.is_constant for other in xs):
            while x.ndim and x.data.shape[0] == 1:  # so that a bias is a vector
                x = constant(x.data[0], x.name)
        inputs.append(compact_value(b, x))
    result = emit(b, op, inputs, xs[-1].dtype if dtype is None else dtype, held, order, **attributes)
    return broadcast_to(result, common_shape(*(x.shape for x in xs)))


def cast(b: Writer, x: Tensor, dtype: Any) -> Tensor:
    """ONNX's Cast, which leaves open what becomes of a float that an integer type cannot hold."""
    if (dtype := np.dtype(computed_as(dtype))) == x.dtype:
        return x
    if x.is_constant:
        return x.replace(data=x.data.astype(dtype), dtype=dtype)
    return elementwise(b, "Cast", x, dtype=dtype, to=int(ir_type(dtype)))


def widened(b: Writer, x: Tensor) -> Tensor:
    """Booleans and small or unsigned integers in a type that runtimes have kernels for. A cast back wraps."""
    if x.dtype.kind in "biu" and x.dtype.itemsize < 4:
        return cast(b, x, np.int32)
    return cast(b, x, np.int64) if x.dtype == np.uint32 else x

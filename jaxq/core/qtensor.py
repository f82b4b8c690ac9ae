"""QTensor: codes with their grid."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxq.core import checks, granularity, provenance
from jaxq.core.act_order import Order
from jaxq.core.element import element_of
from jaxq.core.grad_carrier import WithCarrier, carriers_are_leaves, guard_lost_carrier, refuse_gradient
from jaxq.core.granularity import Axis, Blocks, BlockSize, Shape
from jaxq.core.grid import LEAF_NAMES, Grid
from jaxq.core.packing import Packing, unpack_codes
from jaxq.core.qparams import QParams, as_qparams, from_grid, jitted_fit, with_positive_scales
from jaxq.core.qtype import FLOAT_TYPES, QType, QTypeLike, as_qtype
from jaxq.core.rounding import rounding_barrier
from jaxq.core.scales import scale_dtype_of
from jaxq.core.transforms import Carried, restored
from jaxq.core.two_level import BYTE_MULTIPLIERS, MultiplierType


class QTensorStatic(NamedTuple):
    dtype: QType
    blocks: Blocks = ()
    multiplier_type: MultiplierType = 0
    packing: Packing | None = None
    made: provenance.Provenance | None = None
    order_axis: int | None = None  # Under act-order, the indices are the last leaf.
    transforms: tuple[Carried, ...] = ()  # Their vectors are the last leaves. A tensor has these or an act-order.

    @property
    def extra_names(self) -> list[str]:
        """The names of the leaves that follow the grid's. Checkpoints have them as keys."""
        return ["order"] * (self.order_axis is not None) + [each.name for each in self.transforms]


class _ReprWithDequantizeHint(type):
    """Puts a hint in the class's repr, which is all that JAX prints when a call like `jnp.sin(q)` fails.

    Defining `__jax_array__` instead would break `x + q`.
    """

    def __repr__(cls) -> str:
        return "<class 'jaxq.QTensor' (jaxq.dequantize(q) makes it an array)>"


class QTensor(metaclass=_ReprWithDequantizeHint):
    """A quantized tensor, which is an immutable pytree of integer codes and their grid.

    Its values are `real = (int_repr - zero_point) * scale`. For float8, float4 and NF4 a code is a bit pattern, and
    `real = value_of(code) * scale`. The constructor wraps codes that you already have. Use `quantize` to make them from
    floats.

    A QTensor indexes, reshapes and transposes like an array, and `q.at[index].set(values)` writes to it. The operators
    `+`, `-`, `*` and `@` return float32.

    Args:
        int_repr: The codes, as integers. For float8 and float4, an array of that float type is accepted too.
        scale: A scalar, one value per index along `axis`, an array of the data's rank, or a `QParams`.
        zero_point: The code of real zero, shaped like `scale` or one value for all.
        dtype: The type of the codes. Defaults to the type of `int_repr`, unless `scale` is a `QParams`.
        axis: The axis or axes with one scale per index.
        block_size: Maps an axis to a size, for one scale per block. The last block may be short.

    Examples:
        >>> q = jaxq.QTensor(jnp.array([2, 4], jnp.int8), 0.5)
        >>> jaxq.dequantize(q).tolist()
        [1.0, 2.0]
    """

    __slots__ = ("_data", "_in_backward_rule", "_leaves", "_static", "_transpose_of")
    _data: Any  # This holds the stored codes, or a `WithCarrier` of them and their grad carrier.
    # These are the grid's leaves, followed by an act-order's indices or the transforms' vectors.
    _leaves: tuple[Any, ...]
    _static: QTensorStatic
    _in_backward_rule: bool  # This slot is left unset when false.
    _transpose_of: tuple["QTensor", Shape]  # Only a traced transpose sets this hint. It is not a pytree leaf.

    def __init__(
        self,
        int_repr: ArrayLike,
        scale: ArrayLike | QParams,
        zero_point: ArrayLike = 0,
        dtype: QTypeLike | None = None,
        *,
        axis: Axis = None,
        block_size: BlockSize = None,
    ) -> None:
        codes = checks.as_array(int_repr, "int_repr", range_checked=True)
        if (own := FLOAT_TYPES.get(codes.dtype.name)) is not None:
            named_type = scale.dtype if isinstance(scale, QParams) else as_qtype(own if dtype is None else dtype)
            if named_type != own:
                raise TypeError(f"int_repr holds {own}, but the type is {named_type}. For that use jaxq.quantize.")
            codes, dtype = codes.view(getattr(jnp, f"uint{own.bits}")), own
        if not jnp.issubdtype(codes.dtype, jnp.integer):
            raise TypeError(f"int_repr must hold integers, got {codes.dtype}. For floats use jaxq.quantize(x, scale).")
        if not isinstance(scale, QParams):
            dtype = as_qtype(codes.dtype, "int_repr's type, or dtype,") if dtype is None else dtype
        unset = isinstance(scale, QParams | None) and isinstance(zero_point, int) and zero_point == 0
        named = granularity.as_granularity(axis, block_size)
        qparams = as_qparams(scale, None if unset else zero_point, dtype, named)
        if qparams is None:
            raise TypeError("scale must be a number, an array or a QParams, got None. Pass the codes' scale.")
        grid = jitted_fit(qparams, codes.shape)
        codes = checks.as_codes(codes, grid.dtype)
        carrier = None
        # The tensor stores zero points and multipliers as integers, so learned ones get their gradient from a carrier.
        if any(leaf.dtype == jnp.float32 and checks.is_tracer(leaf) for leaf in grid.leaves[1:]):
            full = grid.spread(codes.shape)
            carrier = grid.element.decode(codes, full.zero_point.astype(jnp.int32))
            if full.zero_point.dtype == jnp.float32:
                carrier = codes.astype(jnp.float32) - full.zero_point
            carrier *= full.step
        built = assemble(codes, grid, carrier)
        self._data, self._leaves, self._static = built._data, built._leaves, built._static

    @property
    def int_repr(self) -> Array:
        """The codes, one per element even if the tensor is packed. A float type gives its bit patterns as uint8."""
        floats = [leaf for leaf in (grad_carrier_of(self), self._leaves[0]) if checks.is_tracer(leaf)]
        return refuse_gradient(codes_of(self), *floats) if floats else codes_of(self)

    @property
    def scale(self) -> Array:
        """The float32 scales: a scalar if per tensor, or else of the data's rank with an entry per channel or block."""
        return self._per_grid(from_grid(grid_of(self).widened()).scale)

    @property
    def scale_dtype(self) -> np.dtype:
        """The type in which the scales are stored."""
        kind = self._static.multiplier_type
        return np.dtype(str(kind)) if kind in BYTE_MULTIPLIERS else self._leaves[0].dtype

    @property
    def zero_point(self) -> Array:
        """The int32 zero points, shaped like `scale`."""
        return self._per_grid(from_grid(grid_of(self)).zero_point)

    def _per_grid(self, leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, grid_of(self).counts) if leaf.ndim else leaf

    @property
    def qparams(self) -> QParams:
        """The tensor's grid, which can be used to quantize other values."""
        grid = grid_of(self)
        holds_values = grid.zero_point.dtype == np.int32 and isinstance(grid.scale, jax.Array | np.ndarray)
        return from_grid(with_positive_scales(grid) if holds_values else grid)

    @property
    def dtype(self) -> QType:
        """The type of the codes."""
        return self._static.dtype

    @property
    def shape(self) -> Shape:
        """The shape of the values."""
        stored, (dtype, _, _, packing, made, *_) = tuple(stored_codes(self).shape), self._static
        return stored if made is None else provenance.checked_shape(stored, self._leaves, dtype, packing, made)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes in all of the tensor's arrays, including its scales and zero points."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in (stored_codes(self), *self._leaves))

    def _without_last_leaves(self, count: int, static: QTensorStatic) -> "QTensor":
        return unflatten_qtensor(static, (self._data, *self._leaves[:-count]))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d QTensor has no len(). Use q.size.")
        return self.shape[0]

    def __iter__(self) -> Iterator["QTensor"]:
        return (self[i] for i in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        # `copy` also uses this method, and a copy made under `grad` needs the grad carrier.
        data = self._data if checks.is_tracer(grad_carrier_of(self)) else stored_codes(self)
        return unflatten_qtensor, (self._static, (data, *self._leaves))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A QTensor is never dequantized silently. Use jaxq.dequantize(q) or q.int_repr.")

    def __eq__(self, other: object) -> bool:
        # Python's fallback would make `q == 0` plain False, and `q == q` plain True.
        if isinstance(other, QTensor | jax.Array | np.ndarray | np.generic | int | float | complex | list):
            self.__array__()
        return False

    __bool__ = __array__
    __hash__ = object.__hash__
    __array_ufunc__ = None  # This makes NumPy hand `numpy_array + q` to `__radd__`.

    if TYPE_CHECKING:  # jaxq.ops.operators defines these.

        def __getitem__(self, index: Any) -> "QTensor": ...
        @property
        def at(self) -> Any:
            """`q.at[index].set(values)` writes floats or a QTensor, as `dynamic_update_slice` does."""

        def reshape(self, *shape: Any) -> "QTensor":
            """Give the tensor a new shape without changing its values.

            Args:
                *shape: The new shape, as one tuple or as separate ints. One length may be -1.

            Returns:
                A QTensor of the new shape.

            Raises:
                ValueError: If values that share a scale would be scattered.
            """

        def transpose(self, *axes: Any) -> "QTensor":
            """Permute the axes, as in NumPy.

            Args:
                *axes: The new order of the axes, as one tuple or as separate ints. By default they are reversed.

            Returns:
                A QTensor with its codes and scales permuted.
            """

        @property
        def T(self) -> "QTensor":
            """The tensor with its axes reversed."""

        def max(self, axis: Any = None, keepdims: bool = False) -> "QTensor":
            """Find the largest values. Each keeps its code and its scale, so nothing is rounded."""

        def min(self, axis: Any = None, keepdims: bool = False) -> "QTensor":
            """Find the smallest values, as `max` finds the largest."""

        def argmax(self, axis: int | None = None, keepdims: bool = False) -> Array:
            """Find the index of the first largest value along `axis`, or by default in the flattened tensor."""

        def argmin(self, axis: int | None = None, keepdims: bool = False) -> Array:
            """Find the index of the first smallest value, as `argmax` finds the largest."""

        def __neg__(self) -> Array: ...
        def __abs__(self) -> Array: ...
        def __truediv__(self, other: Any) -> Array: ...
        def __rtruediv__(self, other: Any) -> Array: ...
        def __add__(self, other: Any) -> Array: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __add__


def assemble(stored: Array, grid: Grid, carrier: Array | None = None, packing: Packing | None = None) -> QTensor:
    """Build a QTensor from valid parts. The grad carrier is kept only where a gradient may need it."""
    if grid.zero_point.dtype != jnp.int32:
        grid = grid._replace(zero_point=grid.zero_point.astype(jnp.int32))
    if grid.scale_dtype is not None and grid.scale.dtype != grid.scale_dtype:
        grid = grid._replace(scale=grid.scale.astype(grid.scale_dtype))
    if (levels := grid.byte_multipliers) and grid.leaves[2].dtype == jnp.float32:
        grid = grid._replace(multiplier=levels.encode(grid.leaves[2]))
    kept = carrier is not None and (checks.is_tracer(carrier) or carriers_are_leaves.value)
    made = provenance.record(stored.shape, grid, packing)
    static = QTensorStatic(grid.dtype, grid.blocks, grid.multiplier_type, packing, made)
    return unflatten_qtensor(static, (WithCarrier(stored, carrier) if kept else stored, *grid.leaves))


def stored_codes(q: QTensor) -> Array:
    """Return the codes as they are stored, which may be packed, or sorted under act-order."""
    return q._data.codes if type(q._data) is WithCarrier else q._data


def grad_carrier_of(q: QTensor) -> Array | None:
    return restored(q._data.carrier, transforms_of(q)) if type(q._data) is WithCarrier else None


def without_carrier(q: QTensor) -> QTensor:
    return unflatten_qtensor(q._static, (stored_codes(q), *q._leaves))


def packing_of(q: QTensor) -> Packing | None:
    return q._static.packing


def order_of(q: QTensor) -> Order | None:
    if (axis := q._static.order_axis) is None:
        return None
    indices, shape, made = q._leaves[-1], q.shape, q._static.made
    whole = made.shape if made and made.shape else shape
    if (
        -axis > len(shape)
        or not granularity.fits(indices.shape, (), shape)
        or {indices.shape[axis], shape[axis]} != {whole[axis]}
    ):
        raise ValueError(
            f"An act-order QTensor was mapped or split along its inputs, to the shape {shape}. Split its outputs, "
            "and map it with jaxq.batched."
        )
    return Order(axis, indices)


def as_sorted(q: QTensor) -> QTensor:
    """Drop the act-order, which leaves a plain tensor of the sorted values in blocks.

    The grad carrier is not sorted to match, so callers may move it but must not compute with it.
    """
    if q._static.order_axis is None:
        return q
    return q._without_last_leaves(1, q._static._replace(order_axis=None))


def with_order(q: QTensor, order: Order | None) -> QTensor:
    """Attach an act-order, which undoes `as_sorted`."""
    if order is None:
        return q
    return unflatten_qtensor(q._static._replace(order_axis=order.axis), (q._data, *q._leaves, order.indices))


def transforms_of(q: QTensor) -> list[tuple[Carried, Array]]:
    """List the transforms applied to the weight before it was rounded, in order, each with its input's vector."""
    if not (carried := q._static.transforms):
        return []
    found = list(zip(carried, q._leaves[-len(carried) :]))
    for each, vector in found:
        if not granularity.fits(vector.shape, each.blocks, q.shape):
            raise ValueError(
                f"This QTensor's {each.name} of shape {vector.shape} does not fit its data of shape {q.shape}. "
                "Map or shard a tensor with its vectors: see jaxq.batched and jaxq.partition_specs."
            )
    return found


def without_transforms(q: QTensor) -> QTensor:
    """Return the transformed weight that the codes hold. Its values differ from those of `q`."""
    if not (count := len(q._static.transforms)):
        return q
    return q._without_last_leaves(count, q._static._replace(transforms=()))


def with_transforms(q: QTensor, transforms: Sequence[tuple[Carried, Array]]) -> QTensor:
    """Attach transforms, which undoes `without_transforms`."""
    if not transforms:
        return q
    q, (carried, vectors) = as_plain(q), zip(*transforms)
    return unflatten_qtensor(q._static._replace(transforms=carried), (q._data, *q._leaves, *vectors))


def refuse_transforms(value: Any, where: str) -> None:
    """For a writer whose format cannot hold a transform's vector."""
    if isinstance(value, QTensor) and (carried := value._static.transforms):
        raise ValueError(f"{where} has no place for a {carried[0].name} vector. Quantize with a recipe that has none.")


def refuse_mixed_inputs(q: QTensor) -> None:
    if names := [each.name for each in q._static.transforms if each.transform.mixes_inputs]:
        raise TypeError(
            f"The codes of this QTensor hold its values after {names[0]}, so no value has a code of its own. "
            "Multiply it by floats, or use jaxq.dequantize(q)."
        )


def as_plain(q: QTensor) -> QTensor:
    """Return the same values with no act-order or transform. Removing either one takes a scale for each value."""
    if order_of(q) is None and not q._static.transforms:
        return q
    return assemble(codes_of(q), grid_of(q), grad_carrier_of(q))


def codes_of(q: QTensor) -> Array:
    """Return one code per element. Unlike with `int_repr`, the caller is responsible for the gradient."""
    if (order := order_of(q)) is not None:
        return order.restore(codes_of(as_sorted(q)))
    _check_types(without_transforms(q))
    if (packing := q._static.packing) is None:
        return stored_codes(q)
    shape = q.shape  # This raises if the bytes were taken apart.
    return unpack_codes(stored_codes(q), q.dtype, packing).reshape(shape)


def grid_of(q: QTensor) -> Grid:
    """Return the grid on which `codes_of(q)` are the values of `q`, with any act-order or transforms undone."""
    dtype, blocks, multiplier_type, *_ = q._static
    shape = q.shape
    if (order := order_of(q)) is not None:
        return stored_grid(q).spread(shape, (order.axis + len(shape),)).map(order.restore)
    if transforms := transforms_of(q):
        refuse_mixed_inputs(q)
        grid = stored_grid(q).spread(shape)
        return Grid(rounding_barrier(restored(jnp.broadcast_to(grid.step, shape), transforms)), grid.zero_point, dtype)
    for leaf in q._leaves:
        if not granularity.fits(leaf.shape, blocks, shape):
            raise ValueError(
                f"This QTensor's scales of shape {leaf.shape} do not fit its data of shape {q.shape}. "
                "Map or shard a tensor with its scales: see jaxq.batched and jaxq.partition_specs."
            )
    _check_types(q)
    return Grid.from_leaves(q._leaves, dtype, blocks, multiplier_type, scale_dtype_of(q._leaves[0]))


def stored_grid(q: QTensor) -> Grid:
    """Return the grid as it is stored, which describes the sorted or transformed values."""
    return grid_of(as_sorted(without_transforms(q)))


def _check_types(q: QTensor) -> None:
    """Raise if the leaves were cast. A cotangent is exempt, since it has float0 where a tensor has integers."""
    codes, (scale, zero_point, *multiplier) = stored_codes(q).dtype, (leaf.dtype for leaf in q._leaves)
    storage = np.dtype(np.uint8) if packing_of(q) else element_of(q.dtype).storage
    intact = codes == storage and zero_point == np.int32 and all(dtype.kind == "u" for dtype in multiplier)
    if codes != jax.dtypes.float0 and not (intact and (scale == np.float32 or jnp.issubdtype(scale, jnp.floating))):
        raise TypeError(
            f"A QTensor of {q.dtype} holds {storage} codes, a float scale and an int32 zero point, got {codes}, "
            f"{scale} and {zero_point}. Do not cast them, or average them. Leave QTensors out of a tree.map: "
            "keep = lambda a: isinstance(a, jaxq.QTensor | jaxq.QParams); "
            "tree = jax.tree.map(lambda a: a if keep(a) else a.astype(jnp.bfloat16), tree, is_leaf=keep)"
        )


def unflatten_qtensor(static: QTensorStatic, children: Any) -> QTensor:
    q = object.__new__(QTensor)
    q._data, q._leaves, q._static = children[0], tuple(children[1:]), static
    return q


def _flatten(q: QTensor) -> tuple[tuple[Any, ...], QTensorStatic]:
    # Whether the grad carrier is a leaf depends on the current context, not on where the tensor was made. A placeholder
    # carrier is always kept, because JAX expects the structure that it built. A cotangent's carrier is kept too,
    # because backward rules run after `differentiable` has returned.
    data, leaves = q._data, q._leaves
    stranded = type(data) is WithCarrier and not carriers_are_leaves.value and not hasattr(q, "_in_backward_rule")
    is_cotangent = stranded and getattr(data.codes, "dtype", None) == jax.dtypes.float0
    if stranded and not is_cotangent and isinstance(data.carrier, jax.Array | np.ndarray):
        if checks.is_tracer(data.carrier):
            leaves = (guard_lost_carrier(leaves[0], data.carrier), *leaves[1:])
        data = data.codes
    return (data, *leaves), q._static


def _unflatten(static: QTensorStatic, children: Any) -> QTensor:
    q = unflatten_qtensor(static, children)
    # A `custom_vjp` gets its residuals after `differentiable` has returned. They must keep their carriers, so that
    # `jax.vjp` sees the same structure.
    if type(q._data) is WithCarrier and not carriers_are_leaves.value:
        q._in_backward_rule = True
    return q


_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("int_repr", *LEAF_NAMES)))


def _flatten_with_keys(q: QTensor) -> tuple[tuple[Any, ...], QTensorStatic]:
    keys = _KEYS
    if extras := q._static.extra_names:
        keys = (*keys[: 1 + len(q._leaves) - len(extras)], *map(jax.tree_util.GetAttrKey, extras))
    return tuple(zip(keys, _flatten(q)[0])), q._static


jax.tree_util.register_pytree_with_keys(QTensor, _flatten_with_keys, _unflatten, _flatten)

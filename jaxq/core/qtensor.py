"""QTensor: codes with their grid."""

import math
from collections.abc import Iterator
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
from jaxq.core.packing import Packing, unpack_at, unpack_codes
from jaxq.core.qparams import QParams, as_qparams, from_grid, jitted_fit, summarize, with_positive_scales
from jaxq.core.qtype import FLOAT_TYPES, QType, QTypeLike, as_qtype
from jaxq.core.scales import scale_dtype_of
from jaxq.core.sizes import is_symbolic
from jaxq.core.two_level import BYTE_MULTIPLIERS, MultiplierType


class QTensorStatic(NamedTuple):
    dtype: QType
    blocks: Blocks = ()
    multiplier_type: MultiplierType = 0
    packing: Packing | None = None
    made: provenance.Provenance | None = None
    order_axis: int | None = None  # under act-order, whose indices are then the last leaf


class _NamesTheFix(type):
    """`jnp.sin(q)` fails in JAX, whose message prints only the class. A `__jax_array__` would break `x + q`."""

    def __repr__(cls) -> str:
        return "<class 'jaxq.QTensor' (jaxq.dequantize(q) makes it an array)>"


class QTensor(metaclass=_NamesTheFix):
    """An immutable pytree of integer codes and their grid: `real = (int_repr - zero_point) * scale`.

    This wraps codes that you already have; `quantize` makes them from floats. `scale` may be a `QParams`,
    and the other arguments are as there. `dtype` defaults to the type of `int_repr`.

    For float8, float4 and NF4 a code is a bit pattern, and `real = value_of(code) * scale`. `int_repr` may then be an
    array of that float type too.

    It indexes, reshapes and transposes like an array, and `q.at[index].set(values)` writes to it.
    `+`, `-`, `*` and `@` return float32.

    >>> q = jaxq.QTensor(jnp.array([2, 4], jnp.int8), 0.5)
    >>> jaxq.dequantize(q).tolist()
    [1.0, 2.0]
    """

    __slots__ = ("_data", "_in_backward_rule", "_leaves", "_static", "_transpose_of")
    _data: Any  # the stored codes, or those and their grad carrier
    _leaves: tuple[Any, ...]  # the grid's
    _static: QTensorStatic
    _in_backward_rule: bool  # set only if true
    _transpose_of: tuple["QTensor", Shape]  # a hint that only a traced transpose sets, and no leaf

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
        # The leaves that a tensor holds as integers can pass no gradient on.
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
        """The codes, one per element even if the tensor is packed. For a float type, its bit patterns as uint8."""
        floats = [leaf for leaf in (grad_carrier_of(self), self._leaves[0]) if checks.is_tracer(leaf)]
        return refuse_gradient(codes_of(self), *floats) if floats else codes_of(self)

    @property
    def scale(self) -> Array:
        """float32: a scalar if per tensor, or else of the data's rank, with one entry per channel or block."""
        return self._per_grid(from_grid(grid_of(self).widened()).scale)

    @property
    def scale_dtype(self) -> np.dtype:
        """The type in which the scales are stored."""
        kind = self._static.multiplier_type
        return np.dtype(str(kind)) if kind in BYTE_MULTIPLIERS else self._leaves[0].dtype

    @property
    def zero_point(self) -> Array:
        """int32, shaped like `scale`."""
        return self._per_grid(from_grid(grid_of(self)).zero_point)

    def _per_grid(self, leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, grid_of(self).counts) if leaf.ndim else leaf

    @property
    def qparams(self) -> QParams:
        """The grid, to quantize other values with."""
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
        stored, (dtype, _, _, packing, made, _) = tuple(stored_codes(self).shape), self._static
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
        """The bytes held: codes, scales and zero points."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in (stored_codes(self), *self._leaves))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d QTensor has no len(). Use q.size.")
        return self.shape[0]

    def __iter__(self) -> Iterator["QTensor"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        try:
            head = f"{self.dtype}{list(self.shape)}, {describe_grid(self)}"
        except (AttributeError, TypeError, ValueError):  # JAX fills leaves with placeholders
            return f"QTensor({self.dtype}, leaves={(stored_codes(self), *self._leaves)})"
        head += ", packed" if self._static.packing else ""
        head += f", scale={summarize(shown_scale(self))}, zero_point={summarize(self._leaves[1])}"
        if is_symbolic(*self.shape):
            return f"QTensor({head})"
        # Of a long axis NumPy prints the ends, so read only those and one code between them.
        edge, whole = 3 if self.ndim < 3 else 2, self.size <= 64
        ends = [np.arange(n) if whole or n <= 2 * edge else np.r_[: edge + 1, n - edge : n] for n in self.shape]
        if (codes := read_codes(self, np.ix_(*ends))) is None:
            return f"QTensor({head})"
        lines = np.array2string(codes, threshold=64 if whole else 0, edgeitems=edge).splitlines()
        shown = lines if len(lines) <= 16 else [*lines[:15], " ..."]
        return f"QTensor({head}, int_repr=\n" + "\n".join(shown) + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        # `copy` comes here too, and a copy made under `grad` needs the grad carrier.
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
    __array_ufunc__ = None  # so that `numpy_array + q` comes to us

    if TYPE_CHECKING:  # jaxq.ops.operators defines these

        def __getitem__(self, index: Any) -> "QTensor": ...
        @property
        def at(self) -> Any: ...
        def reshape(self, *shape: Any) -> "QTensor": ...
        def transpose(self, *axes: Any) -> "QTensor": ...
        @property
        def T(self) -> "QTensor": ...
        def __add__(self, other: Any) -> Array: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __add__


def assemble(stored: Array, grid: Grid, carrier: Array | None = None, packing: Packing | None = None) -> QTensor:
    """A QTensor from valid parts. The grad carrier is kept only where a gradient may need it."""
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
    """The codes as they are held: packed or not, and sorted under act-order."""
    return q._data.codes if type(q._data) is WithCarrier else q._data


def grad_carrier_of(q: QTensor) -> Array | None:
    return q._data.carrier if type(q._data) is WithCarrier else None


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
    """Without its act-order: a plain tensor in blocks. The grad carrier stays as it is, and may only be moved."""
    if q._static.order_axis is None:
        return q
    return unflatten_qtensor(q._static._replace(order_axis=None), (q._data, *q._leaves[:-1]))


def with_order(q: QTensor, order: Order | None) -> QTensor:
    """The reverse of `as_sorted`."""
    if order is None:
        return q
    return unflatten_qtensor(q._static._replace(order_axis=order.axis), (q._data, *q._leaves, order.indices))


def without_order(q: QTensor) -> QTensor:
    """The same values in a plain tensor, which under act-order takes a scale for each."""
    return q if order_of(q) is None else assemble(codes_of(q), grid_of(q), grad_carrier_of(q))


def codes_of(q: QTensor) -> Array:
    """One code per element, for code that takes care of the gradient itself."""
    if (order := order_of(q)) is not None:
        return order.restore(codes_of(as_sorted(q)))
    _check_types(q)
    if (packing := q._static.packing) is None:
        return stored_codes(q)
    shape = q.shape  # raises if the bytes were taken apart
    return unpack_codes(stored_codes(q), q.dtype, packing).reshape(shape)


def read_codes(q: QTensor, index: tuple[np.ndarray, ...]) -> np.ndarray | None:
    """The codes at `index`, on the host and without unpacking the others. None if there are none to read."""
    stored, packing = stored_codes(q), packing_of(q)
    held = checks.readable(stored, wait=True) if isinstance(stored, jax.Array | np.ndarray) else None
    if held is None or held.dtype.kind not in "iu":
        return None
    if (order := order_of(q)) is not None:
        places = np.broadcast_to(np.argsort(np.asarray(order.indices), order.axis), q.shape)[index]
        index = (*index[: order.axis], places, *index[order.axis :][1:])
    return np.asarray(held[index] if packing is None else unpack_at(held, q.dtype, packing, index))


def grid_of(q: QTensor) -> Grid:
    dtype, blocks, multiplier_type, *_ = q._static
    shape = q.shape
    if (order := order_of(q)) is not None:
        return grid_of(as_sorted(q)).spread(shape, (order.axis + len(shape),)).map(order.restore)
    for leaf in q._leaves:
        if not granularity.fits(leaf.shape, blocks, shape):
            raise ValueError(
                f"This QTensor's scales of shape {leaf.shape} do not fit its data of shape {q.shape}. "
                "Map or shard a tensor with its scales: see jaxq.batched and jaxq.partition_specs."
            )
    _check_types(q)
    return Grid.from_leaves(q._leaves, dtype, blocks, multiplier_type, scale_dtype_of(q._leaves[0]))


def describe_grid(q: QTensor) -> str:
    return grid_of(as_sorted(q)).describe() + ", act-order" * (order_of(q) is not None)


def shown_scale(q: QTensor) -> Any:
    """For MX and NVFP4 the blocks' own scales, if there are values to compute them from."""
    grid = grid_of(as_sorted(q))
    has_bytes = isinstance(grid.multiplier, jax.Array | np.ndarray) and grid.multiplier.dtype == np.uint8
    return grid.step if grid.byte_multipliers and has_bytes else grid.scale


def _check_types(q: QTensor) -> None:
    """A cotangent has float0 where a tensor has integers."""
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
    # Decided by where we are now, not by where the tensor was made. A placeholder grad carrier stays, since
    # JAX expects the structure that it built. So does a cotangent's: backward rules run after `differentiable`.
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
    # A `custom_vjp` gets its residuals after `differentiable` has ended. They keep its structure, for `jax.vjp`.
    if type(q._data) is WithCarrier and not carriers_are_leaves.value:
        q._in_backward_rule = True
    return q


_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("int_repr", *LEAF_NAMES)))


def _flatten_with_keys(q: QTensor) -> tuple[tuple[Any, ...], QTensorStatic]:
    keys = _KEYS if q._static.order_axis is None else (*_KEYS[: len(q._leaves)], jax.tree_util.GetAttrKey("order"))
    return tuple(zip(keys, _flatten(q)[0])), q._static


jax.tree_util.register_pytree_with_keys(QTensor, _flatten_with_keys, _unflatten, _flatten)

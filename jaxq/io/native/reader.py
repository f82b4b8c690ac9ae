"""Rebuilding a tree from the manifest and the tensors of a jaxq file.

Each node becomes a *loader*, so that the whole manifest is checked before any tensor is read.
"""

import dataclasses
import functools
import io
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array, lax

from jaxq.core import checks, granularity
from jaxq.core.act_order import Order
from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks, Granularity, Shape
from jaxq.core.grid import LEAF_NAMES, Grid
from jaxq.core.packing import Packing, pack_codes
from jaxq.core.qparams import QParams, QParamsStatic, unflatten_qparams
from jaxq.core.qtensor import QTensor, assemble, with_order, with_transforms
from jaxq.core.qtype import FLOAT_TYPES, QType
from jaxq.core.scales import as_scale_dtype
from jaxq.core.transforms import TRANSFORMS, Carried
from jaxq.core.two_level import BYTE_MULTIPLIERS
from jaxq.io.bitstream import from_stream, stream_bytes
from jaxq.io.fields import brief, field, naming, one_of, present
from jaxq.io.native import file_format
from jaxq.io.native.file_format import SCALARS, Keys, Node, check_grid, children_of, describe, is_key
from jaxq.io.safetensors_file import aligned_empty, to_device

Loader: TypeAlias = Callable[[], Any]

NO_LIKE: Any = object()
CHUNK_CODES = 2**23  # Codes are decoded this many at a time, so that loading needs little extra memory.
_pack_codes = jax.jit(pack_codes, static_argnums=(1, 2))


@dataclasses.dataclass
class Tensor:
    """An array in the file, not read yet."""

    file: io.BufferedReader
    start: int
    dtype: np.dtype
    shape: Shape
    crc32: int

    def read(self) -> np.ndarray:
        array = aligned_empty(self.shape, self.dtype)
        list(self.fill([array.reshape(-1).view(np.uint8)]))
        return array

    def fill(self, buffers: Any) -> Iterator[np.ndarray]:
        """Read the bytes into each buffer in turn and yield it. The checksum is verified after the last one."""
        self.file.seek(self.start)
        crc32 = 0
        for buffer in buffers:
            crc32 = zlib.crc32(buffer[: self.file.readinto(buffer)], crc32)
            yield buffer
        if crc32 != self.crc32:
            raise ValueError("its bytes do not match their checksum, so the file is damaged. Fetch another copy.")


class Reader:
    """Turns the nodes of a manifest into loaders.

    `unused` starts as the safetensors header, and each tensor is removed from it when a node refers to it. `data_start`
    is the offset at which the tensors' bytes begin.
    """

    def __init__(self, file: io.BufferedReader, header: dict[str, Any], data_start: int) -> None:
        self.file, self.unused, self.data_start = file, header, data_start

    def loader(self, node: Any, like: Any, keys: Keys = ()) -> Loader:
        with naming(describe(keys)):
            kind = field(node, "kind", str)
            if kind not in ("dict", "list", "tuple", "object"):
                return naming(describe(keys))(self._leaf(kind, node, like))
            saved = _children(kind, node)
            likes, rebuild = _container(kind, node, saved, like)
        loaders = [self.loader(saved[key], child, (*keys, key)) for key, child in likes.items()]
        return lambda: rebuild([load() for load in loaders])

    def _leaf(self, kind: str, node: Node, like: Any) -> Loader:
        if kind == "omitted":
            if like is NO_LIKE:
                raise ValueError(f"a {field(node, 'class', str)} was not saved. Pass like=, which supplies it.")
            _match(like, "an object that is not an array", not isinstance(like, jax.Array | np.ndarray | QTensor))
            return lambda: like
        if kind == "none":
            _match(like, "None", like is None)
            return lambda: None
        if kind in SCALARS:
            as_text = kind in ("float", "complex")
            value = SCALARS[kind](field(node, "value", str if as_text else SCALARS[kind]))
            _match(like, brief.repr(value), _shape_of(like) == ())
            return lambda: value
        if kind in ("qtensor", "qparams"):
            return self._qtensor(node, like) if kind == "qtensor" else self._qparams(node, like)
        if kind not in ("array", "numpy", "key"):
            raise ValueError(f"the kind {kind!r} is unknown, so the file is inconsistent.")
        data = self._tensor(node, "data")
        if kind == "key":
            wrap = functools.partial(jax.random.wrap_key_data, impl=field(node, "impl", str))
            _match_array(like, jax.eval_shape(wrap, jax.ShapeDtypeStruct(data.shape, data.dtype)))
            return lambda: wrap(to_device(data.read()))
        _match_array(like, data)
        if kind == "numpy":
            return data.read
        weak = field(node, "weak", bool)
        return lambda: _weakly_typed(data.read()) if weak else to_device(data.read())

    def _qtensor(self, node: Node, like: Any) -> Loader:
        grid = self._grid(node)
        dtype, blocks, shape, codes = grid.dtype, grid.blocks, _shape(node), self._tensor(node, "codes")
        if blocks != granularity.blocks_from_end(dict(blocks), max(len(shape), 1)):
            raise ValueError(f"the blocks {brief.repr(blocks)} do not fit the shape {shape}.")
        for leaf in grid.leaves:
            if not granularity.fits(leaf.shape, blocks, shape):
                raise ValueError(f"scales of shape {leaf.shape} do not fit the shape {shape} and blocks {blocks}.")
        stream = np.dtype(np.uint8), (stream_bytes(math.prod(shape), dtype.bits),)
        if (codes.dtype, codes.shape) != (stream if dtype.bits < 8 else (element_of(dtype).storage, shape)):
            raise ValueError(f"{codes.dtype}{list(codes.shape)} cannot be the codes of {dtype}{list(shape)}.")
        packing = _packing(node, shape, dtype)
        axis, order = (field(node, "order_axis", int), self._tensor(node, "order")) if "order" in node else (0, None)
        if order and not (
            -len(shape) <= axis < 0 and granularity.fits(order.shape, (), shape) and order.shape[axis] == shape[axis]
        ):
            raise ValueError(f"an act-order of shape {order.shape} does not fit axis {axis} of the shape {shape}.")
        saved = field(node, "transforms", list) if "transforms" in node and not order else []
        transforms = [self._transform(each, shape) for each in saved]
        fits = isinstance(like, QTensor) and (like.dtype, like.shape) == (dtype, shape)
        _match(like, f"a QTensor of {dtype}{list(shape)}", fits)

        def load() -> QTensor:
            loaded = _read_grid(grid, of_tensor=True)
            if dtype.bits < 8:
                stored = _read_stream(codes, shape, dtype, packing)
            else:
                checks.check_codes(stored := codes.read(), dtype, "int_repr")
            q = assemble(to_device(stored), loaded, None, packing)
            if order is None:
                return with_transforms(q, [(carried, _read_vector(vector, carried)) for carried, vector in transforms])
            file_format.check_order(indices := order.read(), axis)
            return with_order(q, Order(axis, to_device(indices)))

        return load

    def _transform(self, node: Node, shape: Shape) -> tuple[Carried, Tensor]:
        transform, vector, blocks = one_of(node, "name", TRANSFORMS), self._tensor(node, "vector"), _blocks(node)
        axis = field(node, "axis", int) if transform.mixes_inputs else None
        if (
            blocks != granularity.blocks_from_end(dict(blocks), max(len(shape), 1))
            or not granularity.fits(vector.shape, blocks, shape)
            or not (axis is None or -len(shape) <= axis < 0)
        ):
            raise ValueError(f"the {transform.name} of shape {vector.shape} does not fit the shape {shape}.")
        return Carried(transform.name, axis, blocks), vector

    def _qparams(self, node: Node, like: Any) -> Loader:
        grid = self._grid(node)
        named = Granularity(_integers(field(node, "axes", list)), grid.blocks)
        static = QParamsStatic(grid.dtype, named, field(node, "aligned", bool), grid.multiplier_type, grid.scale_dtype)
        _match(like, f"QParams of {grid.dtype}", isinstance(like, QParams) and like.dtype == grid.dtype)
        return lambda: unflatten_qparams(static, _read_grid(grid, of_tensor=False).leaves)

    def _grid(self, node: Node) -> Grid:
        """The node's grid, with unread `Tensor`s as its leaves. `_read_grid` reads them."""
        saved, bits = field(node, "type", dict), field(node, "multiplier_bits", int)
        dtype = QType(field(saved, "bits", int), field(saved, "signed", bool), field(saved, "narrow", bool))
        dtype = one_of(node, "float_type", FLOAT_TYPES) if "float_type" in node else dtype
        kind = one_of(node, "multiplier_type", {x: x for x in BYTE_MULTIPLIERS}) if "multiplier_type" in node else bits
        leaves = [self._tensor(node, name) for name in LEAF_NAMES[: 3 if kind else 2]]
        named = file_format.dtype_named(field(node, "scale_dtype", str)) if "scale_dtype" in node else None
        return Grid.from_leaves(leaves, dtype, _blocks(node), kind, as_scale_dtype(named))

    def _tensor(self, node: Node, key: str) -> Tensor:
        saved = field(node, key, dict)
        name, shape = field(saved, "tensor", str), _shape(saved)
        dtype = file_format.dtype_named(field(saved, "dtype", str))
        if name not in self.unused:
            raise ValueError(f"the tensor {name!r} is missing or used twice, so the file is inconsistent.")
        entry, (stored_dtype, stored_shape) = self.unused.pop(name), file_format.as_stored(dtype, shape)
        if (entry["dtype"], tuple(entry["shape"])) != (file_format.SAFETENSORS_TYPES[stored_dtype.name], stored_shape):
            raise ValueError(
                f"the tensor {name!r} is {entry['dtype']}{entry['shape']} and not {dtype}{list(shape)}, "
                "so the file is inconsistent."
            )
        return Tensor(self.file, self.data_start + entry["data_offsets"][0], dtype, shape, field(saved, "crc32", int))


def _children(kind: str, node: Node) -> dict[Any, Any]:
    items = field(node, "items", list)
    if kind in ("list", "tuple"):
        return dict(enumerate(items))
    children = {_as_key(key): child for key, child in items}
    if len(children) < len(items):
        raise ValueError("a key appears twice, so the file is inconsistent.")
    return children


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def _container(kind: str, node: Node, saved: dict[Any, Any], like: Any) -> tuple[dict[Any, Any], Any]:
    """The `like` for each child, and the function that builds the container from the loaded children."""
    if like is NO_LIKE:
        if kind == "object":
            raise ValueError(f"a {field(node, 'class', str)} was saved. Pass like=, a tree of the same structure.")
        rebuild = {"list": list, "tuple": tuple, "dict": lambda children: dict(zip(saved, children))}[kind]
        return dict.fromkeys(saved, NO_LIKE), rebuild
    if type(like) is dict:  # Flattening the dict with JAX would sort its keys.
        likes, rebuild = like, lambda children: dict(zip(like, children))
    else:
        flat: Any = None if like is None or isinstance(like, QTensor | QParams) else children_of(like)
        _match(like, f"a {node.get('class', kind)}", flat is not None)
        likes, rebuild = flat[0], flat[1].unflatten
    if likes.keys() != saved.keys():
        only_saved, only_like = ([key for key in a if key not in b] for a, b in ((saved, likes), (likes, saved)))
        raise ValueError(
            f"only the file has {brief.repr(only_saved)} and only like has {brief.repr(only_like)}. "
            "Pass a like with the structure that was saved."
        )
    return likes, rebuild


def _shape_of(like: Any) -> Shape | None:
    if isinstance(like, tuple(SCALARS.values())):
        return ()
    return like.shape if isinstance(like, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct) else None


def _match(like: Any, saved: str, fits: bool) -> None:
    if like is not NO_LIKE and not fits:
        found = type(like).__name__
        if isinstance(like, QTensor | QParams) or (_shape_of(like) is not None and hasattr(like, "dtype")):
            found += f" of {like.dtype}{list(like.shape) if hasattr(like, 'shape') else ''}"
        raise ValueError(f"the file has {saved}, but like has a {found}. Pass a like that matches what was saved.")


def _match_array(like: Any, saved: Any) -> None:
    """Check that `like` has the shape and type of the saved array.

    A Python number matches any 0-d array. A 32-bit type matches its 64-bit one, because `eval_shape` narrows types.
    """
    fits = _shape_of(like) == saved.shape
    if fits and hasattr(like, "dtype"):
        types = [x.dtype if is_key(x) else jax.dtypes.canonicalize_dtype(x.dtype) for x in (like, saved)]
        fits = str(types[0]) == str(types[1])
    _match(like, f"{saved.dtype}{list(saved.shape)}", fits)


def _integers(values: Any, low: float = -math.inf) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(n) is int and n >= low for n in values):
        raise ValueError(f"{brief.repr(values)} is not a valid shape or list of axes.")
    return tuple(values)


def _shape(node: Node) -> Shape:
    return _integers(present(node, "shape"), low=0)


def _blocks(node: Node) -> Blocks:
    blocks = tuple((axis, size) for axis, size in map(_integers, field(node, "blocks", list)))
    if granularity.as_granularity(None, dict(blocks)).blocks != blocks:
        raise ValueError(f"the blocks {brief.repr(blocks)} must name each axis once, in order.")
    return blocks


def _packing(node: Node, shape: Shape, dtype: QType) -> Packing | None:
    if "packed" not in node:
        return None
    packed, count = field(node, "packed", dict), element_of(dtype).codes_per_byte
    if count > 1 and "flattened" in packed:
        if 0 <= (tail := field(packed, "flattened", int)) <= len(shape):
            return Packing(flattened=shape[len(shape) - tail :])
    elif count > 1 and -len(shape) <= (axis := field(packed, "axis", int)) < 0 and shape[axis] % count == 0:
        return Packing(axis)
    raise ValueError(f"{dtype}{list(shape)} cannot be packed as {brief.repr(packed)}.")


def _read_vector(vector: Tensor, carried: Carried) -> jax.Array:
    file_format.check_vector(values := vector.read(), carried.name)
    return to_device(values)


def _read_grid(grid: Grid, of_tensor: bool) -> Grid:
    grid = jax.tree.map(Tensor.read, grid)
    check_grid(grid, of_tensor)
    return grid.map(to_device)


def _read_stream(stream: Tensor, shape: Shape, dtype: QType, packing: Packing | None) -> np.ndarray:
    """Read a bit stream into the layout that the QTensor has in memory, a few rows at a time."""
    size, row, row_packing = math.prod(shape), 1, Packing(-2)
    held = jax.ShapeDtypeStruct(shape, element_of(dtype).storage)
    if packing is not None:
        held = _pack_codes.eval_shape(held, dtype, packing)
        if packing.flattened is None:  # Neighbouring rows share bytes.
            row = math.prod(shape[packing.axis :][1:])
        elif math.prod(packing.flattened) < size:  # Each row is packed separately.
            row, row_packing = math.prod(packing.flattened), Packing(flattened=(math.prod(packing.flattened),))
    result = aligned_empty(held.shape, held.dtype)
    step = 8 * max(row, 1) * max(CHUNK_CODES // (8 * max(row, 1)), 1)  # Eight rows always end on a whole byte.
    counts = [min(step, size - start) for start in range(0, size, step)]
    done = 0
    for i, raw in enumerate(stream.fill(np.empty(stream_bytes(n, dtype.bits), np.uint8) for n in counts)):
        codes = from_stream(raw, counts[i], dtype.bits, element_of(dtype).storage)
        if dtype.narrow:
            checks.check_codes(codes, dtype, "int_repr")
        if packing is not None:
            codes = np.asarray(_pack_codes(codes.reshape(-1, row), dtype, row_packing)).reshape(-1)
        result.reshape(-1)[done : done + codes.size] = codes
        done += codes.size
    return result


def _weakly_typed(array: np.ndarray) -> Array | np.ndarray:
    """Make `array` weakly typed, like `jnp.asarray(0.5)`, which does not widen a bfloat16 array that it multiplies."""
    weak = jax.numpy.asarray(array.dtype.type(0).item())
    if weak.dtype != array.dtype:
        return to_device(array)
    return jax.vmap(lambda value: lax.full_like(weak, value))(array.reshape(-1)).reshape(array.shape)

"""Converting a tree to the tensors and the manifest of a jaxq file."""

import functools
import gc
import types
import zlib
from typing import Any

import jax
import numpy as np

from jaxq.core import checks
from jaxq.core.grid import LEAF_NAMES, Grid
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import (
    QTensor,
    as_sorted,
    codes_of,
    grid_of,
    order_of,
    packing_of,
    transforms_of,
    without_transforms,
)
from jaxq.core.scales import scale_dtype_of
from jaxq.core.transforms import Carried
from jaxq.io.bitstream import to_stream
from jaxq.io.fields import naming
from jaxq.io.layouts import on_host
from jaxq.io.native import file_format
from jaxq.io.native.file_format import SCALARS, Keys, Node, check_grid, children_of, describe, is_key

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_CODE_OBJECT_TYPES = (type, types.ModuleType, types.FunctionType)


class Writer:
    """Builds the manifest of a tree with `node`, and collects the arrays to store in `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.omitted: list[str] = []  # the leaves that are not saved, other than functions and types

    def node(self, value: Any, keys: Keys = (), in_object: bool = False) -> Node:
        if value is None:
            return {"kind": "none"}
        if type(value) in (list, tuple):
            items = [self.node(child, (*keys, i), in_object) for i, child in enumerate(value)]
            return {"kind": type(value).__name__, "items": items}
        if type(value) is dict:
            return {"kind": "dict", "items": self._items(value, keys, in_object)}
        if not isinstance(value, QTensor | QParams) and (flat := children_of(value)):
            return {"kind": "object", "class": type(value).__name__, "items": self._items(flat[0], keys, True)}
        with naming(describe(keys)):
            return self._leaf(value, keys, in_object)

    def _items(self, children: dict[Any, Any], keys: Keys, in_object: bool) -> list[Any]:
        for key in children:
            if not _is_plain_key(key):
                raise TypeError(
                    f"{describe(keys)} has the key {key!r}, of type {type(key).__name__}. "
                    "Use strings, integers or tuples of them."
                )
        return [[key, self.node(child, (*keys, key), in_object)] for key, child in children.items()]

    def _leaf(self, value: Any, keys: Keys, in_object: bool) -> Node:
        if isinstance(value, QTensor | QParams):
            for leaf in jax.tree.leaves(value, is_leaf=lambda leaf: leaf is None):
                if not isinstance(leaf, _ARRAYS):
                    raise TypeError(f"this {type(value).__name__} holds {leaf!r} in place of an array. Fill it in.")
            return self._qtensor(value, keys) if isinstance(value, QTensor) else self._qparams(value, keys)
        if isinstance(value, jax.Array) and is_key(value):
            data = self._tensor(jax.random.key_data(value), keys)
            return {"kind": "key", "impl": str(jax.random.key_impl(value)), "data": data}
        if isinstance(value, jax.Array):
            return {"kind": "array", "weak": value.weak_type, "data": self._tensor(value, keys)}
        if isinstance(value, _ARRAYS) and not np.ma.isMaskedArray(value):
            return {"kind": "numpy", "data": self._tensor(value, keys)}
        if type(value) in SCALARS.values():  # JSON has no NaN, so floats are stored as text.
            return {"kind": type(value).__name__, "value": repr(value) if type(value) in (float, complex) else value}
        if (in_object or callable(value)) and not _holds_data(value):
            if not (callable(value) and hasattr(value, "__name__")) and not isinstance(
                value, functools.partial | np.dtype
            ):
                self.omitted.append(f"{describe(keys)} (a {type(value).__name__})")
            return {"kind": "omitted", "class": type(value).__name__}
        raise TypeError(
            f"cannot save a {type(value).__name__}. Use QTensors, QParams, JAX or NumPy arrays, numbers, strings "
            "and None, in dicts, lists, tuples or registered pytrees."
        )

    def _qtensor(self, q: QTensor, keys: Keys) -> Node:
        if transforms := transforms_of(q):
            saved = [self._transform(carried, vector, keys) for carried, vector in transforms]
            return self._qtensor(without_transforms(q), keys) | {"transforms": saved}
        if (order := order_of(q)) is not None:
            file_format.check_order(on_host(order.indices), order.axis)
            indices = self._tensor(order.indices, (*keys, "order"))
            return self._qtensor(as_sorted(q), keys) | {"order_axis": order.axis, "order": indices}
        grid, packing, codes = grid_of(q), packing_of(q), on_host(codes_of(q))
        checks.check_codes(codes, q.dtype, "int_repr")
        stored = to_stream(codes, q.dtype.bits)
        node = {"kind": "qtensor", "shape": q.shape, "codes": self._tensor(stored, (*keys, "int_repr"))}
        if packing is not None:
            flattened = packing.flattened
            node["packed"] = {"axis": packing.axis} if flattened is None else {"flattened": len(flattened)}
        return node | {"blocks": grid.blocks} | self._grid(q, keys)

    def _transform(self, carried: Carried, vector: jax.Array, keys: Keys) -> Node:
        file_format.check_vector(on_host(vector), carried.name)
        node = {"name": carried.name, "blocks": carried.blocks, "vector": self._tensor(vector, (*keys, carried.name))}
        return node if carried.axis is None else node | {"axis": carried.axis}

    def _qparams(self, qparams: QParams, keys: Keys) -> Node:
        (axes, blocks), laid_out = qparams._static.granularity, qparams._static.laid_out
        return {"kind": "qparams", "axes": axes, "blocks": blocks, "aligned": laid_out} | self._grid(qparams, keys)

    def _grid(self, value: QTensor | QParams, keys: Keys) -> Node:
        leaves, kind = list(map(on_host, value._leaves)), value._static.multiplier_type
        scale_dtype = scale_dtype_of(leaves[0]) if isinstance(value, QTensor) else value._static.scale_dtype
        check_grid(Grid.from_leaves(leaves, value.dtype, (), kind, scale_dtype), of_tensor=isinstance(value, QTensor))
        dtype = {"bits": value.dtype.bits, "signed": value.dtype.signed, "narrow": value.dtype.narrow}
        node = {"type": dtype, "multiplier_bits": 8 if isinstance(kind, str) else kind}
        node |= {name: self._tensor(leaf, (*keys, name)) for name, leaf in zip(LEAF_NAMES, leaves)}
        optional = {
            "float_type": None if value.dtype.is_integer else str(value.dtype),
            "multiplier_type": kind if isinstance(kind, str) else None,
            "scale_dtype": None if scale_dtype is None else scale_dtype.name,
        }
        return node | {key: name for key, name in optional.items() if name}

    def _tensor(self, value: Any, keys: Keys) -> Node:
        array = on_host(value)
        # safetensors ignores strides and copies the raw memory, so the array must be in C order.
        array = np.asarray(array, file_format.dtype_named(array.dtype.name), order="C")
        raw = array.reshape(-1).view(np.uint8)
        name = ".".join(map(str, keys)).encode(errors="backslashreplace").decode() or "tree"
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        dtype, shape = file_format.as_stored(array.dtype, array.shape)
        self.tensors[name] = raw.view(dtype).reshape(shape)
        return {"tensor": name, "dtype": array.dtype.name, "shape": array.shape, "crc32": zlib.crc32(raw.data)}


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in (str, int, bool)


def _holds_data(leaf: Any) -> bool:
    """Whether a leaf that JAX cannot flatten holds array data, which would be lost if the leaf were left out."""
    pending, seen = [leaf], {}
    while pending:
        part = pending.pop()
        if id(part) in seen or isinstance(part, _CODE_OBJECT_TYPES):
            continue
        if hasattr(type(part), "__array__"):
            return True
        seen[id(part)] = part
        pending += gc.get_referents(part)  # This covers attributes, slots and the items of any container.
    return isinstance(leaf, jax.ShapeDtypeStruct | bytes | bytearray)

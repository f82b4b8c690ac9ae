"""A QTensor whose arrays are laid out for a CPU's kernels.

Its pytree leaves are the arrays in that layout. Everything else reads the usual layout, which is computed from them
on demand, so only a product has to know about this class. Under `jit`, XLA deletes the conversions that go unused.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.core.granularity import Shape
from jaxq.core.grid import LEAF_NAMES
from jaxq.core.packing import Packing, bytes_to_words, words_to_bytes
from jaxq.core.provenance import Provenance
from jaxq.core.qtensor import QTensor, QTensorStatic, packing_of, stored_codes, unflatten_qtensor


class Layout(NamedTuple):
    matrix: Shape  # These are the lengths of the tensor's last two axes.
    held: Shape  # These are the lengths of the last two axes of the held codes.
    is_swapped: bool  # Whether the codes and the grid have those two axes swapped.
    grid_leaves: int  # The leaves after these are an act-order's or a transform's, and are never swapped.


class Prepacked(QTensor):
    """Packed codes are held as int32 words along the last axis but one. Others are held as they are, but swapped."""

    __slots__ = ("_held", "_layout")
    _held: tuple[Any, ...]
    _layout: Layout

    @property
    def _data(self) -> Array:
        codes = stored_codes(self.as_held())
        return codes.mT if self._layout.is_swapped else codes

    @property
    def _leaves(self) -> tuple[Any, ...]:  # type: ignore[override]
        return _swapped(self._held[1:], self._layout)

    @property
    def shape(self) -> Shape:
        if (found := tuple(self._held[0].shape))[-2:] != self._layout.held:
            raise ValueError(
                f"A prepacked QTensor was mapped or split along one of its last two axes, of lengths "
                f"{self._layout.matrix}. Do that to the tensor that was given to jaxq.prepack."
            )
        return found[:-2] + self._layout.matrix

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self._held)

    @property
    def words(self) -> Array | None:
        return None if packing_of(self) is None else self._held[0]

    def held_axes(self, axes: Shape) -> Shape:
        """The places of the tensor's `axes` in `as_held()`."""
        last = self.ndim - 1
        return tuple(2 * last - 1 - axis if self._layout.is_swapped and axis >= last - 1 else axis for axis in axes)

    def as_held(self) -> QTensor:
        """An ordinary tensor with its axes in the held order. It lacks any act-order or transform."""
        dtype, blocks, multiplier_type, packing, made, *_ = self._static
        if self._layout.is_swapped:
            blocks = tuple(sorted((-3 - axis, size) for axis, size in blocks))
        codes = self._held[0] if packing is None else words_to_bytes(self._held[0])
        static = QTensorStatic(dtype, blocks, multiplier_type, packing and Packing(-2), made)
        return unflatten_qtensor(static, (codes, *self._held[1 : 1 + self._layout.grid_leaves]))

    def repeated_along(self, axis: int) -> "Prepacked":
        """Give each index along a leading axis its own entry in every leaf."""
        along = [n if i == axis else 1 for i, n in enumerate(self.shape)]
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, jnp.broadcast_shapes(leaf.shape, along)), self)

    def _without_last_leaves(self, count: int, static: QTensorStatic) -> QTensor:
        return _unflatten((static, self._layout), self._held[:-count])


def laid_out(q: QTensor, is_swapped: bool) -> Prepacked:
    """Hold `q` with its last two axes swapped or not. If it is packed, that must leave its packed axis last but one."""
    codes = stored_codes(q).mT if is_swapped else stored_codes(q)
    codes = codes if packing_of(q) is None else bytes_to_words(codes)
    layout = Layout(q.shape[-2:], codes.shape[-2:], is_swapped, 3 if q._static.multiplier_type else 2)
    # The layout records the lengths that must not change, so the provenance need not.
    static = q._static._replace(made=q._static.made and Provenance(None, (), False))
    return _unflatten((static, layout), (codes, *_swapped(q._leaves, layout)))


def _swapped(leaves: tuple[Any, ...], layout: Layout) -> tuple[Any, ...]:
    return tuple(leaf.mT if layout.is_swapped and i < layout.grid_leaves else leaf for i, leaf in enumerate(leaves))


def _unflatten(static: tuple[QTensorStatic, Layout], children: Any) -> Prepacked:
    q = object.__new__(Prepacked)
    q._held, (q._static, q._layout) = tuple(children), static
    return q


def _flatten_with_keys(q: Prepacked) -> tuple[tuple[Any, ...], tuple[QTensorStatic, Layout]]:
    # The codes have a key of their own, so that no checkpoint library restores them into an ordinary tensor.
    names = "prepacked_codes", *LEAF_NAMES[: q._layout.grid_leaves], *q._static.extra_names
    return tuple(zip(map(jax.tree_util.GetAttrKey, names), q._held)), (q._static, q._layout)


jax.tree_util.register_pytree_with_keys(
    Prepacked, _flatten_with_keys, _unflatten, lambda q: (q._held, (q._static, q._layout))
)

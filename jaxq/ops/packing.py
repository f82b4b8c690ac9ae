"""Holding several low-bit codes in each byte."""

from jaxq.core.arguments import as_qtensor
from jaxq.core.element import element_of
from jaxq.core.jit import compiled
from jaxq.core.packing import Packing, choose_packing, pack_codes
from jaxq.core.qtensor import (
    QTensor,
    as_sorted,
    assemble,
    codes_of,
    grad_carrier_of,
    grid_of,
    order_of,
    packing_of,
    stored_grid,
    transforms_of,
    with_order,
    with_transforms,
    without_transforms,
)


def pack(q: QTensor) -> QTensor:
    """Store several low-bit codes in each byte.

    A byte holds four 2-bit codes, or two codes of 3 or 4 bits. Every op accepts a packed tensor.

    Args:
        q: The tensor to pack.

    Returns:
        A packed QTensor with the same values, or `q` itself if it is already packed or its type is wider.

    Examples:
        >>> q = jaxq.quantize(jnp.ones((64, 64)), 1.0, dtype=jaxq.qint4)
        >>> q.nbytes, jaxq.pack(q).nbytes
        (4104, 2056)
    """
    if element_of(as_qtensor(q).dtype).codes_per_byte == 1 or packing_of(q) is not None:
        return q
    return repack(q, packing=choose_packing(q.shape, q.dtype, stored_grid(q).blocks))


def unpack(q: QTensor) -> QTensor:
    """Undo `pack`, so that each code has a byte of its own.

    Args:
        q: The tensor to unpack.

    Returns:
        An unpacked QTensor with the same values, or `q` itself if it is not packed.
    """
    return q if packing_of(as_qtensor(q)) is None else repack(q, packing=None)


@compiled
def repack(q: QTensor, *, packing: Packing | None) -> QTensor:
    order, transforms, q = order_of(q), transforms_of(q), as_sorted(without_transforms(q))
    codes = codes_of(q) if packing is None else pack_codes(codes_of(q), q.dtype, packing)
    return with_transforms(with_order(assemble(codes, grid_of(q), grad_carrier_of(q), packing), order), transforms)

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
    with_order,
)


def pack(q: QTensor) -> QTensor:
    """Hold four 2-bit codes, or two of 3 or 4 bits, in each byte. Wider types come back as they are.

    Every op takes a packed tensor.

    >>> q = jaxq.quantize(jnp.ones((64, 64)), 1.0, dtype=jaxq.qint4)
    >>> q.nbytes, jaxq.pack(q).nbytes
    (4104, 2056)
    """
    if element_of(as_qtensor(q).dtype).codes_per_byte == 1 or packing_of(q) is not None:
        return q
    return repack(q, packing=choose_packing(q.shape, q.dtype, grid_of(as_sorted(q)).blocks))


def unpack(q: QTensor) -> QTensor:
    """The same tensor with one code per byte."""
    return q if packing_of(as_qtensor(q)) is None else repack(q, packing=None)


@compiled
def repack(q: QTensor, *, packing: Packing | None) -> QTensor:
    q, order = as_sorted(q), order_of(q)
    codes = codes_of(q) if packing is None else pack_codes(codes_of(q), q.dtype, packing)
    return with_order(assemble(codes, grid_of(q), grad_carrier_of(q), packing), order)

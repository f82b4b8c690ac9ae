"""A QTensor in words, for its repr, its card and messages."""

from typing import Any

import jax
import numpy as np

from jaxq.core import checks
from jaxq.core.packing import unpack_at
from jaxq.core.qparams import summarize
from jaxq.core.qtensor import QTensor, order_of, packing_of, stored_codes, stored_grid
from jaxq.core.sizes import is_symbolic


def describe_tensor(q: QTensor) -> str:
    try:
        head = f"{q.dtype}{list(q.shape)}, {describe_grid(q)}"
    except (AttributeError, TypeError, ValueError):  # JAX sometimes fills the leaves with placeholders.
        return f"QTensor({q.dtype}, leaves={(stored_codes(q), *q._leaves)})"
    head += ", packed" if packing_of(q) else ""
    head += f", scale={summarize(shown_scale(q))}, zero_point={summarize(q._leaves[1])}"
    if is_symbolic(*q.shape):
        return f"QTensor({head})"
    # NumPy prints only the ends of a long axis, so read just those and one code between them.
    edge, whole = 3 if q.ndim < 3 else 2, q.size <= 64
    ends = [np.arange(n) if whole or n <= 2 * edge else np.r_[: edge + 1, n - edge : n] for n in q.shape]
    if (codes := read_codes(q, np.ix_(*ends))) is None:
        return f"QTensor({head})"
    lines = np.array2string(codes, threshold=64 if whole else 0, edgeitems=edge).splitlines()
    shown = lines if len(lines) <= 16 else [*lines[:15], " ..."]
    return f"QTensor({head}, int_repr=\n" + "\n".join(shown) + ")"


def describe_grid(q: QTensor) -> str:
    extras = ["act-order"] * (order_of(q) is not None) + [f"with {each.name}" for each in q._static.transforms]
    return ", ".join([stored_grid(q).describe(), *extras])


def shown_scale(q: QTensor) -> Any:
    """Return the scale to display. For MX and NVFP4 it is each block's full scale, if that can be computed."""
    grid = stored_grid(q)
    has_bytes = isinstance(grid.multiplier, jax.Array | np.ndarray) and grid.multiplier.dtype == np.uint8
    return grid.step if grid.byte_multipliers and has_bytes else grid.scale


def read_codes(q: QTensor, index: tuple[np.ndarray, ...]) -> np.ndarray | None:
    """Read the codes at `index` on the host, without unpacking the others. Return None if they are not concrete."""
    stored, packing = stored_codes(q), packing_of(q)
    held = checks.readable(stored, wait=True) if isinstance(stored, jax.Array | np.ndarray) else None
    if held is None or held.dtype.kind not in "iu":
        return None
    if (order := order_of(q)) is not None:
        places = np.broadcast_to(np.argsort(np.asarray(order.indices), order.axis), q.shape)[index]
        index = (*index[: order.axis], places, *index[order.axis :][1:])
    return np.asarray(held[index] if packing is None else unpack_at(held, q.dtype, packing, index))

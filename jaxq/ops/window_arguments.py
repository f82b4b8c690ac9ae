"""The window arguments of convolutions and pools."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import lax
from jax.core import max_dim

from jaxq.core import checks
from jaxq.core.granularity import Shape
from jaxq.kernels.sliding import Window

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]


def _as_sizes(value: Any, count: int, name: str) -> Shape:
    sizes = checks.as_ints(value, name)
    sizes = sizes * count if len(sizes) == 1 else sizes
    if len(sizes) != count or min(sizes, default=1) < 1:
        raise ValueError(f"{name} must be a positive int, or {count} of them (one per spatial axis), got {value}.")
    return sizes


def as_window(
    lengths: Shape, size: Any, strides: Any, padding: Any, lhs_dilation: Any = 1, rhs_dilation: Any = 1
) -> Window:
    count = len(lengths)
    size, strides = _as_sizes(size, count, "window"), _as_sizes(strides, count, "strides")
    gaps, dilation = _as_sizes(lhs_dilation, count, "lhs_dilation"), _as_sizes(rhs_dilation, count, "rhs_dilation")
    pairs: Sequence[Any] = []
    if not isinstance(padding, str):
        padding = padding.tolist() if isinstance(padding, np.ndarray) else padding
        entries = padding if isinstance(padding, tuple | list) else [padding] * count
        pairs = [checks.as_ints(p if isinstance(p, tuple | list) else (p, p), "padding") for p in entries]
    elif padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
        dilated = [
            [max_dim((n - 1) * gap + 1, 0) for n, gap in zip(*pair)] for pair in ((lengths, gaps), (size, dilation))
        ]
        pairs = lax.padtype_to_pads(dilated[0], dilated[1], strides, padding.upper())
    if [len(pair) for pair in pairs] != [2] * count:
        raise ValueError(
            f"padding must be 'SAME', 'SAME_LOWER', 'VALID', an int, or {count} ints or (low, high) pairs, "
            f"got {padding!r}."
        )
    return Window(size, strides, tuple((low, high) for low, high in map(_as_pair, pairs)), gaps, dilation)


def _as_pair(pair: Any) -> Shape:
    return checks.as_ints(tuple(pair), "padding")


def transposed_padding(window: Window, name: str) -> tuple[tuple[int, int], ...]:
    """Return the padding that `lax.conv_transpose` uses for "SAME" or "VALID"."""
    pairs = []
    for size, stride, gap in zip(window.size, window.input_dilation, window.dilation):
        reach = (size - 1) * gap + 1
        total = reach + stride - 2 + (max(reach - stride, 0) if name == "VALID" else 0)
        low = reach - 1 if name == "VALID" or stride >= reach else -(-total // 2)
        pairs.append((low, total - low))
    return tuple(pairs)

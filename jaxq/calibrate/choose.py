"""A grid for one array."""

from typing import Any

from jax.typing import ArrayLike

from jaxq.core import checks
from jaxq.core.combinator import compiled
from jaxq.core.granularity import Axis, BlockSize, Granularity, as_granularity
from jaxq.core.minmax import minmax_grid
from jaxq.core.qparams import QParams, from_grid
from jaxq.core.qtype import QType, QTypeLike, as_qtype, qint8


def choose_qparams(
    x: ArrayLike,
    dtype: QTypeLike = qint8,
    *,
    symmetric: bool | None = None,
    axis: Axis = None,
    block_size: BlockSize = None,
    method: str = "minmax",
) -> QParams:
    """A grid for `x`. NaN and infinities are left out, and the result has no gradient.

    Min-max is `absmax / qmax` when symmetric, the default for signed types. An affine range includes zero.

    >>> jaxq.choose_qparams(jnp.array([-1.0, 4.1]), jaxq.quint8)
    QParams(scale=0.02, zero_point=50, dtype=quint8)
    """
    if method != "minmax":
        raise ValueError(f"method must be 'minmax', got {method!r}.")
    named = as_granularity(axis, block_size)
    return _choose(checks.as_array(x, "x"), dtype=as_qtype(dtype), symmetric=symmetric, named=named)


@compiled
def _choose(x: Any, *, dtype: QType, symmetric: bool | None, named: Granularity) -> QParams:
    return from_grid(minmax_grid(x, dtype, symmetric, named))

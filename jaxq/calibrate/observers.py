"""Ranges from a stream of batches."""

import dataclasses
import functools
import numbers
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxq.calibrate import histogram, ranges
from jaxq.core import checks
from jaxq.core.granularity import Axis, Blocks, BlockSize, Granularity, Shape, as_granularity, grouped
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, from_grid
from jaxq.core.qtype import QType, QTypeLike, as_qtype, qint8

METHODS = (*ranges.METHODS, "moving_average")


class ObserverState(NamedTuple):
    """One entry per scale."""

    seen: Array  # how many values counted
    low: Array
    high: Array
    histogram: Array | None


@dataclasses.dataclass(frozen=True, init=False)
class Observer:
    """Finds a grid for data that comes in batches, in constant memory. Its state is a pytree of arrays.

    NaN, infinities and masks made of the lowest float are left out, and nothing has a gradient.

    Args:
        dtype: The type of the grid. `symmetric`, `axis`, `block_size` and `percentile` are as in `choose_qparams`.
        method: One of `choose_qparams`, or `"moving_average"` of each batch's min-max. `"percentile"` and `"mse"`
            keep a histogram of 16 KiB per scale.
        momentum: The share of the moving average that outlasts a batch.

    >>> observer = jaxq.Observer(jaxq.quint8)
    >>> state = observer.init()
    >>> for batch in jnp.array([-1.0, 2.0]), jnp.array([4.1, -jnp.inf]):
    ...     state = observer.update(state, batch)
    >>> observer.qparams(state)
    QParams(scale=0.02, zero_point=50, dtype=quint8)
    """

    dtype: QType
    symmetric: bool
    granularity: Granularity
    method: str
    percentile: float
    momentum: float

    def __init__(
        self,
        dtype: QTypeLike = qint8,
        *,
        symmetric: bool | None = None,
        axis: Axis = None,
        block_size: BlockSize = None,
        method: str = "minmax",
        percentile: float = ranges.DEFAULT_PERCENTILE,
        momentum: float = 0.99,
    ) -> None:
        ranges.check_method(method, percentile, METHODS)
        if not isinstance(momentum, numbers.Real) or not 0 <= float(momentum) < 1:
            raise ValueError(f"momentum must be a number from 0 up to but not 1, got {momentum!r}. Try 0.99.")
        dtype = as_qtype(dtype)
        vars(self).update(
            dtype=dtype,
            symmetric=ranges.is_symmetric(dtype, symmetric),
            granularity=as_granularity(axis, block_size),
            method=method,
            percentile=float(percentile),
            momentum=float(momentum),
        )

    def init(self, shape: Shape | None = None) -> ObserverState:
        """The state before any data. With `axis` or `block_size`, pass a batch's shape; its other axes may change."""
        counts: Shape = ()
        if self.granularity != Granularity():
            if shape is None:
                raise ValueError("shape is needed for an observer with axis or block_size. Write init(x.shape).")
            counts, _ = self.granularity.layout(checks.as_ints(shape, "shape"))
        zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
        bins = zeros((*counts, histogram.BINS)) if self.method in ("percentile", "mse") else None
        return ObserverState(zeros(counts), zeros(counts), zeros(counts), bins)

    def update(self, state: ObserverState, x: ArrayLike) -> ObserverState:
        """The state after one more batch."""
        return _update(self._checked(state), checks.as_array(x, "x"), observer=self)

    def qparams(self, state: ObserverState) -> QParams:
        """The grid for the data so far. With none it raises or, under `jit`, gives a NaN scale: see `state.seen`."""
        seen = checks.readable(self._checked(state).seen, wait=True)
        if seen is not None and not seen.any():
            raise ValueError("This observer has seen no finite value. Call state = observer.update(state, x) first.")
        return _qparams(state, observer=self)

    def _checked(self, state: ObserverState) -> ObserverState:
        if not isinstance(state, ObserverState):
            raise TypeError(f"state must come from observer.init(), got {type(state).__name__}. Pass the state first.")
        if state.histogram is None and self.method in ("percentile", "mse"):
            raise ValueError(f"state has no histogram, which {self.method!r} needs. Use this observer's init().")
        return state


@compiled
def _update(state: ObserverState, x: Array, *, observer: Observer) -> ObserverState:
    counts, blocks = observer.granularity.layout(x.shape)
    if state.seen.shape != (() if observer.granularity == Granularity() else counts):
        raise ValueError(
            f"x of shape {x.shape} needs scales of shape {counts}, but state holds {state.seen.shape}. "
            "Keep the observed axes as they were in init(shape)."
        )
    x, kept = ranges.counted(x)
    x = jnp.where(kept, x, 0)
    low, high, seen = (part.reshape(state.seen.shape) for part in _range_and_count(x, kept, counts, blocks))
    if observer.method == "moving_average":
        # A plain mean at first, or the first batch would outweigh the next hundred. Zeros alone show no range.
        rate = jnp.maximum(seen / jnp.maximum(state.seen + seen, 1), np.float32(1 - observer.momentum))
        rate = jnp.where(low == high, 0, jnp.where(state.low == state.high, 1, rate))
        low, high = state.low + rate * (low - state.low), state.high + rate * (high - state.high)
    else:
        low, high = jnp.minimum(state.low, low), jnp.maximum(state.high, high)
    bins = state.histogram
    if bins is not None and x.size:
        bins = bins + histogram.tally(x, kept, counts, blocks).reshape(bins.shape)
    return ObserverState(state.seen + seen, low, high, bins)


def _range_and_count(x: Array, kept: Array, counts: Shape, blocks: Blocks) -> tuple[Array, Array, Array]:
    """As one reduction, which reads `x` once and compiles to one loop. A model has one of these at every site."""
    (x, shared), (kept, _) = grouped(x, counts, blocks), grouped(kept.astype(jnp.uint32), counts, blocks)

    def merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2]

    low, high, count = lax.reduce((x, x, kept), (np.float32(0), np.float32(0), np.uint32(0)), merge, shared)
    return jnp.minimum(low, 0), jnp.maximum(high, 0), count.astype(jnp.float32)  # XLA may skip the starting values


@compiled
def _qparams(state: ObserverState, *, observer: Observer) -> QParams:
    low, high = observed_range(observer, state)
    # The scales' own shape has the data's rank, which is all that placing the blocks needs.
    _, blocks = observer.granularity.layout(low.shape)
    grid = ranges.range_grid(low, high, observer.dtype, observer.symmetric, blocks)
    return from_grid(grid._replace(scale=jnp.where((state.seen > 0).any(), grid.scale, np.nan)))


def observed_range(observer: Observer, state: ObserverState) -> tuple[Array, Array]:
    """The range that the observer's method picks, per scale."""
    if observer.method == "tight":
        return ranges.tight_range(state.low, state.high, observer.dtype, observer.symmetric)
    if state.histogram is None or observer.method not in ("percentile", "mse"):
        return state.low, state.high
    low, high = state.low[..., None], state.high[..., None]
    if observer.method == "percentile":
        quantile = functools.partial(histogram.quantile, state.histogram, low, high)
        low, high = ranges.percentile_range(quantile, low, high, observer.percentile, observer.symmetric)
    else:
        starts, ends = histogram.edges(low, high)
        centres, bins = starts / 2 + ends / 2, (state.histogram, ends - starts)
        low, high = ranges.least_error_range(centres, (-1,), low, high, observer.dtype, observer.symmetric, bins)
    return low[..., 0], high[..., 0]

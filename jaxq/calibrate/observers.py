"""Choosing ranges from a stream of batches."""

import dataclasses
import functools
import numbers
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxq.calibrate import histogram, ranges
from jaxq.calibrate.range_methods.interface import Sample, Values, check_method, range_method
from jaxq.core import checks
from jaxq.core.granularity import Axis, Blocks, BlockSize, Granularity, Shape, as_granularity, grouped
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams, from_grid
from jaxq.core.qtype import QType, QTypeLike, as_qtype, qint8


class ObserverState(NamedTuple):
    """What an observer has seen so far. Each array has one entry per scale."""

    seen: Array  # This is the number of values that were counted.
    low: Array
    high: Array
    histogram: Array | None


@dataclasses.dataclass(frozen=True, init=False)
class Observer:
    """Finds a grid for data that comes in batches, in constant memory.

    Its state is a pytree of arrays. NaN, infinities and masks made of the lowest float are left out, and nothing has a
    gradient.

    Args:
        dtype: The type of the codes.
        symmetric: Whether the grid is symmetric around zero. Defaults to True for signed and float types.
        axis: The axis or axes with one scale per index.
        block_size: Maps an axis to a size, for one scale per block. The last block may be short.
        method: A method of `choose_qparams`, or `"moving_average"` for a moving average of each batch's min-max.
            `"percentile"` and `"mse"` keep a histogram of 16 KiB per scale.
        percentile: The percentage that the `"percentile"` method covers, above 50 and up to 100. The default is 99.99.
        momentum: The share of the moving average that is kept at each batch, from 0 up to but not including 1.

    Examples:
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
        check_method(method, percentile, has_batches=True)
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
        """Make the state of an observer that has seen no data.

        Args:
            shape: The shape of a batch, which is needed with `axis` or `block_size`. The axes that those do not name
                may change from batch to batch.

        Returns:
            The initial state.
        """
        counts: Shape = ()
        if self.granularity != Granularity():
            if shape is None:
                raise ValueError("shape is needed for an observer with axis or block_size. Write init(x.shape).")
            counts, _ = self.granularity.layout(checks.as_ints(shape, "shape"))
        zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
        bins = zeros((*counts, histogram.BINS)) if range_method(self.method).reads_values else None
        return ObserverState(zeros(counts), zeros(counts), zeros(counts), bins)

    def update(self, state: ObserverState, x: ArrayLike) -> ObserverState:
        """Add one batch to the state.

        Args:
            state: The state from `init` or an earlier `update`.
            x: The batch.

        Returns:
            The new state.
        """
        return _update(self._checked(state), checks.as_array(x, "x"), observer=self)

    def qparams(self, state: ObserverState) -> QParams:
        """Choose the grid for the data seen so far.

        Args:
            state: The state from `update`.

        Returns:
            A `QParams` that can be passed to `quantize`.

        Raises:
            ValueError: If no finite value has been seen. Under `jit` the scale is NaN instead, and `state.seen` tells
                how many values were counted.
        """
        seen = checks.readable(self._checked(state).seen, wait=True)
        if seen is not None and not seen.any():
            raise ValueError("This observer has seen no finite value. Call state = observer.update(state, x) first.")
        return _qparams(state, observer=self)

    def _checked(self, state: ObserverState) -> ObserverState:
        if not isinstance(state, ObserverState):
            raise TypeError(f"state must come from observer.init(), got {type(state).__name__}. Pass the state first.")
        if state.histogram is None and range_method(self.method).reads_values:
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
    share = seen / jnp.maximum(state.seen + seen, 1)
    low, high = range_method(observer.method).merged((state.low, state.high), (low, high), share, observer.momentum)
    bins = state.histogram
    if bins is not None and x.size:
        bins = bins + histogram.tally(x, kept, counts, blocks).reshape(bins.shape)
    return ObserverState(state.seen + seen, low, high, bins)


def _range_and_count(x: Array, kept: Array, counts: Shape, blocks: Blocks) -> tuple[Array, Array, Array]:
    """Find the minimum, maximum and count in one reduction, which reads `x` once and compiles to one loop.

    That matters because a model runs this at every site.
    """
    (x, shared), (kept, _) = grouped(x, counts, blocks), grouped(kept.astype(jnp.uint32), counts, blocks)

    def merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2]

    low, high, count = lax.reduce((x, x, kept), (np.float32(0), np.float32(0), np.uint32(0)), merge, shared)
    # XLA may skip the reduction's initial values, so include zero again.
    return jnp.minimum(low, 0), jnp.maximum(high, 0), count.astype(jnp.float32)


@compiled
def _qparams(state: ObserverState, *, observer: Observer) -> QParams:
    low, high = observed_range(observer, state)
    # The scales' own shape has the data's rank, which is all that placing the blocks needs.
    _, blocks = observer.granularity.layout(low.shape)
    grid = ranges.range_grid(low, high, observer.dtype, observer.symmetric, blocks)
    return from_grid(grid._replace(scale=jnp.where((state.seen > 0).any(), grid.scale, np.nan)))


def observed_range(observer: Observer, state: ObserverState) -> tuple[Array, Array]:
    """Return the range that the observer's method picks for each scale."""
    method, options = range_method(observer.method), (observer.dtype, observer.symmetric, observer.percentile)
    if state.histogram is None or not method.reads_values:
        return method.range(Sample(state.low, state.high, *options))
    low, high = state.low[..., None], state.high[..., None]
    starts, ends = histogram.edges(low, high)
    quantile = functools.partial(histogram.quantile, state.histogram, low, high)
    bins = Values(starts / 2 + ends / 2, state.histogram, (-1,), quantile, bin_widths=ends - starts)
    low, high = method.range(Sample(low, high, *options, bins))
    return low[..., 0], high[..., 0]

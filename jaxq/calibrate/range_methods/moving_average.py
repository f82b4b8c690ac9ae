"""An exponential moving average of each batch's extremes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate.range_methods.minmax import MinMax


class MovingAverage(MinMax):
    name = "moving_average"
    averages_batches = True

    def merged(
        self, so_far: tuple[Array, Array], batch: tuple[Array, Array], share: Array, momentum: float
    ) -> tuple[Array, Array]:
        (old_low, old_high), (low, high) = so_far, batch
        # It starts as a plain mean, or the first batch would outweigh the next hundred.
        rate = jnp.maximum(share, np.float32(1 - momentum))
        # A batch of zeros shows no range, so it is skipped.
        rate = jnp.where(low == high, 0, jnp.where(old_low == old_high, 1, rate))
        return old_low + rate * (low - old_low), old_high + rate * (high - old_high)

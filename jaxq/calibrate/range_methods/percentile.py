"""A range that cuts off the tail of the magnitudes or, on an affine grid, both tails of the values."""

import jax.numpy as jnp
from jax import Array

from jaxq.calibrate.range_methods.interface import RangeMethod, Sample


class Percentile(RangeMethod):
    name = "percentile"
    reads_values = True

    def range(self, sample: Sample) -> tuple[Array, Array]:
        low, high, share = sample.low, sample.high, sample.percentile / 100
        top = jnp.maximum(sample.data.quantile(share, sample.symmetric), 0)
        bottom = -top if sample.symmetric else jnp.minimum(sample.data.quantile(1 - share, False), 0)
        # Data that is nearly all zeros would be left with no range at all.
        found = top > bottom
        return jnp.where(found, jnp.maximum(bottom, low), low), jnp.where(found, jnp.minimum(top, high), high)

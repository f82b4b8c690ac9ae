"""The finest symmetric grid that clips nothing. It uses the lowest code, and the half step past each end."""

import jax.numpy as jnp
from jax import Array

from jaxq.calibrate import microscaling
from jaxq.calibrate.range_methods.interface import RangeMethod, Sample
from jaxq.core.element import element_of
from jaxq.core.granularity import Blocks
from jaxq.core.grid import Grid

_OVERHANG = 0.49  # A value this many steps past the last code still rounds to it.


class Tight(RangeMethod):
    name = "tight"

    def range(self, sample: Sample) -> tuple[Array, Array]:
        dtype = sample.dtype
        if not (sample.symmetric and dtype.is_integer):  # An affine grid or a float type has no code to spare.
            return sample.low, sample.high
        middle = element_of(dtype).middle
        above, below = dtype.qmax - middle, middle - dtype.qmin
        extent = jnp.maximum(sample.high * (above / (above + _OVERHANG)), -sample.low * (above / (below + _OVERHANG)))
        return -extent, extent

    def microscaled_grid(self, sample: Sample, blocks: Blocks, scale_type: str) -> Grid:
        extent = jnp.maximum(-sample.low, sample.high)
        return microscaling.without_clipping(
            microscaling.covering_grid(extent, sample.dtype, blocks, scale_type), extent
        )

"""The whole range of the data."""

from jax import Array

from jaxq.calibrate.range_methods.interface import RangeMethod, Sample


class MinMax(RangeMethod):
    name = "minmax"

    def range(self, sample: Sample) -> tuple[Array, Array]:
        return sample.low, sample.high

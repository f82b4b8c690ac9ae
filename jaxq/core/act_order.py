"""GPTQ's act-order, where the inputs that share a scale are scattered.

Such a tensor is stored sorted, so that they form blocks, and holds one more leaf: where each stored index belongs.
A product sorts its other operand alike. To other ops the tensor has a scale per value.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Order(NamedTuple):
    axis: int  # counted from the end
    indices: Array  # of the data's rank, and whole along `axis`. A stack has other ones in each layer

    @property
    def is_shared(self) -> bool:
        """Whether every row is sorted in the same way."""
        return self.indices.size == self.indices.shape[self.axis]

    def restore(self, stored: Array) -> Array:
        """Codes, or a leaf with one entry per index, in the order of the values."""
        if stored.shape[self.axis] == 1:
            return stored
        return jnp.take_along_axis(stored, jnp.argsort(self.indices, self.axis), self.axis, mode="clip")

"""GPTQ's act-order, in which the inputs that share a scale are scattered.

Such a tensor is stored sorted, so that those inputs form blocks. One more leaf says where each stored index belongs. A
product sorts its other operand in the same way. Other ops see a tensor with one scale per value.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Order(NamedTuple):
    axis: int  # It is counted from the end.
    # The indices have the data's rank and its full length along `axis`. Each layer of a stack has its own.
    indices: Array

    @property
    def is_shared(self) -> bool:
        """Whether every row is sorted in the same way."""
        return self.indices.size == self.indices.shape[self.axis]

    def restore(self, stored: Array) -> Array:
        """Put sorted codes, or a leaf with one entry per index, back in the order of the values."""
        if stored.shape[self.axis] == 1:
            return stored
        return jnp.take_along_axis(stored, jnp.argsort(self.indices, self.axis), self.axis, mode="clip")

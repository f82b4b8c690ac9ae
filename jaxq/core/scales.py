"""How scales are held: as float32, or in two levels."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.checks import MAX_SCALE, MIN_SCALE
from jaxq.core.grad_carrier import straight_through
from jaxq.core.qtype import QType, qint8, qint16
from jaxq.core.rounding import divide


def clamp_scale(scale: Array) -> Array:
    """Into the allowed range; NaN becomes the smallest scale."""
    return jnp.where(scale > MIN_SCALE, jnp.minimum(scale, MAX_SCALE), MIN_SCALE)


def nonzero_scale(scale: Array) -> Array:
    """A tensor's scale as a divisor. An optimizer or a `tree.map` may have made it zero, or negative."""
    return straight_through(jnp.where(abs(scale) >= MIN_SCALE, scale, MIN_SCALE), scale)


class TwoLevelScales(NamedTuple):
    """Blockwise expansion: a block's scale is a multiplier from 1 to `2**bits`, times its channel's float scale."""

    bits: int

    @property
    def storage(self) -> np.dtype:
        return np.dtype(np.uint8 if self.bits < 8 else np.uint16)

    def channel_scale(self, largest_block_scale: Array) -> Array:
        return clamp_scale(largest_block_scale * 2.0**-self.bits)

    def multiplier(self, block_scale: Array, channel_scale: Array) -> Array:
        return jnp.clip(jnp.round(divide(block_scale, channel_scale)), 1, 2**self.bits).astype(self.storage)

    def decode(self, x: Array, multiplier: Array) -> Array:
        """Block scales from the float scales or, from decoded codes, the expanded ones."""
        return multiplier.astype(jnp.float32) * x

    def expanded_type(self, dtype: QType) -> QType:
        """The type that holds codes of `dtype` times their multipliers."""
        if not dtype.signed or not 1 <= self.bits <= 16 - dtype.bits:
            raise ValueError(
                f"a blockwise expansion needs signed codes that make at most 16 bits with their multipliers, got "
                f"{dtype} with multiplier_bits={self.bits}. Use a signed type, and 1 or more multiplier bits."
            )
        return qint8 if dtype.bits + self.bits <= 8 else qint16

    def check(self, dtype: QType, multiplier: np.ndarray, zero_point: np.ndarray) -> None:
        """Raise unless `expand` and the integer kernels can multiply codes by multipliers without wrapping."""
        self.expanded_type(dtype)
        if (bad := multiplier[(multiplier < 1) | (multiplier > 2**self.bits)]).size:
            raise ValueError(f"{self.bits}-bit multipliers must lie between 1 and {2**self.bits}, got {bad[0]}.")
        if (bad := zero_point[zero_point != 0]).size:
            raise ValueError(f"a blockwise expansion must be symmetric, got the zero point {bad[0]}.")

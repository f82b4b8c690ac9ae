"""How scales are held: as float32, in half precision, or in two levels."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.checks import MAX_SCALE, MIN_SCALE, readable
from jaxq.core.grad_carrier import straight_through
from jaxq.core.qtype import QType, qint8, qint16
from jaxq.core.rounding import divide
from jaxq.core.warn import warn

ScaleDtype: TypeAlias = np.dtype | None  # None is float32


def clamp_scale(scale: Array) -> Array:
    """Into the allowed range; NaN becomes the smallest scale."""
    return jnp.where(scale > MIN_SCALE, jnp.minimum(scale, MAX_SCALE), MIN_SCALE)


def nonzero_scale(scale: Array) -> Array:
    """A tensor's scale as a divisor. An optimizer or a `tree.map` may have made it zero, or negative."""
    return straight_through(jnp.where(abs(scale) >= MIN_SCALE, scale, MIN_SCALE), scale)


class FloatScales(NamedTuple):
    """Scales that a tensor stores as a narrower float. Until then they are float32, and so are their gradients."""

    storage: np.dtype
    least: float
    largest: float

    def stored(self, scale: Array) -> Array:
        """The nearest scale that can be stored. One that is too large is infinite, so its values read as NaN."""
        rounded = self._rounded(scale, jnp.round)
        return jnp.where(rounded > self.largest, np.float32(np.inf), rounded)

    def chosen(self, scale: Array) -> Array:
        """For a scale that covers a range: up, or it would clip. One out of range stays, for `check` to find."""
        return jnp.where(scale < self.least, scale, self._rounded(scale, jnp.ceil))

    def _rounded(self, scale: Array, to_whole: Callable[[Array], Array]) -> Array:
        """With exact float32 steps, since XLA may drop a cast there and back."""
        scale, info = jnp.maximum(clamp_scale(scale), self.least), jnp.finfo(self.storage)
        power = lax.bitcast_convert_type(lax.bitcast_convert_type(scale, jnp.int32) & 0x7F800000, jnp.float32)
        spacing = jnp.maximum(power, float(info.smallest_normal)) * float(info.eps)
        return to_whole(scale / spacing) * spacing

    def check(self, scale: Any, name: str, was_chosen: bool) -> None:
        """If the values can be read. Real weights have dead blocks, so a tiny scale that was chosen only warns."""
        if (values := readable(scale, wait=True)) is None:
            return
        fix = "Use scale_dtype=jnp.bfloat16, which has the range of float32."
        if (large := values[values > self.largest * (1 + float(jnp.finfo(self.storage).eps) / 8)]).size:
            raise ValueError(f"{name} of {large[0]:g} overflows {self.storage}, which ends at {self.largest:g}. {fix}")
        # All zeros get the least float32 scale, and lose nothing on any other.
        if (small := values[(values < self.least * 0.999) & (values > MIN_SCALE * was_chosen)]).size:
            problem = f"{name} of {small[0]:g} underflows {self.storage}, which starts at {self.least:g}"
            if not was_chosen:
                raise ValueError(f"{problem}. {fix}")
            warn(f"{problem}, so its values are rounded coarsely or to zero. {fix}")


SCALE_FORMATS = {
    np.dtype(jnp.bfloat16): FloatScales(np.dtype(jnp.bfloat16), MIN_SCALE, MAX_SCALE),
    np.dtype(jnp.float16): FloatScales(np.dtype(jnp.float16), 2.0**-24, 65504.0),
}


def as_scale_dtype(scale_dtype: Any) -> ScaleDtype:
    try:
        found = np.dtype(np.float32 if scale_dtype is None else scale_dtype)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if found != np.float32 and found not in SCALE_FORMATS:
        names = ", ".join(f"jnp.{dtype}" for dtype in SCALE_FORMATS)
        raise TypeError(f"scale_dtype must be {names} or jnp.float32, got {scale_dtype!r}. Pass one of those.")
    return found if found in SCALE_FORMATS else None


def scale_dtype_of(leaf: Any) -> ScaleDtype:
    """A tensor's scales say by their own type how they are stored."""
    return leaf.dtype if getattr(leaf, "dtype", None) in SCALE_FORMATS else None


def stored_scale(scale: Array, scale_dtype: ScaleDtype) -> Array:
    """What codes are rounded against, as float32. Straight through, so a learned scale can come back into range."""
    scale = scale.astype(jnp.float32)
    stored = clamp_scale(scale) if scale_dtype is None else SCALE_FORMATS[scale_dtype].stored(scale)
    return straight_through(stored, scale)


def chosen_scale(scale: Array, scale_dtype: ScaleDtype) -> Array:
    return scale if scale_dtype is None else SCALE_FORMATS[scale_dtype].chosen(scale)


def least_scale(scale_dtype: ScaleDtype) -> float:
    """What a group of zeros is stored with."""
    return MIN_SCALE if scale_dtype is None else SCALE_FORMATS[scale_dtype].least


def check_scale_fits(scale: Any, scale_dtype: ScaleDtype, name: str, was_chosen: bool = False) -> None:
    if scale_dtype is not None:
        SCALE_FORMATS[scale_dtype].check(scale, name, was_chosen)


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

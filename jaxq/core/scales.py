"""How scales are held: as float32 or in half precision. `two_level` has the one-byte kinds."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.core.checks import MAX_SCALE, MIN_SCALE, readable
from jaxq.core.grad_carrier import straight_through
from jaxq.core.rounding import round_to_float
from jaxq.core.warn import warn

ScaleDtype: TypeAlias = np.dtype | None  # None is float32


def clamp_scale(scale: Array) -> Array:
    """Into the allowed range; NaN becomes the smallest scale."""
    return jnp.where(scale > MIN_SCALE, jnp.minimum(scale, MAX_SCALE), MIN_SCALE)


def magnitude(scale: Array) -> Array:
    """A learned scale that has stepped below zero stands for its magnitude. At zero itself it still has a gradient."""
    return jnp.where(scale < 0, -scale, scale)


def nonzero_scale(scale: Array) -> Array:
    """A tensor's scale as a divisor. An optimizer or a `tree.map` may have made it zero, or negative."""
    return straight_through(jnp.where(abs(scale) < MIN_SCALE, MIN_SCALE, scale), scale)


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
        return round_to_float(jnp.maximum(clamp_scale(scale), self.least), self.storage, to_whole)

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


_SCALE_DTYPES = *SCALE_FORMATS, np.dtype(jnp.float8_e8m0fnu), np.dtype(jnp.float8_e4m3fn)


def as_scale_dtype(scale_dtype: Any) -> ScaleDtype:
    try:
        found = np.dtype(np.float32 if scale_dtype is None else scale_dtype)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if found != np.float32 and found not in _SCALE_DTYPES:
        names = ", ".join(f"jnp.{dtype}" for dtype in _SCALE_DTYPES)
        raise TypeError(f"scale_dtype must be {names} or jnp.float32, got {scale_dtype!r}. Pass one of those.")
    return found if found in _SCALE_DTYPES else None


def scale_dtype_of(leaf: Any) -> ScaleDtype:
    """A tensor's scales say by their own type how they are stored."""
    return leaf.dtype if getattr(leaf, "dtype", None) in SCALE_FORMATS else None


def stored_scale(scale: Array, scale_dtype: ScaleDtype) -> Array:
    """What codes are rounded against, as float32. Straight through, so a learned scale can come back into range.

    NaN stays, so that the values of a run that has diverged read as NaN, and not as zeros.
    """
    scale = scale.astype(jnp.float32)
    stored = clamp_scale(scale) if scale_dtype is None else SCALE_FORMATS[scale_dtype].stored(scale)
    return straight_through(jnp.where(scale == scale, stored, scale), scale)


def chosen_scale(scale: Array, scale_dtype: ScaleDtype) -> Array:
    return scale if scale_dtype is None else SCALE_FORMATS[scale_dtype].chosen(scale)


def least_scale(scale_dtype: ScaleDtype) -> float:
    """What a group of zeros is stored with."""
    return MIN_SCALE if scale_dtype is None else SCALE_FORMATS[scale_dtype].least


def check_scale_fits(scale: Any, scale_dtype: ScaleDtype, name: str, was_chosen: bool = False) -> None:
    if scale_dtype is not None and scale_dtype in SCALE_FORMATS:
        SCALE_FORMATS[scale_dtype].check(scale, name, was_chosen)

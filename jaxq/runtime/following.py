"""Keeping a range around a weight that grows in training.

A learned scale moves by about the learning rate per step, as a fraction, which a weight easily outruns. So a range that
is meant to clip nothing never falls below what the weight's present values need. One that clips on purpose is left to
learn, until the values have outgrown it. Then it follows their typical size.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.microscaling import covering_grid
from jaxq.calibrate.ranges import counted, finite_extent, largest_magnitudes
from jaxq.calibrate.spec import Spec
from jaxq.core.checks import MIN_SCALE
from jaxq.core.element import IntegerElement, element_of
from jaxq.core.granularity import grouped, spread
from jaxq.core.qtype import binary
from jaxq.core.rounding import divide
from jaxq.planning.roles import Weight

# `with_follows_key` gives an entry this key, with the value None, if its range follows the weight.
FOLLOWS = "follows_weight"
# Evenly spread values fill a range to 0.58, and values that have all stopped at its ends to 0.8 or more.
_CROWDED = 0.7


def follows(spec: Spec) -> bool:
    """Whether calibration gives a weight of this Spec a range that follows it.

    A blockwise expansion is left out, because it can round a block's scale to well above the learned one. So is a
    binary weight, which is never clipped.
    """
    return spec.method in ("minmax", "tight", "mse") and not spec.multiplier_bits and spec.dtype != binary


def marked(entry: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Marks a new entry of `qstate` by a number in the place of the None under its type's name.

    Stored entries have None there, and must give the codes that they were trained with. A key of its own would keep
    Orbax and Flax from restoring them into a new `qstate`, whereas both put that None in the place of the number.
    """
    return entry | {str(spec.dtype): jnp.ones((), jnp.float32)} if follows(spec) else entry


def with_follows_key(entry: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Turns the mark into a key, so that every array of the entry has a value for each scale."""
    return entry if entry.get(str(spec.dtype)) is None else {**entry, str(spec.dtype): None, FOLLOWS: None}


def is_following(entry: dict[str, Any], spec: Spec) -> bool:
    return FOLLOWS in entry and follows(spec)


def never_clips(entry: dict[str, Any], spec: Spec) -> bool:
    return is_following(entry, spec) and spec.method != "mse"


def followed_scale(values: Array, scale: Array, zero_point: Array, weight: Weight) -> Array:
    """Widens the learned `scale` as far as `values` have outgrown it. It leaves a calibrated one as it is."""
    least = _needed_scale(values, zero_point, weight)
    if weight.spec.method == "mse":
        # A normal distribution has its least squared error at about this many standard deviations.
        best = (4 + weight.spec.dtype.bits) / 3
        fill = _fill(values, scale, zero_point, weight)
        # The cube leads from the learned scale to the best one with no jump.
        growth = jnp.where(fill > 1, jnp.minimum(fill**3, best * fill), 0)
        least = jnp.minimum(least, lax.stop_gradient(scale) * growth)
    return jnp.maximum(scale, least)


def keeps_gradient(values: Array, scale: Array, zero_point: Array, weight: Weight) -> Array:
    """Marks the values that get their gradient even if they are clipped, without which they could never come back.

    Below 4 bits so many are clipped that they would drift outwards and drag the range along. So there a range must
    first be crowded.
    """
    kept = counted(values)[1]
    if weight.spec.dtype.bits >= 4:
        return kept
    crowded = _fill(values, scale, zero_point, weight) > _CROWDED
    return spread(crowded, weight.granularity.layout(weight.shape)[1], values.shape) & kept


def _fill(values: Array, scale: Array, zero_point: Array, weight: Weight) -> Array:
    """For each scale, the root mean square of its values, as a share of the way from zero to the range's far end."""
    dtype, (counts, blocks) = weight.spec.dtype, weight.granularity.layout(weight.shape)
    largest = jnp.maximum(finite_extent(values, counts, blocks), MIN_SCALE)
    (values, kept), element = counted(values), element_of(dtype)
    reach: Any = element.largest
    if isinstance(element, IntegerElement):
        zero_point = element.clamp(lax.stop_gradient(zero_point)).astype(jnp.float32)
        reach = jnp.maximum(dtype.qmax - zero_point, zero_point - dtype.qmin) + 0.5
    # A float sum could differ between `apply` and `convert`, and so could the scale. So the squares are rounded to
    # integers from 0 to `top`, which is small enough for each scale's sum to fit in int32.
    top = min(2**12, 2**31 * math.prod(counts) // (2 * values.size or 1)) or 1
    shares = divide(jnp.where(kept, values, 0), spread(largest, blocks, values.shape))
    squares, shared = grouped(jnp.round(shares * shares * top).astype(jnp.int32), counts, blocks)
    sizes = grouped(kept.astype(jnp.int32), counts, blocks)[0].sum(shared).reshape(counts)
    mean = divide(squares.sum(shared).reshape(counts).astype(jnp.float32), jnp.maximum(sizes, 1) * np.float32(top))
    return divide(jnp.sqrt(mean) * largest, lax.stop_gradient(scale) * reach)


def _needed_scale(values: Array, zero_point: Array, weight: Weight) -> Array:
    """The least scales on which no value lies more than half a step past the last code.

    They stay below the scales that calibration chose, also for a weight that GPTQ has rounded onto those.
    """
    dtype, (counts, blocks) = weight.spec.dtype, weight.granularity.layout(weight.shape)
    (values, kept), element = counted(values), element_of(dtype)
    values = jnp.where(kept, values, 0)
    if weight.spec.scale_dtype == jnp.float8_e8m0fnu:  # MX has a rule of its own, which clips more.
        just_under = np.float32(1 - 2**-10)
        extent = largest_magnitudes(values, counts, blocks) * just_under
        return covering_grid(extent, dtype, blocks, "float8_e8m0fnu").step * just_under
    if not isinstance(element, IntegerElement):
        reach = max(abs(1.5 * element.levels[end] - 0.5 * element.levels[inner]) for end, inner in ((0, 1), (-1, -2)))
        return largest_magnitudes(values, counts, blocks) * np.float32(1 / reach)
    # Rounding an affine zero point can leave a calibrated end at exactly half a step, so allow a little more.
    zero_point, past_the_end = element.clamp(zero_point).astype(jnp.float32), np.float32(0.5 + 2**-4)
    up, down = (
        spread(divide(jnp.ones_like(codes), codes + past_the_end), blocks if codes.ndim else (), values.shape)
        for codes in (dtype.qmax - zero_point, zero_point - dtype.qmin)
    )
    return largest_magnitudes(values * jnp.where(values > 0, up, down), counts, blocks)

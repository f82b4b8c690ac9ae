"""New scales and zero points for the groups that a write covers, or that held only zeros."""

import jax.numpy as jnp
from jax import Array

from jaxq.calibrate import ranges
from jaxq.calibrate.signed_scales import covering_scale
from jaxq.core.granularity import spread
from jaxq.core.grid import Grid
from jaxq.core.qtype import iq4_nl
from jaxq.core.rounding import divide, widen
from jaxq.core.scales import chosen_scale, stored_scale, with_sign_of
from jaxq.core.two_level import IntegerMultipliers
from jaxq.ops.scatter import Groups

# NVFP4's scale for the tensor is set once, so it leaves room for later blocks that are this much larger than the first
# write's. That costs no precision down to blocks 448 times smaller.
_HEADROOM = 64


def regridded(grid: Grid, groups: list[Groups], floats: Array, given: list[Array]) -> Grid:
    """Return the grid with new entries for the groups that are fully overwritten or blank.

    `given` holds the steps and zero points of the new values, if they have any. Each leaf is computed from the already
    updated leaf before it, because XLA would copy a leaf that is read while it may be changing.
    """
    finest, leaf = (groups[0], grid.scale) if grid.multiplier is None else (groups[2], grid.multiplier)
    if not finest.may_be_renewed or leaf.shape != grid.counts:
        return grid
    x, kept = ranges.counted(floats)
    low, high = (sign * finest.max(jnp.where(kept & (sign * x > 0), sign * x, 0)) for sign in (-1, 1))
    zero_point, is_own = groups[1].entries.read(grid.zero_point), grid.has_own_zero_points
    # A tensor does not record whether it is symmetric, so treat it as symmetric where `quantize` would have made it so.
    is_affine = (zero_point != 0) | (not grid.dtype.signed)
    step = ranges.scale_around(low, high, zero_point, grid.dtype)
    if is_own:
        step = jnp.where(is_affine, ranges.range_grid(low, high, grid.dtype, False).scale, step)
    takes_signs = grid.multiplier is None  # A multiplier cannot be negative.
    if takes_signs and grid.dtype == iq4_nl:
        step = covering_scale(low, high, grid.dtype)
    if grid.scale_dtype is not None and grid.multiplier is None:
        step = with_sign_of(step, stored_scale(chosen_scale(abs(step), grid.scale_dtype), grid.scale_dtype))
    if given:
        (its_step, same_step), (its_zero_point, same_zero_point) = (_shared_value(finest, leaf) for leaf in given)
        fits = same_step & same_zero_point & (is_own | (its_zero_point == zero_point))
        fits &= (abs(its_step) if takes_signs else its_step) > 0
        if grid.scale_dtype is not None:
            fits &= stored_scale(abs(its_step), grid.scale_dtype) == abs(its_step)
        step = jnp.where(fits, its_step, step)

    if (levels := grid.byte_multipliers) is not None:
        extent, top = jnp.maximum(-low, high), grid.element.largest
        room = 1 if groups[0].blank is None else jnp.where(groups[0].blank, _HEADROOM, 1)
        largest = groups[0].max(jnp.where(kept, abs(x), 0))
        scale = groups[0].replace(grid.scale, levels.tensor_scale(room * largest, top))
        outer = abs(widen(groups[0].entries.read(scale)))
        multiplier = levels.covering(extent, top, outer)
        if given:
            own = levels.encode(divide(step, outer))
            multiplier = jnp.where(fits & (levels.decode(own) * outer == step), own, multiplier)
        return grid._replace(scale=scale, multiplier=finest.replace(leaf, multiplier))
    if grid.multiplier is not None:
        two_level = IntegerMultipliers(int(grid.multiplier_type))
        largest = groups[0].max(jnp.broadcast_to(spread(step, grid.blocks, x.shape), x.shape))
        scale = groups[0].replace(grid.scale, two_level.channel_scale(largest))
        multiplier = two_level.multiplier(step, abs(widen(groups[0].entries.read(scale))))
        return grid._replace(scale=scale, multiplier=finest.replace(grid.multiplier, multiplier))
    grid = grid._replace(scale=finest.replace(grid.scale, step))
    if not is_own:
        return grid
    affine = ranges.affine_zero_point(low, widen(finest.entries.read(grid.scale)), grid.dtype)
    zero_point = jnp.where(is_affine, affine, zero_point)
    zero_point = jnp.where(fits, its_zero_point, zero_point) if given else zero_point
    return grid._replace(zero_point=finest.replace(grid.zero_point, zero_point))


def _shared_value(groups: Groups, x: Array) -> tuple[Array, Array]:
    """Return each group's highest value, and whether all of its values are equal."""
    highest = groups.max(x)
    return highest, highest == -groups.max(-x)

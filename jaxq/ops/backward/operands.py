"""The two operands of a backward product as codes: the gradient, and an operand of the forward pass.

A scale can be applied after an integer sum only if it is the same for all its terms. The forward pass scaled each
operand along the axis that the backward pass sums over. So those scales are multiplied into the gradient before it is
rounded, and the forward pass's codes are used as they are.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate.microscaling import enclosing_grid
from jaxq.calibrate.ranges import largest_magnitudes
from jaxq.calibrate.spec import Spec
from jaxq.core.element import FloatElement, element_of
from jaxq.core.granularity import Granularity, Shape
from jaxq.core.grid import Grid
from jaxq.core.noise import checksum, noise_from_seed
from jaxq.core.qtensor import QTensor, assemble, grid_of, order_of, packing_of, stored_codes, transforms_of
from jaxq.core.qtype import QType, float8_e4m3fn, float8_e5m2
from jaxq.core.real import real

_LEAST_SCALE = np.finfo(np.float32).tiny


class Factored(NamedTuple):
    """An operand whose real values are `values * scale`."""

    values: Any  # These are codes, or floats that are yet to be rounded.
    scale: Array | None  # If there is one, it must be multiplied into the gradient.


def factored(x: Any, shared_with_gradient: Shape, spec: Spec) -> Factored:
    """Splits off the scales of `x`, if its codes suit `spec` and the scales vary only along the gradient's axes."""
    if not isinstance(x, QTensor):
        return Factored(real(x), None)
    if order_of(x) is None and not transforms_of(x) and _can_multiply(x.dtype, spec):
        grid, ones = grid_of(x).spread(x.shape), (1,) * x.ndim
        if grid.zero_point.shape == ones and all(
            n == 1 or i in shared_with_gradient for i, n in enumerate(grid.counts)
        ):
            unscaled = Grid(jnp.ones(ones, jnp.float32), grid.zero_point, x.dtype)
            return Factored(assemble(stored_codes(x), unscaled, None, packing_of(x)), grid.step)
    return Factored(real(x), None)


def _can_multiply(dtype: QType, spec: Spec) -> bool:
    """Whether codes of `dtype` times a gradient of `spec` is a product in the gradient's kind of number."""
    if spec.block_size or dtype.bits > spec.dtype.bits:
        return False
    if spec.dtype.is_integer:
        return dtype.is_integer
    return dtype == spec.dtype or (isinstance(element_of(dtype), FloatElement) and dtype.bits == 8)


def operand_codes(x: Any, summed: Shape, spec: Spec) -> QTensor:
    """Rounds the values of a `Factored` to nearest, unless they are codes already."""
    if isinstance(x, QTensor):
        return x
    # Only gradients need the range of E5M2, and cuBLAS has no product of two such operands.
    return _rounded(x, summed, dataclasses.replace(spec, dtype=float8_e4m3fn) if spec.dtype == float8_e5m2 else spec)


def gradient_codes(gradient: Array, summed: Shape, spec: Spec, seed: Array) -> QTensor:
    """Rounds a gradient stochastically, on a grid that clips nothing. The mean of the result is the gradient."""
    return _rounded(gradient, summed, spec, seed)


def _rounded(x: Array, summed: Shape, spec: Spec, seed: Array | None = None) -> QTensor:
    """Quantizes `x` with one scale for each sum over the axes `summed`, or with blocks along the last of them."""
    sizes = {axis: 1 for axis in range(x.ndim) if axis not in summed and spec.granularity != "tensor"}
    if spec.block_size and summed:
        sizes |= dict.fromkeys(summed, 1) | {summed[-1]: spec.block_size}
    counts, blocks = Granularity.of_sizes(sizes).layout(x.shape)
    element, extent = element_of(spec.dtype), largest_magnitudes(x, counts, blocks)
    if spec.scale_dtype is None:
        scale = jnp.maximum(extent / np.float32(element.largest), _LEAST_SCALE)
        grid, is_finite = Grid(scale, jnp.zeros((1,) * x.ndim, jnp.int32), spec.dtype, blocks), jnp.isfinite(extent)
    else:
        grid, is_finite = enclosing_grid(extent, spec.dtype, blocks, str(spec.scale_dtype)), jnp.isfinite(extent).all()
    scaled = x * (1 / grid.spread(x.shape).step)
    if seed is not None:
        scaled = element.drawn(scaled, noise_from_seed(seed + checksum(extent), x))
    # Codes cannot hold NaN or infinity, so the scale does. A run that has diverged must not look sound.
    grid = grid._replace(scale=jnp.where(is_finite, grid.scale, np.nan))
    return assemble(element.encode(scaled, grid.zero_point), grid)

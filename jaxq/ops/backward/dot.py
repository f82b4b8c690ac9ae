"""The quantized backward pass of `dot_general`."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.spec import Spec
from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor
from jaxq.ops.backward.operands import Factored, factored, gradient_codes, operand_codes
from jaxq.ops.dot_lowering import Dimensions, contract, free_axes


class _Axes(NamedTuple):
    """The axes of one operand of the forward dot."""

    batch: Shape
    free: Shape  # The backward product that reads this operand sums over these.
    contracted: Shape
    in_result: Shape  # These are the places of `free` in the forward dot's result.


@dataclasses.dataclass(frozen=True)
class DotBackward:
    spec: Spec
    dimensions: Dimensions
    ranks: tuple[int, int]

    def keep(self, a: Any, b: Any) -> tuple[Any, Any]:
        """A float operand is rounded now, so that only codes are saved."""
        a, b = (x if isinstance(x, QTensor) else self._as_codes(x, side) for side, x in enumerate((a, b)))
        return a, b

    def cotangents(self, gradient: Array, seed: Array, a: Any, b: Any) -> tuple[Array, Array]:
        return self.cotangent(0, gradient, b, seed), self.cotangent(1, gradient, a, seed)

    def cotangent(self, side: int, gradient: Array, other: Any, seed: Array) -> Array:
        """The gradient of the operand on one `side`, which is that of the result times the `other` operand."""
        own, theirs = self._axes(side), self._axes(1 - side)
        codes, scale = other if isinstance(other, Factored) else self._as_codes(other, 1 - side)
        batch = tuple(range(len(own.batch)))
        if scale is not None:
            scale = lax.squeeze(scale.transpose(theirs.batch + theirs.free + theirs.contracted), _last(theirs))
            gradient *= jnp.expand_dims(scale, own.in_result)
        rounded = gradient_codes(gradient, theirs.in_result, self.spec, seed ^ np.uint32(side << 31))
        # The other operand's contracted axes come out in its own order.
        contracted = tuple(own.contracted[i] for i in np.argsort(theirs.contracted))
        # Choose the order of the operands that leaves the result as `own` is laid out, so that it needs no transpose.
        if own.free and contracted and contracted[0] < own.free[0]:
            total = contract(codes, rounded, ((theirs.free, theirs.in_result), (theirs.batch, batch)))
            return jnp.moveaxis(total, range(total.ndim), own.batch + contracted + own.free)
        total = contract(rounded, codes, ((theirs.in_result, theirs.free), (batch, theirs.batch)))
        return jnp.moveaxis(total, range(total.ndim), own.batch + own.free + contracted)

    def _axes(self, side: int) -> _Axes:
        contracted, batch = (pair[side] for pair in self.dimensions)
        free = free_axes(self.ranks[side], contracted, batch)
        first = self.ranks[0] - len(contracted) if side else len(batch)
        return _Axes(batch, free, contracted, tuple(range(first, first + len(free))))

    def _as_codes(self, x: Any, side: int) -> Factored:
        axes = self._axes(side)
        values, scale = factored(x, axes.batch + axes.free, self.spec)
        return Factored(operand_codes(values, axes.free, self.spec), scale)


def _last(axes: _Axes) -> Shape:
    """The places of the contracted axes, once they have been moved to the end."""
    return tuple(range(-len(axes.contracted), 0))

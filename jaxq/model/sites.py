"""A site: one dot or convolution with a weight."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxq.core.granularity import Shape
from jaxq.core.qtensor import QTensor
from jaxq.model.recipe import Spec
from jaxq.model.views import SHARED, Groups, View, dtype_of, shape_of, typed_as
from jaxq.ops.conv import conv
from jaxq.ops.matmul import dot_general


class Roles(NamedTuple):
    """What an operand's axes do in a product. Blocks run along the last of `contracted`."""

    shape: Shape
    contracted: Shape
    channels: Shape  # of a weight; of an activation, the tokens


def roles(eqn: JaxprEqn, side: int) -> Roles:
    shape, numbers = shape_of(eqn.invars[side]), eqn.params["dimension_numbers"]
    if eqn.primitive.name != "dot_general":
        outer, inner, *_ = numbers[side]
        return Roles(shape, (inner,), (outer,))
    contracted = tuple(numbers[0][side])
    return Roles(shape, contracted, tuple(axis for axis in range(len(shape)) if axis not in contracted))


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    name: str
    eqn: JaxprEqn
    side: int  # which operand is the weight
    view: View
    weights: Spec
    activations: Spec | None

    @property
    def is_static(self) -> bool:
        """Whether the activation's grid comes from calibration."""
        return self.activations is not None and not self.activations.dynamic

    @property
    def stack(self) -> Shape:
        """The lengths of the scans over stacked layers that this site stands in."""
        return tuple(scan.before[0] for scan in self.view.scans)

    @property
    def weight(self) -> Roles:
        return roles(self.eqn, self.side)

    @property
    def activation(self) -> Roles:
        return roles(self.eqn, 1 - self.side)

    @property
    def fan_in(self) -> int:
        shape, _, channels = self.weight
        return math.prod(n for axis, n in enumerate(shape) if axis not in channels)

    def weight_groups(self) -> Groups:
        return _groups(self.weight, self.weights.block_size, self.weights.granularity != "tensor", False)

    def activation_groups(self, spec: Spec) -> Groups:
        return _groups(self.activation, spec.block_size, spec.granularity == "token", spec.granularity == "channel")

    def operands(self, weight: Any, x: Any) -> tuple[Any, Any]:
        return (x, weight) if self.side else (weight, x)

    def product(self, weight: Any, x: Any) -> Array:
        """What the equation computes, for operands that may be quantized."""
        params, out = self.eqn.params, self.eqn.outvars[0]
        if not isinstance(x, QTensor):  # the result takes this type, so it must be no narrower than the one asked for
            x = jnp.asarray(x)
            x = x if x.dtype == dtype_of(out) else x.astype(jnp.float32)
        if self.eqn.primitive.name == "dot_general":
            return typed_as(out, dot_general(*self.operands(weight, x), params["dimension_numbers"]))
        result = conv(
            x,
            weight,
            strides=params["window_strides"],
            padding=params["padding"],
            lhs_dilation=params["lhs_dilation"],
            rhs_dilation=params["rhs_dilation"],
            groups=params["feature_group_count"],
            dimension_numbers=params["dimension_numbers"],
        )
        return typed_as(out, result)

    def weight_matrices(self, weight: Array) -> Array:
        """The weight as [G, K, N]: G independent products with K inputs and N outputs."""
        numbers = self.eqn.params["dimension_numbers"]
        if self.eqn.primitive.name == "dot_general":
            return _matrices(weight, numbers[1][self.side], numbers[0][self.side])
        groups = self.eqn.params["feature_group_count"]
        return weight.transpose(numbers.rhs_spec).reshape(groups, -1, self.fan_in).swapaxes(1, 2)

    def input_matrices(self, x: Array) -> Array:
        """The activation as [G, K, tokens], to match `weight_matrices`."""
        params, numbers = self.eqn.params, self.eqn.params["dimension_numbers"]
        if self.eqn.primitive.name == "dot_general":
            return _matrices(x, numbers[1][1 - self.side], numbers[0][1 - self.side])
        window = [self.weight.shape[axis] for axis in numbers.rhs_spec[2:]]
        options = (params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
        patches = lax.conv_general_dilated_patches(x.transpose(numbers.lhs_spec), window, *options)
        return patches.swapaxes(0, 1).reshape(params["feature_group_count"], self.fan_in, -1)


def _groups(operand: Roles, block_size: int | None, per_channel: bool, per_input: bool) -> Groups:
    sizes = dict.fromkeys(operand.channels if per_channel else (), 1)
    if per_input or block_size:
        sizes |= dict.fromkeys(operand.contracted, 1) | {operand.contracted[-1]: block_size or 1}
    return tuple(sizes.get(axis, SHARED) for axis in range(len(operand.shape)))


def _matrices(x: Array, batch: Shape, contracted: Shape) -> Array:
    parts = batch, contracted, [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    sizes = [math.prod(x.shape[axis] for axis in part) for part in parts]
    return x.transpose([axis for part in parts for axis in part]).reshape(sizes)

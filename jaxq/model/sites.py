"""A site: one dot or convolution with a weight."""

import dataclasses
import math
from typing import Any, NamedTuple

from jax import Array, lax

from jaxq.core.granularity import Granularity, Shape
from jaxq.model.graph import Node, Value
from jaxq.model.moves import View
from jaxq.model.recipe import Spec


class Weight(NamedTuple):
    """How one parameter is stored."""

    spec: Spec
    shape: Shape
    granularity: Granularity
    fan_in: int

    @property
    def counts(self) -> Shape:
        return self.granularity.layout(self.shape)[0]


class Activation(NamedTuple):
    """The calibrated grid of one site. `counts` are its scales along the contracted axes."""

    spec: Spec
    stack: Shape
    counts: Shape


class Roles(NamedTuple):
    """What an operand's axes do in a product. Blocks run along the last of `contracted`."""

    shape: Shape
    contracted: Shape
    channels: Shape  # of a weight; of an activation, the tokens

    @property
    def fan_in(self) -> int:
        return math.prod(n for axis, n in enumerate(self.shape) if axis not in self.channels)

    def of_weight(self, spec: Spec) -> Granularity:
        return self._granularity(spec.block_size, spec.granularity != "tensor", False)

    def of_activation(self, spec: Spec) -> Granularity:
        return self._granularity(spec.block_size, spec.granularity == "token", spec.granularity == "channel")

    def _granularity(self, block_size: int | None, per_channel: bool, per_input: bool) -> Granularity:
        sizes = dict.fromkeys(self.channels if per_channel else (), 1)
        if per_input or block_size:
            sizes |= dict.fromkeys(self.contracted, 1) | {self.contracted[-1]: block_size or 1}
        return Granularity.of_sizes(sizes)


def roles(product: Node, side: int) -> Roles:
    shape, numbers = product.inputs[side].shape, product.params["dimension_numbers"]
    if product.name != "dot_general":
        outer, inner, *_ = numbers[side]
        return Roles(shape, (inner,), (outer,))
    contracted = tuple(numbers[0][side])
    return Roles(shape, contracted, tuple(axis for axis in range(len(shape)) if axis not in contracted))


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    name: str
    product: Node
    side: int  # which operand is the weight
    view: View
    stored: Weight
    activations: Spec | None
    input: Value  # the activation, as this site alone reads it
    layer: tuple[Value, ...]  # the counters of the scans over its stacked weight

    @property
    def is_static(self) -> bool:
        """Whether the activation's grid comes from calibration."""
        return self.activations is not None and not self.activations.dynamic

    @property
    def stack(self) -> Shape:
        """The lengths of the scans over its stacked weight."""
        return tuple(scan.before[0] for scan in self.view.scans)

    @property
    def weight(self) -> Roles:
        return roles(self.product, self.side)

    @property
    def activation(self) -> Roles:
        return roles(self.product, 1 - self.side)

    def calibrated(self) -> Activation | None:
        """What `qstate` holds for this site's activation, if anything."""
        if self.activations is None or not self.is_static:
            return None
        counts, _ = self.activation.of_activation(self.activations).layout(self.input.shape)
        return Activation(self.activations, self.stack, tuple(n for n in counts if n != 1))

    def operands(self, weight: Any, x: Any) -> tuple[Any, Any]:
        return (x, weight) if self.side else (weight, x)

    def weight_matrices(self, weight: Array) -> Array:
        """The weight as [G, K, N]: G independent products with K inputs and N outputs."""
        numbers = self.product.params["dimension_numbers"]
        if self.product.name == "dot_general":
            return _matrices(weight, numbers[1][self.side], numbers[0][self.side])
        groups = self.product.params["feature_group_count"]
        return weight.transpose(numbers.rhs_spec).reshape(groups, -1, self.weight.fan_in).swapaxes(1, 2)

    def input_matrices(self, x: Array) -> Array:
        """The activation as [G, K, tokens], to match `weight_matrices`."""
        params, numbers = self.product.params, self.product.params["dimension_numbers"]
        if self.product.name == "dot_general":
            return _matrices(x, numbers[1][1 - self.side], numbers[0][1 - self.side])
        window = [self.weight.shape[axis] for axis in numbers.rhs_spec[2:]]
        options = (params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
        patches = lax.conv_general_dilated_patches(x.transpose(numbers.lhs_spec), window, *options)
        return patches.swapaxes(0, 1).reshape(params["feature_group_count"], self.weight.fan_in, -1)


def _matrices(x: Array, batch: Shape, contracted: Shape) -> Array:
    parts = batch, contracted, [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    sizes = [math.prod(x.shape[axis] for axis in part) for part in parts]
    return x.transpose([axis for part in parts for axis in part]).reshape(sizes)

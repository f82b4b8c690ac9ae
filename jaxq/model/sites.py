"""A site: one dot, convolution or product of experts with a weight."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.gptq import finite
from jaxq.core.granularity import Granularity, Shape
from jaxq.core.rounding import widen
from jaxq.kernels.devices import replicated
from jaxq.model.experts import gram_per_expert
from jaxq.model.graph import Node, Value
from jaxq.model.moves import Move, View, stored_layout
from jaxq.model.recipe import Spec


class Weight(NamedTuple):
    """How one parameter is stored."""

    spec: Spec
    shape: Shape
    granularity: Granularity
    fan_in: int
    channels: Granularity | None = None  # of a blockwise expansion's float scales

    @property
    def counts(self) -> Shape:
        return self.granularity.layout(self.shape)[0]


class Activation(NamedTuple):
    """A calibrated grid. `counts` are its scales along the contracted axes."""

    spec: Spec
    stack: Shape
    counts: Shape
    shared: bool = False  # whether it is a value's in a full-integer model, and not one site's
    of_softmax: bool = False
    skipped: frozenset[Shape] = frozenset()  # as its site's

    def layers(self) -> list[Shape]:
        return [layer for layer in np.ndindex(self.stack) if layer not in self.skipped]


class Roles(NamedTuple):
    """What an operand's axes do in a product."""

    shape: Shape
    contracted: Shape
    channels: Shape  # of a weight; of an activation, the tokens
    experts: Shape = ()  # those of the channels along which no scale is ever shared
    blocked: int = -1  # which of `contracted` blocks run along

    @property
    def fan_in(self) -> int:
        return math.prod(n for axis, n in enumerate(self.shape) if axis not in self.channels)

    def stored(self, view: View, spec: Spec) -> Weight | None:
        """How to store the parameter that this weight is a view of, or None if a reshape scatters its scales."""
        if (layout := stored_layout(view, self.shape, self.of_weight(spec))) is None:
            return None
        channels = stored_layout(view, self.shape, self.of_channels()) if spec.multiplier_bits else None
        if spec.multiplier_bits and (channels is None or channels[0] != layout[0] or channels[1].blocks):
            return None
        return Weight(spec, *layout, self.fan_in, channels[1] if channels else None)

    def block_axes(self) -> list[int]:
        """The choices for a weight's `blocked`. The best comes first: its last axis that is longer than one."""
        order = [(self.shape[axis] > 1, axis) for axis in self.contracted]
        return sorted(range(len(order)), key=order.__getitem__, reverse=True)

    def of_weight(self, spec: Spec) -> Granularity:
        return self._granularity(spec.block_size, spec.granularity != "tensor", False)

    def of_channels(self) -> Granularity:
        return self._granularity(None, True, False)

    def of_activation(self, spec: Spec) -> Granularity:
        return self._granularity(spec.block_size, spec.granularity == "token", spec.granularity == "channel")

    def _granularity(self, block_size: int | None, per_channel: bool, per_input: bool) -> Granularity:
        sizes = dict.fromkeys(self.channels if per_channel else self.experts, 1)
        if per_input or block_size:
            sizes |= dict.fromkeys(self.contracted, 1) | {self.contracted[self.blocked]: block_size or 1}
        return Granularity.of_sizes(sizes)


def roles(product: Node, side: int) -> Roles:
    """With `contracted` in the product's order, in which the two operands' axes pair up."""
    shape = product.inputs[side].shape
    if (axes := product.params.get("experts")) is not None:
        rows = Roles(shape, tuple(range(1, len(shape))), (0,))
        return Roles(shape, axes.contracted, axes.experts + axes.free, axes.experts) if side else rows
    numbers = product.params["dimension_numbers"]
    if product.name != "dot_general":
        outer, inner, *_ = numbers[side]
        return Roles(shape, (inner,), (outer,))
    contracted = tuple(numbers[0][side])
    return Roles(shape, contracted, tuple(axis for axis in range(len(shape)) if axis not in contracted))


class InputLayout(NamedTuple):
    """How a vector of one value per input channel relates to a stored weight. It holds no part of a graph."""

    view: View
    stack: Shape
    roles: Roles
    groups: int  # of a convolution

    @property
    def inputs(self) -> int:
        return self.groups * math.prod(self.roles.shape[axis] for axis in self.roles.contracted)

    @property
    def _order(self) -> list[int]:
        shape, contracted, channels, *_ = self.roles
        return [*channels, *(axis for axis in range(len(shape)) if axis not in channels + contracted), *contracted]

    def unnamed(self) -> "InputLayout":
        """So that layers of one shape share a compiled program."""
        return self._replace(view=self.view._replace(path=""))

    def input_rows(self, weight: Array) -> Array:
        """The weight as [values that meet one input, inputs]."""
        by_group = weight.transpose(self._order).reshape(self.groups, -1, self.inputs // self.groups)
        return by_group.swapaxes(0, 1).reshape(-1, self.inputs)

    def spread(self, vector: Array) -> Array:
        """`[..., inputs]` as `[..., *the weight's shape]`."""
        lead, shape = vector.shape[:-1], [self.roles.shape[axis] for axis in self._order]
        by_group = vector.reshape(*lead, self.groups, 1, -1)
        full = jnp.broadcast_to(by_group, (*lead, self.groups, math.prod(shape) // self.inputs, by_group.shape[-1]))
        return jnp.moveaxis(
            full.reshape(*lead, *shape), range(len(lead), len(lead) + len(shape)), [len(lead) + i for i in self._order]
        )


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
    smooth: float = False  # what its recipe asks for
    skipped: frozenset[Shape] = frozenset()  # the layers of its stack that rules give to other sites
    blocked: int = -1  # which pair of contracted axes the blocks of both operands run along

    @property
    def smoothing(self) -> str | None:
        """If it is smoothed, the name of the vector."""
        return self.product.attributes.get("smoothing")

    def layers(self) -> list[Shape]:
        return [layer for layer in np.ndindex(self.stack) if layer not in self.skipped]

    @property
    def layout(self) -> InputLayout:
        return InputLayout(self.view, self.stack, self.weight, self.product.params.get("feature_group_count", 1))

    @property
    def is_static(self) -> bool:
        """Whether the activation's grid comes from calibration."""
        return self.activations is not None and not self.activations.dynamic

    @property
    def stack(self) -> Shape:
        """The lengths of the scans over its stacked weight."""
        return tuple(scan.before[0] for scan in self.view.scans)

    @property
    def routing(self) -> tuple[Value, ...]:
        """Of a mixture of experts, the group sizes: its input has the rows sorted by expert. Otherwise empty."""
        return tuple(self.product.inputs[2:])

    @property
    def weight(self) -> Roles:
        return roles(self.product, self.side)._replace(blocked=self.blocked)

    @property
    def activation(self) -> Roles:
        return roles(self.product, 1 - self.side)._replace(blocked=self.blocked)

    @property
    def result_axes(self) -> dict[int, int]:
        """The axes of the result that come from the weight, each with the weight's axis."""
        numbers, weight = self.product.params["dimension_numbers"], self.weight
        if self.product.name != "dot_general":
            return {numbers.out_spec[1]: weight.channels[0]}
        batch = tuple(numbers[1][self.side])
        free = [axis for axis in weight.channels if axis not in batch]
        first = len(self.product.outputs[0].shape) - len(free) if self.side else len(batch)
        return dict(enumerate(batch)) | dict(enumerate(free, first))

    def calibrated(self) -> Activation | None:
        """What `qstate` holds for this site's activation, if anything."""
        if self.activations is None or not self.is_static:
            return None
        counts, _ = self.activation.of_activation(self.activations).layout(self.input.shape)
        return Activation(self.activations, self.stack, tuple(n for n in counts if n != 1), skipped=self.skipped)

    def operands(self, weight: Any, x: Any) -> tuple[Any, Any]:
        return (x, weight) if self.side else (weight, x)

    def input_rows(self, x: Array) -> Array:
        """The activation as [tokens, inputs]."""
        contracted = self.activation.contracted
        return jnp.moveaxis(x, contracted, range(-len(contracted), 0)).reshape(-1, self.layout.inputs)

    def on_input(self, vector: Array) -> Array:
        """`[inputs]` as an array that broadcasts against the activation."""
        shape, contracted, *_ = self.activation
        vector = vector.reshape([shape[axis] for axis in contracted] + [1] * (len(shape) - len(contracted)))
        return jnp.moveaxis(vector, range(len(contracted)), contracted)

    def smoothed(self, x: Array, multiplier: Array) -> Array:
        # The multiplier undoes a factor on the weight. Half of its gradient alone would train it to change the result.
        if self.product.attributes.get("has_frozen_weight"):
            multiplier = lax.stop_gradient(multiplier)
        return (widen(x) * self.on_input(multiplier)).astype(x.dtype)

    @property
    def matrices(self) -> View:
        """The parameter as [G, K, N]: G independent products with K inputs and N outputs."""
        return self.view.then(*self._to_matrices())

    def weight_matrices(self, weight: Array) -> Array:
        return View("", self._to_matrices()).apply(weight)

    def _to_matrices(self) -> tuple[Move, ...]:
        shape, contracted, _, experts, _ = self.weight
        numbers = self.product.params.get("dimension_numbers")
        if self.product.name == "conv_general_dilated":
            order, groups = tuple(numbers.rhs_spec), self.layout.groups  # type: ignore[union-attr]
        else:
            batch = tuple(numbers[1][self.side]) if numbers else experts
            order = *batch, *(axis for axis in range(len(shape)) if axis not in batch + contracted), *contracted
            groups = math.prod(shape[axis] for axis in batch)
        turned, inputs = tuple(shape[axis] for axis in order), self.weight.fan_in
        flat = groups, math.prod(shape) // (groups * inputs), inputs
        swap = Move("transpose", flat, (groups, inputs, flat[1]), (0, 2, 1))
        return Move("transpose", shape, turned, order), Move("reshape", turned, flat), swap

    def gram(self, x: Array, *routing: Array) -> Array:
        """[G, K, K]: `x.T @ x` over each group's tokens. `routing` has the arrays of `self.routing`."""
        x = finite(widen(replicated(x)))
        if self.routing:
            return gram_per_expert(self.input_rows(x), *routing)
        inputs = self.input_matrices(x)
        return jnp.einsum("gkt,gjt->gkj", inputs, inputs, precision="highest")

    def input_matrices(self, x: Array) -> Array:
        """The activation of a site with no routing as [G, K, tokens], to match `weight_matrices`."""
        params, numbers = self.product.params, self.product.params["dimension_numbers"]
        if self.product.name == "dot_general":
            return _matrices(x, numbers[1][1 - self.side], numbers[0][1 - self.side])
        window = [self.weight.shape[axis] for axis in numbers.rhs_spec[2:]]
        options = (params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
        patches = lax.conv_general_dilated_patches(x.transpose(numbers.lhs_spec), window, *options)
        return patches.swapaxes(0, 1).reshape(params["feature_group_count"], self.weight.fan_in, -1)


def row_name(name: str, layer: Shape) -> str:
    """A layer of a stack, as the report and rules name it. A site for one layer has that name already."""
    return name if not layer or name.endswith(str(list(layer))) else f"{name}{list(layer)}"


def _matrices(x: Array, batch: Shape, contracted: Shape) -> Array:
    parts = batch, contracted, [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    sizes = [math.prod(x.shape[axis] for axis in part) for part in parts]
    return x.transpose([axis for part in parts for axis in part]).reshape(sizes)

"""What the axes of a product's operands do, and how a parameter is laid out so that its scales follow them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxq.calibrate.spec import Spec
from jaxq.core.granularity import Granularity, Shape, on_axes
from jaxq.graph.moves import Move, View
from jaxq.graph.nodes import Product
from jaxq.ops.shape import reshaped_granularity


class Weight(NamedTuple):
    """How one parameter is stored."""

    spec: Spec
    shape: Shape
    granularity: Granularity
    fan_in: int
    channels: Granularity | None = None  # The granularity of a blockwise expansion's float scales.

    @property
    def counts(self) -> Shape:
        return self.granularity.layout(self.shape)[0]


class Roles(NamedTuple):
    """What an operand's axes do in a product."""

    shape: Shape
    contracted: Shape
    channels: Shape  # A weight's outputs, or an activation's tokens.
    experts: Shape = ()  # These are the expert axes among `channels`. No scale is shared along them.
    blocked: int = -1  # The index in `contracted` of the axis along which blocks run.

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

    def on_contracted(self, vector: Array) -> Array:
        """Reshapes a vector with an entry for each contracted value so that it broadcasts against the operand."""
        return on_axes(vector.reshape([self.shape[axis] for axis in self.contracted]), self.contracted, len(self.shape))

    def block_axes(self) -> list[int]:
        """Lists the choices for a weight's `blocked`. The best is first: its last contracted axis longer than one."""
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


def roles(product: Product, side: int) -> Roles:
    """Returns the roles of one operand. `contracted` is in the product's order, so the two operands' axes pair up."""
    shape = product.inputs[side].shape
    if (axes := product.experts) is not None:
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
    roles: Roles
    groups: int  # A convolution's feature groups.

    @property
    def stack(self) -> Shape:
        return self.view.stack

    @property
    def inputs(self) -> int:
        return self.groups * math.prod(self.roles.shape[axis] for axis in self.roles.contracted)

    @property
    def _order(self) -> list[int]:
        shape, contracted, channels, *_ = self.roles
        return [*channels, *(axis for axis in range(len(shape)) if axis not in channels + contracted), *contracted]

    def unnamed(self) -> "InputLayout":
        """Drops the path, so that layers of one shape share a compiled program."""
        return self._replace(view=self.view.unnamed())

    @property
    def stored_axis(self) -> int | None:
        """The parameter's axis that holds the inputs, if the product sums over that whole axis and no other."""
        (axis, *others), moves = self.roles.contracted, self.view.moves
        is_matrix_product = not others and self.groups == 1 and self.roles.fan_in == self.roles.shape[axis]
        if not is_matrix_product or any(move.kind not in ("scan", "transpose") for move in moves):
            return None
        for move in reversed(moves):
            axis = axis + 1 if move.kind == "scan" else move.detail[axis]
        return axis

    def input_rows(self, weight: Array) -> Array:
        """Reshapes the weight to [the values that multiply one input, inputs]."""
        by_group = weight.transpose(self._order).reshape(self.groups, -1, self.inputs // self.groups)
        return by_group.swapaxes(0, 1).reshape(-1, self.inputs)

    def spread(self, vector: Array) -> Array:
        """Broadcasts a vector of shape `[..., inputs]` to `[..., *the weight's shape]`."""
        lead, shape = vector.shape[:-1], [self.roles.shape[axis] for axis in self._order]
        by_group = vector.reshape(*lead, self.groups, 1, -1)
        full = jnp.broadcast_to(by_group, (*lead, self.groups, math.prod(shape) // self.inputs, by_group.shape[-1]))
        return jnp.moveaxis(
            full.reshape(*lead, *shape), range(len(lead), len(lead) + len(shape)), [len(lead) + i for i in self._order]
        )

    def vector_of(self, spread: Array) -> Array:
        """The reverse of `spread`."""
        lead, (shape, contracted, channels, *_) = spread.ndim - len(self.roles.shape), self.roles
        strides = [1 if axis in contracted else n for axis, n in enumerate(shape)]
        if self.groups > 1:
            strides[channels[0]] //= self.groups
        picked = lax.slice(spread, (0,) * spread.ndim, spread.shape, [1] * lead + strides)
        return picked.transpose(*range(lead), *(lead + axis for axis in self._order)).reshape(*spread.shape[:lead], -1)

    def run_lengths(self, stored_shape: Shape) -> dict[int, int]:
        """For each axis of the stored weight along which `spread` varies, how many neighbours have the same entry."""
        shape, sizes = self.roles.shape, dict.fromkeys(self.roles.contracted, 1)
        if self.groups > 1:
            sizes[self.roles.channels[0]] = shape[self.roles.channels[0]] // self.groups
        for position, move in reversed(list(enumerate(self.view.moves))):
            if move.kind in ("scan", "transpose"):
                sizes = _sizes_before(move, sizes)
            elif move.kind == "slice":
                for axis, (kept, n) in enumerate(zip(move.detail, move.before)):
                    if kept != range(n):
                        sizes[axis] = math.gcd(sizes.get(axis, 0), kept.start, kept.stop) if kept.step == 1 else 1
            elif position == 0 and shape == stored_shape:
                return sizes
            else:
                sizes = _reshaped_runs(sizes, shape, move.before)
            shape = move.before
        return sizes if shape == stored_shape else _reshaped_runs(sizes, shape, stored_shape)


def _sizes_before(move: Move, sizes: dict[int, int]) -> dict[int, int]:
    """Carries the sizes of groups, by axis, back through a scan or a transpose."""
    if move.kind == "scan":
        return {0: 1} | {axis + 1: size for axis, size in sizes.items()}
    return {move.detail[axis]: size for axis, size in sizes.items()}


def _reshaped_runs(sizes: dict[int, int], shape: Shape, new_shape: Shape) -> dict[int, int]:
    """Returns the run lengths after a reshape. If it scatters equal entries, every run has length one."""
    found = reshaped_granularity(shape, *Granularity.of_sizes(sizes).layout(shape), new_shape)
    return dict.fromkeys(range(len(new_shape)), 1) if found is None else group_sizes(found)


def stored_layout(view: View, shape: Shape, granularity: Granularity) -> tuple[Shape, Granularity] | None:
    """The shape and granularity to store a parameter with, so that `view`, of `shape`, has `granularity`.

    That is the parameter's own shape, unless only the result of its first reshape can hold the scales.
    """
    for position, move in reversed(list(enumerate(view.moves))):
        sizes = group_sizes(granularity)
        if move.kind in ("scan", "transpose"):
            sizes = _sizes_before(move, sizes)
        elif move.kind != "reshape":  # A layer that is picked from a stack has scales of its own.
            sizes |= {axis: 1 for axis, n in enumerate(move.after) if n == 1}
        elif (earlier := reshaped_granularity(move.after, *granularity.layout(move.after), move.before)) is not None:
            sizes = {axis: size for axis, size in group_sizes(earlier).items() if size < move.before[axis]}
        else:
            return None if position else (shape, granularity)
        shape, granularity = move.before, Granularity.of_sizes(sizes)
    return shape, granularity


def group_sizes(granularity: Granularity) -> dict[int, int]:
    """The reverse of `Granularity.of_sizes`."""
    return dict.fromkeys(granularity.axes, 1) | dict(granularity.blocks)

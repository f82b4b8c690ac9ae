"""A site as GPTQ sees it: G independent matrix products, each with K inputs and N outputs."""

import math

from jax import Array, lax

from jaxq.graph.moves import Move, View
from jaxq.planning.sites import Site


def matrix_view(site: Site) -> View:
    """The site's parameter as [G, K, N]."""
    return site.view.then(*_moves(site))


def weight_matrices(site: Site, weight: Array) -> Array:
    """Reshapes the product's weight operand to [G, K, N]."""
    return View("", _moves(site)).apply(weight)


def _moves(site: Site) -> tuple[Move, ...]:
    shape, contracted, _, experts, _ = site.weight
    numbers = site.product.params.get("dimension_numbers")
    if site.product.name == "conv_general_dilated":
        order, groups = tuple(site.product.params["dimension_numbers"].rhs_spec), site.layout.groups
    else:
        batch = tuple(numbers[1][site.side]) if numbers and not experts else experts
        order = *batch, *(axis for axis in range(len(shape)) if axis not in batch + contracted), *contracted
        groups = math.prod(shape[axis] for axis in batch)
    turned, inputs = tuple(shape[axis] for axis in order), site.weight.fan_in
    flat = groups, math.prod(shape) // (groups * inputs), inputs
    swap = Move("transpose", flat, (groups, inputs, flat[1]), (0, 2, 1))
    return Move("transpose", shape, turned, order), Move("reshape", turned, flat), swap


def input_matrices(site: Site, x: Array) -> Array:
    """The activation of a site that has no experts, as [G, K, tokens]."""
    params, numbers = site.product.params, site.product.params["dimension_numbers"]
    if site.product.name == "dot_general":
        batch, contracted = numbers[1][1 - site.side], numbers[0][1 - site.side]
        parts = batch, contracted, [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
        sizes = [math.prod(x.shape[axis] for axis in part) for part in parts]
        return x.transpose([axis for part in parts for axis in part]).reshape(sizes)
    window = [site.weight.shape[axis] for axis in numbers.rhs_spec[2:]]
    options = (params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    patches = lax.conv_general_dilated_patches(x.transpose(numbers.lhs_spec), window, *options)
    return patches.swapaxes(0, 1).reshape(params["feature_group_count"], site.weight.fan_in, -1)

"""The vectors of a model's transforms, and what they do to a site's input."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxq.core.jit import compiled
from jaxq.core.rounding import widen
from jaxq.core.transforms import TRANSFORMS
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.roles import Roles


class Vectors(NamedTuple):
    """The vectors of one transform at one site. Each has the shape `[*stack, inputs]`."""

    for_input: Array
    for_weight: Array


SiteVectors: TypeAlias = Mapping[str, Vectors]  # The keys are the transforms' names.


def vectors_of(model: PreparedModel, qstate: Mapping[str, Any]) -> dict[str, SiteVectors]:
    """Returns the vectors of each site that has transforms, under its `input_name`."""
    return {
        site.name: {name: _vectors(qstate[name][site.name], name=name) for name in site.transforms}
        for site in model.inputs.values()
        if site.transforms
    }


@compiled
def _vectors(entry: Mapping[str, Array], *, name: str) -> Vectors:
    return Vectors(*TRANSFORMS[name].vectors(jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), entry)))


def vector_key(input_name: str | None, transform: str) -> str:
    return f"{input_name}/{transform}"


def mixed_axis(transform: str, roles: Roles) -> int | None:
    """The `axis` that a transform gets for an operand."""
    return roles.contracted[0] if TRANSFORMS[transform].mixes_inputs else None


def transformed_input(transform: str, roles: Roles, x: Array, vector: Array) -> Array:
    """Applies one transform to `x`, which has these `roles` in its product. `vector` is for one layer."""
    return (
        TRANSFORMS[transform]
        .on_input(widen(x), roles.on_contracted(vector), mixed_axis(transform, roles))
        .astype(x.dtype)
    )


def after_transforms(transforms: Sequence[str], roles: Roles, x: Array, vectors: SiteVectors) -> Array:
    for transform in transforms:
        x = transformed_input(transform, roles, x, vectors[transform].for_input)
    return x


def before_transforms(transforms: Sequence[str], roles: Roles, x: Array, vectors: SiteVectors) -> Array:
    """The inverse of `after_transforms`."""
    for name in reversed(transforms):
        vector = roles.on_contracted(vectors[name].for_weight)
        x = TRANSFORMS[name].restore_input(widen(x), vector, mixed_axis(name, roles)).astype(x.dtype)
    return x

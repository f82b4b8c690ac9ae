"""A converted model in two forms: as users hold it, and as its graph reads it.

In a `qmodel`, a transformed weight carries its vectors, so that it stands for the model's own weight wherever it goes.
The graph multiplies the codes as they are, and applies each vector to a site's input.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core import granularity
from jaxq.core.devices import replicated
from jaxq.core.granularity import Blocks, Shape, blocks_from_end
from jaxq.core.jit import compiled
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, transforms_of, with_transforms, without_transforms
from jaxq.core.transforms import TRANSFORMS, Carried
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.roles import InputLayout
from jaxq.planning.sites import transforms_of_sites
from jaxq.runtime.transform_vectors import vector_key
from jaxq.runtime.weight_maps import ChannelVectors


class Parts(NamedTuple):
    # The keys are paths. Here a weight that the plan has transformed does not carry its vectors.
    params: dict[str, Any]
    activations: dict[str, QParams]
    vectors: dict[str, Array]  # The inputs' vectors, by `vector_key`.


def as_qmodel(model: PreparedModel, parts: Parts) -> dict[str, Any]:
    carrying = {path: with_vectors(model, path, parts.params[path], parts.vectors) for path in model.transformed}
    return {"params": parts.params | carrying, "activations": parts.activations}


def as_parts(model: PreparedModel, qmodel: Mapping[str, Any]) -> Parts:
    params, vectors = dict(qmodel["params"]), {}
    for path, sites in model.transformed.items():
        q, shape = params[path], model.avals[path].shape
        params[path] = without_transforms(q)
        for carried, vector in transforms_of(q):
            for site in (site for site in sites if carried.name in site.transforms):
                options: dict[str, Any] = {"blocks": carried.blocks, "stored_shape": q.shape, "shape": shape}
                vectors[vector_key(site.name, carried.name)] = _of_site(vector, layout=site.layout.unnamed(), **options)
    return Parts(params, dict(qmodel["activations"]), vectors)


def with_vectors(model: PreparedModel, path: str, q: QTensor, vectors: Mapping[str, Array]) -> QTensor:
    """Attaches to the codes of a transformed weight the vectors of all the sites that read it."""
    transforms, shape = [], model.avals[path].shape
    for name in transforms_of_sites(model.transformed[path]):
        sites = [site for site in model.transformed[path] if name in site.transforms]
        runs = [site.layout.run_lengths(q.shape) for site in sites]
        strides = tuple(min(math.gcd(*(run.get(axis, 0) for run in runs)) or n, n) for axis, n in enumerate(q.shape))
        blocks = blocks_from_end({axis: size for axis, size in enumerate(strides) if size < q.shape[axis]}, q.ndim)
        axis = sites[0].layout.stored_axis if TRANSFORMS[name].mixes_inputs else None
        own = ChannelVectors.of((site.layout, vectors[vector_key(site.name, name)]) for site in sites)
        carried = Carried(name, None if axis is None else axis - q.ndim, blocks)
        transforms.append((carried, _laid_out(own, shape=shape, stored_shape=q.shape, strides=strides)))
    return with_transforms(q, transforms)


@compiled
def _laid_out(vectors: ChannelVectors, *, shape: Shape, stored_shape: Shape, strides: Shape) -> Array:
    whole = jax.tree.map(replicated, vectors).whole(shape).reshape(stored_shape)
    return lax.slice(whole, (0,) * len(strides), stored_shape, strides)


@compiled
def _of_site(vector: Array, *, layout: InputLayout, blocks: Blocks, stored_shape: Shape, shape: Shape) -> Array:
    whole = jnp.broadcast_to(granularity.spread(replicated(vector), blocks, stored_shape), stored_shape)
    return layout.vector_of(layout.view.apply(whole.reshape(shape)))

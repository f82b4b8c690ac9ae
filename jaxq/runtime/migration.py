"""Trees that earlier releases stored under other keys. `tests/runtime/released` has a file from each release."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.qtensor import QTensor, transforms_of
from jaxq.graph.trees import is_qtensor, path_of
from jaxq.planning.prepared import PreparedModel
from jaxq.runtime import validation
from jaxq.runtime.parts import with_vectors
from jaxq.runtime.transform_vectors import vector_key


def migrated(model: PreparedModel, qmodel: Any) -> dict[str, Any]:
    """Returns `qmodel` as this release would hold it."""
    validation.check_is_qmodel(qmodel)
    arrays = _with_carried_smoothing(model, _with_whole_qtensors(model, qmodel["params"]))
    return {"params": arrays, "activations": qmodel["activations"]}


def _with_whole_qtensors(model: PreparedModel, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each QTensor of `params` as this plan holds it: whole, or as leaves such as `w/int_repr`.

    Up to format version 2, the type of the tensor's scales decided between the two.
    """
    arrays = dict(stored)
    with carriers_are_leaves(False):
        for path, like in zip(model.avals, model.example.params.arrays):
            keys = list(_leaves(path, like)) if is_qtensor(like) and path not in arrays else []
            if keys and all(key in arrays for key in keys):
                arrays[path] = jax.tree.unflatten(jax.tree.structure(like), map(arrays.pop, keys))
        for path in [path for path, x in arrays.items() if is_qtensor(x) and f"{path}/int_repr" in model.avals]:
            arrays |= _leaves(path, arrays.pop(path))
    return arrays


def _with_carried_smoothing(model: PreparedModel, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Moves each site's smoothing vector into its weight's QTensor.

    Files of format versions 1 and 2 hold it as an array beside the weight, under `<site>/smoothing`.
    """
    arrays = dict(stored)
    for path, sites in model.transformed.items():
        q = arrays.get(path)
        shapes = {vector_key(s.name, name): (*s.layers.stack, s.layout.inputs) for s in sites for name in s.transforms}
        has_vectors = all(
            key not in model.avals and np.shape(arrays.get(key, 0)) == shape for key, shape in shapes.items()
        )
        if has_vectors and isinstance(q, QTensor) and q.size == model.avals[path].size and not transforms_of(q):
            arrays[path] = with_vectors(model, path, q, {key: arrays.pop(key) for key in shapes})
    return arrays


def _leaves(path: str, q: QTensor) -> dict[str, Any]:
    return {f"{path}/{path_of(keys)}": leaf for keys, leaf in jax.tree.leaves_with_path(q)}

"""Trees that earlier releases stored under other keys. `tests/model/released` has a file from each release."""

from typing import Any

import jax

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.qtensor import QTensor
from jaxq.model import validation
from jaxq.model.prepared import PreparedModel
from jaxq.model.trees import is_qtensor, path_of


def migrated(model: PreparedModel, qmodel: Any) -> dict[str, Any]:
    """`qmodel` with each QTensor of `params` as this plan holds it: whole, or as leaves such as `w/int_repr`.

    Earlier releases chose between the two by the type of the tensor's scales.
    """
    validation.check_is_qmodel(qmodel)
    arrays = dict(qmodel["params"])
    with carriers_are_leaves(False):
        for path, like in zip(model.avals, model.example_params.arrays):
            keys = list(_leaves(path, like)) if is_qtensor(like) and path not in arrays else []
            if keys and all(key in arrays for key in keys):
                arrays[path] = jax.tree.unflatten(jax.tree.structure(like), map(arrays.pop, keys))
        for path in [path for path, x in arrays.items() if is_qtensor(x) and f"{path}/int_repr" in model.avals]:
            arrays |= _leaves(path, arrays.pop(path))
    return {"params": arrays, "activations": qmodel["activations"]}


def _leaves(path: str, q: QTensor) -> dict[str, Any]:
    return {f"{path}/{path_of(keys)}": leaf for keys, leaf in jax.tree.leaves_with_path(q)}

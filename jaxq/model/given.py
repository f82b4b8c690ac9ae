"""Weights that are QTensors in `params` already, as a loaded checkpoint has them. To `fn` they look like floats."""

import collections
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.core.qtensor import QTensor, order_of, stored_codes
from jaxq.core.sizes import is_symbolic
from jaxq.core.warn import warn
from jaxq.model.mistakes import listed
from jaxq.model.state import state_paths
from jaxq.model.trees import Partitioned, is_qtensor, partition, path_of

if TYPE_CHECKING:
    from jaxq.model.prepared import PreparedModel


def as_floats_or_tensors(params: Any, prepare: Callable[[Collection[str]], "PreparedModel"]) -> "PreparedModel":
    """`prepare` takes the paths whose QTensors `fn` is to see as floats. A function may also be written for QTensors.

    One that runs either way, as `x @ w` does, keeps getting plain integer tensors as they are, since the layout of
    the models that were saved from it depends on that.
    """
    tensors = {path_of(keys): x for keys, x in jax.tree.leaves_with_path(params, is_qtensor) if is_qtensor(x)}
    state = state_paths(partition(params, "params").structure) if tensors else ()
    if not (given := [path for path in tensors if f"{path}/int_repr" not in state]):
        return prepare(())
    first, second = ([], given) if all(_is_plain(tensors[path]) for path in given) else (given, [])
    try:
        model = prepare(first)
    except Exception as error:  # whatever fn raises when it gets the other kind
        try:
            return prepare(second)
        except Exception:
            if "QTensor" in str(error):  # then the second error is the one that tells what is wrong
                raise
        raise
    if missed := [] if first else _with_activations(prepare, given):
        warn(
            f"fn multiplies the QTensors {listed(missed)} itself, so the recipe leaves their activations in float. "
            "To have it quantize those too, write jnp.matmul or jnp.einsum in place of `@`."
        )
    return model


def _with_activations(prepare: Callable[[Collection[str]], "PreparedModel"], given: list[str]) -> list[str]:
    """The tensors whose activations the recipe would quantize, if `fn` saw them as floats."""
    try:
        uses = prepare(given).uses
    except Exception:
        return []
    return [path for path in given if any(uses.get(path, ()))]


def _is_plain(q: QTensor) -> bool:
    return q.dtype.is_integer and q.scale_dtype == jnp.float32 and order_of(q) is None


def float_type(params: Partitioned, call: Partitioned) -> Any:
    """The type that a given weight seems to have: that of most values in the other parameters and the arguments."""
    sizes = collections.Counter[Any]()
    for x in (x for x in params.arrays + call.arrays if not is_qtensor(x) and jnp.issubdtype(x.dtype, jnp.floating)):
        sizes[jax.dtypes.canonicalize_dtype(x.dtype)] += 1 if is_symbolic(*x.shape) else x.size
    return max(sizes, key=sizes.__getitem__, default=np.dtype(np.float32))


def traced_in_place_of(stored: Any, aval: jax.ShapeDtypeStruct) -> Any:
    """For a QTensor, the floats of `aval`. Anything else stays."""
    if not isinstance(stored, QTensor):
        return stored
    codes = jax.typeof(stored_codes(stored))
    keeps_sharding = codes.sharding.mesh.explicit_axes and codes.ndim == aval.ndim
    return aval.update(sharding=codes.sharding) if keeps_sharding else aval

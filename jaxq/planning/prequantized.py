"""Weights that are QTensors in `params` already, as a loaded checkpoint has them. To `fn` they look like floats."""

import collections
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.core.arguments import as_qtensor
from jaxq.core.checks import is_tracer
from jaxq.core.qtensor import QTensor, stored_codes
from jaxq.core.sizes import is_symbolic
from jaxq.graph.import_jaxpr import import_jaxpr
from jaxq.graph.model_state import state_paths
from jaxq.graph.moves import View
from jaxq.graph.origins import find_origins
from jaxq.graph.trace import trace
from jaxq.graph.trees import Partitioned, is_qtensor, partition, path_of


def partition_params(fn: Callable[..., Any], params: Any, call: Partitioned) -> Partitioned:
    """Partitions `params` with each QTensor weight as one array, or as its leaves if `fn` is written for QTensors."""
    as_leaves = partition(params, "params")
    tensors = [path_of(keys) for keys, x in jax.tree.leaves_with_path(params, is_qtensor) if is_qtensor(x)]
    state = frozenset(state_paths(as_leaves.structure) if tensors else ())
    if not (prequantized := {path for path in tensors if f"{path}/int_repr" not in state}):
        return as_leaves
    whole = partition(params, "params", prequantized)
    return as_leaves if _is_written_for_qtensors(fn, whole, call, prequantized, state) else whole


def _is_written_for_qtensors(
    fn: Callable[..., Any], params: Partitioned, call: Partitioned, prequantized: set[str], state: frozenset[str]
) -> bool:
    """Whether `fn` hands a `prequantized` weight to one of jaxq's ops, or reads an attribute only a QTensor has."""
    try:
        graph = import_jaxpr(trace(fn, as_floats(params, call), call, state).jaxpr)
    except AttributeError as error:
        if is_tracer(error.obj) and hasattr(QTensor, error.name or ""):
            return True
        raise
    except TypeError as error:
        # Ops such as `dequantize` refuse a float array, and they all do so in `as_qtensor`.
        if any(frame.f_code is as_qtensor.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            return True
        dtype = float_type(params, call)
        error.add_note(f"fn saw the QTensors of params as {dtype}, like most of its other floats. It may cast them.")
        raise
    # Ops such as `matmul` take a float array too, so the graph has to show that they got one.
    paths = dict(zip(graph.inputs, params.structure.paths()))
    origins = find_origins(graph, paths)
    read = (origins.get(value) for node in graph.walk() if node.in_jaxq_op for value in node.inputs)
    return any(isinstance(origin, View) and origin.path in prequantized for origin in read)


def as_floats(params: Partitioned, call: Partitioned) -> Partitioned:
    """`params` as `fn` sees them."""
    dtype = float_type(params, call)
    floats = [traced_in_place_of(x, jax.ShapeDtypeStruct(x.shape, dtype)) for x in params.arrays]
    return Partitioned(floats, params.structure)


def float_type(params: Partitioned, call: Partitioned) -> Any:
    """Returns the float type that `fn` sees for a prequantized weight.

    It is the type that most values have among the other parameters and the arguments.
    """
    sizes = collections.Counter[Any]()
    for x in (x for x in params.arrays + call.arrays if not is_qtensor(x) and jnp.issubdtype(x.dtype, jnp.floating)):
        sizes[jax.dtypes.canonicalize_dtype(x.dtype)] += 1 if is_symbolic(*x.shape) else x.size
    return max(sizes, key=sizes.__getitem__, default=np.dtype(np.float32))


def traced_in_place_of(stored: Any, aval: jax.ShapeDtypeStruct) -> Any:
    """Returns the abstract float array to trace in the place of a QTensor. Anything else is returned as it is."""
    if not isinstance(stored, QTensor):
        return stored
    codes = jax.typeof(stored_codes(stored))
    keeps_sharding = codes.sharding.mesh.explicit_axes and codes.ndim == aval.ndim
    return aval.update(sharding=codes.sharding) if keeps_sharding else aval

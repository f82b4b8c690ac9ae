"""Quantizing a stack of weights a layer at a time, inside the checkpointed body of the scan over it.

Training would otherwise round the whole stack first, and keep several float copies of it for the backward pass. Inside
a checkpoint, the backward pass recomputes each layer's codes instead. They are the codes that `convert` makes.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.qtensor import QTensor, QTensorStatic, packing_of, unflatten_qtensor
from jaxq.graph.nodes import Checkpoint, Graph, Node, Scan, Value, While
from jaxq.ops.shape import batched
from jaxq.planning.roles import Weight
from jaxq.runtime.fusion_barrier import in_memory
from jaxq.runtime.qstate import Entry, as_stored, converted_weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LateWeight:
    """Stands for a stack of codes. A scan slices it, and the op that reads a layer converts that."""

    floats: Array
    entry: Entry
    weight: Weight = dataclasses.field(metadata={"static": True})
    layout: QTensorStatic = dataclasses.field(metadata={"static": True})  # One layer's codes get this layout.

    @classmethod
    def of(cls, floats: Array, entry: Entry, weight: Weight, codes: QTensor) -> "LateWeight | None":
        """Returns None if a layer's codes depend on other layers, through a shared scale or a shared byte."""
        packing = packing_of(codes)
        shares_bytes = packing is not None and (packing.flattened is not None or packing.axis == -codes.ndim)
        has_own_scales = all(leaf.shape[:1] == weight.shape[:1] for leaf in jax.tree.leaves(entry))
        if shares_bytes or not has_own_scales or weight.spec.scale_dtype == jnp.float8_e4m3fn:
            return None
        return cls(as_stored(floats, weight), entry, weight, batched(codes)._static)


class ReadsCodes(Node):
    """A node that passes its inputs through `as_codes`, and so can read a `LateWeight`."""


def as_codes(x: Any) -> Any:
    """Converts one layer of a `LateWeight`. Anything else is returned as it is."""
    if not isinstance(x, LateWeight):
        return x
    floats, entry = jax.tree.map(lambda leaf: leaf[None], (x.floats, x.entry))
    q = converted_weight(floats, entry, weight=x.weight._replace(shape=floats.shape))
    # The barrier hides from XLA how the codes were made, so that it compiles their readers as it does in `infer`.
    leaves = jax.tree.map(lambda leaf: lax.optimization_barrier(leaf[0]), (q._data, *q._leaves))
    return unflatten_qtensor(x.layout, in_memory(leaves))


def read_under_checkpoints(graph: Graph) -> set[Value]:
    """Finds the operands of scans whose slices are read only inside checkpoints, and once for each layer."""
    found = set()
    for scan in graph.find(Scan):
        (body,), elsewhere = scan.regions, set(_read_elsewhere(scan.regions[0], False))
        found |= {operand for operand, own in zip(scan.inputs, body.inputs) if own not in elsewhere}
    return found


def _read_elsewhere(region: Graph, in_checkpoint: bool) -> Iterator[Value]:
    yield from region.outputs
    for node in region.nodes:
        if isinstance(node, Scan | While):
            yield from node.reads()
        elif not (in_checkpoint and isinstance(node, ReadsCodes)):
            yield from node.inputs
            for inner in node.regions:
                yield from _read_elsewhere(inner, in_checkpoint or isinstance(node, Checkpoint))

"""Linear resizing. JAX writes it as a product with a constant matrix per axis, recognised here by its values."""

import jax
import numpy as np
from jax.extend.core import primitives

from jaxq.core.sizes import is_symbolic
from jaxq.graph.evaluate import evaluate
from jaxq.graph.nodes import Node, Value
from jaxq.graph.uses import Uses
from jaxq.planning.integer.ops import IntegerOp


def linear_resize(node: Node, uses: Uses) -> IntegerOp | None:
    if node.name != "dot_general" or (source := next(filter(uses.is_activation, node.inputs), None)) is None:
        return None
    # `order` has the source's axis that is now at each position.
    shape, order = list(source.shape), list(range(len(source.shape)))
    nodes, antialias, seen = [], {False, True}, set()
    for x, reader in (source, node), *uses.following(node):
        if reader.name == "transpose":
            order = [order[axis] for axis in reader.params["permutation"]]
        elif (found := _along_one_axis(reader, x, uses)) and antialias & found[2] and order[found[0]] not in seen:
            axis, antialias = order.pop(found[0]), antialias & found[2]
            shape[axis], order = found[1], [*order, axis] if reader.inputs[0] is x else [axis, *order]
            seen.add(axis)
        else:
            break
        nodes.append(reader)
    if not nodes:
        return None
    resized = Value(nodes[-1].outputs[0].aval.update(shape=tuple(shape)))
    turn = Node([resized], nodes[-1].outputs, primitive=primitives.transpose_p, params={"permutation": tuple(order)})
    return IntegerOp("resize", nodes, [source], [resized], {"antialias": min(antialias)}, moves=[turn])


def _along_one_axis(node: Node, x: Value, uses: Uses) -> tuple[int, int, set[bool]] | None:
    """If `node` resizes `x`, returns the axis, its new length, and the `antialias` settings that give its matrix."""
    if node.name != "dot_general":
        return None
    side = int(node.inputs[0] is x)
    matrix, (contracted, batch) = node.inputs[side], node.params["dimension_numbers"]
    if batch[0] or len(contracted[0]) != 1 or len(matrix.shape) != 2 or is_symbolic(*matrix.shape) or 0 in matrix.shape:
        return None
    if (graph := uses.computation(matrix)) is None or graph.inputs or not matrix.is_float:
        return None
    tolerance = 1e-5 if matrix.dtype.itemsize >= 4 else 1e-2
    with jax.ensure_compile_time_eval():
        weights = np.moveaxis(np.asarray(evaluate(graph, {})[0][0], np.float32), contracted[side][0], 0)
        if not np.allclose(weights.sum(0), 1, atol=tolerance):
            return None
        eye = np.eye(len(weights), dtype=np.float32)
        tried = {antialias: jax.image.resize(eye, weights.shape, "linear", antialias) for antialias in (False, True)}
    settings = {antialias for antialias, wanted in tried.items() if np.allclose(weights, wanted, atol=tolerance)}
    return (contracted[1 - side][0], weights.shape[1], settings) if settings else None

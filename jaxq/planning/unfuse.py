"""A product with concatenated weights, as in a fused LSTM cell, rewritten as one product for each of them."""

import dataclasses
from collections.abc import Mapping

from jaxq.graph.moves import View
from jaxq.graph.nodes import Graph, Node, Value
from jaxq.graph.origins import Origin
from jaxq.ops.dot_lowering import result_sources
from jaxq.planning.context import Context
from jaxq.planning.recipe import rule_for


def unfuse(graph: Graph, origins: Mapping[Value, Origin], context: Context) -> Graph:
    def is_stored_in_float(joined: Node) -> bool:
        """Whether a stored model has the concatenated weights in float.

        The product then stays whole, because a full-integer model's other ops are named after it.
        """
        paths = {view.path for view in map(origins.get, joined.inputs) if isinstance(view, View)}
        wanted = {path for path in paths if rule_for(context.recipe, path, path)[1]}
        return bool(wanted) and wanted <= context.stored.left_out

    nodes = [node for node in graph.walk() if node.name != "concatenate" or not is_stored_in_float(node)]
    makers = {value: node for node in nodes for value in node.outputs}
    return graph.rewritten(lambda node: _unfused(node, makers, origins))


def _unfused(product: Node, makers: Mapping[Value, Node], origins: Mapping[Value, Origin]) -> list[Node]:
    def is_weight(value: Value) -> bool:
        return isinstance(origins.get(value), View)

    for side in (1, 0) if product.name == "dot_general" else ():
        chain = [makers.get(product.inputs[side])]
        while chain[0] is not None and chain[0].name in ("convert_element_type", "pvary"):
            chain.insert(0, makers.get(chain[0].inputs[0]))
        joined, *casts = chain
        if joined is None or joined.name != "concatenate":
            continue
        axis = _result_axis(product, side, joined.params["dimension"])
        if axis is not None and all(map(is_weight, joined.inputs)) and not is_weight(product.inputs[1 - side]):
            return _product_per_part(product, side, joined, list(filter(None, casts)), axis)
    return [product]


def _result_axis(product: Node, side: int, axis: int) -> int | None:
    """Where an operand's axis lands in the result, unless it is contracted or is a batch axis."""
    sources = result_sources(product.params["dimension_numbers"], *(len(x.shape) for x in product.inputs))
    return sources.index([(side, axis)]) if [(side, axis)] in sources else None


def _product_per_part(product: Node, side: int, joined: Node, casts: list[Node], axis: int) -> list[Node]:
    nodes, results, (whole,) = [], [], product.outputs
    for part in joined.inputs:
        for cast in casts:
            cast_part = Value(cast.outputs[0].aval.update(shape=part.shape))
            nodes.append(dataclasses.replace(cast, inputs=[part], outputs=[cast_part]))
            part = cast_part
        shape = *whole.shape[:axis], part.shape[joined.params["dimension"]], *whole.shape[axis + 1 :]
        results.append(Value(whole.aval.update(shape=shape)))
        operands = [product.inputs[0], part] if side else [part, product.inputs[1]]
        nodes.append(dataclasses.replace(product, inputs=operands, outputs=results[-1:]))
    return [*nodes, dataclasses.replace(joined, inputs=results, outputs=[whole], params={"dimension": axis})]

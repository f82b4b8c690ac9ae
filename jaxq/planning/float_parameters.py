"""Why a parameter that is not any product's weight stays in float. Users expect some of those to be quantized."""

from collections.abc import Iterator, Mapping

from jaxq.graph.moves import View
from jaxq.graph.nodes import Graph, Lookup, Node, Opaque, Product, Value
from jaxq.graph.origins import Computed, Origin
from jaxq.planning.context import Context
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import rule_for
from jaxq.planning.sites import FloatProduct, SiteProduct


def float_parameters(
    graph: Graph, origins: Mapping[Value, Origin], context: Context, float_experts: Mapping[str, Reason]
) -> dict[str, InFloat]:
    """Finds, by path, the parameters that are looked up, go into a computed weight, or multiply another parameter.

    Each gets the reason that belongs to its last such use.
    """

    def uses(node: Node) -> Iterator[InFloat]:
        if isinstance(node, SiteProduct | FloatProduct) and (candidate := node.candidate):
            for path in candidate.weight.paths[1:] if isinstance(candidate.weight, Computed) else ():
                yield InFloat(path, Reason.WEIGHT_INPUT, (candidate.path,))
            if isinstance(candidate.other, View):
                yield InFloat(candidate.other.path, Reason.OTHER_OPERAND, (candidate.path,))
        elif isinstance(node, Lookup) and isinstance(table := origins.get(node.inputs[0]), View):
            yield _looked_up(table.path, context, float_experts)
        elif isinstance(node, Opaque) and _hides_products(node):
            for value in node.inputs:
                if isinstance(view := origins.get(value), View) and len(value.shape) > 1:
                    yield InFloat(view.path, Reason.INSIDE_OPAQUE, (node.name,))

    return {entry.site: entry for node in graph.walk() for entry in uses(node)}


def _looked_up(path: str, context: Context, float_experts: Mapping[str, Reason]) -> InFloat:
    glob, recipe = rule_for(context.recipe, path, path)
    if recipe is None:
        return InFloat(path, Reason.RULE, (glob,))
    return InFloat(
        path, Reason.NOT_STORED if path in context.stored.left_out else float_experts.get(path, Reason.LOOKED_UP)
    )


def _hides_products(node: Opaque) -> bool:
    """Whether an op has products inside that its operands cannot be followed to, as a Pallas kernel does."""
    return any(region.find(Product) for region in node.regions if any(i is None for i, _ in region.bindings))

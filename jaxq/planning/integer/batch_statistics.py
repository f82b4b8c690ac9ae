"""Find the batch norms that follow a product and update their statistics, as they do in training.

Such a norm runs in float, but the model is rounded only where it will be once the norm is folded. The result gets one
grid, after the norm and any relu. The weight has a scale for each channel, so its codes are the same before and after
folding multiplies that channel by a factor.
"""

import math
from collections.abc import Collection, Iterable

from jaxq.core.granularity import Shape
from jaxq.graph.nodes import ControlFlow, Node, Product, Value
from jaxq.graph.uses import Uses, rearranges
from jaxq.planning.integer.find_folds import channels_after, channels_of, step_of
from jaxq.planning.integer.forms import take_in_clamps
from jaxq.planning.integer.ops import IntegerOp, UpdatingNorm


def updating_norm(op: IntegerOp, uses: Uses, guards: Collection[Value]) -> UpdatingNorm | None:
    """Returns the batch norm that reads the result of a site's op, if there is one."""
    if op.site is None or op.site.stored.spec.granularity == "tensor" or op.site.view.has_traced_index:
        return None
    channels: Shape | None = channels_of(op.site)
    for move in op.moves:
        channels = None if channels is None else channels_after(channels, move)
    if channels is None or (division := _division(op.outputs[0], channels, uses)) is None:
        return None
    tail = IntegerOp("batch_norm", [_last_step(*division, uses)], [], [])
    count = math.prod(op.outputs[0].shape[axis] for axis in channels)
    if (nodes := _nodes_of_norm(op.nodes[-1], tail.nodes[0], count, uses)) is None:
        return None
    take_in_clamps(tail, uses, guards)
    return UpdatingNorm(frozenset(nodes).union(tail.nodes), tail.outputs[0])


def _division(x: Value, channels: Shape, uses: Uses) -> tuple[Node, Shape] | None:
    """Follows `x` through shifts of each channel, to the op that scales each channel by a statistic."""
    for node in uses.readers[x]:
        if node is None or uses.regions[node] is not uses.regions[uses.makers[x]]:
            continue
        step = None if rearranges(node) else step_of(node, x, channels, uses)
        if step and step.scales and uses.is_activation(step.operand):
            return node, channels
        after = channels if step else channels_after(channels, node) if rearranges(node) else None
        if after is not None and (found := _division(node.outputs[0], after, uses)):
            return found
    return None


def _last_step(last: Node, channels: Shape | None, uses: Uses) -> Node:
    """Finds the last of the steps from `last` on that folding will take, such as the norm's own scale and bias."""
    for x, node in uses.following(last):
        if channels is None:
            break
        if rearranges(node):
            channels = channels_after(channels, node)
        elif (step := step_of(node, x, channels, uses)) and not uses.is_activation(step.operand):
            last = node
        else:
            break
    return last


def _nodes_of_norm(product: Node, last: Node, channels: int, uses: Uses) -> set[Node] | None:
    """Collects the nodes of the norm, and those that compute its running statistics.

    A batch norm reads no other activation, and gives out only its result and statistics, which have a value for each
    channel. If it gives out none, it has no running statistics and can never be folded.
    """
    if (nodes := _ancestors([last], product, channels, uses)) is None:
        return None
    seen, waiting, gives_statistics = set(last.outputs), list(product.outputs), False
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        for reader in uses.readers[value]:
            if reader not in nodes:
                if math.prod(value.shape) > channels or isinstance(reader, Product):
                    return None
                gives_statistics = True
            waiting += [] if reader is None or isinstance(reader, ControlFlow) else reader.outputs
    updates = [uses.makers[value] for value in seen.difference(product.outputs)]
    return _ancestors(updates, product, channels, uses) if gives_statistics else None


def _ancestors(ends: Iterable[Node], product: Node, channels: int, uses: Uses) -> set[Node] | None:
    """Finds `ends` and the nodes that they need, back to `product`. Returns None if they read another activation."""
    found, waiting = set[Node](), list(ends)
    while waiting:
        if (node := waiting.pop()) is product or node in found:
            continue
        if isinstance(node, Product | ControlFlow):
            return None
        found.add(node)
        for value in filter(uses.is_activation, node.inputs):
            if (maker := uses.makers.get(value)) and uses.regions[maker] is uses.regions[product]:
                waiting.append(maker)
            elif math.prod(value.shape) > channels:
                return None
    return found

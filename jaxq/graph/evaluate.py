"""Running a graph in JAX. Taps on its values serve calibration, GPTQ and the report."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.devices import varying_like
from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.graph import control_flow
from jaxq.graph.nodes import ControlFlow, Graph, Group, Node, ShardMap, Value

States: TypeAlias = dict[Any, Any]  # The state of each tap, by its key.
# This returns a value's replacement. It runs before any tap sees the value.
Replace: TypeAlias = Callable[[Array, "Scope"], Array]


class Tap(NamedTuple):
    """Sees a value each time that it is computed, and may replace it."""

    key: Any  # Where its state is in `States`.
    counters: tuple[Value, ...]  # The state has a leading axis for each of these scans, and `update` gets one entry.
    update: Callable[[Array, Any, "Scope"], tuple[Array, Any]]  # This returns the new value and the new state.
    then: "Tap | None" = None  # Another tap on the same value.


def evaluate(
    graph: Graph,
    inputs: Mapping[Value, Any],
    taps: Mapping[Value, Tap] | None = None,
    states: States | None = None,
    replacements: Mapping[Value, Replace] | None = None,
) -> tuple[list[Any], States]:
    """Runs the graph, and returns its outputs and the taps' new states."""
    with carriers_are_leaves(True), control_flow.without_scan3():
        return Scope(collections.ChainMap(), taps or {}, replacements or {}).run(graph, inputs, states or {})


@dataclasses.dataclass
class Scope:
    """The values of a region, and of those around it."""

    values: collections.ChainMap[Value, Any]
    taps: Mapping[Value, Tap]
    replacements: Mapping[Value, Replace]
    mesh_axes: tuple[Any, ...] = ()  # These are the axes of the `shard_map`s around the region.

    def __getitem__(self, value: Value) -> Any:
        return self.values[value] if value.constant is None else value.constant

    def layer(self, counters: tuple[Value, ...]) -> tuple[Array, ...]:
        """Returns the current index of each of these scans."""
        return tuple(self[counter] for counter in counters)

    def run(self, region: Graph, inputs: Mapping[Value, Any], states: States) -> tuple[list[Any], States]:
        inner = dataclasses.replace(self, values=self.values.new_child(dict(inputs)))
        for value in region.inputs:
            states = inner._define(value, inner.values.get(value), states)
        for node in region.nodes:
            with node.in_context():
                results, states = inner._results(node, states)
            for value, result in zip(node.outputs, results, strict=True):
                states = inner._define(value, result, states)
        return [inner[value] for value in region.outputs], states

    def _define(self, value: Value, result: Any, states: States) -> States:
        if value in self.replacements:
            result = self.replacements[value](result, self)
        for tap in self._taps_on(value):
            if tap.key in states:
                result, states = self._tapped(tap, result, states)
        self.values[value] = result
        return states

    def _taps_on(self, value: Value) -> Iterator[Tap]:
        tap = self.taps.get(value)
        while tap is not None:
            yield tap
            tap = tap.then

    def _results(self, node: Node, states: States) -> tuple[list[Any], States]:
        inputs = [self[value] for value in node.inputs]
        if not isinstance(node, ControlFlow | Group):
            return node.compute(*inputs), states
        # A loop carries only the states that it changes.
        inside = [inner for region in node.regions for inner in region.regions()]
        values = (v for region in inside for made in (region.inputs, *(n.outputs for n in region.nodes)) for v in made)
        keys = {tap.key for value in values if value not in node.outputs for tap in self._taps_on(value)}
        own = {key: states[key] for key in keys if key in states}
        if isinstance(node, ShardMap):
            # A `shard_map` cannot close over an array that is on a mesh. So the values around it that are no part of
            # the user's function, such as grids and the counters of scans, are passed in.
            around = {key: x for key, x in self.values.items() if not isinstance(key.aval, jax.core.ShapedArray)}
            run = dataclasses.replace(self, mesh_axes=self.mesh_axes + node.axes).run
            results, own = control_flow.run_shard_map(node, inputs, around, own, run)
        elif isinstance(node, ControlFlow):
            results, own = control_flow.run_control_flow(node, inputs, own, self.run)
        else:
            results, own = self.run(node.regions[0], {}, own)
        return results, states | own

    def _tapped(self, tap: Tap, value: Array, states: States) -> tuple[Array, States]:
        layer, state = self.layer(tap.counters), states[tap.key]
        if not layer:
            value, state = self._updated(tap, value, state)
            return value, states | {tap.key: state}
        value, new = self._updated(tap, value, jax.tree.map(lambda leaf: leaf[layer], state))
        return value, states | {tap.key: jax.tree.map(lambda leaf, entry: leaf.at[layer].set(entry), state, new)}

    def _updated(self, tap: Tap, value: Array, state: Any) -> tuple[Array, Any]:
        """Inside `shard_map`, the devices update the state in turn, so that all end with one that saw every shard."""
        if not self.mesh_axes:
            return tap.update(value, state, self)
        device = lax.axis_index(self.mesh_axes)

        def on_own_shard(state: Any) -> tuple[Array, Any]:
            return tap.update(value, jax.tree.map(lambda leaf: varying_like(leaf, device), state), self)

        def turn(whose: Array, state: Any) -> Any:
            def shared(leaf: Array) -> Array:
                return lax.psum(jnp.where(device == whose, leaf, 0), self.mesh_axes).astype(leaf.dtype)

            return jax.tree.map(shared, on_own_shard(state)[1])

        return on_own_shard(state)[0], lax.fori_loop(0, lax.axis_size(self.mesh_axes), turn, state)

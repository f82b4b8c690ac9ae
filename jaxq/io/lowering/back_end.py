"""The interface of a back end: the few ops that layout tracking needs, and a table for all the others."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from jaxq.core.granularity import Shape
from jaxq.graph.nodes import ControlFlow, Graph, Layer, Node, Value
from jaxq.io.lowering.tensor import Tensor


class Unsupported(NotImplementedError):
    """An op cannot be written. The text gives the cause and the fix.

    The translator adds the op, the format and the line of the user's code.
    """

    op = back_end = ""

    def __str__(self) -> str:
        return self.at("") if self.op else self.args[0]

    def at(self, place: str) -> str:
        return f"Cannot write {self.op}{place} in {self.back_end}: {self.args[0]}"


class BackEnd(abc.ABC):
    """A file format that a graph can be written in.

    Each `write_` method adds to the file's graph, and returns its result as the back end's own type of value.

    `dtype` and `shape` are those of the result. Axes are those of the data as it is held.
    """

    name: ClassVar[str]  # The format's name in error messages.
    # Maps a primitive's name or a node's class to a function of `(back end, node, *inputs)`, which returns a tensor or
    # a list of them.
    ops: ClassVar[dict[Any, Callable[..., Any]]]
    # When these are folded, a pending broadcast of their constants stays pending.
    elementwise_ops: ClassVar[Collection[str]] = ()
    free_ops: ClassVar[Collection[str]] = ()  # These write no node for constant inputs, so they are never folded.
    scope = ""  # The site that is being written, which prefixes the names of nodes.

    @abc.abstractmethod
    def write_constant(self, array: Any, name: str) -> Any: ...

    @abc.abstractmethod
    def write_weight(self, x: Tensor) -> Any:
        """Write a tensor whose data is a QTensor, and return its real values."""

    @abc.abstractmethod
    def write_transpose(self, data: Any, dtype: Any, shape: Shape, permutation: Sequence[int]) -> Any: ...

    @abc.abstractmethod
    def write_reshape(self, data: Any, dtype: Any, shape: Shape) -> Any: ...

    @abc.abstractmethod
    def write_broadcast(self, data: Any, dtype: Any, shape: Shape, old_shape: Shape) -> Any: ...

    @abc.abstractmethod
    def write_slice(self, data: Any, dtype: Any, shape: Shape, cuts: Mapping[int, tuple[Any, Any, int]]) -> Any:
        """Write a slice. `cuts` maps each sliced axis to its start, stop and step."""

    @abc.abstractmethod
    def write_concatenation(self, parts: list[Any], dtype: Any, shape: Shape, axis: int) -> Any: ...

    def write_control_flow(self, node: ControlFlow, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        """Write a loop or a branch that was not unrolled, and return its `wanted` results."""
        raise Unsupported("it has no loops or branches. Unroll it in fn.")

    def write_layer(self, node: Layer, inputs: list[Tensor], graph: Graph) -> Tensor | None:
        """Write a recognised layer of `graph` as one op, or return None to have its primitives written instead."""
        return None

    def check_types(self, node: Node) -> None:  # noqa: B027
        """A hook that may raise `Unsupported` just before an entry of `ops` is called."""

    # `Translator` provides the rest.

    @abc.abstractmethod
    def run(self, nodes: list[Node], given: Mapping[Value, Any], outputs: list[Value]) -> list[Any]:
        """Write those of `nodes` that `outputs` need."""

    @abc.abstractmethod
    def call(self, fn: Callable[..., Any], *inputs: Tensor) -> Any:
        """Trace and translate a JAX function. The result has a tensor for each array that `fn` returns."""

    @abc.abstractmethod
    def layer(self, counters: tuple[Value, ...]) -> str:
        """The current steps of these unrolled scans as a suffix for names, such as "[3]"."""

"""Calibration batches, and the calls that they stand for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxq.core.warn import warn
from jaxq.graph.trees import Partitioned, partition, sketch

T = TypeVar("T")

_MANY_SHAPES = 32  # Each shape of batch compiles the model again, so this many shapes give a warning.


class Batch:
    """One batch of a model's arguments, with the positions of its padding.

    Whatever takes batches accepts it, such as `Plan.calibrate`, `gptq` and `report`.

    Args:
        *args: The arguments of the model after `params`.
        padding: Booleans over the leading axes of the first argument, true at padding. Those rows count in no range,
            Hessian or error. The model does not get this array, so pass it its own mask as well.
        **kwargs: Keywords of the model for this batch. They override those given to the method and to `prepare`.

    Examples:
        >>> w, x = jnp.ones((2, 2)), jnp.array([[1.27, -1.0], [500.0, 500.0]])
        >>> plan = jaxq.prepare(lambda w, x: x @ w, w, x)
        >>> qstate = plan.calibrate(w, [jaxq.Batch(x, padding=jnp.array([False, True]))])
        >>> round(float(plan.convert(w, qstate)["activations"]["params"].scale), 4)
        0.01
    """

    def __init__(self, /, *args: Any, padding: ArrayLike | None = None, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.padding = None if padding is None else _checked_padding(padding, args)


def _checked_padding(padding: Any, args: tuple[Any, ...]) -> Any:
    padding = padding if isinstance(padding, jax.Array) else np.asarray(padding)
    if padding.dtype != bool:
        raise TypeError(
            f"padding must be boolean and true at padding, got {padding.dtype}. "
            "For an attention mask that is 1 at real tokens, write padding=mask == 0."
        )
    shapes = [x.shape for x in partition(args[:1], "Batch").arrays]
    if not shapes:
        raise TypeError("padding marks rows of the first argument, which holds no array. Write Batch(x, padding=...).")
    if wrong := [shape for shape in shapes if shape[: padding.ndim] != padding.shape]:
        raise ValueError(
            f"padding has shape {padding.shape}, but the first argument has an array of shape {wrong[0]}. "
            "Give it the leading axes of each array there, such as [batch, length]."
        )
    return padding


def refuse_batch(args: tuple[Any, ...]) -> None:
    if any(isinstance(arg, Batch) for arg in args):
        raise TypeError(
            "A Batch was given as one of fn's arguments. It stands for all of them, and only where batches are "
            "asked for. Write [Batch(x)] for batches, and pass x itself to prepare, apply and infer."
        )


def iterable(batches: Iterable[Any]) -> Iterable[Any]:
    if isinstance(batches, jax.Array | np.ndarray | Mapping | Batch) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of argument tuples, got {sketch(batches)}. Write [(x,)].")
    return batches


def listed_calls(calls: Iterable[T]) -> list[T]:
    if not (calls := list(calls)):
        raise ValueError("batches is empty. Pass at least one tuple of arguments (a generator is read only once).")
    return calls


def as_batch(batch: Any) -> Batch:
    """Converts a tuple or a list of arguments to a Batch. Any other object is taken as the only argument."""
    return batch if isinstance(batch, Batch) else Batch(*batch) if isinstance(batch, tuple | list) else Batch(batch)


def call_of(batch: Any, kwargs: Mapping[str, Any]) -> Partitioned:
    """Returns the call that a batch stands for. Its padding, if it has any, becomes the call's last array."""
    batch = as_batch(batch)
    refuse_batch(batch.args)
    call = partition((batch.args, {**kwargs, **batch.kwargs}), "batches")
    if batch.padding is None:
        return call
    return Partitioned([*call.arrays, batch.padding], call.structure._replace(padding=True))


def warn_of_many_shapes(calls: Iterable[Partitioned]) -> Iterator[Partitioned]:
    """Yields `calls` lazily, so that the warning comes before the remaining shapes have been compiled."""
    seen = set()
    for call in calls:
        if (shapes := tuple(x.shape for x in call.arrays)) not in seen:
            seen.add(shapes)
            if len(seen) == _MANY_SHAPES:
                warn(
                    "The batches have many shapes, and the model is compiled for each. Pad them to a few lengths as "
                    "the model expects, and mark the padding with jaxq.Batch(x, padding=...)."
                )
        yield call


def arrays_in_first_argument(call: Partitioned) -> int:
    args, _ = call.structure.skeleton()
    return sum(call.structure.others[number] is None for number in jax.tree.leaves(args[:1]))

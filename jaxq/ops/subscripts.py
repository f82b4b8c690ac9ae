"""Parsing einsum's subscripts."""

import functools
import string
from typing import NamedTuple

from jaxq.core.granularity import Shape


class Labels(NamedTuple):
    """A label for every axis of two operands and their result."""

    a: tuple[str | int, ...]
    b: tuple[str | int, ...]
    result: tuple[str | int, ...]


@functools.lru_cache(maxsize=1024)
def parse(subscripts: str, a_shape: Shape, b_shape: Shape) -> Labels:
    """Label every axis with its letter. Axes under `...` get negative numbers, counted from the end."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    misfit = f"subscripts {subscripts!r} do not fit a of shape {a_shape} and b of shape {b_shape}"
    refusal = ValueError(f"{misfit}. Write two terms with one letter per axis, as in 'bk,kn->bn'.")

    def labels(term: str, ndim: int) -> tuple[str | int, ...]:
        before, dots, after = term.partition("...")
        unnamed = ndim - len(before + after)
        if unnamed < 0 or (unnamed and not dots) or not set(before + after) <= set(string.ascii_letters):
            raise refusal
        return (*before, *range(-unnamed, 0), *after)

    if inputs.count(",") != 1:
        raise refusal
    a, b = map(labels, inputs.split(","), (len(a_shape), len(b_shape)))
    lengths: dict[str | int, int] = {}
    for label, length in zip(a + b, a_shape + b_shape):
        if length != 1 and lengths.setdefault(label, length) != length:
            raise ValueError(f"{misfit}: {lengths[label]} meets {length}. Make paired axes equal, or 1.")
    letters = [label for label in a + b if isinstance(label, str)]
    if not arrow:
        output = "..." + "".join(sorted(label for label in letters if letters.count(label) == 1))
    unnamed = len(set(a + b) - set(letters)) if "..." in output else 0
    result = labels(output, len(output.replace("...", "")) + unnamed)
    if len(set(result)) < len(result) or not set(result) <= set(a + b):
        raise refusal
    return Labels(a, b, result)

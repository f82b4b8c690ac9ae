"""Checks on values that come from a file or a plain dict."""

import contextlib
import numbers
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jaxq.core import checks

T = TypeVar("T")

brief = reprlib.Repr()  # Shortens the values in error messages, which may be huge.
brief.maxlevel, brief.maxstring = 2, 200
_KINDS = {int: "an integer", str: "a string", bool: "true or false", list: "a list", dict: "an object"}


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Start the message of a TypeError or ValueError with the file or tensor that it is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{subject}: {error}") from None


def present(entry: Any, key: str) -> Any:
    if not isinstance(entry, Mapping):
        raise ValueError(f"expected an object with {key!r}, got {brief.repr(entry)}.")
    if entry.get(key) is None:
        raise ValueError(f"{key!r} is missing from {brief.repr(entry)}.")
    return entry[key]


def field(entry: Any, key: str, kind: type[T]) -> T:
    """`entry[key]`, which must be of this JSON type. `8.0` is an integer too."""
    value = present(entry, key)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        raise ValueError(f"{key!r} must be {_KINDS[kind]}, got {brief.repr(value)}.")
    return value


def one_of(entry: Any, key: str, options: Mapping[Any, T]) -> T:
    """Look up `entry[key]` in `options`, and raise a ValueError that lists them if it is not there."""
    if isinstance(value := present(entry, key), list | dict) or value not in options:
        raise ValueError(f"{key!r} must be one of {', '.join(map(repr, options))}, got {brief.repr(value)}.")
    return options[value]


def pair_of_sizes(entry: Any, key: str) -> tuple[int, int]:
    sizes = [field({key: size}, key, int) for size in field(entry, key, list)]
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"{key!r} must give a positive size for the outputs and the inputs, got {brief.repr(sizes)}.")
    return sizes[0], sizes[1]


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{brief.repr(text)} is no regular expression: {error}.") from None


def as_floats(values: Any, name: str) -> np.ndarray:
    """A number, or nested lists of them, as float64."""
    if isinstance(values, np.ndarray | np.generic | jax.Array) and values.dtype.kind in "fiu":
        return np.asarray(values, np.float64)
    array = np.array(values, dtype=object)  # Any other dtype would silently convert "1", True and None to numbers.
    flat = array.ravel()
    if bad := {kind for kind in set(map(type, flat)) if kind is bool or not issubclass(kind, numbers.Real | jax.Array)}:
        found = next(value for value in flat if type(value) in bad)
        raise ValueError(f"{name} must hold numbers, in rows of equal length, got {brief.repr(found)}.")
    try:
        return array.astype(np.float64)
    except OverflowError:
        raise ValueError(f"{name} holds a number too large for a float.") from None


def as_integers(values: Any, name: str, low: int = -(2**31), high: int = 2**31 - 1) -> np.ndarray:
    """Whole numbers from `low` to `high`, as int64."""
    array = as_floats(values, name)
    bad = ~((array >= low) & (array <= high) & (array == np.rint(array)))
    if bad.any():
        raise ValueError(f"{name} must be a whole number from {low} to {high}, got {array[bad][0]:.12g}.")
    return array.astype(np.int64)


def as_scales(values: Any, name: str) -> np.ndarray:
    return checks.as_scale(as_floats(values, name), name, wait=True)

"""Warnings about calls that are legal, but usually a mistake."""

import inspect
import warnings
from collections.abc import Sequence


class QuantizationWarning(UserWarning):
    """Warns of a call that is legal but probably does not do what was meant. The message says how to fix it."""


def warn(message: str) -> None:
    """Warn at the user's own line, however many frames of jaxq and JAX lie in between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("jaxq", "jax", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QuantizationWarning, stacklevel=level)


def listed(names: Sequence[str]) -> str:
    """Join names for a message, and cut the list short if there are many."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

"""Warnings about calls that are legal, but usually a mistake."""

import inspect
import warnings


class QuantizationWarning(UserWarning):
    """A call is legal but probably gives another result than was meant. The message names the fix."""


def warn(message: str) -> None:
    """Point at the caller's own line, however many frames of jaxq and JAX lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("jaxq", "jax", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QuantizationWarning, stacklevel=level)

"""How a QTensor looks in a notebook."""

import html

import jax
import numpy as np

from jaxq.core import checks
from jaxq.core.description import describe_grid, read_codes, shown_scale
from jaxq.core.element import IntegerElement, element_of
from jaxq.core.qparams import summarize
from jaxq.core.qtensor import QTensor, packing_of, stored_grid
from jaxq.core.qtype import QType

_SAMPLE = 2**18
_MOST_BARS, _WIDTH, _HEIGHT = 64, 256, 64
# Text inherits the page's colour. These two colours are legible on both white and black.
_BLUE, _GREY = "#4c8fd6", "rgba(128,128,128,0.5)"


def card(q: QTensor) -> str | None:
    """Render the tensor's properties and a histogram of its codes as HTML.

    If its leaves are placeholders, return None, which makes the notebook fall back to `repr`.
    """
    try:
        grid, size, nbytes = stored_grid(q), q.size, q.nbytes
    except (AttributeError, TypeError, ValueError):
        return None
    facts = {
        "granularity": describe_grid(q),
        "scale": _summary(shown_scale(q)),
        "zero point": _summary(grid.zero_point),
        "bytes": f"{nbytes:,}" + (f", {nbytes / (4 * size):.1%} of float32" if size else ""),
    }
    picture = ""
    if (codes := _sample_codes(q)) is not None:
        places, ends = _in_rising_order(codes, q.dtype)
        low, high = (np.mean(places == place) for place in ends)
        facts["on the bounds"] = f"{low:.2%} lowest, {high:.2%} highest"
        caption = "codes" if codes.size == size else f"sample of {codes.size:,} codes"
        picture = _histogram(places, q.dtype.bits, ends, caption)
    title = f"QTensor {q.dtype}{list(q.shape)}" + (", packed" if packing_of(q) else "")
    rows = "".join(
        f'<span style="opacity:0.7">{name}</span><span>{html.escape(fact)}</span>' for name, fact in facts.items()
    )
    return (
        '<div style="display:inline-flex;flex-wrap:wrap;align-items:flex-end;gap:8px 24px;padding:8px 12px;'
        f'border:1px solid {_GREY};border-radius:6px;font:13px/1.4 system-ui,sans-serif">'
        f'<div><b>{html.escape(title)}</b><div style="display:grid;grid-template-columns:auto 1fr;gap:0 12px">{rows}'
        f"</div></div>{picture}</div>"
    )


def _summary(leaf: object) -> str:
    concrete = isinstance(leaf, jax.Array | np.ndarray) and not checks.is_tracer(leaf)
    return summarize(leaf).replace("..", " to ") if concrete else "not computed yet"


def _sample_codes(q: QTensor) -> np.ndarray | None:
    """Return all of a small tensor's codes, or else a random sample, since a stride could keep hitting one channel."""
    chosen = np.arange(q.size) if q.size <= _SAMPLE else np.random.default_rng(0).integers(q.size, size=_SAMPLE)
    return read_codes(q, np.unravel_index(chosen, q.shape) if q.shape else ()) if q.size else None


def _in_rising_order(codes: np.ndarray, dtype: QType) -> tuple[np.ndarray, dict[int, str]]:
    """Return each code's rank among the type's values, and labels for the first and the last rank."""
    if isinstance(element := element_of(dtype), IntegerElement):
        return codes, {code: str(code) for code in (dtype.qmin, dtype.qmax)}
    levels = element.levels
    return np.searchsorted(levels, element.values[codes]), {i: f"{levels[i]:g}" for i in (0, len(levels) - 1)}


def _histogram(places: np.ndarray, bits: int, ends: dict[int, str], caption: str) -> str:
    """Draw the histogram with plain boxes, because notebooks strip SVG from outputs that they do not trust."""
    bars, (_, last), (low, high) = min(2**bits, _MOST_BARS), ends, ends.values()
    counts, _ = np.histogram(np.minimum(places, last), bars, (last + 0.5 - 2**bits, last + 0.5))
    boxes = "".join(
        f'<div style="width:{_WIDTH // bars}px;height:{height:.0f}px;background:{_BLUE}"></div>'
        for height in np.ceil(counts / counts.max() * _HEIGHT)
    )
    return (
        f'<div><div style="display:flex;align-items:flex-end;border-bottom:1px solid {_GREY}">{boxes}</div>'
        '<div style="display:flex;justify-content:space-between;gap:8px;font-size:11px;opacity:0.7">'
        f"<span>{low}</span><span>{caption}</span><span>{high}</span></div></div>"
    )

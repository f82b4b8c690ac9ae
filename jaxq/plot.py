"""Pictures of grids, tensors and reports. Each function draws on `ax`, or on a new figure, and returns the axes.

They need matplotlib, which the `plot` extra installs and the first call imports.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxq.calibrate.choose import choose_qparams
from jaxq.calibrate.noise import sqnr
from jaxq.core import checks
from jaxq.core.element import IntegerElement, element_of
from jaxq.core.granularity import block_sizes
from jaxq.core.qparams import QParams, jitted_fit
from jaxq.core.qtensor import QTensor, grid_of
from jaxq.core.qtype import QType
from jaxq.methods.report.table import Report
from jaxq.ops.quantize import fake_quantize, quantize

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["error_by_bits", "histogram", "noise", "scales", "staircase"]

_MOST_LINES = 64  # More lines than this would merge into a grey area.


def staircase(grid: QParams | QTensor, *, ax: Axes | None = None) -> Axes:
    """Plot how a grid rounds each input, and the straight-through gradient with respect to that input.

    Args:
        grid: A grid with one scale, or a tensor on such a grid.
        ax: The matplotlib axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes that were drawn on.

    Examples:
        >>> ax = jaxq.plot.staircase(jaxq.QParams(0.5, dtype=jaxq.qint2))
    """
    qparams = _as_qparams(grid)
    if np.size(qparams.scale) != 1 or np.size(qparams.zero_point) != 1:
        raise ValueError(f"grid must have one scale, got {qparams}. Pick one channel of a tensor, as in q[:, 0].")
    dtype, one = qparams.dtype, jitted_fit(qparams, np.shape(qparams.scale))
    scale, zero_point = one.step.item(), one.zero_point.item()
    levels = _levels(dtype)
    low, high = ((level - zero_point) * scale for level in (levels[0], levels[-1]))
    margin = scale * (levels[-1] - levels[-2]) + (high - low) / 5
    x = np.linspace(low - margin, high + margin, 4096, dtype=np.float32)
    y, backward = jax.vjp(lambda x: fake_quantize(x, scale, zero_point, dtype), x)

    ax = _axes(ax)
    right = ax.twinx()
    lines = [
        *ax.plot(x, x, ":", color="grey", label="input"),
        *ax.plot(x, y, color="C0", label="quantized"),
        *right.plot(x, backward(np.ones_like(x))[0], "--", color="C1", label="gradient"),
    ]
    ax.set(xlabel="input", ylabel="output", title=f"{dtype}, scale {scale:.3g}, zero point {zero_point}")
    right.set(ylabel="gradient", yticks=[0, 1], ylim=(-0.05, 1.25))
    right.legend(handles=lines, loc="upper left", ncols=3, frameon=False, columnspacing=1, handlelength=1.5)
    return ax


def histogram(x: ArrayLike, grid: QParams | QTensor, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of values, with the grid's codes as lines and the clipped tails in red.

    A grid with many scales has no single position among the values, so each value is then measured in steps of its own
    scale.

    Args:
        x: The values. Only the finite ones are drawn.
        grid: A grid that fits the shape of `x`, or a tensor on such a grid.
        ax: The matplotlib axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes that were drawn on.

    Examples:
        >>> x = np.linspace(-1, 1, 100) ** 3
        >>> ax = jaxq.plot.histogram(x, jaxq.QParams(0.1, dtype=jaxq.qint4))
    """
    values, qparams = _values(x), _as_qparams(grid)
    dtype, full = qparams.dtype, jitted_fit(qparams, values.shape).spread(values.shape)
    step, zero_point = np.asarray(full.step), np.asarray(full.zero_point)
    codes = (values / step.astype(np.float64) + zero_point)[np.isfinite(values)]
    with np.errstate(over="ignore"):
        scaled = values / step
    nearest = full.element.nearest(scaled, full.zero_point.astype(np.float32))
    clipped = np.asarray(full.element.clips(scaled, nearest))[np.isfinite(values)]
    shared = math.prod(full.counts) == 1

    def position(code: Any) -> Any:
        return (code - zero_point.item()) * step.item() if shared else code

    # Bin edges line up with the rounding and clipping thresholds, because otherwise the counts would ripple.
    levels = _levels(dtype)
    first, last = levels[0] - (levels[1] - levels[0]) / 2, levels[-1] + (levels[-1] - levels[-2]) / 2
    low, high = codes.min(initial=first) - first, codes.max(initial=last) - first
    width = 2.0 ** math.ceil(math.log2((high - low) / 160))
    edges = first + width * np.arange(math.floor(low / width), math.ceil(high / width) + 1)
    inside, outside = (np.histogram(codes[chosen], edges)[0] for chosen in (~clipped, clipped))

    ax = _axes(ax)
    ax.stairs(inside + outside, position(edges), fill=True, color="C3", label=f"clipped: {clipped.mean():.2%}")
    ax.stairs(inside, position(edges), fill=True, color="C0", label="rounded")
    few = len(levels) <= _MOST_LINES
    marks = position(np.array(levels if few else [levels[0], levels[-1]]))
    label = "codes" if few else "end codes"
    ax.vlines(marks, 0, 0.86, transform=ax.get_xaxis_transform(), color="grey", linewidth=0.7, label=label)
    ax.set(xlabel="value" if shared else "value / scale + zero point", ylabel="count", yscale="log")
    ax.set(ylim=(0.5, 2 * (2 * (inside + outside).max()) ** 1.2), title=str(dtype))
    ax.legend(loc="upper center", ncols=3, frameon=False, columnspacing=1, handlelength=1)
    return ax


def error_by_bits(
    x: ArrayLike, bits: Iterable[int] = range(2, 9), *, label: str | None = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """Plot the `sqnr` of an array against the number of bits that it is quantized to.

    Call it again with the same `ax` and another `label` to compare granularities or methods.

    Args:
        x: The values to quantize.
        bits: The widths of the signed types to try.
        label: The name of the line in the legend.
        ax: The matplotlib axes to draw on. Defaults to those of a new figure.
        **options: Keyword arguments for `choose_qparams`, such as `axis` or `method`.

    Returns:
        The axes that were drawn on.

    Examples:
        >>> ax = jaxq.plot.error_by_bits(np.linspace(-1, 1, 100), bits=[4], label="min-max")
    """
    values, widths = _values(x), checks.as_ints(list(bits) if isinstance(bits, Iterable) else bits, "bits")
    ratios = [float(sqnr(values, quantize(values, choose_qparams(values, QType(n), **options)))) for n in widths]
    ax = _axes(ax)
    ax.plot(widths, ratios, "o-", label=label)
    ax.set(xlabel="bits", ylabel="SQNR in dB (higher is better)")
    ax.locator_params("x", integer=True)
    ax.grid(True, alpha=0.3)
    if label is not None:
        for text in ax.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    return ax


def scales(q: QTensor, *, ax: Axes | None = None) -> Axes:
    """Plot a tensor's scales, as points if they vary along one axis and as a heat map if along more.

    Args:
        q: The tensor whose scales are drawn.
        ax: The matplotlib axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes that were drawn on.

    Examples:
        >>> ax = jaxq.plot.scales(jaxq.quantize(np.arange(12.0).reshape(3, 4), axis=1))
    """
    if not isinstance(q, QTensor):
        raise TypeError(f"q must be a QTensor, got {type(q).__name__}. For a grid, pass jaxq.quantize(x, grid).")
    grid, values = grid_of(q), _values(q.scale, "q")
    names = [
        f"{'index' if size == 1 else f'block of {size}'} on axis {axis}"
        for axis, (count, size) in enumerate(zip(grid.counts, block_sizes(grid.blocks, q.ndim)))
        if count != 1
    ]
    ax = _axes(ax)
    if len(names) < 2:
        ax.plot(values.ravel(), ".", markersize=3 if values.size > 200 else 8)
        ax.set(xlabel=names[0] if names else "the whole tensor", ylabel="scale")
        ax.update_datalim([(0, 0)])
        ax.autoscale()
    else:
        table = values.reshape(-1, values.squeeze().shape[-1])
        # A block of zeros has the smallest scale there is, which would flatten every other colour.
        lowest = table.min(where=table > checks.MIN_SCALE, initial=table.max())
        image = ax.imshow(table, norm="log", vmin=lowest, aspect="auto", interpolation="nearest")
        ticks = np.geomspace(lowest, table.max(), 5)
        ax.figure.colorbar(image, ax=ax, label="scale", ticks=ticks, format="%.2g").minorticks_off()
        ax.set(xlabel=names[-1], ylabel=", then ".join(names[:-1]))
        ax.locator_params("y", integer=True)
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.set_title(str(q.dtype))
    return ax


def noise(report: Report, *, ax: Axes | None = None) -> Axes:
    """Plot, for each site of a report, the SQNR of its own result and of the model's output.

    The worst site is in bold. A ratio that is not finite, as for a site that loses nothing, has no mark.

    Args:
        report: The result of `Plan.report`.
        ax: The matplotlib axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes that were drawn on.
    """
    if not isinstance(report, Report):
        raise TypeError(f"report must be a Report, got {type(report).__name__}. Pass plan.report(params, qstate, x).")
    if not (rows := report.rows):
        raise ValueError("report has no quantized sites to draw. Print it to see why each stays in float.")
    ax, places = _axes(ax, height=1.4 + 0.2 * max(len(rows), 4)), range(len(rows))
    ax.plot([row.output_sqnr for row in rows], places, "o", label="model's output, this site alone")
    ax.plot([row.sqnr for row in rows], places, "x", label="site's own result")
    ax.set_yticks(places, [row.site for row in rows], parse_math=False, fontsize="small")
    for row, text in zip(rows, ax.get_yticklabels()):
        text.set_fontweight("bold" if row is report.worst else "normal")
    ax.set(xlabel="SQNR in dB (higher is better)", ylim=(len(rows) - 0.5, -0.5))
    ax.grid(True, alpha=0.3)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, columnspacing=1, handletextpad=0)
    return ax


def _levels(dtype: QType) -> Any:
    """Return the values of the codes in increasing order, before the zero point and the scale are applied."""
    element = element_of(dtype)
    return range(dtype.qmin, dtype.qmax + 1) if isinstance(element, IntegerElement) else element.levels.tolist()


def _axes(ax: Axes | None, height: float = 3.6) -> Axes:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("jaxq.plot needs matplotlib. Install it: pip install matplotlib") from error
    if not isinstance(ax, pyplot.Axes | None):
        raise TypeError(f"ax must be one matplotlib Axes, got {type(ax).__name__}. Pass one of plt.subplots()[1].")
    return ax or pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def _as_qparams(grid: Any) -> QParams:
    if not isinstance(grid, QParams | QTensor):
        raise TypeError(f"grid must be a QParams or a QTensor, got {type(grid).__name__}. Write jaxq.QParams(scale).")
    return grid.qparams if isinstance(grid, QTensor) else grid


def _values(x: Any, name: str = "x") -> np.ndarray:
    if (values := checks.readable(checks.as_array(x, name), wait=True)) is None:
        raise TypeError(f"{name} has no values here to draw. Plot it outside jit, grad and vmap.")
    if not np.isfinite(values := values.astype(np.float32, copy=False)).any():
        raise ValueError(f"{name} of shape {values.shape} has no finite values to draw. Pass one that has some.")
    return values

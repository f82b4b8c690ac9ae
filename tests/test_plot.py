"""The pictures hold the right numbers."""

import sys

import jax
import numpy as np
import pytest
from matplotlib import pyplot as plt

import jaxq
from jaxq import plot
from jaxq.methods.report.table import Row

W = np.random.default_rng(0).laplace(size=(64, 6)).astype(np.float32)
GRID = jaxq.QParams(0.25, 5, jaxq.quint4)


@pytest.fixture(autouse=True)
def _no_other_figures():
    plt.close("all")


@pytest.fixture
def ax():
    return plt.subplots()[1]


def test_staircase(ax):
    assert plot.staircase(GRID, ax=ax) is ax
    (x, y), (_, gradient) = ax.lines[1].get_data(), ax.figure.axes[1].lines[0].get_data()
    codes = np.rint(x / 0.25) + 5
    np.testing.assert_array_equal(y, (np.clip(codes, 0, 15) - 5) * 0.25)
    np.testing.assert_array_equal(gradient, (codes >= 0) & (codes <= 15))
    assert codes.min() < 0 and codes.max() > 15


@pytest.mark.parametrize("scale", [0.25, np.linspace(0.1, 0.4, 6, dtype=np.float32)])
def test_histogram_counts_finite_values_and_marks_the_clipped(ax, scale):
    grid = jaxq.QParams(scale, 5, jaxq.quint4, axis=1 if np.ndim(scale) else None)
    assert plot.histogram(np.vstack([W, [[np.nan, np.inf] * 3]]), grid, ax=ax) is ax
    codes = np.rint(W / scale) + 5
    clipped = (codes < 0) | (codes > 15)
    assert [patch.get_data().values.sum() for patch in ax.patches] == [W.size, W.size - clipped.sum()]
    assert ax.patches[0].get_label() == f"clipped: {clipped.mean():.2%}"
    lines = [segment[0, 0] for segment in ax.collections[0].get_segments()]
    np.testing.assert_array_equal(lines, np.arange(16) if np.ndim(scale) else (np.arange(16) - 5) * scale)


def test_error_by_bits(ax):
    assert plot.error_by_bits(W, [3, 6], axis=1, label="$not math^$", ax=ax) is ax
    for bits, ratio in ax.lines[0].get_xydata():
        scale = abs(W).max(0) / (2 ** (bits - 1) - 1)
        noise = W - np.rint(W / scale) * scale
        assert ratio == pytest.approx(10 * np.log10((W**2).sum() / (noise**2).sum()), abs=0.01)
    ax.figure.canvas.draw()


def test_scales():
    codes, scales = np.zeros((64, 6), np.int8), abs(W[:2])
    ax = plot.scales(jaxq.QTensor(codes, scales[0], axis=1))
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), scales[0])
    ax = plot.scales(jaxq.QTensor(codes, scales, axis=1, block_size={0: 32}))
    np.testing.assert_array_equal(ax.images[0].get_array(), scales)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("index on axis 1", "block of 32 on axis 0")


def report(**ratios):
    rows = [Row(site, "qint8", "float", 1, 0, 0, own, output) for site, (own, output) in ratios.items()]
    return jaxq.Report(tuple(rows), (), 10.0, 1, 4)


def test_noise(ax):
    assert plot.noise(report(**{"$not math^$": (20, 30), "worst": (40, 15), "exact": (np.inf, np.nan)}), ax=ax) is ax
    np.testing.assert_array_equal([line.get_xdata() for line in ax.lines], [[30, 15, np.nan], [20, 40, np.inf]])
    assert [text.get_text() for text in ax.get_yticklabels() if text.get_fontweight() == "bold"] == ["worst"]
    ax.figure.canvas.draw()


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda: plot.staircase(0.5), r"QParams\(scale\)"),
        (lambda: plot.staircase(jaxq.QParams([1.0, 2.0], axis=0)), "Pick one channel"),
        (lambda: plot.staircase(GRID, ax=[None]), "one matplotlib Axes"),
        (lambda: plot.histogram(W[:0], GRID), "no finite values"),
        (lambda: jax.eval_shape(lambda x: plot.histogram(x, GRID), W), "outside jit"),
        (lambda: plot.scales(GRID), r"quantize\(x, grid\)"),
        (lambda: plot.noise([]), r"plan\.report"),
        (lambda: plot.noise(report()), "no quantized sites"),
    ],
)
def test_bad_input_leaves_no_figure(call, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        call()
    assert not plt.get_fignums()


def test_without_matplotlib_the_message_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.staircase(GRID)

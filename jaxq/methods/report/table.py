"""The `Report` that users get, and how it prints as text and as HTML."""

import dataclasses
import html
import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxq.planning.reasons import Skipped


class Row(NamedTuple):
    """One quantized site, or one of its stacked layers. Ratios are in decibels, and shares run from 0 to 1."""

    site: str
    # This is the type and granularity, as in "qint4 per channel, blocks of 128". It is empty for an op with no weight.
    weights: str
    activations: str  # This has the same form, or is "float".
    bytes: int  # This is the size of the packed weight with its scales.
    weights_clipped: float
    activations_clipped: float
    sqnr: float  # This is for the site's own result, given the float model's input to it.
    output_sqnr: float  # This is for the model's output, with this site alone quantized.


_HEADINGS = ("site", "weights", "activations", "bytes", "weights clipped", "activations clipped", "SQNR", "output SQNR")
_TEXT_COLUMNS = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The size and the error of each site of a quantized model, as `Plan.report` returns them.

    It prints as a table. Each argument is also an attribute.

    Args:
        rows: A `Row` for each quantized site, in the model's order.
        skipped: A pair of `site` and `reason` for each product, lookup table or run of ops that stays in float.
        output_sqnr: The SQNR of the model's output with every site quantized, in decibels. It is NaN if the output
            holds no floats.
        bytes: The size of the converted model.
        float_bytes: The size of the parameters as they were given.
        metric: The score of the quantized model, if `report` was given a metric.
        float_metric: The score of the float model, if `report` was given a metric.
        metrics: For each row's `site`, the score with that site alone quantized.
    """

    rows: tuple[Row, ...]
    skipped: tuple[Skipped, ...]
    output_sqnr: float
    bytes: int
    float_bytes: int
    metric: float | None = None
    float_metric: float | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def worst(self) -> Row | None:
        """The row whose site alone does most harm, judged by the metric, then the output's SQNR, then its own SQNR."""
        return min(self.rows, key=self._harm, default=None)

    def _harm(self, row: Row) -> tuple[float, ...]:
        """Sorts the worst row first. A NaN score is the worst. A NaN ratio means nothing was measured, and is last."""
        score = self.metrics.get(row.site, 0)
        ratios = (math.inf if math.isnan(ratio) else ratio for ratio in (row.output_sqnr, row.sqnr))
        return -math.inf if math.isnan(score) else score, *ratios

    def _headings(self) -> tuple[str, ...]:
        return _HEADINGS + ("metric",) * bool(self.metrics)

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (
                row.site,
                row.weights,
                row.activations,
                f"{row.bytes:,}",
                *(f"{share:.2%}" for share in (row.weights_clipped, row.activations_clipped)),
                *(f"{ratio:.1f} dB" for ratio in (row.sqnr, row.output_sqnr)),
                *([f"{self.metrics[row.site]:.4g}"] if self.metrics else []),
            )
            for row in self.rows
        ]

    def _summary(self) -> str:
        worst = f" {self.worst.site} hurts most." if self.worst else ""
        score = "" if self.metric is None else f" Metric {self.metric:.4g}, from {self.float_metric:.4g}."
        return f"{self.bytes:,} bytes, from {self.float_bytes:,}. Output SQNR {self.output_sqnr:.1f} dB.{score}{worst}"

    def __repr__(self) -> str:
        table = [self._headings(), *self._cells()]
        formats = [f"{'<>'[i >= _TEXT_COLUMNS]}{max(map(len, column))}" for i, column in enumerate(zip(*table))]
        lines = ["  ".join(map(format, cells, formats)) for cells in table] + [self._summary()]
        return "\n".join(lines + [f"In float: {site}: {reason}" for site, reason in self.skipped])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            # Text takes the page's own colour, and the one grey is translucent, so any theme suits it.
            style = "white-space:nowrap;padding:2px 8px;border-bottom:1px solid rgba(128,128,128,0.4);text-align:"
            sides = ["left"] * _TEXT_COLUMNS + ["right"] * len(cells)
            parts = (f'<{tag} style="{style}{side}">{html.escape(cell)}</{tag}>' for cell, side in zip(cells, sides))
            return f"<tr>{''.join(parts)}</tr>"

        def table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
            head, body = line("th", headings), "".join(line("td", row) for row in rows)
            return f'<table style="border-collapse:collapse"><thead>{head}</thead><tbody>{body}</tbody></table>'

        skipped = table(("in float", "reason"), list(self.skipped)) if self.skipped else ""
        return f"<div>{table(self._headings(), self._cells())}<p>{html.escape(self._summary())}</p>{skipped}</div>"

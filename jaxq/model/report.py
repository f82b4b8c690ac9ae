"""What quantization costs a model, site by site."""

import dataclasses
import html
from typing import NamedTuple

from jaxq.model.reasons import Skipped


class Row(NamedTuple):
    """One quantized site, or one of its stacked layers. Ratios are in decibels, and shares run from 0 to 1."""

    site: str
    weights: str  # the type and granularity, as in "qint4 per channel, blocks of 128"
    activations: str  # the same, or "float"
    bytes: int  # of the packed weight with its scales
    weights_clipped: float
    activations_clipped: float
    sqnr: float  # of the site's own result, given the float model's input to it
    output_sqnr: float  # of the model's output, with this site alone quantized


_HEADINGS = ("site", "weights", "activations", "bytes", "weights clipped", "activations clipped", "SQNR", "output SQNR")
_TEXT_COLUMNS = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `Plan.report` returns. It prints as a table.

    Attributes:
        rows: A `Row` for each quantized site, in the model's order.
        skipped: A pair of `site` and `reason` for each product or lookup table that stays in float.
        output_sqnr: Of the model's output with every site quantized, in decibels. NaN if it holds no floats.
        bytes: The size of the converted model.
        float_bytes: The size of the parameters as they were given.
    """

    rows: tuple[Row, ...]
    skipped: tuple[Skipped, ...]
    output_sqnr: float
    bytes: int
    float_bytes: int

    @property
    def worst(self) -> Row | None:
        """The row whose site alone does most harm to the model's output or, if that has no floats, to its own."""
        return min(self.rows, key=_harm, default=None)

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (
                row.site,
                row.weights,
                row.activations,
                f"{row.bytes:,}",
                *(f"{share:.2%}" for share in (row.weights_clipped, row.activations_clipped)),
                *(f"{ratio:.1f} dB" for ratio in (row.sqnr, row.output_sqnr)),
            )
            for row in self.rows
        ]

    def _summary(self) -> str:
        worst = f" {self.worst.site} hurts most." if self.worst else ""
        return f"{self.bytes:,} bytes, from {self.float_bytes:,}. Output SQNR {self.output_sqnr:.1f} dB.{worst}"

    def __repr__(self) -> str:
        table = [_HEADINGS, *self._cells()]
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
        return f"<div>{table(_HEADINGS, self._cells())}<p>{html.escape(self._summary())}</p>{skipped}</div>"


def _harm(row: Row) -> tuple[float, ...]:
    """NaN, where there was nothing to measure, sorts last."""
    return tuple(ratio if ratio == ratio else float("inf") for ratio in (row.output_sqnr, row.sqnr))

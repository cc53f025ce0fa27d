"""Short tables, as text for terminals and as HTML for notebooks."""

import html
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_ROWS = 40
MAX_CELL_LENGTH = 80


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def format_text(self) -> str:
        cells = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths, strict=True)) for row in cells]
        return "\n".join(line.rstrip() for line in [self.title, *lines])

    def format_html(self) -> str:
        rows = []
        for row_index, row in enumerate(self._format_cells()):
            tag = "td" if row_index else "th"
            cells = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
            rows.append(f"<tr>{''.join(cells)}</tr>")
        return f"<p><b>{html.escape(self.title)}</b></p><table>{''.join(rows)}</table>"

    def _format_cells(self) -> list[list[str]]:
        rows = [[_format_cell(value) for value in row] for row in self.rows[:MAX_ROWS]]
        if len(self.rows) > MAX_ROWS:
            rows.append([f"({len(self.rows) - MAX_ROWS} more)"] + [""] * (len(self.header) - 1))
        return [list(self.header), *rows] if rows else []


class Tabular:
    """A mixin that derives `repr` and the notebook display from `_build_table`."""

    def _build_table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._build_table().format_text()

    def _repr_html_(self) -> str:
        return self._build_table().format_html()


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_cell(value: object) -> str:
    """Truncate text, round a scalar, and summarize an array by its mean and range."""
    if value is None:
        return "-"
    if isinstance(value, str):
        return value if len(value) <= MAX_CELL_LENGTH else value[: MAX_CELL_LENGTH - 3] + "..."
    values = np.asarray(value, float)
    if values.ndim == 0:
        return f"{int(values):,}" if values.item().is_integer() else f"{values:.6g}"
    valid_values, parts = values[~np.isnan(values)], []
    if valid_values.size:
        parts.append(
            f"{valid_values.mean():.4g} ({valid_values.min():.4g} to {valid_values.max():.4g})"
        )
    if valid_values.size < values.size:
        parts.append(f"{values.size - valid_values.size} nan")
    return " and ".join(parts)

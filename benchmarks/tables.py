"""Markdown tables, printed one row at a time as measurements complete."""

from collections.abc import Iterable, Sequence


def print_header(column_names: Sequence[str]) -> None:
    print_row(column_names)
    print("|" + "---|" * len(column_names), flush=True)


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)

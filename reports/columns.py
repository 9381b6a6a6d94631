"""Plain aligned columns, which read the same on a terminal and in a pipe."""

from collections.abc import Sequence

from rich.console import Console

from railcheck.reports.terminal import line, print_row
from railcheck.reports.text import printable


def print_heading(console: Console, title: str) -> None:
    console.print()
    print_row(console, line((title, "bold underline")))


def print_columns(
    console: Console, align: str, rows: Sequence[Sequence[str]], styles: Sequence[str] = ()
) -> None:
    """The first row is the header. `align` has `<` or `>` for each column; `styles` go by row."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row, style in zip(cells, ("dim", *(styles or [""] * (len(rows) - 1))), strict=True):
        text = "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        )
        console.print(line((f"  {text}".rstrip(), style)), soft_wrap=True)

"""Plain tables, whose lines are never wrapped or cut."""

from collections.abc import Sequence
from pathlib import Path


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print rows in aligned columns. A heading that begins with ">" marks a column of numbers."""
    lines = [[heading.lstrip(">") for heading in headings], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    for line in lines:
        print("  ".join(align(cell, width) for align, cell, width in zip(aligners, line, widths, strict=True)).rstrip())


def short_location(location: tuple[str, int] | None) -> str:
    return f"{Path(location[0]).name}:{location[1]}" if location else ""

"""Tables for a terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]], align: str) -> str:
    """`align` has a "<" or ">" for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in cells
    )

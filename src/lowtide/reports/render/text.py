"""A report for a terminal."""

from collections.abc import Container, Sequence

from lowtide.reports.figures import Figures
from lowtide.reports.render import tables

_LAYERS_SHOWN = 10


def as_text(report: Figures) -> str:
    lines = [f"  {label:<17}{text}" for label, text in tables.summary(report)]
    sections = (
        tables.breakdown(report),
        tables.layers(report, _LAYERS_SHOWN),
        tables.sliced(report, _LAYERS_SHOWN),
        tables.loops(report),
        tables.curve(report),
        tables.largest_batch(report.largest_batch),
    )
    head = "\n".join([tables.TITLE, *lines])
    return "\n\n".join([head, *(aligned(table) for table in sections if table.rows)])


def aligned(table: tables.Table) -> str:
    """Return a table under its title, with words to the left and figures to the right."""
    figures = range(table.labels, len(table.header))
    return "\n  ".join([table.title, *in_columns([table.header, *table.rows], right=figures)])


def in_columns(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Return a line for each row. `right` holds the columns that are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if place in right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]

"""A report for a terminal."""

from collections.abc import Container, Sequence

from lowtide.reports.figures import Figures
from lowtide.reports.render import tables

_LAYERS_SHOWN = 10


def as_text(report: Figures) -> str:
    return "\n\n".join(filter(None, [answer(report), other_budgets(report), other_batches(report)]))


def answer(report: Figures) -> str:
    """Return the part that is about the report's own budget."""
    sections = (
        tables.breakdown(report),
        tables.layers(report, _LAYERS_SHOWN),
        tables.sliced(report, _LAYERS_SHOWN),
        tables.loops(report),
    )
    head = "\n".join([tables.title(report), *_labelled(tables.summary(report))])
    return "\n\n".join([head, *(aligned(table) for table in sections if table.rows)])


def other_budgets(report: Figures) -> str:
    curve = [aligned(tables.curve(report))] if report.curve else []
    return "\n\n".join([*curve, "\n".join(_labelled(tables.floor(report)))])


def other_batches(report: Figures) -> str:
    return aligned(tables.largest_batch(report.largest_batch)) if report.largest_batch else ""


def _labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    return [f"  {label:<17}{text}" for label, text in rows]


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

"""Works out from its first lines how a text table is written.

What those lines cannot settle is an error that names the option for it.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from lowtide.sensitivity.columns import Reading, flag

SPACES = " "
"""The delimiter that stands for any run of blanks, as `numpy.savetxt` writes."""

_DELIMITERS = ("\t", ";", "|", ",", SPACES)
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.I | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a fraction, or over a thousand?
_WHOLE = re.compile(r"[+-]?\d+", re.ASCII)

Record = tuple[int, list[str]]
"""The line that it ends on, counted from 1, and its cells."""


@dataclass(frozen=True)
class Layout:
    delimiter: str
    decimal: str
    skipped: int
    """Lines before the first row of data."""
    width: int
    """Cells in a line, counting empty ones at its ends."""
    used: int
    """Cells up to the last that holds anything."""
    chosen: list[int]
    """The cells to read."""
    names: list[str] | None
    """Of those cells."""


def records(lines: Iterable[str], delimiter: str, before: int, label: str) -> Iterator[Record]:
    """Blank lines are left out. `before` is the number of lines that came before these."""
    if delimiter == SPACES:
        lines = (" ".join(line.split()) for line in lines)
    latest = ""
    reader = csv.reader(
        (latest := line for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            if len(cells) > 1 or latest.strip():
                yield before + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(
            f"{label}: line {before + reader.line_num} cannot be read ({error}). Look for a "
            "quotation mark that is not closed, on that line or above it."
        ) from error


def number(cell: str, decimal: str) -> float | None:
    if decimal == ",":
        cell = "" if "." in cell else cell.replace(",", ".")
    cell = cell.replace("\N{MINUS SIGN}", "-")
    return float(cell) if _NUMBER.fullmatch(cell) else None


def used_width(cells: Sequence[str]) -> int:
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1]), 0)


def sniff(lines: Sequence[str], label: str, reading: Reading) -> Layout:
    """`lines` are the first ones after `reading.skip_rows`."""
    before = reading.skip_rows or 0
    lines = [line.removeprefix("# ") for line in lines]  # as numpy.savetxt marks its header
    delimiter = reading.delimiter or _delimiter(lines, label)
    table = [record for record in records(lines, delimiter, before, label) if any(record[1])]
    if not table:
        raise ValueError(f"{label} is empty: it has neither a header nor rows.")
    numeric = [cells for _, cells in table if any(map(_is_number, cells))] or [table[-1][1]]
    width = _usual(map(len, numeric))
    filled = _usual(used_width(cells) for cells in numeric if len(cells) == width)
    header, body = _split(table, filled, width, label, reading.header)

    rows = [cells for _, cells in (*header, *body) if used_width(cells) <= width]
    # A spreadsheet pads a table with empty columns on either side.
    first = min(next(place for place, cell in enumerate(cells) if cell) for cells in rows)
    if header and header[0][1][first:][:1] == [""]:  # pandas and R leave their index unnamed
        first += 1
    places = range(first, max(map(used_width, rows)))
    names = None
    if header:
        cells = [*header[0][1], *[""] * width]
        names = [cells[place] or str(place - first) for place in places]
    picked = reading.chosen(label, len(places), names)
    chosen = [places[place] for place in picked]
    return Layout(
        delimiter,
        reading.decimal or _decimal(body, chosen, delimiter, label),
        header[0][0] if header else max([before, *(n for n, _ in table[: -len(body) or None])]),
        width,
        places.stop,
        chosen,
        names and [names[place] for place in picked],
    )


def _is_number(cell: str) -> bool:
    return number(cell, ".") is not None or number(cell, ",") is not None


def _usual(values: Iterable[int]) -> int:
    """The most frequent. In a tie the larger wins: a title is narrower than its table."""
    return max((count, value) for value, count in Counter(values).items())[1]


def _delimiter(lines: Sequence[str], label: str) -> str:
    """The one that leaves the most text in numbers. Without numbers, the first that occurs."""

    def score(delimiter: str) -> tuple[int, bool]:
        if not any(delimiter in line for line in lines):
            return 0, False
        try:
            rows = [cells for _, cells in records(lines, delimiter, 0, label)]
        except ValueError:
            return 0, False
        if not rows or _usual(map(len, rows)) == 1:
            return 0, False
        split = (cell for cells in rows if len(cells) > 1 for cell in cells)
        return sum(len(cell.rstrip(",")) for cell in split if _is_number(cell)), True

    scores = {delimiter: score(delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    if best == SPACES and scores["\t"][0]:  # blanks would also split a text such as "Sample 12"
        return "\t"
    return best if scores[best][1] else ","


def _split(
    table: list[Record], filled: int, width: int, label: str, has_header: bool | None
) -> tuple[list[Record], list[Record]]:
    """The header, if there is one, and the rows. Titles above them are dropped."""

    def is_full(cells: list[str]) -> bool:
        fits = len(cells) == width or filled <= used_width(cells) <= width
        return fits and 2 * sum(map(bool, cells)) > filled - (len(cells) == 2 and not cells[0])

    start = next((place for place, (_, cells) in enumerate(table) if is_full(cells)), 0)
    line, cells = table[start]
    if has_header is None:
        # A row of missing values repeats one word. pandas leaves its index without a name.
        is_text = not any(map(_is_number, cells)) and (len(set(cells)) > 1 or len(cells) == 1)
        has_header = is_text or (len(cells) > 2 and cells == ["", *_counting(len(cells) - 1)])
        if not has_header and _may_be_labels(cells, table[start + 1 :]):
            raise ValueError(
                f"{label}: line {line} ({', '.join(cells[:3])}, ...) could be column names or a "
                f"row of data. Pass {flag('header', True)} or {flag('header', False)}."
            )
    if has_header:
        return [table[start]], table[start + 1 :]
    # With no header to end the titles, a line with a number in it may be a damaged row.
    numeric = (place for place in range(start) if any(map(_is_number, table[place][1])))
    return [], table[next(numeric, start) :]


def _counting(count: int) -> list[str]:
    return [str(place) for place in range(count)]


def _may_be_labels(cells: list[str], rest: list[Record]) -> bool:
    """Numbers beside a name; sorted whole ones above fractions; or the 0, 1, 2 of pandas."""
    if cells == _counting(max(2, len(cells))):
        return True
    if any(map(_is_number, cells)) and any(
        _is_word_above_numbers(place, cell, rest) for place, cell in enumerate(cells)
    ):
        return True
    numbers = [(place, cell) for place, cell in enumerate(cells) if _is_number(cell)]
    return (
        len(numbers) > 2
        and all(_WHOLE.fullmatch(cell) for _, cell in numbers)
        and {_sign(int(b) - int(a)) for (_, a), (_, b) in pairwise(numbers)} in ({1}, {-1})
        and bool(rest)
        and not any(
            all(_WHOLE.fullmatch(row[place]) for place, _ in numbers if place < len(row))
            for _, row in rest
        )
    )


def _is_word_above_numbers(place: int, cell: str, rest: list[Record]) -> bool:
    below = [cells[place] if place < len(cells) else "" for _, cells in rest]
    return bool(cell and below) and not _is_number(cell) and all(map(_is_number, below))


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)


def _decimal(body: list[Record], chosen: list[int], delimiter: str, label: str) -> str:
    marked = [
        (line, cell)
        for line, cells in body
        for cell in (cells[place] for place in chosen if place < len(cells))
        if ("," in cell or "." in cell) and _is_number(cell)
    ]
    sure = Counter(
        "," if "," in cell else "." for _, cell in marked if not _GROUPED.fullmatch(cell)
    )
    if sure:
        return sure.most_common(1)[0][0]
    for line, cell in marked:
        if "," in cell or delimiter == ";":
            mark = "," if "," in cell else "."
            raise ValueError(
                f"{label}: {cell!r} on line {line} could be a fraction or a number above a "
                f"thousand. For a fraction, pass {flag('decimal', mark)}. Otherwise save the file "
                "without thousands separators."
            )
    return "."

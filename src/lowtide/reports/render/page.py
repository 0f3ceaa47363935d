"""A report as HTML that needs no script and no other file."""

from html import escape
from importlib import resources

from lowtide.reports.figures import Figures
from lowtide.reports.render import charts, tables

_LAYERS_NOTE = (
    "A layer's activations and gradients at the plain step's peak; and under a plan, its "
    "activations that are kept for the backward pass, made again, or moved off the device."
)


def as_page(report: Figures) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="color-scheme" content="light dark">\n'
        f"<title>{escape(report.subject or tables.title(report))}</title>\n</head>\n"
        f'<body style="margin: 1rem">\n{as_fragment(report)}\n</body>\n</html>'
    )


def as_fragment(report: Figures) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    summary = "".join(
        f"<dt>{label}</dt><dd>{escape(text)}</dd>"
        for label, text in (*tables.summary(report), *tables.floor(report))
    )
    left = _section(tables.breakdown(report)) + _section(tables.largest_batch(report.largest_batch))
    right = _chart(charts.trade_off(report), dots=True) + _table(tables.curve(report))
    return "\n".join(
        [
            f'<style>\n{style}</style>\n<div class="lowtide">',
            f"<h1>{tables.title(report)}</h1>\n<dl>{summary}</dl>",
            _chart(charts.timeline(report), dots=False),
            f'<div class="pair"><div>{left}</div><div>{right}</div></div>',
            _section(tables.layers(report), f'<p class="note">{_LAYERS_NOTE}</p>'),
            _section(tables.sliced(report)),
            _section(tables.loops(report)),
            "</div>",
        ]
    )


def _section(table: tables.Table, note: str = "") -> str:
    return f"<h2>{table.title}</h2>{note}{_table(table)}" if table.rows else ""


def _table(table: tables.Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        kinds = [' class="words"' if place < table.labels else "" for place in range(len(cells))]
        marked = (f"<{tag}{k}>{escape(text)}</{tag}>" for k, text in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(marked)}</tr>\n"

    body = "".join(row("td", cells) for cells in table.rows)
    head = row("th", table.header)
    return f'<div class="scroll"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _chart(chart: charts.Chart, dots: bool) -> str:
    """Return a chart as inline SVG, with its title and its legend."""
    # Positions are percentages, so lines stretch with the page and words keep their size.
    marks, legend = [], []
    for tick in chart.x.ticks:
        x = f"{chart.x.percent(tick):.1f}%"
        marks.append(f'<text x="{x}" y="100%" dy="1.4em" text-anchor="middle">{tick:g}</text>')
    for tick in chart.y.ticks:
        y = f"{100 - chart.y.percent(tick):.1f}%"
        marks.append(f'<line x2="100%" y1="{y}" y2="{y}"/>')
        marks.append(f'<text x="-8" y="{y}" dy="0.35em" text-anchor="end">{tick:g}</text>')
    for name, points in chart.lines.items():
        look = f'class="{name}" style="color: {charts.COLORS[name]}"'
        places = [(chart.x.percent(x), 100 - chart.y.percent(y)) for x, y in points]
        is_data = name != "budget"
        line = _line(places, filled=is_data and not dots, dots=is_data and dots)
        marks.append(f"<g {look}>{line}</g>")
        legend.append(f"<span><i {look}></i>{name}</span>")
    return (
        f'<h2>{chart.title}</h2><div class="legend"><span class="axis">{chart.y.label}</span>'
        f'{"".join(legend)}</div>\n<div class="plot"><svg role="img" aria-label="{chart.title}">'
        f'{"".join(marks)}</svg></div><div class="axis">{chart.x.label}</div>'
    )


def _line(places: list[tuple[float, float]], filled: bool, dots: bool) -> str:
    path = " ".join(f"{x:.2f},{y:.2f}" for x, y in places)
    area = f'<polygon points="0,100 {path} {places[-1][0]:.2f},100"/>' if filled else ""
    circles = "".join(f'<circle cx="{x:.2f}%" cy="{y:.2f}%" r="4"/>' for x, y in places if dots)
    return (
        '<svg width="100%" height="100%" viewBox="0 0 100 100" preserveAspectRatio="none">'
        f'{area}<polyline points="{path}"/></svg>{circles}'
    )

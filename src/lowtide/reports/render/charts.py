"""What a report's charts show, as plain data."""

import math
from typing import NamedTuple

from lowtide.reports.figures import Figures

COLORS = {"plain": "#8a8f98", "planned": "#1587b8", "budget": "#d9480f"}

_TICKS = 5
_HEADROOM = 1.04
_FAR = 2  # a budget this many times the peak would flatten the lines


class Axis(NamedTuple):
    label: str
    ticks: list[float]
    """They run from one end of the axis to the other."""

    def percent(self, value: float) -> float:
        """Return how far along the axis a value lies."""
        return 100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]
    """The points of each line, by the keys of COLORS."""


def timeline(report: Figures) -> Chart:
    sides = {"plain": report.plain_timeline, "planned": report.timeline if report.planned else None}
    name, unit = _unit(report)
    lines = {
        side: [
            (100 * found.duration * index / (len(found.held) - 1), size / unit)
            for index, size in enumerate(found.held)
        ]
        for side, found in sides.items()
        if found
    }
    longest = max([1, *(found.duration for found in sides.values() if found)])
    time = _axis("time, in % of the plain step", 100 * longest)
    if budget := _visible_budget(report):
        lines["budget"] = [(0, budget / unit), (time.ticks[-1], budget / unit)]
    memory = _axis(f"memory in {name}", _HEADROOM * _most_memory(report) / unit)
    return Chart("Memory over the step", time, memory, lines)


def trade_off(report: Figures) -> Chart:
    name, unit = _unit(report)
    points = [(point.peak / unit, 100 * point.extra_time) for point in report.curve]
    extras = [_HEADROOM * extra for _, extra in points]
    time = _axis("extra time in %", max([4.0, *extras]), bottom=min([0.0, *extras]))
    lines = {"planned": points, "plain": [(report.plain_peak / unit, 0.0)]}
    if budget := _visible_budget(report):
        lines["budget"] = [(budget / unit, time.ticks[0]), (budget / unit, time.ticks[-1])]
    memory = _axis(f"memory in {name}", _HEADROOM * _most_memory(report) / unit)
    return Chart("Memory against time", memory, time, lines)


def _visible_budget(report: Figures) -> int:
    budget = report.budget or 0
    return budget if budget <= _FAR * max(report.plain_peak, report.peak) else 0


def _most_memory(report: Figures) -> int:
    return max(report.plain_peak, report.peak, _visible_budget(report), 1)


def _unit(report: Figures) -> tuple[str, int]:
    power = min(3, int(math.log(_most_memory(report), 1024)))
    return ("bytes", "KiB", "MiB", "GiB")[power], 1024**power


def _axis(label: str, top: float, bottom: float = 0) -> Axis:
    magnitude = 10 ** math.floor(math.log10((top - bottom) / _TICKS))
    steps = (magnitude * factor for factor in (1, 2, 2.5, 5, 10))
    step = next(step for step in steps if (top - bottom) / step <= _TICKS + 1)
    indices = range(math.floor(bottom / step), math.ceil(top / step) + 1)
    return Axis(label, [round(step * index, 6) for index in indices])

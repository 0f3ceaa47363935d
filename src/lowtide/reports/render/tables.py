"""A report as rows of words, which the text and the page lay out in their own ways."""

from dataclasses import asdict
from typing import NamedTuple

from lowtide.budget import format_bytes
from lowtide.reports.figures import Figures
from lowtide.reports.parts import MOST_ROWS, LargestBatch, LayerMemory


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    """How many columns hold words. The others hold figures."""


def title(report: Figures) -> str:
    source = "estimates, except where measured" if report.measured else "estimates; no step was run"
    return f"lowtide plan ({source})"


def summary(report: Figures) -> list[tuple[str, str]]:
    peak = format_bytes(report.peak) if report.planned else "the plain step fits"
    if report.likely_peak and report.likely_peak < report.peak:
        peak = f"{peak} at most, likely {format_bytes(report.likely_peak)}"
    budget = "none" if report.budget is None else format_bytes(report.budget)
    repeats = f"{report.recomputed:,} runs, in a step of {report.operations:,} operations"
    rows = [("step", report.subject)] if report.subject else []
    rows += [
        *_device(report),
        ("budget", budget if report.fits else f"{budget}, too small; this is the smallest plan"),
        ("plain peak", format_bytes(report.plain_peak)),
        ("planned peak", peak),
        ("resident", f"{format_bytes(report.resident)} (weights, optimizer state, batch)"),
        ("extra time", f"{report.extra_time:z.0%}"),
        ("recomputed", repeats),
    ]
    if report.swapped_out:
        moved = f"{format_bytes(report.swapped_out)} out, {format_bytes(report.swapped_in)} in"
        rows.append(("swapped", f"{moved}, {report.waiting:.2f} s of waiting"))
    if report.microbatch:
        rows.append(("micro-batches", f"of {report.microbatch} rows"))
    return [*rows, *_measured(report), *(("guessed", guess) for guess in report.guesses)]


def floor(report: Figures) -> list[tuple[str, str]]:
    loops = (("opaque loop", text) for text in report.opaque_loops)
    return [("smallest budget", format_bytes(report.minimum)), *loops]


def _measured(report: Figures) -> list[tuple[str, str]]:
    measured, rows = report.measured, []
    if measured and measured.peak:
        estimate = format_bytes(report.likely_peak or report.peak)
        rows.append(("measured peak", f"{format_bytes(measured.peak)} (estimate: {estimate})"))
    if measured and measured.step_seconds:
        times = f"{measured.step_seconds:.3g} s a step (estimate: {report.step_seconds:.3g} s)"
        rows.append(("measured time", times))
    return rows


def _device(report: Figures) -> list[tuple[str, str]]:
    """Say which card the report is for, and whether its peaks are the compiler's."""
    device, compiled, plain = report.device or "this GPU", report.compiled, report.plain_compiled
    if compiled is None:
        reason = "its peaks are estimates, as the step was not compiled for it"
        return [("device", f"{device}; {reason}")] if report.device else []
    rows = [("device", f"{device}; XLA compiled the step for it, and the peaks rest on that")]
    programs = {"plain program": plain, "planned program": compiled if report.planned else None}
    for label, each in programs.items():
        if each:
            adds, moves = format_bytes(each.allocated), format_bytes(each.bytes_moved)
            rows.append((label, f"adds {adds}; {each.kernels:,} kernels move {moves}"))
    return rows


def breakdown(report: Figures) -> Table:
    sides = {
        "plain": report.plain_breakdown,
        "planned": report.breakdown if report.planned else None,
    }
    columns = {name: asdict(side) for name, side in sides.items() if side}
    for sizes in columns.values():
        sizes["total"] = sum(sizes.values())
    rows = [
        [part.replace("_", " "), *(_size(sizes[part]) for sizes in columns.values())]
        for part in columns.get("plain", ())
    ]
    return Table("Memory at the peak", ["", *columns], rows)


def layers(report: Figures, most: int | None = None) -> Table:
    """Return a row for each layer. Those beyond the first `most` are added up in a last row."""
    columns = {"weights": "weights", "plain": "at plain peak"}
    if report.planned:
        columns |= {"kept": "kept", "recomputed": "recomputed"}
    if report.swapped_out:
        columns |= {"swapped": "swapped"}

    def row(name: str, kind: str, *group: LayerMemory) -> list[str]:
        sizes = (sum(getattr(layer, column) for layer in group) for column in columns)
        return [name, kind, *map(_size, sizes)]

    shown = (
        report.layers if most is None or len(report.layers) <= most + 1 else report.layers[:most]
    )
    rows = [row(layer.name, layer.kind, layer) for layer in shown]
    if rest := report.layers[len(shown) :]:
        rows.append(row(f"{len(rest):,} more", "", *rest))
    return Table("Layers that hold most", ["layer", "class", *columns.values()], rows, labels=2)


def sliced(report: Figures, most: int | None = None) -> Table:
    """Return a row for each sliced tensor. Those beyond the `most` largest are only counted."""
    shown = sorted(report.sliced, key=lambda tensor: -tensor.size)[:most]
    rows = [
        [
            tensor.layer,
            "backward" if tensor.backward else "forward",
            " x ".join(map(str, tensor.shape)),
            format_bytes(tensor.size),
            str(tensor.axis),
            str(tensor.slices),
        ]
        for tensor in shown
    ]
    header = ["layer", "pass", "largest tensor", "if whole", "axis", "slices"]
    if rest := len(report.sliced) - len(shown):
        rows.append([f"{rest:,} more", *[""] * len(header[1:])])
    return Table("Operations that run in slices", header, rows, labels=2)


def loops(report: Figures) -> Table:
    rows = [[loop.layer, f"{loop.steps:,}", f"{loop.repeated:,}"] for loop in report.loops]
    return Table("Loops", ["layer", "steps", "steps run again"], rows)


def curve(report: Figures) -> Table:
    notes = {report.minimum: "smallest", report.peak: "this plan", report.plain_peak: "plain"}
    rows = [
        [notes.get(point.peak, ""), format_bytes(point.peak), f"{point.extra_time:z.0%}"]
        for point in report.curve
    ]
    note = " (rows without a name were not compiled)" if report.compiled else ""
    return Table(f"Memory against time{note}", ["", "budget", "extra time"], rows)


def largest_batch(found: LargestBatch | None) -> Table:
    def row(name: str, size: int, extra_time: float) -> list[str]:
        count = f"{size:,} or more" if size == MOST_ROWS else f"{size:,}"
        return [name, count, f"{extra_time:z.0%}"] if size else [name, "none", "-"]

    rows = []
    if found:
        rows = [row("plain", found.plain, 0), row("with lowtide", found.planned, found.extra_time)]
    return Table("Largest batch that fits", ["", "rows", "extra time"], rows)


def _size(count: int) -> str:
    return format_bytes(count) if count else "-"

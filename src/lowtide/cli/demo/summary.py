"""What the demo prints."""

from typing import NamedTuple

from lowtide.budget import format_bytes
from lowtide.cli.demo import task
from lowtide.cli.demo.comparison import FACTOR, Comparison, Difference
from lowtide.cli.demo.training import Run
from lowtide.reports.render.text import in_columns
from lowtide.transforms.measure import Measurement

AGAIN = "plain again"
NUDGED = "plain, first weights off by one rounding"

_METERS = {
    "allocator": "measured by the framework's allocator",
    "process": "measured as the growth of the process",
    "upper bound": "at most: this meter cannot forget an earlier peak",
}


class Memory(NamedTuple):
    plain: Measurement
    limited: Measurement


def introduction(batches: task.Batches, on_host: bool) -> str:
    return (
        f"A network of {task.BLOCKS} residual blocks with BatchNorm and Dropout learns to read "
        f"noisy digits,\nin {batches.steps} steps of {batches.rows:,} on the "
        f"{'CPU' if on_host else 'GPU'}.\n"
    )


def tables(plain: Run, limited: Run, memory: Memory, compared: Comparison) -> str:
    return "\n".join([*_side_by_side(plain, limited, memory), "", *_differences(compared)])


def conclusion(plain: Run, limited: Run, memory: Memory, compared: Comparison) -> str:
    """Return the last line, for a comparison that has passed its check."""
    how = "bit for bit" if compared.is_exact else "up to rounding"
    share = f"{memory.limited.added / memory.plain.added:.0%} of the memory"
    if memory.limited.source == "upper bound":  # plain's may be one too, so a share says nothing
        share = f"at most {format_bytes(memory.limited.added)}"
    slowdown = limited.seconds / plain.seconds
    return f"Same results, {how}, in {share} and {slowdown:.1f}x the time."


def _side_by_side(plain: Run, limited: Run, memory: Memory) -> list[str]:
    runs, last = (plain, limited), len(plain.losses) - 1
    meter = _METERS[memory.limited.source]
    rows = [
        ("", "plain", "limited", ""),
        ("memory of a step", *(format_bytes(each.added) for each in memory), meter),
        ("time of a step", *(f"{1000 * run.seconds:,.0f} ms" for run in runs), ""),
    ]
    for index in sorted({0, last // 2, last}):
        rows.append(
            (f"loss at step {index + 1}", *(f"{run.losses[index]:.4f}" for run in runs), "")
        )
    return in_columns(rows, right=(1, 2))


def _differences(compared: Comparison) -> list[str]:
    def row(name: str, difference: Difference) -> tuple[str, ...]:
        figures = difference.losses, difference.weights
        return f"  {name}", *("0" if figure == 0 else f"{figure:.1e}" for figure in figures)

    rows = [
        ("Largest relative difference from plain", "losses", "weights"),
        row("limited", compared.limited),
        row(AGAIN, compared.again),
        row(NUDGED, compared.nudged),
        row(f"allowed for limited: {FACTOR}x plain's own", compared.allowed),
    ]
    return in_columns(rows, right=(1, 2))

"""The answer to `explain`."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from lowtide.budget import format_bytes

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """What a step takes with and without its plan. Sizes are in bytes; all are estimates."""

    budget: int | None
    plain_peak: int
    peak: int
    """With the plan, allowing for the allocator's rounding. `plain_peak` if there is none."""
    resident: int
    """Weights, optimizer state and the batch."""
    minimum: int
    """The smallest budget that works."""
    extra_time: float
    """Added time as a share of the plain step's: 0.2 is a fifth more."""
    planned: bool
    """False if the plain step runs."""
    operations: int
    recomputed: int
    """How many runs of an operation are repeats."""
    guesses: tuple[str, ...] = ()
    """Sizes that are known only at run time."""
    swapped_out: int = 0
    swapped_in: int = 0
    waiting: float = 0.0
    """Seconds of a step in which computation stands still for a transfer."""
    microbatch: int | None = None
    """The rows in a slice, if there are any. Repeats and transfers are then a slice's."""

    def __str__(self) -> str:
        moved = f"{format_bytes(self.swapped_out)} out, {format_bytes(self.swapped_in)} in"
        rows = [
            ("budget", "none" if self.budget is None else format_bytes(self.budget)),
            ("plain peak", format_bytes(self.plain_peak)),
            ("planned peak", format_bytes(self.peak) if self.planned else "the plain step fits"),
            ("resident", f"{format_bytes(self.resident)} (weights, optimizer state, batch)"),
            ("smallest budget", format_bytes(self.minimum)),
            ("extra time", f"{self.extra_time:.0%}"),
            (
                "recomputed",
                f"{self.recomputed:,} runs, in a step of {self.operations:,} operations",
            ),
            *[("swapped", f"{moved}, {self.waiting:.2f} s of waiting")] * bool(self.swapped_out),
            *[("micro-batches", f"of {self.microbatch} rows")] * bool(self.microbatch),
            *(("guessed", guess) for guess in self.guesses),
        ]
        lines = [f"  {label:<17}{text}" for label, text in rows]
        return "\n".join(["lowtide plan (estimates; no step was run)", *lines])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as `.txt` or `.json`, by the ending of `path`."""
        target = Path(path)
        formats = {
            ".txt": str(self),
            ".json": json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2),
        }
        if target.suffix.lower() not in formats:
            raise ValueError(
                f"Cannot tell a report format from {str(target)!r}. "
                f"End the name with {' or '.join(formats)}."
            )
        target.write_text(formats[target.suffix.lower()] + "\n", encoding="utf-8")

"""What a report says, as plain data for its renderers to read."""

from dataclasses import dataclass, field

from lowtide.graph.compilation import Compilation
from lowtide.reports.parts import (
    Breakdown,
    LargestBatch,
    LayerMemory,
    Measured,
    PlannedLoop,
    Point,
    SlicedTensor,
    Timeline,
)


@dataclass(frozen=True)
class Figures:
    """The fields of a `Report`. Sizes are in bytes."""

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
    likely_peak: int | None = None
    """What a measurement will probably show. `peak` also allows for an unlucky allocator."""
    plain_breakdown: Breakdown | None = None
    breakdown: Breakdown | None = None
    """Of `likely_peak`."""
    curve: tuple[Point, ...] = ()
    """From the plain step down to the smallest plan."""
    layers: tuple[LayerMemory, ...] = field(default=(), repr=False)
    """Those that hold most come first."""
    plain_timeline: Timeline | None = field(default=None, repr=False)
    timeline: Timeline | None = field(default=None, repr=False)
    subject: str = ""
    largest_batch: LargestBatch | None = None
    """Only `lowtide plan` looks for it."""
    device: str = ""
    """The card that it is for, if that was named and is not this machine's device."""
    compiled: Compilation | None = None
    """What XLA reports of the step that runs, if it was compiled as one program for a GPU."""
    plain_compiled: Compilation | None = None
    sliced: tuple[SlicedTensor, ...] = ()
    """In the order of the step."""
    loops: tuple[PlannedLoop, ...] = ()
    opaque_loops: tuple[str, ...] = ()
    """A sentence on each large loop that no budget reaches, with what to write instead."""
    step_seconds: float | None = None
    """The estimated time of a step, with its plan."""
    measured: Measured | None = None
    """What steps have really taken, once some have run with these shapes and this budget."""

    @property
    def fits(self) -> bool:
        """False only where `lowtide plan` shows the smallest plan instead of one that fits."""
        return self.budget is None or self.peak <= self.budget

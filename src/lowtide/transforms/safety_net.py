"""Measures a plan as it first runs, since a model of memory will always miss something.

What a step is seen to take beyond its budget becomes a reserve, which later plans leave free.
"""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

from lowtide.backends.protocol import Backend, Program, Tensor, Trace
from lowtide.budget import format_bytes
from lowtide.graph import Graph
from lowtide.reports.parts import Measured
from lowtide.transforms.meter import Reading, allocator_usage, metered

T = TypeVar("T")

_MARGIN = 0.97
_PROCESS_NOISE = 2 * 2**20  # bytes that Python and the runtime's threads take beside a step
_MEASURED_STEPS = 4  # for reports; each waits for the device
_AFTER_RUNNING_OUT = 0.7  # of the step's memory, for the next attempt

_STILL_OVER = (
    "a step took {peak}, which is {excess} over the budget of {limit}, and no plan needs less. "
    "{cause} Raise the budget by that much, or use a smaller batch."
)
_CORRECTED = (
    "a step took {peak}, over the budget of {limit}. {cause} The next steps are planned to "
    "leave room for that."
)


@dataclass
class Watch:
    """What a program is expected to take, in bytes, and what it has been seen to take."""

    limit: int
    peak: int
    resident: int
    results: int
    """What it returns."""
    guesses: tuple[str, ...]
    trace: Trace | None
    """Kept until the first step has run."""
    doubts: int = 0
    """How many steps over the limit are put down to the framework setting the program up."""
    is_open: bool = True
    """Whether the next step is held against the limit."""
    seen: int | None = None
    """The peak of a step that went over the limit."""
    latest_peak: int | None = None
    seconds: list[float] = field(default_factory=list)
    """Of each step that was measured."""

    @property
    def is_due(self) -> bool:
        """Whether the next step is measured."""
        return self.is_open or self.is_timed

    @property
    def is_timed(self) -> bool:
        return len(self.seconds) < _MEASURED_STEPS

    def anew(self) -> "Watch":
        """Return a watch on the same program for inputs of other sizes."""
        return replace(self, trace=None, is_open=True, seen=None, latest_peak=None, seconds=[])

    def measured(self) -> Measured:
        later = self.seconds[1:]
        return Measured(self.latest_peak, statistics.median(later) if later else None)

    def savepoint(self, tensors: Sequence[Tensor]) -> Callable[[], bool]:
        """Before the first step, see `Trace.savepoint`. A later one cannot be taken back."""
        trace, self.trace = self.trace, None
        return trace.savepoint(tensors) if trace else lambda: False

    def run(self, backend: Backend, program: Program, tensors: Sequence[Tensor]) -> Any:
        """Run one step, and note it in `seen` if it goes over the limit."""
        with metered(backend, self.limit - self.resident, self.is_timed) as reading:
            result = program(tensors)
        self.note(reading)
        return result

    def note(self, reading: Reading) -> None:
        """Take in what a whole step has taken."""
        if reading.seconds is not None:
            self.seconds.append(reading.seconds)
        is_process = reading.source == "process"
        if reading.highest is None:
            self.is_open = False
        else:
            noise = _PROCESS_NOISE if is_process else 0
            self._judge(reading.start, reading.highest, reading.end, noise)
        if is_process and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
            self.latest_peak = None  # a step may have reused what earlier ones had freed
        if self.guesses and not self.seen and reading.source != "none":
            self.is_open = True  # such sizes differ by the batch

    def _judge(self, start: int, highest: int, end: int, noise: int) -> None:
        # What is still held, other than results, is an input pipeline's or counts as resident.
        peak = self.latest_peak = self.resident + highest - max(start, end - self.results)
        is_over = self.is_open and peak > self.limit + noise
        self.is_open = is_over and self.doubts > 0
        if self.is_open:
            self.doubts -= 1
        elif is_over:
            self.seen = peak

    def reserve(self) -> int:
        """Return how much of the limit to leave free, after a step went over or ran out."""
        share = _AFTER_RUNNING_OUT
        if self.seen is not None:
            # Squared, because what was missed need not shrink with the plan.
            share = _MARGIN * ((self.limit - self.resident) / (self.seen - self.resident)) ** 2
        return self.limit - self.resident - int(share * (self.peak - self.resident))

    def ran_out(self) -> str:
        return (
            f"memory ran out in a step planned for {format_bytes(self.peak)}. Nothing had changed "
            "yet, so it runs again with a lower plan."
        )

    def verdict(self, is_corrected: bool, outside: int = 0) -> str:
        """Say by how much a step went over, and why. The budget leaves out `outside` bytes."""
        assert self.seen is not None
        cause = "Its kernels, or other work on the device, took more memory than was estimated."
        if self.guesses:
            cause = f"The likely cause is {self.guesses[0]}, which is known only at run time."
        peak, limit = self.seen - outside, self.limit - outside
        sizes = {"peak": peak, "limit": limit, "excess": peak - limit}
        texts = {name: format_bytes(size) for name, size in sizes.items()}
        return (_CORRECTED if is_corrected else _STILL_OVER).format(cause=cause, **texts)


def watch_for(
    backend: Backend, graph: Graph, peak: int, limit: int, trace: Trace | None = None
) -> Watch:
    """Return a watch on a program for `graph`. With its `trace`, a first step can be taken back."""
    # A GPU tries out kernels in a first step, and a process's memory holds what that compiles.
    is_exact = backend.device.is_on_host() and allocator_usage(backend)
    return Watch(
        limit=limit,
        peak=peak,
        resident=graph.resident,
        results=graph.bytes_made(graph.outputs),
        guesses=graph.guesses + graph.small_guesses,
        trace=trace,
        doubts=0 if is_exact else 1,
    )


class InHalves:
    """Measures a call and its gradient as one step, and leaves out the user's code between them."""

    def __init__(self, backend: Backend, watch: Watch) -> None:
        self._backend, self.watch = backend, watch
        self._step = Reading(seconds=0.0 if watch.is_timed else None)
        """Its sizes are above the start of the forward half."""
        self._origin = 0

    def forward(self, run: Callable[[], T]) -> T:
        with self._metered() as reading:
            result = run()
        self._step.source, self._origin = reading.source, reading.start
        self._add(reading, held=0)
        return result

    def backward(self, parts: Iterator[T], cotangent_bytes: int) -> Iterator[T]:
        """Pass on what each part of the backward half yields. Then the watch has its verdict."""
        self._step.end += cotangent_bytes
        while True:
            with self._metered() as reading:
                part = list(islice(parts, 1))
            if reading.source == self._step.source:
                # The user's code may have freed some of it, but what that has added is not ours.
                self._add(reading, held=min(self._step.end, reading.start - self._origin))
            if not part:
                break
            yield part.pop()
        self.watch.note(self._step)

    def _metered(self) -> AbstractContextManager[Reading]:
        room = self.watch.limit - self.watch.resident - self._step.end
        return metered(self._backend, room, self._step.seconds is not None)

    def _add(self, part: Reading, held: int) -> None:
        step = self._step
        step.end = held + part.end - part.start
        if part.highest is not None:
            step.highest = max(step.highest or 0, held + part.highest - part.start)
        if step.seconds is not None and part.seconds is not None:
            step.seconds += part.seconds

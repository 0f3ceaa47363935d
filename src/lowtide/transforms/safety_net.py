"""Measures a plan as it first runs, since a model of memory will always miss something.

What a step is seen to take beyond its budget becomes a reserve, which later plans leave free.
"""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lowtide.backends.protocol import Backend, Program, Tensor, Trace
from lowtide.budget import format_bytes
from lowtide.devices import host
from lowtide.devices.host import Usage
from lowtide.errors import UnsupportedError
from lowtide.reports.parts import Measured
from lowtide.transforms.decision import Decision
from lowtide.transforms.measure import restart_peak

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
        return self.is_open or len(self.seconds) < _MEASURED_STEPS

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
        if before := _reading(backend, room=self.limit - self.resident):
            result = self._timed(backend, program, tensors)
            after = backend.device.usage() or before
            if after.peak > before.peak:
                self._note(before.current, after.peak, after.current, noise=0)
            else:  # an earlier peak hides this one, and leaves it no room to be over
                self.is_open = False
        elif backend.device.is_on_host():
            with host.sampling() as readings:
                result = self._timed(backend, program, tensors)
            self._note(readings.start, readings.highest, readings.end, _PROCESS_NOISE)
            if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
                self.latest_peak = None  # a step may have reused what earlier ones had freed
        else:
            self.is_open = False
            return self._timed(backend, program, tensors)
        self.is_open |= bool(self.guesses) and not self.seen  # such sizes differ by the batch
        return result

    def _timed(self, backend: Backend, program: Program, tensors: Sequence[Tensor]) -> Any:
        if len(self.seconds) == _MEASURED_STEPS:
            return program(tensors)
        _wait_for(backend)
        began = time.perf_counter()
        result = program(tensors)
        _wait_for(backend)
        self.seconds.append(time.perf_counter() - began)
        return result

    def _note(self, start: int, highest: int, end: int, noise: int) -> None:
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

    def verdict(self, is_corrected: bool) -> str:
        """Say by how much a step went over, and why."""
        assert self.seen is not None
        cause = "Its kernels, or other work on the device, took more memory than was estimated."
        if self.guesses:
            cause = f"The likely cause is {self.guesses[0]}, which is known only at run time."
        sizes = {"peak": self.seen, "limit": self.limit, "excess": self.seen - self.limit}
        texts = {name: format_bytes(size) for name, size in sizes.items()}
        return (_CORRECTED if is_corrected else _STILL_OVER).format(cause=cause, **texts)


def watch_for(backend: Backend, decision: Decision, limit: int) -> Watch:
    graph = decision.trace.graph
    return Watch(
        limit=limit,
        peak=decision.peak,
        resident=decision.resident,
        results=graph.bytes_made(graph.outputs),
        guesses=graph.guesses + graph.small_guesses,
        trace=decision.trace,
        # A GPU tries out kernels in a first step, and a process's memory holds what that compiles.
        doubts=0 if backend.device.is_on_host() and _usage(backend) else 1,
    )


def _wait_for(backend: Backend) -> None:
    """Wait for all work on the device. If some has failed, that is raised where it is used."""
    with suppress(RuntimeError):
        backend.device.synchronize()


def _reading(backend: Backend, room: int) -> Usage | None:
    """Read the meter. Its peak is restarted only if it would hide a step that exceeds `room`."""
    usage = _usage(backend)
    if usage and usage.peak > usage.current + room:
        restart_peak(backend)
        return backend.device.usage()
    return usage


def _usage(backend: Backend) -> Usage | None:
    """Return the allocator's figures.

    None if it keeps none, which is no reason to refuse a step.
    """
    with suppress(UnsupportedError):
        return backend.device.usage()
    return None

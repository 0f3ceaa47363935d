"""One training run, and its measurements."""

import ctypes
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from lowtide.cli.demo.task import Array, Batches
from lowtide.notices import progress
from lowtide.transforms.measure import Measurement, measure

# Counted from 1. The first step also compiles, and reading the process's memory takes a pause.
_METERED_STEPS = (2, 3, 4)
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_SMALLEST_RELEASED = 65536  # bytes


class Trainer(Protocol):
    """The demo's model in one framework, with its loss and optimizer."""

    @property
    def model(self) -> Any:
        """What `lowtide.limit` takes."""

    def weights(self) -> list[Array]:
        """Return copies of the weights and the moving statistics."""

    def restart(self, weights: list[Array]) -> None:
        """Set the weights, and start the dropout masks from the beginning."""

    def step(self, images: Array, labels: Array) -> float:
        """Train on one batch, and return its loss."""


@dataclass(frozen=True)
class Run:
    losses: list[float]
    weights: list[Array]
    """After the last step."""
    seconds: float
    """The median of the steps after the first."""
    measurements: list[Measurement]

    @property
    def memory(self) -> Measurement:
        """The measurement of the step that added most."""
        return max(self.measurements, key=lambda measurement: measurement.added)


def release_freed_memory() -> None:
    """Have glibc give freed arrays back to the system, or the process's meter would count them."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _SMALLEST_RELEASED)


def train(trainer: Trainer, start: list[Array], batches: Batches, meter: str | None) -> Run:
    """Train from the weights `start`. `meter` names the backend whose memory is measured."""
    trainer.restart(start)
    losses, seconds, measurements = [], [], []
    with progress() as show:
        for step, batch in enumerate(batches, 1):
            with ExitStack() as stack:
                if meter and step in _METERED_STEPS:
                    measurements.append(stack.enter_context(measure(meter)))
                began = time.perf_counter()
                losses.append(trainer.step(*batch))
                seconds.append(time.perf_counter() - began)
            show(f"step {step} of {batches.steps}, loss {losses[-1]:.4f}")
    return Run(losses, trainer.weights(), statistics.median(seconds[1:]), measurements)

"""One training run, and its measurements."""

import ctypes
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lowtide.cli.demo.task import Array, Batches
from lowtide.notices import progress
from lowtide.transforms.measure import Measurement, measure

_METERED_STEPS = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_SMALLEST_RELEASED = 65536  # bytes
_USUALLY_RELEASED = 32 * 2**20  # where glibc's own adjusting of that threshold ends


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
    """The median of the steps."""


@contextmanager
def freed_memory_released() -> Iterator[None]:
    """Have glibc give freed arrays back to the system, or the process's meter would count them.

    Every array then costs page faults, so no step is timed meanwhile.
    """
    mallopt = sys.platform == "linux" and getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, _SMALLEST_RELEASED)
    yield
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, _USUALLY_RELEASED)
        mallopt(_M_TRIM_THRESHOLD, 2 * _USUALLY_RELEASED)


def step_memory(trainer: Trainer, batches: Batches, backend: str) -> Measurement:
    """Measure a few steps after the first, which also compiles. Return the one that adds most."""
    first, *later = replace(batches, steps=1 + _METERED_STEPS)
    trainer.step(*first)
    measurements = []
    for batch in later:
        with measure(backend) as measured:
            trainer.step(*batch)
        measurements.append(measured)
    return max(measurements, key=lambda measurement: measurement.added)


def train(trainer: Trainer, start: list[Array], batches: Batches) -> Run:
    """Train from the weights `start`."""
    trainer.restart(start)
    losses, seconds = [], []
    with progress() as show:
        for step, batch in enumerate(batches, 1):
            began = time.perf_counter()
            losses.append(trainer.step(*batch))
            seconds.append(time.perf_counter() - began)
            show(f"step {step} of {batches.steps}, loss {losses[-1]:.4f}")
    return Run(losses, trainer.weights(), statistics.median(seconds))

"""One training run, and its measurements."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lowtide.cli.demo.task import Array, Batches
from lowtide.devices import heap
from lowtide.notices import progress
from lowtide.transforms.measure import Measurement, measure

_METERED_STEPS = 2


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


def step_memory(trainer: Trainer, batches: Batches, backend: str) -> Measurement:
    """Measure a few steps after the first, which also compiles. Return the one that adds most."""
    heap.map_blocks_from(heap.SMALL_THRESHOLD)  # which would slow down the steps that are timed
    first, *later = replace(batches, steps=1 + _METERED_STEPS)
    trainer.step(*first)
    measurements = []
    for batch in later:
        with heap.holes_plugged(), measure(backend) as measured:
            trainer.step(*batch)
        measurements.append(measured)
    heap.map_blocks_from(heap.USUAL_THRESHOLD)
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

"""`lowtide.measure`: the real peak memory and time of a block of code."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lowtide import backends
from lowtide.backends.protocol import Backend
from lowtide.budget import format_bytes
from lowtide.devices import host
from lowtide.storage.transfers import totals

# Worker threads may free memory just after their results are ready, inflating the baseline.
_SETTLE_SECONDS = 0.2


@dataclass
class Measurement:
    """Sizes are in bytes. The figures are final once the block has ended."""

    source: str
    """Where the figures come from: "allocator"; "process", which is the operating system's; or
    "upper bound", if the block stayed under an earlier peak that cannot be reset."""
    start: int
    """In tensors when the block began."""
    peak: int
    seconds: float = 0.0
    swapped: int = 0
    """Written to swap files."""
    waited: float = 0.0
    """Seconds spent waiting for swap files."""

    @property
    def added(self) -> int:
        """How far the peak rose above `start`."""
        return self.peak - self.start

    def __str__(self) -> str:
        return (
            f"peak {format_bytes(self.peak)} ({format_bytes(self.added)} above the start, "
            f"by the {self.source}) in {self.seconds:.2f} s"
        )


# For each open block, what brings it up to date before an inner block resets the peak.
_open: list[Callable[[], None]] = []


def restart_peak(framework: Backend) -> None:
    """Restart the allocator's peak, without an open measurement losing what it has seen."""
    for update in _open:
        update()
    framework.device.reset_peak()


@contextmanager
def measure(backend: str | None = None) -> Iterator[Measurement]:
    """Measure the peak memory and the time of a `with` block.

    Example:
        >>> import lowtide, tensorflow as tf
        >>> with lowtide.measure("tensorflow") as measured:
        ...     ones = tf.ones(5_000_000)
        >>> measured.added > 15_000_000
        True

    Args:
        backend: "tensorflow", "jax" or "torch", for when several are imported.

    Yields:
        A `Measurement`, whose `peak`, `added` and `seconds` are final once the block has ended.
    """
    framework = backends.choose() if backend is None else backends.load(backend)
    framework.device.synchronize()
    for update_outer in _open:
        update_outer()
    metered = framework.device.usage() is not None
    if metered:
        framework.device.reset_peak()
    else:
        time.sleep(_SETTLE_SECONDS)
    is_fresh = not metered and host.reset_peak()
    before = framework.device.usage() or host.usage()
    baseline = before.current
    # How far above the start the mark still stands, where it cannot be reset.
    leftover = 0 if is_fresh else before.peak - baseline
    start = baseline if metered else framework.device.live_bytes()
    measurement = Measurement("allocator" if metered else "process", start, start)

    def update() -> None:
        peak = (framework.device.usage() or host.usage()).peak
        measurement.peak = max(measurement.peak, start + peak - baseline)

    _open.append(update)
    began, written, waited = time.perf_counter(), totals.written, totals.waited
    try:
        yield measurement
    finally:
        _open.remove(update)
        framework.device.synchronize()
        measurement.seconds = time.perf_counter() - began
        measurement.swapped, measurement.waited = totals.written - written, totals.waited - waited
        update()
        if 0 < leftover == measurement.added:
            measurement.source = "upper bound"

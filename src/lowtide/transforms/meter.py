"""Reads the memory and the time of a part of a step, without disturbing the user's own readings."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from lowtide.backends.protocol import Backend
from lowtide.devices import host, trimming
from lowtide.devices.host import Usage
from lowtide.errors import UnsupportedError
from lowtide.transforms.measure import restart_peak


@dataclass
class Reading:
    """Sizes are in bytes. The figures are final once the block has ended."""

    source: Literal["allocator", "process", "none"] = "none"
    start: int = 0
    highest: int | None = None
    """None without a meter, or if an earlier peak hides it, which leaves it within its room."""
    end: int = 0
    seconds: float | None = None


@contextmanager
def metered(backend: Backend, room: int, is_timed: bool) -> Iterator[Reading]:
    """Measure a block that should add at most `room` bytes. Timing it waits for the device."""
    reading = Reading()
    with _memory(backend, room, reading):
        if is_timed:
            _wait_for(backend)
        began = time.perf_counter()
        yield reading
        if is_timed:
            _wait_for(backend)
            reading.seconds = time.perf_counter() - began


def allocator_usage(backend: Backend) -> Usage | None:
    """Return the allocator's figures.

    None if it keeps none, which is no reason to refuse a step.
    """
    with suppress(UnsupportedError):
        return backend.device.usage()
    return None


def room_to_hold(backend: Backend, resident: int, peak: int, limit: int) -> int | None:
    """Return the bytes that a step may add, if it takes trimming malloc's heap to keep to them."""
    room = limit - resident
    if not (trimming.is_needed(peak - resident, room) and backend.device.is_on_host()):
        return None
    return None if allocator_usage(backend) else room


@contextmanager
def _memory(backend: Backend, room: int, reading: Reading) -> Iterator[None]:
    before = allocator_usage(backend)
    if before and before.peak > before.current + room:  # it would hide an excess
        restart_peak(backend)
        before = backend.device.usage()
    if before:
        yield
        after = backend.device.usage() or before
        reading.source, reading.start, reading.end = "allocator", before.current, after.current
        reading.highest = after.peak if after.peak > before.peak else None
    elif backend.device.is_on_host():
        with host.sampling() as sampled:
            yield
        reading.source, reading.start, reading.end = "process", sampled.start, sampled.end
        reading.highest = sampled.highest
    else:
        yield


def _wait_for(backend: Backend) -> None:
    """Wait for all work on the device. If some has failed, that is raised where it is used."""
    with suppress(RuntimeError):
        backend.device.synchronize()

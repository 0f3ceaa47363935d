"""What a best-fit pool reports for a sequence of allocations.

The frameworks' allocator ("best fit with coalescing") splits a free chunk only if it is
at least twice the request, or 128 MiB larger. Otherwise the tensor gets, and is charged for,
the whole chunk. How often that happens depends on what the process did earlier, so the
sequence is replayed on pools with different histories.
"""

import random
import statistics
from bisect import bisect_left, insort

from lowtide.planning.simulator import Simulation

_MIB = 2**20
_ALWAYS_SPLIT = 128 * _MIB
_SMALLEST_POOLED = 256 * 1024
_HISTORIES = 16
_DEVIATIONS = 2
_MARGIN = 0.01

Allocations = list[tuple[int, int]]


def likely_peak(simulation: Simulation) -> int:
    return int(statistics.median(map(sum, _on_pools(simulation))))


def safe_peak(simulation: Simulation) -> int:
    """A peak that few histories exceed. What is resident and the step can be unlucky at once."""
    resident, added = zip(*_on_pools(simulation), strict=True)
    bound = max(*added, statistics.mean(added) + _DEVIATIONS * statistics.stdev(added))
    return int(max(resident) + bound * (1 + _MARGIN))


def most_charged(size: int) -> int:
    """For one allocation, whatever the pool's history."""
    return size + min(size, _ALWAYS_SPLIT)


def surely_within(budget: int) -> int:
    """The inverse of `most_charged`."""
    return budget - min((budget + 1) // 2, _ALWAYS_SPLIT)


def _on_pools(simulation: Simulation) -> list[tuple[int, int]]:
    """What each history would report before the step, and how much more at its peak."""
    resident, step = (
        [event for event in events if abs(event[1]) >= _SMALLEST_POOLED]
        for events in (simulation.resident, simulation.allocations)
    )
    unpooled = simulation.peak - _exact_peak(resident + step)
    small = sum(size for _, size in simulation.resident if size < _SMALLEST_POOLED)
    largest = max((size for _, size in step), default=_SMALLEST_POOLED)
    peaks = []
    for history in range(_HISTORIES):
        dice = random.Random(history)
        # From a fresh pool to one that has already held four times this peak.
        pool = _Pool(grown_to=int(4 * simulation.peak * (history / _HISTORIES) ** 2))
        for _, size in dice.sample(resident, len(resident)):
            pool.take_among_temporaries(size, dice.randint(0, 2))
        held = pool.used
        for _ in range(dice.randint(0, 3) if history else 0):
            pool.take(dice.randint(_SMALLEST_POOLED, largest))  # someone else's
        others = pool.used - held
        peaks.append((held + small, pool.replay(step) - others + unpooled - held - small))
    return peaks


def _exact_peak(allocations: Allocations) -> int:
    used = peak = 0
    for _, size in allocations:
        used += size
        peak = max(peak, used)
    return peak


class _Pool:
    """Regions that double in size, cut into chunks that merge again when freed."""

    def __init__(self, grown_to: int) -> None:
        self.free: list[tuple[int, int]] = []  # (size, start), sorted
        self.free_from: dict[int, int] = {}
        self.free_until: dict[int, int] = {}
        self.region = 2 * _MIB
        self.top = self.used = 0
        while self.top < grown_to:
            self._grow(0)

    def take_among_temporaries(self, size: int, count: int) -> None:
        """Creating a weight leaves holes where its initializer's temporaries were."""
        temporaries = [self.take(size) for _ in range(count)]
        self.take(size)
        for chunk in temporaries:
            self._give_back(*chunk)

    def replay(self, allocations: Allocations) -> int:
        chunks: dict[int, tuple[int, int]] = {}
        peak = self.used
        for name, size in allocations:
            if size > 0:
                chunks[name] = self.take(size)
                peak = max(peak, self.used)
            elif name in chunks:
                self._give_back(*chunks.pop(name))
            else:  # a variable's first buffer, replaced by a copy
                self.used += size
        return peak

    def take(self, request: int) -> tuple[int, int]:
        if not self.free or self.free[-1][0] < request:
            self._grow(request)
        size, start = self.free[bisect_left(self.free, (request, 0))]
        self._unlist(size, start)
        if size >= min(2 * request, request + _ALWAYS_SPLIT):
            self._list(size - request, start + request)
            size = request
        self.used += size
        return size, start

    def _give_back(self, size: int, start: int) -> None:
        self.used -= size
        if above := self.free_from.get(start + size):
            self._unlist(above, start + size)
            size += above
        if below := self.free_until.get(start):
            start -= below
            self._unlist(below, start)
            size += below
        self._list(size, start)

    def _grow(self, request: int) -> None:
        doubled = self.region < request
        while self.region < request:
            self.region *= 2
        self._list(self.region, self.top)
        self.top += self.region + 1  # the gap keeps regions from merging
        if not doubled:
            self.region *= 2

    def _list(self, size: int, start: int) -> None:
        insort(self.free, (size, start))
        self.free_from[start] = self.free_until[start + size] = size

    def _unlist(self, size: int, start: int) -> None:
        del self.free[bisect_left(self.free, (size, start))]
        del self.free_from[start], self.free_until[start + size]

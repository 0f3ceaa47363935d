"""What a best-fit pool reports for a sequence of allocations.

TensorFlow's and XLA's allocator ("best fit with coalescing") splits a free chunk only if it is
at least twice the request, or 128 MiB larger. Otherwise the tensor gets, and is charged for,
the whole chunk. How often that happens depends on what the process did earlier, so the
sequence is replayed on pools with different histories.
"""

from bisect import bisect_left, insort

_MIB = 2**20
_ALWAYS_SPLIT = 128 * _MIB
_SMALLEST_POOLED = 256 * 1024
_HISTORIES = 12

Allocations = list[tuple[int, int]]


def pooled_peaks(allocations: Allocations, peak: int) -> list[int]:
    """The peak that each history would report, given the exact `peak` of `allocations`."""
    pooled = [event for event in allocations if abs(event[1]) >= _SMALLEST_POOLED]
    unpooled = peak - _exact_peak(pooled)
    peaks = []
    for history in range(_HISTORIES):
        # From a fresh pool to one that has already held four times this peak.
        pool = _Pool(grown_to=int(4 * peak * (history / (_HISTORIES - 1)) ** 2))
        pool.scatter(history, pooled)
        peaks.append(pool.replay(pooled) + unpooled)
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
        self.top = 0
        while self.top < grown_to:
            self._grow(0)

    def scatter(self, count: int, allocations: Allocations) -> None:
        """Leave a few tensors lying in the pool, as the rest of a program would."""
        sizes = [size for _, size in allocations if size > 0]
        for index in range(count if sizes else 0):
            self._take(sizes[(index + 1) * count * 7919 % len(sizes)] // (index + 2) + 256)

    def replay(self, allocations: Allocations) -> int:
        chunks: dict[int, tuple[int, int]] = {}
        used = peak = 0
        for block, size in allocations:
            if size > 0:
                chunks[block] = chunk = self._take(size)
                used += chunk[0]
                peak = max(peak, used)
            else:
                chunk = chunks.pop(block)
                used -= chunk[0]
                self._give_back(*chunk)
        return peak

    def _take(self, request: int) -> tuple[int, int]:
        if not self.free or self.free[-1][0] < request:
            self._grow(request)
        size, start = self.free[bisect_left(self.free, (request, 0))]
        self._unlist(size, start)
        if size < 2 * request and size - request < _ALWAYS_SPLIT:
            return size, start
        self._list(size - request, start + request)
        return request, start

    def _give_back(self, size: int, start: int) -> None:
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

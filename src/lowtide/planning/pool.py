"""What a best-fit pool reports for a sequence of allocations.

The frameworks' allocator ("best fit with coalescing") splits a free chunk only if it is
at least twice the request, or 128 MiB larger. Otherwise the tensor gets, and is charged for,
the whole chunk. How often that happens depends on what the process did earlier, so the
sequence is replayed on pools with different histories.

A CPU's pool grows when no chunk is large enough. A GPU's is one region, where such a request
fails however many bytes are free, so there the holes between tensors count too.
"""

import random
import statistics
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

from lowtide.planning.simulator import Simulation

_MIB = 2**20
ALWAYS_SPLIT = 128 * _MIB
"""A chunk that is this much larger than a request is split."""
_SMALLEST_POOLED = 256 * 1024
_HISTORIES = 32
_DEVIATIONS = 2
_MARGIN = 0.01
_ALIGNMENT = 256
_ENDLESS = 2**60
_REGION_HISTORIES = 8
_STEPS = 3

Allocations = list[tuple[int, int]]
Chunk = tuple[int, int]
"""Its size and its start."""


def likely_peak(simulation: Simulation) -> int:
    return int(statistics.median(map(sum, _on_pools(simulation))))


def safe_peak(simulation: Simulation) -> int:
    """Return a peak that few histories exceed.

    What is resident and the step can be unlucky at once.
    """
    resident, added = zip(*_on_pools(simulation), strict=True)
    return int(max(resident) + _rarely_exceeded(added))


def region_size(simulation: Simulation, at_least: int = 0, spare: int = 0) -> int:
    """Return the size of one region in which several steps run without a failed request.

    It exceeds what they reach in an endless region by `spare` bytes or more. That reach also bounds
    the bytes in use on a card that is much larger.
    """
    resident, step = map(_aligned, (simulation.resident, simulation.allocations))
    held, exact = _exact_peak(resident), _exact_peak(resident + step)
    # Small tensors split holes, so they are replayed too. Scalars, which are most of a step's
    # allocations and fit any hole, only have room set aside.
    resident, step = (
        [event for event in events if abs(event[1]) > _ALIGNMENT] for events in (resident, step)
    )
    scalars = exact - _exact_peak(resident + step)
    histories = list(range(_REGION_HISTORIES))

    def reach(size: int, history: int) -> int:
        return scalars + _Region(size - scalars).run(resident, step, history, simulation.peak)

    def fits(size: int, history: int) -> bool:
        try:
            reach(size, history)
        except _RegionFullError:
            return False
        return True

    added = _rarely_exceeded([reach(_ENDLESS, history) - held for history in histories])
    size = max(at_least, held + int(added) + spare)
    # Near the region's end the last free chunk competes with the holes, and is not always split.
    # Tensors then land elsewhere than in an endless region, so the size itself has to be tried.
    while (failed := next((h for h in histories if not fits(size, h)), None)) is not None:
        histories.sort(key=lambda history: history != failed)  # it is the likeliest to fail again
        size += max(_ALIGNMENT, int(size * _MARGIN))
    return size


def _on_pools(simulation: Simulation) -> list[tuple[int, int]]:
    """Return what each history would report before the step, and how much more at its peak."""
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
        pool = _Pool()
        pool.grow_to(4 * simulation.peak * history // _HISTORIES, dice)
        for _, size in dice.sample(resident, len(resident)):
            pool.take_among_temporaries(size, dice.randint(0, 2))
        held = pool.used
        if history and dice.randint(0, 1):
            pool.take(dice.randint(_SMALLEST_POOLED, largest))  # someone else's
        others = pool.used - held
        peaks.append((held + small, pool.replay(step) - others + unpooled - held - small))
    return peaks


def _rarely_exceeded(sizes: Sequence[int]) -> float:
    """Return a bound for other histories, from what a few gave."""
    bound = max(*sizes, statistics.mean(sizes) + _DEVIATIONS * statistics.stdev(sizes))
    return bound * (1 + _MARGIN)


def _aligned(allocations: Allocations) -> Allocations:
    """Round each size away from zero, as the allocator rounds a request up."""
    return [
        (name, size + -size % _ALIGNMENT if size > 0 else size - size % _ALIGNMENT)
        for name, size in allocations
        if size
    ]


def _exact_peak(allocations: Allocations) -> int:
    used = peak = 0
    for _, size in allocations:
        used += size
        peak = max(peak, used)
    return peak


class _Pool:
    """Regions that double in size, cut into chunks that merge again when freed."""

    def __init__(self) -> None:
        self.free: list[tuple[int, int]] = []  # (size, start), sorted
        self.free_from: dict[int, int] = {}
        self.free_until: dict[int, int] = {}
        self.region = 2 * _MIB
        self.top = self.used = 0

    def grow_to(self, size: int, dice: random.Random) -> None:
        """Add regions as earlier work might have.

        A request that the next region cannot hold skips that size and repeats the one after it.
        Where a size is missing, smaller tensors get, and are charged for, larger chunks.
        """
        while self.top < size:
            self._grow(self.region * dice.choice([1, 2]))

    def take_among_temporaries(self, size: int, count: int) -> Chunk:
        """Creating a weight leaves holes where its initializer's temporaries were."""
        temporaries = [self.take(size) for _ in range(count)]
        weight = self.take(size)
        for chunk in temporaries:
            self._give_back(*chunk)
        return weight

    def replay(self, allocations: Allocations) -> int:
        chunks: dict[int, Chunk] = {}
        peak = self.used
        for name, size in allocations:
            if size > 0:
                chunks[name] = self.take(size)
                if self.used > peak:
                    peak = self.used
            elif name in chunks:
                self._give_back(*chunks.pop(name))
            else:  # a variable's first buffer, replaced by a copy
                self.used += size
        return peak

    def take(self, request: int) -> Chunk:
        free = self.free
        while (place := bisect_left(free, (request, 0))) == len(free):
            self._grow(request)
        size, start = free.pop(place)
        del self.free_from[start], self.free_until[start + size]
        if (rest := size - request) >= request or rest >= ALWAYS_SPLIT:
            self._list(rest, start + request)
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


class _RegionFullError(Exception):
    """No free chunk is as large as a request."""


class _Region(_Pool):
    """A pool of one region, which cannot grow."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._list(size, 0)
        self._size = size

    def run(self, resident: Allocations, step: Allocations, history: int, room: int) -> int:
        """Place what is resident, replay some steps, and return the highest address reached.

        Initializers' temporaries stay below the address `room`, so that a step is not charged
        for what it took to build the model.
        """
        inputs = self._settle(resident, history, room)
        reach = self._reach()
        for _ in range(_STEPS):
            chunks = dict(inputs)
            for name, size in step:
                if size > 0:
                    chunks[name] = self.take(size)
                    reach = max(reach, sum(chunks[name]))
                else:
                    self._give_back(*chunks.pop(name))
            following = self._next_inputs(resident, step, chunks, feed_back=history % 2 == 1)
            if following == inputs:
                break  # every later step would go the same way
            inputs = following
        return reach

    def _settle(self, resident: Allocations, history: int, room: int) -> dict[int, Chunk]:
        """Place the step's inputs: in history 0 side by side, and otherwise with holes."""
        dice = random.Random(history)
        inputs = {}
        for name, size in dice.sample(resident, len(resident)) if history else resident:
            fitting = max(0, (room - self._reach()) // size - 1)
            count = min(dice.randint(0, 2), fitting) if history else 0
            inputs[name] = self.take_among_temporaries(size, count)
        return inputs

    def _next_inputs(
        self, resident: Allocations, step: Allocations, chunks: dict[int, Chunk], feed_back: bool
    ) -> dict[int, Chunk]:
        """Give back what a step has left in `chunks`, except what the next step takes.

        A variable that was copied lives on in its copy. With `feed_back`, a result also replaces
        an input of its size, as in `weights = step(weights)`.
        """
        left: dict[int, list[Chunk]] = defaultdict(list)
        for name, size in step:
            if size > 0 and name in chunks:
                left[size].append(chunks[name])
        inputs = {name: left[size].pop() for name, size in resident if name not in chunks}
        for name, size in resident:
            if name in chunks and feed_back and left[size]:
                self._give_back(*chunks[name])
                inputs[name] = left[size].pop()
            elif name in chunks:
                inputs[name] = chunks[name]
        for results in left.values():
            for chunk in results:
                self._give_back(*chunk)
        return inputs

    def _reach(self) -> int:
        """Return where the last chunk in use ends."""
        return self._size - self.free_until.get(self._size, 0)

    def _grow(self, request: int) -> None:
        raise _RegionFullError

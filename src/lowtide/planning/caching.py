"""What PyTorch's caching allocator must reserve on a GPU for a sequence of allocations.

It cuts tensors from segments, which it keeps until a new one would exceed its cap. It then releases
those that are wholly free, and runs out of memory if that is not enough. This follows the rules of
c10's `CUDACachingAllocator` with its default options and one stream.
"""

import random
from bisect import bisect_left, insort

from lowtide.planning.simulator import Simulation

_MIB = 2**20
_ALIGNMENT = 512
_LARGEST_SMALL = _MIB  # small and large tensors never share a segment
_PAGES = 2 * _MIB, 20 * _MIB  # of the small pool and the large: a segment, or what one expands by
_OWN_SEGMENT_FROM = 10 * _MIB
_OWN_SEGMENT_UNIT = 2 * _MIB
_ENDLESS = 2**60  # also the address at which the large pool starts
_STEPS = _LAYOUTS = 3
_PROBES = 6  # caps that are tried between the uncapped peak and the tensors' own
_FINEST = 0.01  # the least share by which two caps differ

Block = tuple[int, int]
"""Its size and its start."""


def smallest_cap(simulation: Simulation, expandable: bool, at_least: int = 0) -> int:
    """Return a low cap on reserved memory under which steps run, on each layout of the weights."""
    floor, layouts = max(simulation.peak, at_least), range(_LAYOUTS)
    if expandable:  # these waste little even if they release nothing
        return max(floor, *(reserved(simulation, each, expandable=True) for each in layouts))
    # A higher cap releases later, and can fail where a lower one works. So the search comes from
    # above, and goes no further down than its first failure.
    cap = works = max(floor, reserved(simulation))
    stride = max(_PAGES[0], int(_FINEST * floor), (cap - floor) // _PROBES)
    while cap == works > floor:
        cap = max(floor, works - stride)
        if reserved(simulation, cap=cap) <= cap:
            works = cap
    while True:
        needs = (reserved(simulation, layout, cap) for layout in layouts)
        if not (needed := next((need for need in needs if need > cap), 0)):
            return cap
        higher = max(needed, cap + int(_FINEST * cap))
        cap = min(higher, works) if cap < works else higher


def reserved(
    simulation: Simulation, layout: int = 0, cap: int = _ENDLESS, expandable: bool = False
) -> int:
    """Return the most that a few steps reserve, or what they ask for when they run out under `cap`.

    Layout 0 places what is resident in its own order, and any other shuffles it.
    """
    cache, inputs = _Cache(cap, expandable), dict(simulation.resident)
    order = random.Random(layout).sample(list(inputs), len(inputs)) if layout else list(inputs)
    blocks: dict[int, Block] = {}
    for _ in range(_STEPS):
        # After the first step, only variables that have moved to a copy are missing.
        blocks |= {name: cache.take(inputs[name]) for name in order if name not in blocks}
        growths = cache.growths
        for name, size in simulation.allocations:
            if size < 0:
                cache.give_back(*blocks.pop(name))
            elif size:
                blocks[name] = cache.take(size)
                if cache.peak > cap:
                    return cache.peak
        for result in [name for name in blocks if name not in inputs]:
            cache.give_back(*blocks.pop(result))
        if cache.growths == growths and len(blocks) == len(inputs):
            break  # every later step would go the same way
    return cache.peak


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit


class _Cache:
    """A small and a large pool of segments, cut into blocks that merge again when freed."""

    def __init__(self, cap: int, expandable: bool) -> None:
        self._cap, self._expandable = cap, expandable
        self._free: tuple[list[Block], list[Block]] = [], []  # each pool's, sorted
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}
        self._segments: set[Block] = set()
        self._ends = [0, _ENDLESS]
        self._reserved = self.peak = self.growths = 0

    def take(self, request: int) -> Block:
        """Return the smallest free block that holds `request`, less a rest that is worth having."""
        request = _rounded(request, _ALIGNMENT)
        large = request > _LARGEST_SMALL
        free = self._free[large]
        while (place := bisect_left(free, (request, 0))) == len(free):
            self._grow(request, large)
        if self._expandable and place + 1 < len(free) and sum(free[place]) == self._ends[large]:
            place += 1  # the block at the end could expand, so it counts as the largest
        size, start = free.pop(place)
        del self._free_from[start], self._free_until[start + size]
        if size - request > (_LARGEST_SMALL if large and not self._expandable else 0):
            self._list(size - request, start + request)
            size = request
        return size, start

    def give_back(self, size: int, start: int) -> None:
        if above := self._free_from.get(start + size):
            self._unlist(above, start + size)
            size += above
        if below := self._free_until.get(start):
            start -= below
            self._unlist(below, start)
            size += below
        self._list(size, start)

    def _grow(self, request: int, large: bool) -> None:
        page, start = _PAGES[large], self._ends[large]
        size = page if request < _OWN_SEGMENT_FROM else _rounded(request, _OWN_SEGMENT_UNIT)
        if self._expandable:
            # The cap is asked for a whole segment, though the free end holds part of the request.
            end = self._free_until.get(start, 0)
            self.peak = max(self.peak, self._reserved - end // page * page + size)
            size = _rounded(request - end, page)
        else:
            if self._reserved + size > self._cap:
                self._release()
            start += 1  # the gap keeps segments from merging
            self._segments.add((size, start))
        self.give_back(size, start)
        self._ends[large] = start + size
        self._reserved += size
        self.peak = max(self.peak, self._reserved)
        self.growths += 1

    def _release(self) -> None:
        """Hand every wholly free segment back to the driver."""
        for size, start in self._segments.intersection(self._free[0] + self._free[1]):
            self._unlist(size, start)
            self._segments.remove((size, start))
            self._reserved -= size

    def _list(self, size: int, start: int) -> None:
        insort(self._free[start >= _ENDLESS], (size, start))
        self._free_from[start] = self._free_until[start + size] = size

    def _unlist(self, size: int, start: int) -> None:
        free = self._free[start >= _ENDLESS]
        del free[bisect_left(free, (size, start))]
        del self._free_from[start], self._free_until[start + size]

"""Keeps the memory that a step on a CPU has freed from adding up in the process.

glibc keeps the pages of a freed array, and often puts the next array elsewhere. A plan allocates
and frees many times its peak, so the process can grow by several times what its arrays take.
Giving every array new pages would prevent that. It is quicker to give free pages back only when
the process nears the budget.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

from lowtide.devices import heap, host
from lowtide.graph import Allocator
from lowtide.graph.costs import Rates

T = TypeVar("T")

_FULL = 0.92  # of the room; a step goes on while the heap is trimmed
_GROWTH = 0.02  # of the room; with less since the last trim, another would find little
_LEAST_STEP = 2**24  # bytes; Python's own objects blur a smaller step
_AMPLE = 8  # times a step's memory; freed pages have been seen to take half of that
_REPAGED = 1 / 3  # of the bytes that a plan allocates; fitted on convolutional networks


def is_needed(step: int, room: int) -> bool:
    """Whether freed arrays might take a step that adds `step` bytes beyond its `room`."""
    return step >= _LEAST_STEP and room < _AMPLE * step and heap.keeps_freed_arrays()


def malloc(slack: float, rates: Rates) -> Allocator:
    """Describe the allocator of a CPU's arrays, with the time that trimming costs a plan."""
    if not (rates.paging and rates.paged_from and heap.keeps_freed_arrays()):
        return Allocator("exact", slack)
    return Allocator("exact", slack, _REPAGED / rates.paging, rates.paged_from)


class Trimmer:
    """Trims the heap whenever the process has nearly used up the room of a running step."""

    def __init__(self) -> None:
        self._room: int | None = None
        self._base = 0
        """The process's resident memory before the step, without free pages."""
        self._is_new_step = self._was_full = True
        self._least = 0
        """The lowest resident memory since the last trim."""

    def whole_step(self, room: int | None, job: Callable[..., T], *arguments: Any) -> T:
        self.start_step()
        self.allow(room)
        return self.run(job, *arguments)

    def start_step(self) -> None:
        self._is_new_step = True

    def allow(self, room: int | None) -> None:
        """Let the process grow by `room` bytes in this step, or with None by any number."""
        self._room = room

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        """Run a part of the step."""
        room = self._room
        if room is None:
            return job(*arguments)
        self._find_base()
        with host.polling(lambda resident: self._check(resident, room)):
            return job(*arguments)

    def each(self, parts: Iterator[T]) -> Iterator[T]:
        """Pass on what `parts` yields. Making each item is a part of the step."""
        while part := self.run(lambda: list(islice(parts, 1))):
            yield part.pop()

    def _find_base(self) -> None:
        """Trim, unless the process has stayed between the last base and the end of its room."""
        if (self._is_new_step and self._was_full) or host.resident_bytes() < self._base:
            heap.trim()
            self._base = self._least = host.resident_bytes()
            self._was_full = False
        self._is_new_step = False

    def _check(self, resident: int, room: int) -> None:
        if resident > max(self._base + _FULL * room, self._least + _GROWTH * room):
            heap.trim()
            self._was_full, self._least = True, host.resident_bytes()
        self._least = min(self._least, resident)

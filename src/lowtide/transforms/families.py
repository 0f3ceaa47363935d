"""Serves calls that differ only in their sizes from one trace and a few plans.

A *family* is a trace that leaves open the sizes which have varied. Where a backend's programs take
any size, a plan is made for sizes that are rounded up, and smaller calls run it as they are: no
tensor is padded, and none is larger than was planned for.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from lowtide.backends.protocol import Call, OpenTrace, Shapes, Trace
from lowtide.budget import Budget
from lowtide.devices import cards
from lowtide.planning.planner import Planner
from lowtide.runtime.loops.choices import Choice, traced_with
from lowtide.transforms.candidates import Search, as_traced
from lowtide.transforms.context import declared_shapes
from lowtide.transforms.decision import Decision
from lowtide.transforms.open_traces import OpenTraces
from lowtide.transforms.plans import Entry

_MOST_EXTRA_TIME = 0.5
_MOST_LARGER = 1.5  # a plan for sizes that are more times larger repeats needlessly


@dataclass
class Family:
    shapes: Shapes
    trace: OpenTrace
    shared: dict[Shapes, Entry] = field(default_factory=dict)
    """Programs that take any sizes up to those that they were planned for."""
    too_large: dict[Shapes, float] = field(default_factory=dict)
    """Sizes that have got no such program, each with the budget at the time."""
    is_sharing: bool = True
    """False once the backend has given no such program for the sizes of a real call."""

    def covers(self, shapes: Shapes) -> bool:
        return all(own in (None, size) for own, size in _side_by_side(self.shapes, shapes))

    def entry_for(self, shapes: Shapes, reserve: int) -> Entry | None:
        """Return the nearest program that serves these sizes, with a safety net of its own."""
        serving = {
            sizes: entry
            for sizes, entry in self.shared.items()
            if _is_within(shapes, sizes) and entry.reserve >= reserve
            if entry.is_plain or _growth(shapes, sizes) <= _MOST_LARGER
        }
        if not serving:
            return None
        nearest = min(serving, key=lambda sizes: _growth(shapes, sizes))
        watch = serving[nearest].watch
        return replace(
            serving[nearest], watch=watch and watch.anew(), is_borrowed=nearest != shapes
        )

    def decide(self, search: Search, shapes: Shapes) -> tuple[Shapes, Decision] | None:
        """Plan a program that serves these sizes, and if it can, those up to the next round ones.

        None if they need a plan of their own, which may have slices.
        """
        has_no_limit_yet = search.seeks_least and not search.granted
        if not self.is_sharing or has_no_limit_yet:
            return None
        up_to = cache(self.trace.up_to)
        if search.options.budget.kind in ("share", "min"):
            # It is about this call's sizes, and not those of a larger one.
            if (own := up_to(shapes)) is None:
                self.is_sharing = False
                return None
            limit = search.limit(own.graph.resident, lambda: Planner(own.graph).plain_peak)
            budget = Budget("bytes", limit + search.options.reserve if limit else search.granted)
            search = replace(search, options=replace(search.options, budget=budget))
        amount = search.options.budget.amount
        for sizes in dict.fromkeys([self._rounded(shapes), shapes]):
            if any(amount <= at and _is_within(s, sizes) for s, at in self.too_large.items()):
                continue
            if (trace := up_to(sizes)) is None:
                self.is_sharing = sizes != shapes
            elif sizes != shapes and not _bounds(trace, up_to(shapes)):
                self.is_sharing = False
                return None
            elif decision := _whole_and_quick(search, trace):
                return sizes, decision
            self.too_large[sizes] = amount
        return None

    def _rounded(self, shapes: Any) -> Shapes:
        """Round up the open sizes. A first axis, which is usually the batch, has to grow first."""

        def rounded(place: int, axis: int) -> int:
            size: int = shapes[place][axis]
            if self.shapes[place][axis] is not None:
                return size
            most = max((sizes[place][axis] or 0 for sizes in self.shared), default=size)
            return min(_round_up(size), most) if axis == 0 and size <= most else _round_up(size)

        return tuple(
            tuple(rounded(place, axis) for axis in range(len(shape)))
            for place, shape in enumerate(shapes)
        )


class Families:
    """The families of one function, for each kind of call."""

    def __init__(self, recompute: bool | Literal["cheap"]) -> None:
        self._open: OpenTraces[Family] = OpenTraces()
        self._recompute, self._has_loops = recompute, False

    def of(self, call: Call) -> list[Family]:
        """List those that cover a real call's sizes."""
        is_real = call.has_data and cards.assumed() is None
        return [each for each in self._open.of(call) if is_real and each.covers(call.shapes)]

    def stop_sharing(self, call: Call) -> None:
        """Give each shape a plan of its own from now on."""
        for family in self.of(call):
            family.shared.clear()
            family.is_sharing = False

    def note_miss(self, call: Call) -> None:
        self._open.note_miss(call)

    def open_if_due(self, call: Call, trace: Callable[[Call], OpenTrace | None]) -> None:
        """Trace a family for a call with new sizes, if it is time to."""
        open_call = None if self._has_loops else self._open.attempt(call, declared_shapes())
        if open_call is None:
            return
        traced, loops = traced_with(Choice(), self._recompute, lambda: trace(open_call))
        self._has_loops = loops.exist  # each choice for them takes a trace of its own
        if traced and not loops.exist:
            self._open.add(call, Family(open_call.shapes, traced))


def _bounds(larger: Trace, smaller: Trace | None) -> bool:
    """Whether no operation makes more for the smaller sizes, as one on a remainder would."""

    def made(trace: Trace) -> dict[str, int]:
        graph = trace.graph.plain
        return {op.name: graph.bytes_made(op.outputs) for op in graph.ops if op.outputs}

    most = made(larger)
    return not smaller or all(size <= most.get(name, size) for name, size in made(smaller).items())


def _whole_and_quick(search: Search, trace: Trace) -> Decision | None:
    """Decide on a trace as it is, unless that fails or takes so long that slices may be quicker."""
    decision = as_traced(search, trace)
    is_slow = decision and search.options.split and decision.extra_time > _MOST_EXTRA_TIME
    return None if is_slow else decision


def _round_up(size: int) -> int:
    """Return the next of 4, 6, 8, 12, 16, 24 and so on, which are the sizes that people choose."""
    step = 1 << max(0, size.bit_length() - 2)
    return -(-size // step) * step


def _side_by_side(first: Shapes, second: Shapes) -> Iterator[tuple[Any, Any]]:
    for one, other in zip(first, second, strict=True):
        yield from zip(one, other, strict=True)


def _is_within(small: Shapes, large: Shapes) -> bool:
    return all(size <= bound for size, bound in _side_by_side(small, large))


def _growth(small: Any, large: Any) -> float:
    pairs = zip(small, large, strict=True)
    return max((math.prod(new) / max(1, math.prod(old)) for old, new in pairs), default=1.0)

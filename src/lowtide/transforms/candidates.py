"""Decides how a step keeps its budget, by trying forms of it from the cheapest on.

A candidate is one form of the step: as it was traced, with loops that repeat more, with its large
operations in slices, as a row of programs that can swap, or in micro-batches. A new way to save
memory is one more generator of candidates. It looks at what has been found so far, and yields
nothing if it could not do better.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from lowtide.backends.protocol import Backend, Trace
from lowtide.budget import Budget
from lowtide.errors import BudgetError
from lowtide.notices import Warner
from lowtide.planning.ladder import Plan
from lowtide.planning.schedule import runs
from lowtide.reports.floor import refusal
from lowtide.runtime.loops.choices import Choice, Loops, traced_with
from lowtide.transforms import loop_search
from lowtide.transforms.decision import Decision, lowered_to, planner_for
from lowtide.transforms.fitting import Fitter, PlainPeak, plan_within
from lowtide.transforms.floors import Floor
from lowtide.transforms.loop_search import Attempt
from lowtide.transforms.options import Options

_ALL = Budget("share", 1)

Candidate = Callable[[], Decision | None]
"""Plans one form of the step. If that does not fit, it returns None or raises BudgetError.

Finding the minimum that the error names takes a search. So of several forms that are ever smaller,
only the last raises.
"""


@dataclass
class Search:
    """What a step is asked to keep to, and the decisions that have been found to do so."""

    backend: Backend
    options: Options
    warn: Warner
    granted: int = 0
    """What the same budget came to for other shapes. A shorter batch may use that much too: a
    share of its own, smaller peak might not even hold the weights."""
    found: list[Decision] = field(default_factory=list)

    @property
    def seeks_least(self) -> bool:
        """Whether the lowest peak wins, and not the shortest time."""
        return self.options.budget.kind == "min"

    def limit(self, resident: int, plain_peak: Callable[[], int]) -> int | None:
        """Return the budget less its reserve. None for no limit, and for "min"."""
        asked = self.options.budget.resolve(
            plain=plain_peak,
            smallest=lambda: 0,  # it differs from one candidate to the next
            free=lambda: self.backend.device.available(resident),
        )
        if asked is None or self.seeks_least:
            return None
        return max(1, max(self.granted, asked) - self.options.reserve)


def decide(search: Search, candidates: Iterable[Candidate]) -> Decision:
    """Return the best candidate that fits, or raise the BudgetError with the lowest minimum."""
    errors = []
    for candidate in candidates:
        try:
            decision = candidate()
        except BudgetError as error:
            errors.append(error)
            continue
        if decision is not None:
            search.found.append(decision)
    if not search.found:
        raise min(errors, key=lambda error: error.minimum)
    return min(search.found, key=lambda each: each.peak if search.seeks_least else each.cost)


def whole_batch(search: Search, retrace: Callable[[], Trace]) -> Iterator[Candidate]:
    """Yield the forms that any step has. `retrace` traces it."""
    whole, loops = traced_with(Choice(), search.options.recompute, retrace)
    traced = _Traced(whole, retrace if loops.exist else None)
    options = search.options
    if options.swap is None or whole.for_swapping(options.swap) is whole:
        yield from _Forms(search, traced)
        return
    # Swapping there takes a row of programs, which is slower than any amount of recomputing.
    swapping = traced.for_swapping(options.swap)
    is_requested = options.budget.kind == "none" or bool(whole.graph.cuts)
    if not is_requested:
        staying = replace(search, options=replace(options, swap=None))
        later = partial(_lowest_peak, replace(search, found=[]), swapping)
        yield from _Forms(staying, traced, None if search.seeks_least else later)
    if search.seeks_least or not search.found:
        yield from _Forms(search, swapping)


def as_traced(search: Search, trace: Trace) -> Decision | None:
    """Decide on one trace with its operations and loops as they are. None if that does not fit."""
    return _Forms(search, _Traced(trace, None)).as_traced()


class _Traced(NamedTuple):
    whole: Trace
    """The step as it would be without a budget."""
    again: Callable[[], Trace] | None
    """Traces it anew. Given only if it has loops that the budget reaches."""

    def for_swapping(self, swap: str) -> "_Traced":
        again = self.again
        return _Traced(
            self.whole.for_swapping(swap), again and (lambda: again().for_swapping(swap))
        )


def _lowest_peak(search: Search, traced: _Traced) -> int:
    options = replace(search.options, budget=Budget("min"), capped=False)
    lowest = replace(search, options=options, found=[])
    return decide(lowest, _Forms(lowest, traced)).peak


class _Forms:
    """The candidates for one trace. Once one fits, only a sliced one may still follow."""

    def __init__(
        self, search: Search, traced: _Traced, lowest_swapping: Callable[[], int] | None = None
    ) -> None:
        self._search, self._traced, self._lowest_swapping = search, traced, lowest_swapping
        self._budget, whole = search.options.budget, traced.whole
        planner = planner_for(search.backend, whole.graph, search.options, search.warn)
        self._first = Fitter(whole, planner)
        self._latest = Floor(self._first, search.options.split)
        self._most = None
        if search.options.capped:
            self._most = search.backend.device.capacity(whole.graph.resident)
        self._last_limit: int | None = None

    def __iter__(self) -> Iterator[Candidate]:
        found = self._search.found
        count = len(found)
        for rivals in self._cheapest_first():
            yield from rivals
            if len(found) > count:
                break
        if len(found) > count and (plan := found[-1].plan) and not plan.slices:
            yield partial(self._sliced, plan)
            if found[count].trace is self._traced.whole and self._repeats_a_loop(plan):
                yield self._quickest_loops

    def _repeats_a_loop(self, plan: Plan) -> bool:
        """Whether a plan runs a whole loop again, where repeating some of its steps may do."""
        passes = [index for index in runs(plan.schedule) if plan.graph.ops[index].trips]
        has_options = self._traced.again is not None and not self._search.seeks_least
        return has_options and len(set(passes)) < len(passes)

    def _cheapest_first(self) -> Iterator[list[Candidate]]:
        """Yield the candidates in groups, of which any member may be the best."""
        has_loops = self._traced.again is not None
        if self._search.seeks_least:
            yield [self._smallest, self._smallest_loops] if has_loops else [self._smallest]
        elif not has_loops and self._is_hopeless_whole():
            yield [self._sliced]
            yield [self.as_traced]
        else:
            yield [self.as_traced]
            yield [self._sliced, self._quickest_loops] if has_loops else [self._sliced]
        yield [self._last_resort]

    def _is_hopeless_whole(self) -> bool:
        """Whether estimates show that no plan fits, because of what single operations need.

        To find that out from a compiler would take longer than all the rest.
        """
        graph, limit = self._traced.whole.graph, self._limit
        if limit is None or limit >= min(self._plain.likely, graph.resident + 2 * graph.neediest):
            return False
        return plan_within(self._first.planner, limit) is None

    def as_traced(self) -> Decision | None:
        """Run the plain step if it fits, and otherwise a plan for it."""
        fitter, plain = self._first, self._plain
        limit = self._limit_for(fitter.minimum)
        needed = plain.likely if self._budget == _ALL else plain.enough
        if (limit is None or limit >= needed) and not fitter.planner.has_requests:
            return self._decision(fitter, limit, None)
        return self._planned(fitter, limit)

    def _smallest(self) -> Decision | None:
        lowest = self._latest.lowest
        if lowest is self._first:
            return self.as_traced()
        return self._planned(lowest, self._limit_for(self._latest.minimum))

    def _smallest_loops(self) -> Decision | None:
        self._latest = self._tightest
        fitter = self._latest.lowest
        return self._planned(fitter, self._limit_for(lambda: fitter.smallest().peak))

    def _quickest_loops(self) -> Decision | None:
        """Plan the step with loops that run steps again, each as often as the planner picks."""

        def attempt(choice: Choice) -> Attempt[tuple[Floor, Decision | None]]:
            floor, loops = self._floor_with(choice)
            self._latest, limit = floor, self._limit
            if found := self._planned(floor.whole, limit) or self._sliced():
                return Attempt((floor, found), loops, found.planner, found.cost, limit)
            return Attempt((floor, None), loops, floor.lowest.planner, None, limit)

        self._latest, decision = loop_search.quickest(attempt).form
        return decision

    @cached_property
    def _tightest(self) -> Floor:
        """Return the step with its loops in the form that needs least."""

        def attempt(choice: Choice) -> Attempt[Floor]:
            floor, loops = self._floor_with(choice)
            return Attempt(floor, loops, floor.lowest.planner, cost=None, limit=None)

        return loop_search.lowest(attempt).form

    def _floor_with(self, choice: Choice) -> tuple[Floor, Loops]:
        assert self._traced.again is not None
        step = self._traced.whole.sliceable()
        choice = replace(choice, rates=step.rates if step else None)
        trace, loops = traced_with(choice, self._search.options.recompute, self._traced.again)
        fitter = Fitter(trace, self._first.planner.of(trace.graph))
        return Floor(fitter, self._search.options.split), loops

    def _sliced(self, rival: Plan | None = None) -> Decision | None:
        """Plan the step with its large operations in slices, if that beats `rival`."""
        if self._search.seeks_least or self._limit is None:
            return None
        limit = self._last_limit = self._limit
        plans = (self._planned(each, limit) for each in self._latest.sliced_within(limit, rival))
        return next(filter(None, plans), None)

    def _last_resort(self) -> Decision:
        """Take the step as it was traced if that may fit after all, or else refuse."""
        first, limit = self._first, self._last_limit or 0
        lowest = self._latest.lowest
        minimum = lowest.smallest().peak
        if not first.planner.has_requests:
            # A compiler may need far less for the plain step than was estimated.
            self._plain = first.plain(ask=True)
            if limit >= self._plain.enough:
                return self._decision(first, limit, None)
            if plan := first.likely_within(limit):
                return self._decision(first, limit, plan)
            minimum = min(minimum, self._plain.enough)
        raise refusal(lowest.planner, limit, minimum, self._most, self._latest.slicing)

    def _planned(self, fitter: Fitter, limit: int | None) -> Decision | None:
        plan = fitter.within(limit or sys.maxsize)
        return None if plan is None else self._decision(fitter, limit, plan)

    def _decision(self, fitter: Fitter, limit: int | None, plan: Plan | None) -> Decision:
        traced = self._traced
        return Decision(
            trace=fitter.trace,
            planner=fitter.planner,
            plain_peak=self._plain.likely,
            plain_cost=traced.whole.graph.plain.cost,
            limit=limit,
            plan=plan,
            swap=self._search.options.swap,
            floor=self._latest,
            tightest=(lambda: self._tightest) if traced.again else None,
            whole=traced.whole,
            lowest_swapping=self._lowest_swapping,
        )

    def _limit_for(self, minimum: Callable[[], int]) -> int | None:
        """Return the bytes that a candidate may take. For "min" that is its own `minimum`."""
        limit = self._limit
        if self._search.seeks_least:
            limit = max(self._search.granted, minimum())
            limit = limit if self._most is None else max(1, min(limit, self._most))
        self._last_limit = limit
        return limit

    @cached_property
    def _limit(self) -> int | None:
        limit = self._search.limit(self._traced.whole.graph.resident, lambda: self._plain.likely)
        if limit is None or self._budget.kind == "auto":
            return limit
        return lowered_to(self._most, limit, self._search.warn)

    @cached_property
    def _plain(self) -> PlainPeak:
        """The plain step's peak. Its compiler is asked only if the exact figure matters."""
        if self._budget.kind in ("bytes", "auto"):
            assert self._limit is not None
            return self._first.plain(ask=self._first.is_close(self._limit))
        return self._first.plain(ask=self._budget.kind != "none")

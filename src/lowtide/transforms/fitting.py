"""Finds a plan that fits, and gives the framework's compiler the last word on that."""

import sys
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from lowtide.backends.protocol import Trace
from lowtide.budget import format_bytes
from lowtide.notices import progress
from lowtide.planning.allocator import in_any_order, likely_peak, peak_with
from lowtide.planning.archive import Archive
from lowtide.planning.ladder import Plan
from lowtide.planning.ordering import simulate_plain
from lowtide.planning.planner import Planner
from lowtide.planning.precedents import Findings

# Outside these shares of its estimated step memory, a compiled step need not be compiled to tell.
_DOUBTFUL = 0.5, 4
_DOUBTFUL_ONCE_CORRECTED = 0.85, 4

# A whole step can take minutes to compile. With the plain and the smallest one, that makes five.
_ATTEMPTS = 3
_MARGIN = 0.03  # by how much a second attempt aims short; a third aims twice as short
_FULL = 0.9  # a plan that takes less of its budget than this may be repeating too much


class PlainPeak(NamedTuple):
    likely: int
    enough: int
    """A budget that the plain step fits in, whatever order the framework picks."""


class _Attempt(NamedTuple):
    target: int
    compiled: int


def _target_for(peak: float, attempts: list[_Attempt], resident: int) -> int:
    """Read the target off the line through two attempts, or through one and a step of nothing."""
    low, high = [_Attempt(resident, resident), *attempts][-2:]
    slope = (high.target - low.target) / max(1, high.compiled - low.compiled)
    return low.target + int(slope * (peak - low.compiled))


def plan_within(planner: Planner, limit: int) -> Plan | None:
    with progress() as show:
        goal = format_bytes(limit)
        return planner.within(limit, lambda peak: show(f"planning: {format_bytes(peak)} of {goal}"))


def smallest_plan(planner: Planner) -> Plan:
    with progress() as show:
        return planner.smallest(
            lambda peak: show(f"seeking the smallest plan: {format_bytes(peak)}")
        )


class Fitter:
    """Plans a trace, and does so again for as long as its compiler disagrees.

    A step in segments learns what each of them takes. A step in one program has only a total, so
    the planner is given a target that is corrected by how far the last one was off.
    """

    def __init__(self, trace: Trace, planner: Planner) -> None:
        self.trace, self.planner = trace, planner

    def is_close(self, limit: int) -> bool:
        """Whether it takes the plain step's exact peak to tell if that fits in `limit`."""
        resident = self.trace.graph.resident
        shares = _DOUBTFUL if self._plain_correction is None else _DOUBTFUL_ONCE_CORRECTED
        low, high = (resident + share * (self._plain_estimate - resident) for share in shares)
        return low <= limit <= high

    def plain(self, ask: bool) -> PlainPeak:
        """Return the plain step's peak. With `ask` it is the compiler's, if there is one."""
        if known := ask and self.trace.plain_peak():
            resident = self.trace.graph.resident
            self._corrections.add((known - resident) / max(1, self.planner.plain_peak - resident))
            return PlainPeak(known, known)
        peak = self._plain_estimate
        return PlainPeak(peak, in_any_order(self.trace.graph.plain, peak))

    @property
    def _plain_estimate(self) -> int:
        resident, peak = self.trace.graph.resident, self.planner.plain_peak
        correction = self._plain_correction
        return peak if correction is None else resident + int(correction * (peak - resident))

    @cached_property
    def _plain_correction(self) -> float | None:
        """What a compiler has said for inputs of other sizes, as a multiple of the estimate."""
        return max((each for each, _ in self._corrections.for_other_sizes()), default=None)

    @cached_property
    def _corrections(self) -> Findings[float]:
        # Fusion groups a step's operations by their sizes, so only the unfused ones stay alike.
        step = self.trace.sliceable()
        return self.planner.precedents.about(step.graph if step else self.trace.graph, "plain")

    def within(self, limit: int) -> Plan | None:
        """Return the quickest plan found that fits."""
        plan = self._as_before(limit) or self._corrected_until_it_fits(limit)
        if plan and self.planner.is_held_up(plan) and self.trace.compiled(plan):
            # A lowered target may have ruled out plans without swaps that the compiler would pass.
            staying = Fitter(self.trace, Planner(self.planner.graph, self.planner.recompute))
            plans = [plan, *filter(None, [staying.within(limit)])]
            return min(plans, key=lambda each: each.simulation.cost)
        return plan

    def _as_before(self, limit: int) -> Plan | None:
        """Aim where a compiler has agreed before, in an earlier run or for other sizes."""
        resident = self.planner.graph.resident
        on_record = self._archive.get(f"aim for {limit}") or {}
        others = (aim for aim, _ in self._aims.for_other_sizes())
        aim = on_record.get("aim") or next(others, None)
        if not isinstance(aim, float):
            return None
        plan = self._aimed_at(resident + round(aim * (limit - resident)))
        checked = plan and self._checked(plan)
        return checked if checked and checked.peak <= limit else None

    def _agreed(self, plan: Plan, target: int, limit: int) -> Plan:
        """Note the share of the step's room at which to aim, if that took another compilation."""
        resident = self.planner.graph.resident
        if target != limit and limit > resident:
            aim = (target - resident) / (limit - resident)
            self._archive.put(f"aim for {limit}", {"aim": aim})
            self._aims.add(aim)
        return plan

    @cached_property
    def _archive(self) -> Archive:
        return Archive(self.planner.graph, (self.planner.recompute, self.planner.link))

    @cached_property
    def _aims(self) -> Findings[float]:
        return self.planner.precedents.about(self.planner.graph, "aims")

    def _corrected_until_it_fits(self, limit: int) -> Plan | None:
        best, target = None, limit
        under: _Attempt | None = None
        over: _Attempt | None = None
        for attempt in range(1, _ATTEMPTS + 1):
            plan = self._aimed_at(target)
            if plan is None or (best and plan.simulation.cost >= best.simulation.cost):
                break
            checked = self._checked(plan)
            if checked is None:
                return plan
            if checked.peak > limit:
                # After two misses: the plan may lie far below its target, and not move with it.
                over = _Attempt(plan.peak if over else target, checked.peak)
            elif not (plan.repeats or plan.simulation.written) or checked.peak >= _FULL * limit:
                return self._agreed(checked, target, limit)
            else:
                best, under = checked, _Attempt(target, checked.peak)
            resident = plan.graph.resident
            aim = resident + (limit - resident) * (1 - attempt * _MARGIN)
            target = _target_for(aim, [each for each in (under, over) if each], resident)
        if best and under:
            return self._agreed(best, under.target, limit)
        return self._smallest_within(limit)

    def smallest(self) -> Plan:
        """Return the plan with the lowest peak."""
        self._refine(None, 0)
        while self._refine(plan := smallest_plan(self.planner), plan.peak):
            pass
        return self._checked(plan) or plan

    def minimum(self) -> int:
        """Return the smallest budget that works, with a plan or without."""
        smallest = self.smallest().peak
        return max(
            1, smallest if self.planner.has_requests else min(smallest, self.plain(True).enough)
        )

    def likely_within(self, limit: int) -> Plan | None:
        """Return the smallest plan at its likely peak, if the plain step might fit in `limit`.

        What a pool may add to a few large tensors can exceed all that a plan saves. That is no
        reason to refuse a step that runs without lowtide, and the safety net measures it.
        """
        graph = self.trace.graph
        if not graph.allocator.is_pool or limit < simulate_plain(graph.plain).peak:
            return None
        plan = self.smallest()
        peak = max(likely_peak(each.graph, each.simulation) for each in (plan, *plan.peers))
        return replace(plan, peak=peak) if peak <= limit else None

    def _smallest_within(self, limit: int) -> Plan | None:
        """Return the smallest plan if it fits, so that the minimum works as a budget."""
        plan = self.smallest()
        return plan if plan.peak <= limit else None

    def _aimed_at(self, target: int) -> Plan | None:
        self._refine(None, target)
        ceiling = 0 if target == sys.maxsize else target
        while found := plan_within(self.planner, target):
            if not self._refine(plan := replace(found, ceiling=ceiling), target):
                return plan
        return None

    def _checked(self, plan: Plan) -> Plan | None:
        """Return `plan` with the compiler's figure as its peak, where there is such a figure."""
        compilation = self.trace.compiled(plan)
        if compilation is None:
            return None
        return replace(plan, peak=peak_with(plan.graph.resident, compilation.allocated))

    def _refine(self, plan: Plan | None, limit: int) -> bool:
        changed = self.trace.refine(plan, limit)
        while plan is None and changed and self.trace.refine(None, limit):
            pass  # operations that cannot be compiled leave others grouped anew
        if self.planner.graph is not self.trace.graph:
            self.planner = self.planner.of(self.trace.graph)
        return changed

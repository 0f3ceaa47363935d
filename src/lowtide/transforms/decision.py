"""Turns a budget into bytes, and decides between the plain step and a plan."""

import heapq
import sys
from collections.abc import Callable
from dataclasses import dataclass

from lowtide.backends.protocol import HOST, Backend, Program, Trace
from lowtide.budget import Budget, format_bytes
from lowtide.graph import Graph
from lowtide.notices import Warner, progress
from lowtide.planning.ladder import Plan
from lowtide.planning.loops import MOST_REPEATS
from lowtide.planning.planner import Planner
from lowtide.reports.floor import budget_error
from lowtide.reports.report import Report
from lowtide.reports.status import means_of
from lowtide.storage.folders import check_room
from lowtide.transforms.options import HOST_SAVES_NOTHING, Options
from lowtide.transforms.pressure import levels, traced_with

# The framework picks the plain step's order anew each time, and runs several kernels at once.
_PLAIN_MARGIN = 0.25
_AT_ONCE = 4


@dataclass(frozen=True)
class Decision:
    trace: Trace
    planner: Planner
    plain_peak: int
    plain_cost: float
    limit: int | None
    plan: Plan | None
    """None if the trace runs as the framework orders it."""
    swap: str | None
    tightest: Callable[[], Trace] | None
    """The step with its loops holding least, if it has loops that the budget reaches."""

    @property
    def is_plain(self) -> bool:
        return self.plan is None

    @property
    def repeats_or_swaps(self) -> bool:
        return bool(self.plan and self.plan.saves) or self.trace.graph.plain.cost > self.plain_cost

    @property
    def peak(self) -> int:
        return self.plan.peak if self.plan else self.plain_peak

    @property
    def cost(self) -> float:
        return self.plan.simulation.cost if self.plan else self.trace.graph.plain.cost

    @property
    def extra_time(self) -> float:
        return max(0.0, self.cost / self.plain_cost - 1) if self.plain_cost else 0.0

    @property
    def recomputed(self) -> int:
        return self.plan.repeats if self.plan else 0

    def means(self) -> list[str]:
        return means_of(self.plan)

    def minimum(self) -> int:
        if self.tightest is None:
            return _minimum(self.trace, self.planner)
        planner = Planner(self.tightest().graph, self.planner.recompute, self.planner.link)
        return smallest_plan(planner).peak

    def program(self, stream: int) -> Program:
        if self.plan is None:
            return self.trace.plain(stream)
        check_disk(self.plan, self.swap)
        return self.trace.emit(self.plan.schedule, self.limit or self.plan.peak, stream, self.swap)

    def report(self) -> Report:
        graph, simulation = self.trace.graph, self.plan.simulation if self.plan else None
        return Report(
            budget=self.limit,
            plain_peak=self.plain_peak,
            peak=self.peak,
            resident=graph.resident,
            minimum=self.minimum(),
            extra_time=self.extra_time,
            planned=not self.is_plain,
            operations=len(graph.ops),
            recomputed=self.recomputed,
            guesses=graph.guesses,
            swapped_out=simulation.written if simulation else 0,
            swapped_in=simulation.read if simulation else 0,
            waiting=simulation.waited if simulation else 0.0,
        )


def planner_for(backend: Backend, graph: Graph, options: Options, warn: Warner) -> Planner:
    if options.swap == HOST and backend.is_on_host():
        warn("host", HOST_SAVES_NOTHING)
    link = backend.link(options.swap) if options.swap else None
    return Planner(graph, options.recompute, link, swap_all=options.budget.kind == "none")


def check_disk(plan: Plan, swap: str | None) -> None:
    if swap not in (None, HOST) and plan.simulation.written:
        check_room(str(swap), plan.simulation.written)


def decide(
    backend: Backend, retrace: Callable[[], Trace], options: Options, warn: Warner, granted: int = 0
) -> Decision:
    """Raises BudgetError if nothing fits.

    `granted` is what the same budget came to for other shapes. A shorter batch may use that
    much too: a share of its own, smaller peak might not even hold the weights.
    """
    trace, has_loops = traced_with(0, retrace)
    planner, budget = planner_for(backend, trace.graph, options, warn), options.budget
    plain_peak, plain_cost = trace.plain_peak() or planner.plain_peak, trace.graph.plain.cost
    tightest = (lambda: traced_with(MOST_REPEATS, retrace)[0]) if has_loops else None
    limit = bytes_allowed(backend, budget, trace.graph, plain_peak, granted)
    for repeats in (0, *levels(budget.kind)) if has_loops else (0,):
        if repeats:
            trace, _ = traced_with(repeats, retrace)
            planner = planner_for(backend, trace.graph, options, warn)
        elif has_loops and budget.kind == "min":
            continue
        if budget.kind == "min":
            limit = max(
                granted, smallest_plan(planner).peak if repeats else _minimum(trace, planner)
            )
        fits = (
            limit is None or limit >= _surely_enough(trace, planner) or budget == Budget("share", 1)
        )
        is_plain = fits and not (repeats or planner.has_requests)
        plan = None if is_plain else plan_within(planner, limit or sys.maxsize)
        if is_plain or plan:
            return Decision(
                trace, planner, plain_peak, plain_cost, limit, plan, options.swap, tightest
            )
    minimum = smallest_plan(planner).peak if has_loops else _minimum(trace, planner)
    raise budget_error(planner, limit or 0, minimum)


def bytes_allowed(
    backend: Backend, budget: Budget, graph: Graph, plain_peak: int, granted: int
) -> int | None:
    """None for no limit, and for "min", which takes a plan to tell."""
    if budget.kind in ("none", "min"):
        return None
    if budget.kind == "auto":
        return max(1, granted, backend.available(graph.resident))
    return max(1, granted, int(budget.amount * (plain_peak if budget.kind == "share" else 1)))


def plan_within(planner: Planner, limit: int) -> Plan | None:
    with progress() as show:
        goal = format_bytes(limit)
        return planner.within(limit, lambda peak: show(f"planning: {format_bytes(peak)} of {goal}"))


def smallest_plan(planner: Planner) -> Plan:
    with progress() as show:
        return planner.smallest(
            lambda peak: show(f"seeking the smallest plan: {format_bytes(peak)}")
        )


def _surely_enough(trace: Trace, planner: Planner) -> int:
    """A budget in which the plain step fits, in whatever order the framework runs it."""
    if known := trace.plain_peak():
        return known
    graph, peak = trace.graph.plain, planner.plain_peak
    scratch = heapq.nlargest(_AT_ONCE, (op.scratch for op in graph.ops))
    return peak + int((peak - graph.resident) * _PLAIN_MARGIN) + sum(scratch[1:])


def _minimum(trace: Trace, planner: Planner) -> int:
    smallest = smallest_plan(planner).peak
    return max(
        1, smallest if planner.has_requests else min(smallest, _surely_enough(trace, planner))
    )

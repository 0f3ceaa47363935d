"""Turns a budget into bytes, and decides between the plain step and a plan."""

import heapq
import sys
from dataclasses import dataclass

from lowtide.backends.protocol import HOST, Backend, Program, Trace
from lowtide.budget import format_bytes
from lowtide.graph import Graph
from lowtide.notices import Warner, progress
from lowtide.planning.ladder import Plan
from lowtide.planning.planner import Planner
from lowtide.reports.floor import budget_error
from lowtide.reports.report import Report
from lowtide.storage.folders import check_room
from lowtide.transforms.options import Options

# The framework picks the plain step's order anew each time, and runs several kernels at once.
_PLAIN_MARGIN = 0.25
_AT_ONCE = 4


@dataclass(frozen=True)
class Decision:
    trace: Trace
    planner: Planner
    plain_peak: int
    limit: int | None
    plan: Plan | None
    """None if the plain step runs."""
    swap: str | None

    @property
    def peak(self) -> int:
        return self.plan.peak if self.plan else self.plain_peak

    @property
    def recomputed(self) -> int:
        return self.plan.repeats if self.plan else 0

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
            minimum=_minimum(self.trace, self.planner),
            extra_time=self.plan.extra_time(graph) if self.plan else 0.0,
            planned=self.plan is not None,
            operations=len(graph.ops),
            recomputed=self.recomputed,
            guesses=graph.guesses,
            swapped_out=simulation.written if simulation else 0,
            swapped_in=simulation.read if simulation else 0,
            waiting=simulation.waited if simulation else 0.0,
        )


def planner_for(backend: Backend, graph: Graph, options: Options, warn: Warner) -> Planner:
    if options.swap == HOST and backend.is_on_host():
        warn(
            "host",
            'this step already runs in host memory, so swap="host" cannot save anything. '
            'Pass swap="disk" instead.',
        )
    link = backend.link(options.swap) if options.swap else None
    return Planner(graph, options.recompute, link, swap_all=options.budget.kind == "none")


def check_disk(plan: Plan, swap: str | None) -> None:
    if swap not in (None, HOST) and plan.simulation.written:
        check_room(str(swap), plan.simulation.written)


def decide(
    backend: Backend, trace: Trace, options: Options, warn: Warner, granted: int = 0
) -> Decision:
    """Raises BudgetError if nothing fits.

    `granted` is what the same budget came to for other shapes. A shorter batch may use that
    much too: a share of its own, smaller peak might not even hold the weights.
    """
    planner = planner_for(backend, trace.graph, options, warn)
    plain_peak = trace.plain_peak() or planner.plain_peak
    budget, sure = options.budget, _surely_enough(trace, planner)
    if budget.kind == "none":
        plan = plan_within(planner, sys.maxsize) if planner.has_requests else None
        return Decision(trace, planner, plain_peak, None, plan, options.swap)
    if budget.kind == "auto":
        limit = backend.available(trace.graph.resident)
    elif budget.kind == "min":
        limit = _minimum(trace, planner)
    else:
        limit = int(budget.amount * (plain_peak if budget.kind == "share" else 1))
    limit, plan = max(limit, granted), None
    if planner.has_requests or (limit < sure and (budget.kind, budget.amount) != ("share", 1)):
        plan = plan_within(planner, limit)
        if plan is None:
            raise budget_error(planner, limit, _minimum(trace, planner))
    return Decision(trace, planner, plain_peak, limit, plan, options.swap)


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

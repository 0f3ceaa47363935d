"""Turns a budget into bytes, and decides between the plain step and a plan."""

import heapq
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from lowtide.backends.protocol import HOST, Backend, Program, Trace
from lowtide.budget import Budget, format_bytes
from lowtide.graph import Graph
from lowtide.notices import Warner, progress
from lowtide.planning.ladder import Plan, extra_time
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
# Outside these shares of its estimated step memory, a compiled step need not be compiled to tell.
_DOUBTFUL = 0.5, 4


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
    whole: Trace
    """The step as it would be without a budget."""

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
        return extra_time(self.cost, self.plain_cost)

    @property
    def recomputed(self) -> int:
        return self.plan.repeats if self.plan else 0

    def means(self) -> list[str]:
        return means_of(self.plan)

    def minimum(self) -> int:
        if self.tightest is None:
            return _Search(self.trace, self.planner).minimum()
        trace = self.tightest()
        return _Search(trace, self.planner.of(trace.graph)).smallest().peak

    def forced(self) -> "Decision":
        """With the smallest plan, if the plain step would run."""
        if not self.is_plain:
            return self
        search = _Search(self.trace, self.planner)
        return replace(self, plan=search.smallest(), planner=search.planner, limit=None)

    def program(self, stream: int) -> Program:
        if self.plan is None:
            return self.trace.plain(stream)
        check_disk(self.plan, self.swap)
        return self.trace.emit(self.plan, self.limit or self.plan.peak, stream, self.swap)

    def report(self) -> Report:
        graph, simulation = self.trace.graph, self.plan.simulation if self.plan else None
        plain_peak = self.whole.plain_peak() or self.plain_peak
        return Report(
            budget=self.limit,
            plain_peak=plain_peak,
            peak=plain_peak if self.is_plain else self.peak,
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
    whole, has_loops = traced_with(0, retrace)
    search, budget = (
        _Search(whole, planner_for(backend, whole.graph, options, warn)),
        options.budget,
    )
    tightest = (lambda: traced_with(MOST_REPEATS, retrace)[0]) if has_loops else None
    limit = bytes_allowed(backend, budget, whole.graph, search.planner.plain_peak, granted)
    plain_peak, enough = search.plain(ask=budget.kind != "none" and search.is_close(budget, limit))
    if budget.kind == "share":
        limit = bytes_allowed(backend, budget, whole.graph, plain_peak, granted)
    for repeats in (0, *levels(budget.kind)) if has_loops else (0,):
        if repeats:
            trace, _ = traced_with(repeats, retrace)
            search = _Search(trace, search.planner.of(trace.graph))
        elif has_loops and budget.kind == "min":
            continue
        if budget.kind == "min":
            limit = max(granted, search.smallest().peak if repeats else search.minimum())
        fits = limit is None or limit >= enough or budget == Budget("share", 1)
        is_plain = fits and not (repeats or search.planner.has_requests)
        plan = None if is_plain else search.within(limit or sys.maxsize)
        if is_plain or plan:
            plain = plain_peak, whole.graph.plain.cost
            return Decision(
                search.trace, search.planner, *plain, limit, plan, options.swap, tightest, whole
            )
    minimum = search.smallest().peak if has_loops else search.minimum()
    raise budget_error(search.planner, limit or 0, minimum)


def bytes_allowed(
    backend: Backend, budget: Budget, graph: Graph, plain_peak: int, granted: int
) -> int | None:
    """None for no limit, and for "min", which takes a plan to tell."""
    if budget.kind in ("none", "min"):
        return None
    if budget.kind == "auto":
        return max(1, granted, backend.available(graph.resident))
    return max(1, granted, budget.in_bytes(plain_peak))


def plan_within(planner: Planner, limit: int) -> Plan | None:
    with progress() as show:
        goal = format_bytes(limit)
        return planner.within(limit, lambda peak: show(f"planning: {format_bytes(peak)} of {goal}"))


def smallest_plan(planner: Planner) -> Plan:
    with progress() as show:
        return planner.smallest(
            lambda peak: show(f"seeking the smallest plan: {format_bytes(peak)}")
        )


class _Search:
    """Plans a trace, and does so again for as long as its compiler disagrees."""

    def __init__(self, trace: Trace, planner: Planner) -> None:
        self.trace, self.planner = trace, planner

    def is_close(self, budget: Budget, limit: int | None) -> bool:
        """Whether the plain step's exact peak matters."""
        resident = self.trace.graph.resident
        low, high = (resident + share * (self.planner.plain_peak - resident) for share in _DOUBTFUL)
        return limit is None or budget.kind == "share" or low <= limit <= high

    def plain(self, ask: bool) -> tuple[int, int]:
        """The plain peak, and a budget that it fits in whatever order the framework picks."""
        if known := ask and self.trace.plain_peak():
            return known, known
        graph, peak = self.trace.graph.plain, self.planner.plain_peak
        scratch = heapq.nlargest(_AT_ONCE, (op.scratch for op in graph.ops))
        return peak, peak + int((peak - graph.resident) * _PLAIN_MARGIN) + sum(scratch[1:])

    def within(self, limit: int) -> Plan | None:
        self._refine(None, limit)
        while (plan := plan_within(self.planner, limit)) and self._refine(plan, limit):
            pass
        return plan

    def smallest(self) -> Plan:
        self._refine(None, 0)
        while self._refine(plan := smallest_plan(self.planner), plan.peak):
            pass
        return plan

    def minimum(self) -> int:
        smallest = self.smallest().peak
        return max(1, smallest if self.planner.has_requests else min(smallest, self.plain(True)[1]))

    def _refine(self, plan: Plan | None, limit: int) -> bool:
        changed = self.trace.refine(plan, limit)
        while plan is None and changed and self.trace.refine(None, limit):
            pass  # operations that cannot be compiled leave others grouped anew
        if self.planner.graph is not self.trace.graph:
            self.planner = self.planner.of(self.trace.graph)
        return changed

"""Turns a budget into bytes, and decides between the plain step and a plan."""

from dataclasses import dataclass

from lowtide.backends.protocol import Backend, Program, Trace
from lowtide.budget import format_bytes
from lowtide.notices import progress
from lowtide.planning.planner import Plan, Planner
from lowtide.planning.schedule import runs
from lowtide.reports.floor import budget_error
from lowtide.reports.report import Report
from lowtide.transforms.options import Options

# The framework picks the plain step's order anew each time, so its peak varies.
_PLAIN_MARGIN = 0.25


@dataclass(frozen=True)
class Decision:
    trace: Trace
    planner: Planner
    plain_peak: int
    limit: int | None
    plan: Plan | None
    """None if the plain step runs."""

    @property
    def peak(self) -> int:
        return self.plan.peak if self.plan else self.plain_peak

    @property
    def extra_time(self) -> float:
        cost = self.trace.graph.plain.cost
        return max(0.0, self.plan.simulation.cost / cost - 1) if self.plan and cost else 0.0

    @property
    def recomputed(self) -> int:
        order = runs(self.plan.schedule) if self.plan else []
        return len(order) - len(set(order))

    def program(self, stream: int) -> Program:
        if self.plan is None:
            return self.trace.plain(stream)
        return self.trace.emit(self.plan.schedule, self.limit or self.plan.peak, stream)

    def headline(self) -> str:
        budget = "" if self.limit is None else f" (budget {format_bytes(self.limit)})"
        return (
            f"estimated peak {format_bytes(self.plain_peak)} -> {format_bytes(self.peak)}{budget}, "
            f"about {self.extra_time:.0%} more time a step"
        )

    def report(self) -> Report:
        graph = self.trace.graph
        return Report(
            budget=self.limit,
            plain_peak=self.plain_peak,
            peak=self.peak,
            resident=graph.resident,
            minimum=_minimum(self.planner, self.plain_peak),
            extra_time=self.extra_time,
            planned=self.plan is not None,
            operations=len(graph.ops),
            recomputed=self.recomputed,
            guesses=graph.guesses,
        )


def decide(backend: Backend, trace: Trace, options: Options, granted: int = 0) -> Decision:
    """Raises BudgetError if nothing fits.

    `granted` is what the same budget came to for other shapes. A shorter batch may use that
    much too: a share of its own, smaller peak might not even hold the weights.
    """
    planner = Planner(trace.graph, options.recompute)
    known_peak = trace.plain_peak()
    plain_peak = known_peak or planner.plain_peak
    budget, resident = options.budget, trace.graph.resident
    if budget.kind == "none":
        return Decision(trace, planner, plain_peak, None, None)
    if budget.kind == "auto":
        limit = backend.available(resident)
    elif budget.kind == "min":
        limit = _minimum(planner, plain_peak)
    else:
        limit = int(budget.amount * (plain_peak if budget.kind == "share" else 1))
    limit = max(limit, granted)
    certain = known_peak or (budget.kind, budget.amount) == ("share", 1)
    plan = None
    if plain_peak + (0 if certain else (plain_peak - resident) * _PLAIN_MARGIN) > limit:
        with progress() as show:
            plan = planner.within(
                limit, lambda peak: show(f"planning: {format_bytes(peak)} of {format_bytes(limit)}")
            )
        if plan is None and plain_peak > limit:
            raise budget_error(planner, limit, _minimum(planner, plain_peak))
    return Decision(
        trace, planner, plain_peak, limit, plan if plan and plan.peak < plain_peak else None
    )


def _minimum(planner: Planner, plain_peak: int) -> int:
    with progress() as show:
        plan = planner.smallest(
            lambda peak: show(f"seeking the smallest plan: {format_bytes(peak)}")
        )
    return max(1, min(plan.peak, plain_peak))

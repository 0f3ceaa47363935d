"""A ladder that searches only for what neither another size nor an earlier run has found.

No schedule is taken on trust. Each is simulated on the graph at hand, as a new one is.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

from lowtide.graph import Graph
from lowtide.planning.archive import Archive
from lowtide.planning.ladder import Ladder, Plan, Progress, finished
from lowtide.planning.precedents import Findings, Precedents
from lowtide.planning.schedule import Schedule, Step
from lowtide.planning.search.stages import Recompute
from lowtide.planning.simulator import IllegalScheduleError, simulate
from lowtide.planning.swapping.prices import Swapping

# A schedule that takes less than this share of the step's room may repeat more than it has to.
_FULL_ENOUGH = 0.75
_HARDLY_SLOWER = 1.03


class RecallingLadder(Ladder):
    def __init__(
        self,
        graph: Graph,
        recompute: Recompute,
        swapping: Swapping | None = None,
        precedents: Precedents | None = None,
    ) -> None:
        super().__init__(graph, recompute, swapping)
        self._precedents, self._means = precedents or Precedents(), (recompute, swapping)
        self._link = swapping.link if swapping else None
        self._answers: dict[str, Plan | None] = {}

    def within(self, budget: int, progress: Progress | None = None) -> Plan | None:
        ruled_out = self._hopeless.for_other_sizes()
        if any(was_smaller and budget <= tried for tried, was_smaller in ruled_out):
            return None
        if plan := self._adopted(budget):
            return plan
        plan = self._answer(f"within {budget}", partial(super().within, budget, progress), budget)
        if plan:
            self._schedules.add(plan.schedule)
        elif not any(op.loop for op in self.graph.ops):  # thinner slices may fit a larger input
            self._hopeless.add(budget)
        return plan

    def smallest(self, progress: Progress | None = None) -> Plan:
        plan = self._answer("smallest", partial(super().smallest, progress))
        assert plan is not None
        return plan

    def lowest(self) -> Plan:
        plan = self._answer("lowest", super().lowest)
        assert plan is not None
        return plan

    def _adopted(self, budget: int) -> Plan | None:
        """Return the quickest schedule for other sizes that fits, unless it wastes time."""
        graph, fitting = self.graph, []
        for schedule, _ in self._schedules.for_other_sizes():
            with suppress(IllegalScheduleError):
                if (simulation := simulate(graph, schedule, self._link)).peak <= budget:
                    fitting.append((schedule, simulation))
        for schedule, simulation in sorted(fitting, key=lambda pair: pair[1].cost):
            plan = finished(graph, schedule, simulation)
            if plan.peak <= budget:
                is_full = plan.peak - graph.resident >= _FULL_ENOUGH * (budget - graph.resident)
                return plan if is_full or simulation.cost <= _HARDLY_SLOWER * graph.cost else None
        return None

    def _answer(
        self, question: str, search: Callable[[], Plan | None], budget: int | None = None
    ) -> Plan | None:
        """Return the answer from the archive if it stands up, and otherwise from `search`."""
        if question not in self._answers:
            try:
                self._answers[question] = self._restored(question, budget)
            except (IllegalScheduleError, LookupError, TypeError, ValueError):
                plan = self._answers[question] = search()
                answer = {"peak": plan and plan.peak, "schedule": plan and plan.schedule}
                self._archive.put(question, answer)
        return self._answers[question]

    def _restored(self, question: str, budget: int | None) -> Plan | None:
        """Return what the archive has. Only a `budget` can have no plan."""
        answer = self._archive.get(question) or {}
        if answer["schedule"] is None and budget is not None:
            return None
        schedule = tuple(Step(*step) for step in answer["schedule"])
        simulation = simulate(self.graph, schedule, self._link)
        plan = finished(self.graph, schedule, simulation, answer["peak"])
        if plan.peak != answer["peak"] or (budget is not None and plan.peak > budget):
            raise ValueError("The plan does not take what is on record.")
        return plan

    @cached_property
    def _archive(self) -> Archive:
        return Archive(self.graph, self._means)

    @cached_property
    def _schedules(self) -> Findings[Schedule]:
        return self._precedents.about(self.graph, ("schedules", self._means))

    @cached_property
    def _hopeless(self) -> Findings[int]:
        """Budgets for which the search has found no plan."""
        return self._precedents.about(self.graph, ("hopeless", self._means))

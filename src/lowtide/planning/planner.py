"""Picks the plan for a budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from lowtide.graph import Graph
from lowtide.planning.cuts import repeats_for_cuts
from lowtide.planning.ordering import frugal_order, simulate_plain
from lowtide.planning.pool import likely_peak, safe_peak
from lowtide.planning.schedule import Schedule, runs, with_frees
from lowtide.planning.search import descend, reclaim
from lowtide.planning.simulator import Simulation, simulate
from lowtide.planning.stages import Recompute, Stages, expand, make_stages
from lowtide.planning.timeline import Timeline

SLOWEST = 4
"""The search stops once a step would take this many times as long."""

_POOL_MARGIN = 0.01


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    simulation: Simulation
    peak: int
    """The simulated peak plus what the allocator may add to it."""

    @property
    def repeats(self) -> int:
        """How many runs of an operation are not its first."""
        order = runs(self.schedule)
        return len(order) - len(set(order))

    def extra_time(self, graph: Graph) -> float:
        """As a share of the plain step's."""
        cost = graph.plain.cost
        return max(0.0, self.simulation.cost / cost - 1) if cost else 0.0


class Planner:
    """Plans for one graph, each smaller and slower than the last, found as they are needed."""

    def __init__(self, graph: Graph, recompute: Recompute = True) -> None:
        self.graph = graph
        self.recompute = recompute
        self._drafts: list[tuple[int, list[int]]] = []  # bytes in buffers, and the runs
        self._plans: dict[int, Plan] = {}

    @cached_property
    def plain_peak(self) -> int:
        """The likely peak when the framework chooses the order."""
        simulation = simulate_plain(self.graph.plain)
        return likely_peak(simulation) if self.graph.pooled else simulation.peak

    def within(self, budget: int, progress: Callable[[int], None] | None = None) -> Plan | None:
        """The first plan that fits, so a tighter budget never gets a higher peak."""
        for index, least in self._each_draft(progress):
            if least <= budget and self._plan(index).peak <= budget:
                return self._plan(index)
        return None

    def smallest(self, progress: Callable[[int], None] | None = None) -> Plan:
        """The plan with the lowest peak."""
        drafts = list(self._each_draft(progress))
        best = self._plan(drafts[-1][0])
        for index, least in reversed(drafts):
            if least > best.peak:
                break
            best = min(self._plan(index), best, key=lambda plan: plan.peak)
        return best

    def _each_draft(self, progress: Callable[[int], None] | None) -> Iterator[tuple[int, int]]:
        """Each draft's index, with a lower bound for its peak."""
        index = 0
        while True:
            if index == len(self._drafts):
                draft = next(self._search, None)
                if draft is None:
                    return
                self._drafts.append(draft)
            least = self.graph.resident + self._drafts[index][0]
            if progress:
                progress(least)
            yield index, least
            index += 1

    @cached_property
    def _stages(self) -> Stages:
        return make_stages(self.graph, frugal_order(self.graph), self.recompute)

    @cached_property
    def _search(self) -> Iterator[tuple[int, list[int]]]:
        timeline = Timeline(self._stages)
        timeline.edit(self._requested, [])
        return _drafts(timeline, (SLOWEST - 1) * self.graph.cost)

    @cached_property
    def _requested(self) -> list[int]:
        return repeats_for_cuts(self._stages)

    def _plan(self, index: int) -> Plan:
        if index not in self._plans:
            timeline = Timeline(self._stages, self._drafts[index][1])
            reclaim(timeline, {key % timeline.n for key in self._requested})
            schedule = with_frees(self.graph, expand(self._stages, timeline.during))
            simulation = simulate(self.graph, schedule)
            peak = max(simulation.peak, self.graph.resident + self._drafts[index][0])
            if self.graph.pooled:
                peak = max(peak, safe_peak(simulation))
                peak += int((peak - self.graph.resident) * _POOL_MARGIN)
            self._plans[index] = Plan(schedule, simulation, peak)
        return self._plans[index]


def _drafts(timeline: Timeline, extra_cost: float) -> Iterator[tuple[int, list[int]]]:
    yield int(timeline.profile().max(initial=0)), timeline.keys()
    for peak in descend(timeline, timeline.cost + extra_cost):
        yield peak, timeline.keys()

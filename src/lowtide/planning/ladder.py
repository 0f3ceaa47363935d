"""A ladder of plans for one graph: each *rung* is smaller and slower than the one before.

The search gives a rung only its runs and its bytes in buffers. To *finish* one is to make its
schedule, simulate that, and add the *allowance*: what small tensors and the allocator take besides.
That is slow, so rungs are found and finished only as a budget calls for them.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from lowtide.graph import Graph
from lowtide.planning.allocator import safe_peak
from lowtide.planning.schedule import Schedule, runs, with_frees
from lowtide.planning.search.descent import descend, improve
from lowtide.planning.search.expansion import expand
from lowtide.planning.search.greedy import drop_spare_repeats
from lowtide.planning.search.keys import MarkedKey, op_of, unmarked
from lowtide.planning.search.requests import requested_runs
from lowtide.planning.search.stages import Problem, Recompute, make_problem
from lowtide.planning.search.working_plan import WorkingPlan
from lowtide.planning.simulator import Simulation, simulate
from lowtide.planning.swapping.overlap import overlapped
from lowtide.planning.swapping.prices import Swapping

SLOWEST = 4
"""The search stops once a step would take this many times as long."""

_GOOD_ENOUGH = 1.03  # no plan can be much cheaper than one that costs this
_SAMPLE_EVERY = 8  # rungs; see `Ladder._least_peak`
_SAMPLE_SHARE = 0.85

Progress = Callable[[int], None]
"""Hears of each peak that the search reaches."""


class _Rung(NamedTuple):
    peak: int
    """Bytes in buffers."""
    keys: list[MarkedKey]


@dataclass(frozen=True)
class Plan:
    """A schedule for a graph, with the memory and the time that it takes."""

    graph: Graph = field(repr=False, compare=False)
    schedule: Schedule
    simulation: Simulation
    peak: int
    """The simulated peak plus what the allocator may add to it."""
    repeats: int
    """How many runs of an operation, other than a view, are not its first."""
    peers: tuple["Plan", ...] = ()
    """The plans of the graph's peers. `peak` is then the highest of any device."""
    ceiling: int = 0
    """The peak up to which a compiler may reorder it, if that is above the simulated one."""

    @property
    def saves(self) -> bool:
        """Whether it does more than choose an order."""
        return bool(self.simulation.written or self.repeats or self.slices)

    @property
    def slices(self) -> bool:
        return any(op.loop for op in self.graph.ops)

    @cached_property
    def seconds(self) -> float:
        """The time that is reported: its cost, and the allocator's for staying in the budget."""
        graph, allocator = self.graph, self.graph.allocator
        ops = [graph.ops[step.target] for step in self.schedule if step.action == "run"]
        sizes = [op.scratch for op in ops] + [graph.footprint[v] for op in ops for v in op.outputs]
        repaged = sum(size for size in sizes if size < allocator.repaged_below)
        return self.simulation.cost + allocator.repaging * repaged

    def extra_time(self, graph: Graph) -> float:
        return extra_time(self.seconds, graph.plain.cost)


def extra_time(cost: float, plain_cost: float) -> float:
    """Return the added time as a share of the plain step's. It is negative if time is saved."""
    return cost / plain_cost - 1 if plain_cost else 0.0


class Ladder:
    """The plans for one graph and one choice of means. A rung goes by its index, from the top."""

    def __init__(
        self, graph: Graph, recompute: Recompute, swapping: Swapping | None = None
    ) -> None:
        self.graph, self._recompute, self._swapping = graph, recompute, swapping
        self._rungs: list[_Rung] = []
        self._plans: dict[int, Plan] = {}
        self._improved_plans: dict[int, Plan] = {}

    def within(self, budget: int, progress: Progress | None = None) -> Plan | None:
        """Return the first plan that fits, so that a tighter budget never gets a higher peak."""
        for index in self._indices(progress):
            if self._fits(index, budget):
                return self._improved(index)
        return None

    def smallest(self, progress: Progress | None = None) -> Plan:
        """Return the plan with the lowest peak."""
        return self._improved(self._lowest(progress))

    def lowest(self) -> Plan:
        """Return a plan with the lowest peak, without the search for a quicker one."""
        return self._plan(self._lowest(None))

    def _lowest(self, progress: Progress | None) -> int:
        """Return the first rung with the lowest peak. With allowances it need not be the last."""
        best, *others = reversed(list(self._indices(progress)))
        for index in others:
            if self._fits(index, self._plan(best).peak):
                best = index
        return best

    def _indices(self, progress: Progress | None) -> Iterator[int]:
        """Yield each rung, and carry the search on when those that are known run out."""
        for index in itertools.count():
            if index == len(self._rungs):
                rung = next(self._search, None)
                if rung is None:
                    return
                self._rungs.append(rung)
            if progress:
                progress(self._bare_peak(index))
            yield index

    @cached_property
    def _problem(self) -> Problem:
        return make_problem(self.graph, self._recompute, self._swapping)

    @cached_property
    def _requested(self) -> list[MarkedKey]:
        return requested_runs(self._problem)

    @cached_property
    def _search(self) -> Iterator[_Rung]:
        return _rungs(self._problem, self._requested)

    @cached_property
    def _working(self) -> WorkingPlan:
        """The one in which rungs are finished. The search keeps its own."""
        return WorkingPlan(self._problem)

    def _fits(self, index: int, budget: int) -> bool:
        """Whether a rung's plan fits. The two lower bounds spare finishing most that do not."""
        return (
            self._bare_peak(index) <= budget
            and self._least_peak(index) <= budget
            and self._plan(index).peak <= budget
        )

    def _bare_peak(self, index: int) -> int:
        """Return a rung's peak without any allowance."""
        return self.graph.resident + self._rungs[index].peak

    def _least_peak(self, index: int) -> int:
        """Return the least that a rung is charged, without finishing it.

        On a pool every few rungs are finished as samples, and those that follow are charged at
        least most of the sample's allowance. That also passes over a rung whose own allowance is
        low by chance.
        """
        sample = index - index % _SAMPLE_EVERY
        if sample == index or not self.graph.allocator.is_pool:
            return self._bare_peak(index)
        allowance = self._plan(sample).peak - self._bare_peak(sample)
        return self._bare_peak(index) + int(allowance * _SAMPLE_SHARE)

    def _plan(self, index: int) -> Plan:
        """Return a rung's finished plan."""
        if index not in self._plans:
            least = self._least_peak(index)  # first, since it may use the working plan too
            self._working.become(self._rungs[index].keys)
            self._plans[index] = self._finish(self._working, least)
        return self._plans[index]

    def _improved(self, index: int) -> Plan:
        """Return a rung's plan, or a cheaper one with the same peak."""
        if index not in self._improved_plans:
            plan = self._plan(index)
            self._improved_plans[index] = self._cheaper(plan, self._rungs[index]) or plan
        return self._improved_plans[index]

    def _cheaper(self, plan: Plan, rung: _Rung) -> Plan | None:
        """Search for a cheaper plan with the same peak, unless that could undo a request."""
        if self._requested or plan.simulation.cost <= self.graph.cost * _GOOD_ENOUGH:
            return None
        working = self._working
        working.become(rung.keys)
        drop_spare_repeats(working, rung.peak)
        cost = working.cost
        improve(working, rung.peak)
        if working.cost >= cost:
            return None
        other = self._finish(working, plan.peak)
        return other if other.peak == plan.peak else None

    def _finish(self, working: WorkingPlan, least_peak: int) -> Plan:
        requested = {op_of(unmarked(key), working.n) for key in self._requested}
        drop_spare_repeats(working, working.peak(), requested)
        schedule = with_frees(self.graph, expand(self._problem, working.keys()))
        link = self._swapping.link if self._swapping else None
        if link:
            schedule = overlapped(self.graph, schedule, link)
        return finished(self.graph, schedule, simulate(self.graph, schedule, link), least_peak)


def finished(graph: Graph, schedule: Schedule, simulation: Simulation, least_peak: int = 0) -> Plan:
    """Return a simulated schedule as a plan, whose peak allows for the allocator."""
    computed = [index for index in runs(schedule) if not graph.views[index]]
    repeats = len(computed) - len(set(computed))
    return Plan(graph, schedule, simulation, safe_peak(graph, simulation, least_peak), repeats)


def _rungs(problem: Problem, requested: list[MarkedKey]) -> Iterator[_Rung]:
    """Yield the plan that does only what was requested, and then those of the descent."""
    working = WorkingPlan(problem)
    working.edit(requested, [])
    yield _Rung(working.peak(), working.keys())
    for peak in descend(working, working.cost + _most_extra_cost(problem)):
        yield _Rung(peak, working.keys())


def _most_extra_cost(problem: Problem) -> float:
    """Return the seconds that the search may add to a step."""
    seconds = (SLOWEST - 1) * problem.graph.cost
    if problem.swapping:  # however slow the link, everything may be swapped
        link, sizes = problem.swapping.link, (stage.output_bytes for stage in problem.stages)
        seconds += sum(2 * link.overhead(s) + link.writing(s) + link.reading(s) for s in sizes)
    return seconds

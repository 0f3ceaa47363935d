"""Picks the plan for a budget."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from lowtide.graph import Graph
from lowtide.graph.costs import Link
from lowtide.planning.allocator import likely_peak
from lowtide.planning.ladder import Ladder, Plan, Progress
from lowtide.planning.ordering import simulate_plain
from lowtide.planning.precedents import Precedents
from lowtide.planning.recall import RecallingLadder
from lowtide.planning.search.stages import Recompute
from lowtide.planning.simulator import simulate
from lowtide.planning.swapping.prices import Swapping

# The shares of a transfer's time that the search is charged for on an idle link. Without spare
# memory even such a link makes the step wait, and then the higher price is tried.
_EXPOSED_SHARES = (0.02, 0.6)
_LITTLE_WAITING = 0.03  # of the step

# Transfers that must be hidden are planned for a link this many times slower. That covers kernels
# that are quicker than estimated, and a link that is shared with input batches or other cards.
_MARGIN = 2
_CLEARLY_QUICKER = 0.97


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector. The search makes millions of tuples and no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Planner:
    """Plans for one graph. With a `link` they may swap, and with `swap_all` they must.

    Where the link's transfers must be hidden, a plan that fits without swapping wins unless one
    that swaps would hardly wait, and would be clearly quicker, even on a much slower link.
    """

    def __init__(
        self,
        graph: Graph,
        recompute: Recompute = True,
        link: Link | None = None,
        swap_all: bool = False,
        precedents: Precedents | None = None,
    ) -> None:
        self.precedents = precedents or Precedents()
        ladder = partial(RecallingLadder, graph, recompute, precedents=self.precedents)
        self.graph, self.recompute, self.link, self._swap_all = graph, recompute, link, swap_all
        self.has_requests = bool(graph.cuts or (link and swap_all))
        self._must_hide = bool(link and link.must_hide)
        self._without_swaps = None if link and self.has_requests else ladder()
        self._with_swaps: list[Ladder] = []
        if link:
            planned_for = link.slowed(_MARGIN) if link.must_hide else link
            # A higher price changes nothing unless there is recomputing to choose instead.
            for share in _EXPOSED_SHARES if recompute else _EXPOSED_SHARES[:1]:
                swapping = Swapping(planned_for, share, swap_all)
                self._with_swaps.append(ladder(swapping))
        self._peers = list(map(self.of, graph.peers))

    def of(self, graph: Graph) -> "Planner":
        """Return a planner with the same means for another graph."""
        return Planner(graph, self.recompute, self.link, self._swap_all, self.precedents)

    @cached_property
    @uncollected()
    def plain_peak(self) -> int:
        """The likely peak when the framework chooses the order."""
        simulation = simulate_plain(self.graph.plain)
        own = likely_peak(self.graph, simulation)
        return max([own, *(peer.plain_peak for peer in self._peers)])

    def first_peak(self) -> int:
        """Return the peak of the plan that does no more than was asked for."""
        plan = self.within(sys.maxsize)
        return plan.peak if plan else self.plain_peak

    @uncollected()
    def within(self, budget: int, progress: Progress | None = None) -> Plan | None:
        """Return the quickest plan found that fits. Those that do not swap always take part."""
        plan = self._own_within(budget, progress)
        if plan is None:
            return None
        peers = [found for peer in self._peers if (found := peer.within(budget, progress))]
        return _joined(plan, peers) if len(peers) == len(self._peers) else None

    def is_held_up(self, plan: Plan) -> bool:
        """Whether a plan waits for transfers that ought to be hidden, and were not asked for."""
        return self._must_hide and not self.has_requests and not _hardly_waits(plan)

    def _own_within(self, budget: int, progress: Progress | None) -> Plan | None:
        unswapped = self._without_swaps.within(budget, progress) if self._without_swaps else None
        if unswapped and not unswapped.repeats:
            return unswapped
        plans = [unswapped] if unswapped else []
        for ladder in self._with_swaps:
            if (plan := ladder.within(budget, progress)) is None:
                break
            if unswapped is None or self._may_replace(unswapped, plan):
                plans.append(plan)
            if _hardly_waits(plan):
                break
        if not plans:
            return None
        return self._on_the_real_link(min(plans, key=lambda plan: plan.simulation.cost))

    def _may_replace(self, unswapped: Plan, other: Plan) -> bool:
        """Whether a plan from a ladder that swaps is safe to take over one that does not."""
        if not (self._must_hide and other.simulation.written):
            return True
        is_quicker = other.simulation.cost <= _CLEARLY_QUICKER * unswapped.simulation.cost
        return is_quicker and _hardly_waits(other)

    def _on_the_real_link(self, plan: Plan) -> Plan:
        """Return the plan with the times that are expected, and not those that it allows for."""
        if not (self._must_hide and plan.simulation.written):
            return plan
        return replace(plan, simulation=simulate(self.graph, plan.schedule, self.link))

    @uncollected()
    def smallest(self, progress: Progress | None = None) -> Plan:
        """Return the plan with the lowest peak."""
        plans = [self._without_swaps.smallest(progress)] if self._without_swaps else []
        if self._with_swaps:  # the price of a transfer hardly changes how low a ladder goes
            other = self._with_swaps[0].smallest(progress)
            if not plans or other.peak < plans[0].peak or self._may_replace(plans[0], other):
                plans.append(other)
        plan = min(plans, key=lambda plan: (plan.peak, plan.simulation.cost))
        peers = [peer.smallest(progress) for peer in self._peers]
        return _joined(self._on_the_real_link(plan), peers)

    @uncollected()
    def lowest_peak(self) -> int:
        """Return the peak of the smallest plan, without the search for a quicker one."""
        ladders = [self._without_swaps, *self._with_swaps[:1]]
        own = min(ladder.lowest().peak for ladder in ladders if ladder)
        return max([own, *(peer.lowest_peak() for peer in self._peers)])


def _hardly_waits(plan: Plan) -> bool:
    return plan.simulation.waited <= _LITTLE_WAITING * plan.simulation.cost


def _joined(plan: Plan, peers: list[Plan]) -> Plan:
    """Return `plan` with those of the other devices, and the highest peak of them all."""
    if not peers:
        return plan
    return replace(plan, peak=max(each.peak for each in (plan, *peers)), peers=tuple(peers))

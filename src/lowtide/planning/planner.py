"""Picks the plan for a budget."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from lowtide.graph import Graph
from lowtide.graph.costs import Link
from lowtide.planning.ladder import Ladder, Plan, Progress
from lowtide.planning.ordering import simulate_plain
from lowtide.planning.pool import likely_peak
from lowtide.planning.stages import Recompute
from lowtide.planning.traffic import Swapping

# Without spare memory even an idle link makes the step wait. Then the dearer price is tried.
_EXPOSURES = (0.02, 0.6)
_LITTLE_WAITING = 0.03


@contextmanager
def _uncollected() -> Iterator[None]:
    """The search makes millions of tuples and no cycles, so looking for those only takes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Planner:
    """Plans for one graph. With a `link` they may swap, and with `swap_all` they must."""

    def __init__(
        self,
        graph: Graph,
        recompute: Recompute = True,
        link: Link | None = None,
        swap_all: bool = False,
    ) -> None:
        self.graph, self.recompute, self.link, self._swap_all = graph, recompute, link, swap_all
        self.has_requests = bool(graph.cuts or (link and swap_all))
        self._staying = [] if link and self.has_requests else [Ladder(graph, recompute)]
        self._swapping = [
            Ladder(graph, recompute, Swapping(link, exposure, swap_all))
            for exposure in _EXPOSURES
            if link and (recompute or exposure == _EXPOSURES[0])
        ]
        self._peers = list(map(self.of, graph.peers))

    def of(self, graph: Graph) -> "Planner":
        """With the same means, for another graph."""
        return Planner(graph, self.recompute, self.link, self._swap_all)

    @cached_property
    @_uncollected()
    def plain_peak(self) -> int:
        """The likely peak when the framework chooses the order."""
        simulation = simulate_plain(self.graph.plain)
        own = likely_peak(simulation) if self.graph.pooled else simulation.peak
        return max([own, *(peer.plain_peak for peer in self._peers)])

    @_uncollected()
    def within(self, budget: int, progress: Progress | None = None) -> Plan | None:
        """The quickest plan found. Those that do not swap always take part."""
        plan = self._own_within(budget, progress)
        peers = [found for peer in self._peers if plan and (found := peer.within(budget, progress))]
        if plan is None or len(peers) < len(self._peers):
            return None
        return _joined(plan, peers)

    def _own_within(self, budget: int, progress: Progress | None) -> Plan | None:
        plans = [plan for each in self._staying if (plan := each.within(budget, progress))]
        for ladder in self._swapping if not plans or plans[0].repeats else ():
            if (plan := ladder.within(budget, progress)) is None:
                break
            plans.append(plan)
            if plan.simulation.waited <= _LITTLE_WAITING * plan.simulation.cost:
                break
        return min(plans, key=lambda plan: plan.simulation.cost, default=None)

    @_uncollected()
    def smallest(self, progress: Progress | None = None) -> Plan:
        """The plan with the lowest peak."""
        plans = [ladder.smallest(progress) for ladder in (*self._staying, *self._swapping[:1])]
        plan = min(plans, key=lambda plan: (plan.peak, plan.simulation.cost))
        return _joined(plan, [peer.smallest(progress) for peer in self._peers])


def _joined(plan: Plan, peers: list[Plan]) -> Plan:
    if not peers:
        return plan
    return replace(plan, peak=max(each.peak for each in (plan, *peers)), peers=tuple(peers))

"""The budget of a block that is planned as its gradient is traced."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lowtide.backends.protocol import Backend
from lowtide.backends.protocol.blocks import Block, PlanFor
from lowtide.graph import Graph
from lowtide.notices import Warner
from lowtide.planning.ladder import Plan
from lowtide.planning.planner import Planner
from lowtide.planning.segments import Segmenter
from lowtide.planning.slicing.search import SliceSearch
from lowtide.reports.floor import Slicing, budget_error
from lowtide.reports.status import announce_once, warn_of_idle_requests
from lowtide.runtime.loops.choices import Choice, traced_with
from lowtide.transforms import loop_search
from lowtide.transforms.decision import check_swap_room, on_the_card, planner_for
from lowtide.transforms.fitting import plan_within, smallest_plan
from lowtide.transforms.floors import estimated_slicing
from lowtide.transforms.loop_search import Attempt
from lowtide.transforms.options import Options


@dataclass(frozen=True)
class BlockPlanning:
    """Plans a block's graph. The budget is what the block adds.

    Unless `strict`, the smallest plan does if none fits.
    """

    backend: Backend
    options: Options
    warn: Warner
    strict: bool = True

    def form(self, capture: Callable[[], Block]) -> tuple[Segmenter, PlanFor]:
        kind, split = self.options.budget.kind, self.options.split

        def attempt(choice: Choice) -> Attempt[tuple[Segmenter, PlanFor]]:
            (whole, step, sliced), loops = traced_with(choice, self.options.recompute, capture)
            planner = self._planner(whole.graph)
            plan = partial(self._plan, estimated_slicing(step, sliced, planner, split))
            limit = None if kind == "min" else self._limit(planner)
            if kind != "none" and split:
                search = SliceSearch(step, sliced, planner, lambda form: form.refine(None, 0))
                if found := search.better(limit):
                    whole, planner = found.trace, found.planner
            return loop_search.attempted((whole, plan), loops, planner, limit)

        return loop_search.from_the_start(attempt)

    def _plan(self, slicing: Slicing, graph: Graph) -> tuple[Plan, int]:
        planner, outside = self._planner(graph), graph.resident
        limit = self._limit(planner)
        plan = plan_within(planner, limit) or smallest_plan(planner)
        if self.strict and plan.peak > limit:
            raise budget_error(planner, limit, plan.peak, outside, slicing=slicing)
        check_swap_room(plan, self.options.swap)
        warn_of_idle_requests(self.warn, planner, plan)
        if self.strict:
            shown = None if self.options.budget.kind == "none" else limit
            announce_once(self.warn, planner, plan, shown, outside)
        return plan, plan.peak

    def _planner(self, graph: Graph) -> Planner:
        return planner_for(self.backend, graph, self.options, self.warn)

    def _limit(self, planner: Planner) -> int:
        budget, outside = self.options.budget, planner.graph.resident
        added = budget.resolve(
            plain=lambda: planner.plain_peak - outside,
            smallest=lambda: smallest_plan(planner).peak - outside,
            free=lambda: self.backend.device.available(outside) - outside,
        )
        limit = sys.maxsize if added is None else outside + added
        if budget.kind in ("bytes", "share"):
            return on_the_card(self.backend, limit, planner.graph, self.warn)
        return limit

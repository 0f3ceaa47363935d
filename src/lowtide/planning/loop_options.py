"""Divides a step's memory among its loops.

Each loop offers options, from taping every step down to the most repeats. Beside a given schedule
for the rest of the step, the loop that gives up memory most cheaply at the peak takes its next
option, until the peak fits. That is done for a few schedules, and the quickest whole wins.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lowtide.planning.ladder import Plan
from lowtide.planning.loops import MOST_REPEATS, Footprint, LoopPlan, least_budget, plan_within
from lowtide.planning.planner import Planner
from lowtide.planning.schedule import runs

_OPTIONS = 24  # for each loop, evenly spaced in the logarithm of its memory
_NEXT_SCHEDULE = 0.8  # of the step memory of the one before
_LARGE_STEP_BYTES = 2**20
_MOST_UNROLLED = 40_000  # operations


class Option(NamedTuple):
    room: int
    """The bytes for which the plan is made."""
    plan: LoopPlan


@dataclass(frozen=True)
class Offer:
    """A loop as it was traced."""

    length: int
    footprint: Footprint
    plan: LoopPlan

    @cached_property
    def options(self) -> list[Option]:
        """Its plans, from the largest to the smallest."""
        length, footprint = self.length, self.footprint
        exact = [least_budget(length, footprint, repeats) for repeats in (0, 1, 2, 3, MOST_REPEATS)]
        most, least = exact[0] - footprint.fixed, exact[-1] - footprint.fixed
        between = footprint.fixed + np.geomspace(max(1, least), max(1, most), _OPTIONS).astype(int)
        plans = {room: plan_within(length, footprint, room) for room in (*exact, *between.tolist())}
        found = (Option(room, plan) for room, plan in plans.items() if plan)
        options: list[Option] = []
        for option in sorted(found, key=lambda each: (each.plan.peak, each.plan.runs)):
            if not options or option.plan.runs < options[-1].plan.runs:
                options.append(option)
        return options[::-1]

    @property
    def has_large_steps(self) -> bool:
        """Whether one step takes more than all snapshots would, so that it pays to plan inside it.

        That takes unrolling the loop, which has to stay small enough to plan.
        """
        footprint = self.footprint
        is_large = footprint.one_step > max(_LARGE_STEP_BYTES, self.length * footprint.snapshot)
        return is_large and self.length * footprint.operations <= _MOST_UNROLLED


class Pick(NamedTuple):
    """An option for each loop."""

    rooms: dict[int, int]
    """By each loop's number."""
    cost: float
    """The estimated seconds of the whole step."""


def pick_within(planner: Planner, offers: Mapping[int, Offer], limit: int) -> Pick | None:
    """Return the quickest options found with which the planner's graph should fit in `limit`."""
    best = None
    for plan in _schedules(planner):
        loops = [_Placed(plan, number, offer) for number, offer in offers.items()]
        if best and _cost(plan, loops) >= best.cost:
            break  # later schedules repeat more still
        if _shrink(plan, loops, limit) and (best is None or _cost(plan, loops) < best.cost):
            best = Pick({loop.number: loop.option.room for loop in loops}, _cost(plan, loops))
    return best


def _schedules(planner: Planner) -> Iterator[Plan]:
    """Yield ever smaller plans for the step."""
    resident, target = planner.graph.resident, sys.maxsize
    while plan := planner.within(target):
        yield plan
        target = resident + int(_NEXT_SCHEDULE * (plan.peak - resident)) - 1
    yield planner.smallest()


class _Placed:
    """A loop at its place in a schedule, with the option that it has for now."""

    def __init__(self, plan: Plan, number: int, offer: Offer) -> None:
        self.number, self._offer, self._options = number, offer, offer.options
        ops = [plan.graph.ops[index] for index in runs(plan.schedule)]
        own = {at: op for at, op in enumerate(ops) if op.trips and op.trips.number == number}
        self._backward = [at for at, op in own.items() if op.trips and op.trips.is_backward]
        if not self._backward:  # its repeats never run
            self._options = self._options[-1:]
        # A schedule may drop what the forward pass has kept, and run that pass again.
        self._forward = [at for at in own if at not in self._backward]
        before = [at for at in self._forward if at < min(self._backward, default=sys.maxsize)]
        self._start, self._end = max(before, default=0), max(self._backward, default=0)
        self._step_seconds = own[self._start].cost / offer.length if before else 0.0

    @property
    def option(self) -> Option:
        return self._options[0]

    @property
    def added_seconds(self) -> float:
        """What the option adds to the time of the plan that was traced."""
        more = self.option.plan.runs - self._offer.plan.runs
        return more * self._step_seconds * len(self._backward)

    def add_memory(self, profile: np.ndarray) -> None:
        """Add to a memory profile what the option takes beyond the plan that was traced."""
        traced, option = self._offer.plan, self.option.plan
        added = np.zeros_like(profile)
        added[self._start : self._end] = added[self._forward] = option.held - traced.held
        # A backward pass that works on arrays has its own copy of them.
        copies = 2 if self._offer.footprint.slots else 1
        added[self._backward] = copies * (option.peak - traced.peak)
        profile += added

    def price_at(self, position: int) -> float | None:
        """Return the least seconds for a byte that it can give up there, or None if it has none."""
        if not (self._start <= position <= self._end or position in self._forward):
            return None
        now = self.option.plan
        prices = ((plan.runs - now.runs) / (now.peak - plan.peak) for _, plan in self._options[1:])
        return min((price * self._step_seconds for price in prices), default=None)

    def take_next(self) -> None:
        self._options = self._options[1:]


def _shrink(plan: Plan, loops: list[_Placed], limit: int) -> bool:
    """Give the loops smaller options until the plan fits, and return whether it does."""
    resident, simulation = plan.graph.resident, plan.simulation
    allowance = (plan.peak - resident + 1) / (simulation.peak - resident + 1)
    ceiling = resident + (limit - resident) / allowance
    while True:
        profile = np.array(simulation.profile, np.int64)
        for loop in loops:
            loop.add_memory(profile)
        if profile.max() <= ceiling:
            return True
        peak = int(profile.argmax())
        prices = {loop: price for loop in loops if (price := loop.price_at(peak)) is not None}
        if not prices:
            return False
        min(prices, key=prices.__getitem__).take_next()


def _cost(plan: Plan, loops: list[_Placed]) -> float:
    return plan.simulation.cost + sum(loop.added_seconds for loop in loops)

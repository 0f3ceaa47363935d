"""Chooses a loop's plan from what the user asked for."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from lowtide.budget import Budget, format_bytes
from lowtide.devices.links import HOST
from lowtide.devices.pinned import check_host_room
from lowtide.errors import BudgetError
from lowtide.notices import caution, say
from lowtide.planning.allocator import most_charged, surely_within
from lowtide.planning.loops import (
    MOST_REPEATS,
    Footprint,
    LoopPlan,
    least_budget,
    plan_with_snapshots,
    plan_within,
)
from lowtide.reports.floor import Remedy, too_small, worth_naming
from lowtide.runtime.loops.choices import Share
from lowtide.storage.folders import check_room


@dataclass(frozen=True)
class LoopBudget:
    """It may be called as the loop runs, so it holds nothing of the user's model."""

    budget: Budget
    snapshots: int | None = None
    swap: str | None = None
    caps: Sequence[int] = ()
    """The least of these is "auto". Tracing the step may add more."""
    share: Share | None = None
    """Set by an enclosing budget, in place of "auto"."""
    quiet: bool = False

    def __call__(self, length: int, unswapped: Footprint) -> LoopPlan:
        footprint = _swapped(unswapped) if self.swap else unswapped
        plain = least_budget(length, footprint, 0)
        limit = self._limit(length, footprint, plain)
        room = surely_within(limit) if self._is_rounded(footprint) else limit
        snapshots = self.snapshots or (length if self.swap and self.budget.kind == "none" else 0)
        if snapshots:
            plan: LoopPlan | None = plan_with_snapshots(length, footprint, snapshots)
        elif self.share:
            plan = self.share(length, footprint)
        else:
            plan = plan_within(length, footprint, room)
        if plan is None or plan.peak > room:
            raise self._too_small(length, unswapped, limit)
        if self.swap and plan.snapshots:
            swapped = (plan.snapshots + 1) * unswapped.snapshot
            if self.swap == HOST:
                check_host_room(swapped)
            else:
                check_room(self.swap, swapped)
        if footprint.guesses and self.budget.kind in ("bytes", "share"):
            message = f"the peak of this scan rests on {footprint.guesses[0]}."
            caution(message)
        if plan.runs > length and not self.quiet:
            _say_once(
                f"scan of {length:,} steps: estimated peak {format_bytes(plain)} -> "
                f"{format_bytes(plan.peak)}, with {plan.runs - length:,} steps run again"
            )
        return replace(plan, limit=limit)

    def _limit(self, length: int, footprint: Footprint, plain: int) -> int:
        def smallest() -> int:
            return sys.maxsize if self.snapshots else least_budget(length, footprint, MOST_REPEATS)

        def free() -> int:
            return sys.maxsize if self.share else max(1, min(self.caps))

        limit = self.budget.resolve(plain=lambda: plain, smallest=smallest, free=free)
        return sys.maxsize if limit is None else limit

    def _is_rounded(self, footprint: Footprint) -> bool:
        return footprint.pooled_whole and self.budget.kind == "bytes"

    def _floor(self, length: int, footprint: Footprint) -> int:
        """Return the smallest budget that works with these options."""
        footprint = _swapped(footprint) if self.swap else footprint
        if self.snapshots:
            least = plan_with_snapshots(length, footprint, self.snapshots).peak
        else:
            least = least_budget(length, footprint, MOST_REPEATS)
        return most_charged(least) if self._is_rounded(footprint) else least

    def _remedies(self, length: int, footprint: Footprint) -> Iterator[Remedy]:
        unstacked = replace(footprint, visible=footprint.visible - footprint.stacked)
        yield Remedy("a smaller y, such as each step's loss", self._floor(length, unstacked))
        yield Remedy("snapshots=None", replace(self, snapshots=None)._floor(length, footprint))
        if footprint.can_swap:
            yield Remedy('swap="disk"', replace(self, swap="disk")._floor(length, footprint))

    def _too_small(self, length: int, unswapped: Footprint, limit: int) -> BudgetError:
        least = self._floor(length, unswapped)
        remedies = worth_naming(self._remedies(length, unswapped), least)
        footprint = _swapped(unswapped) if self.swap else unswapped
        parts = [
            f"{format_bytes(footprint.visible)} of stacked results and gradients",
            f"{format_bytes(footprint.working)} to run and reverse one step",
            f"{format_bytes(least - footprint.fixed)} of snapshots and taped steps",
        ]
        return too_small(f"This scan of {length:,} steps", limit, least, parts, remedies)


def _swapped(footprint: Footprint) -> Footprint:
    """Return the footprint with its snapshots swapped out.

    Snapshots that wait elsewhere take room only for the one that is on its way.
    """
    return replace(footprint, snapshot=0, working=footprint.working + footprint.snapshot)


_say_once = lru_cache(maxsize=256)(say)

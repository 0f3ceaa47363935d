"""Chooses a loop's plan from what the user asked for."""

import math
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from lowtide.backends.protocol import HOST
from lowtide.budget import Budget, format_bytes
from lowtide.errors import BudgetError, LowtideWarning
from lowtide.notices import say
from lowtide.planning.loops import (
    MOST_REPEATS,
    Footprint,
    LoopPlan,
    least_budget,
    plan_with_snapshots,
    plan_within,
)
from lowtide.planning.pool import most_charged, surely_within
from lowtide.storage.folders import check_room


@dataclass(frozen=True)
class LoopBudget:
    """It may be called as the loop runs, so it holds nothing of the user's model."""

    budget: Budget
    snapshots: int | None = None
    swap: str | None = None
    caps: Sequence[int] = ()
    """The least of these is "auto". Tracing the step may add more."""
    repeats: int | None = None
    """Set by an enclosing budget, in place of "auto"."""
    quiet: bool = False

    def __call__(self, length: int, footprint: Footprint) -> LoopPlan:
        state = footprint.snapshot
        if self.swap:
            footprint = replace(footprint, snapshot=0, working=footprint.working + state)
        plain = least_budget(length, footprint, 0)
        limit = self._limit(length, footprint, plain)
        rounded = footprint.pooled_whole and self.budget.kind == "bytes"
        room = surely_within(limit) if rounded else limit
        snapshots = self.snapshots or (length if self.swap and self.budget.kind == "none" else 0)
        if snapshots:
            plan: LoopPlan | None = plan_with_snapshots(length, footprint, snapshots)
        else:
            plan = plan_within(length, footprint, room)
        if plan is None or plan.peak > room:
            minimum = plan.peak if plan else least_budget(length, footprint, MOST_REPEATS)
            needed = most_charged(minimum) if rounded else minimum
            raise self._too_small(length, footprint, limit, needed)
        if self.swap not in (None, HOST) and plan.snapshots:
            check_room(str(self.swap), (plan.snapshots + 1) * state)
        if footprint.guesses and self.budget.kind in ("bytes", "share"):
            message = f"lowtide: the peak of this scan rests on {footprint.guesses[0]}."
            warnings.warn(message, LowtideWarning, stacklevel=2)
        if plan.runs > length and not self.quiet:
            _say_once(
                f"scan of {length:,} steps: estimated peak {format_bytes(plain)} -> "
                f"{format_bytes(plan.peak)}, with {plan.runs - length:,} steps run again"
            )
        return plan

    def _limit(self, length: int, footprint: Footprint, plain: int) -> int:
        kind, amount = self.budget.kind, self.budget.amount
        if kind in ("bytes", "share"):
            return int(amount * (plain if kind == "share" else 1))
        if kind == "auto" and self.repeats is None:
            return max(1, min(self.caps))
        if kind == "none" or self.snapshots:
            return sys.maxsize
        return least_budget(length, footprint, MOST_REPEATS if kind == "min" else self.repeats or 0)

    def _too_small(self, length: int, footprint: Footprint, limit: int, least: int) -> BudgetError:
        remedies = ["a smaller batch", "a smaller y, such as each step's loss"]
        if self.snapshots or not self.swap:
            remedies.append("fewer snapshots" if self.snapshots else 'swap="disk"')
        return BudgetError(
            f"This scan of {length:,} steps cannot run in {format_bytes(limit)}. The smallest "
            f'budget that works is {least} bytes; "{math.ceil(least / 1024)} KiB" would do. '
            "That floor is (estimated):\n"
            f"  - {format_bytes(footprint.visible)} of stacked results and gradients\n"
            f"  - {format_bytes(footprint.working)} to run and reverse one step\n"
            f"  - {format_bytes(least - footprint.fixed)} of snapshots and taped steps\n"
            f"To lower it, try {', '.join(remedies[:-1])} or {remedies[-1]}.",
            limit,
            least,
        )


_say_once = lru_cache(maxsize=256)(say)

"""The options that the transforms share, checked where the user gives them."""

import numbers
import os
from dataclasses import dataclass, field
from typing import Any

from lowtide.budget import Budget, BudgetLike, parse_budget
from lowtide.devices.links import HOST
from lowtide.planning.precedents import Precedents
from lowtide.planning.search.stages import Recompute
from lowtide.storage.folders import checked_folder, temporary_folder

SwapLike = str | os.PathLike[str] | None

HOST_SAVES_NOTHING = (
    'this step already runs in host memory, so swap="host" cannot save anything. '
    'Pass swap="disk" instead.'
)


@dataclass(frozen=True)
class Options:
    budget: Budget
    recompute: Recompute = True
    swap: str | None = None
    """HOST, or the absolute path of a folder."""
    split: bool = True
    """Whether large operations may run in slices."""
    xla: bool = False
    saves: bool = True
    """Whether a call under a tape keeps its residuals, or else only its inputs."""
    reserve: int = 0
    """Bytes of the budget that are left free, because steps took more than was planned."""
    capped: bool = True
    """Whether a budget is lowered to what the GPU has. Off to ask what a step would need."""
    precedents: Precedents = field(default_factory=Precedents, compare=False, repr=False)
    """What has been decided under these options for inputs of other sizes."""


def check_swap(swap: SwapLike) -> str | None:
    if swap is None or swap == HOST:
        return None if swap is None else HOST
    if not isinstance(swap, str | os.PathLike) or not swap:
        raise TypeError(f'swap must be "host", "disk", the path of a folder or None, not {swap!r}.')
    return checked_folder(temporary_folder() if swap == "disk" else os.fspath(swap))


def check_options(
    budget: BudgetLike, recompute: Recompute, swap: SwapLike, split: bool = True
) -> Options:
    parsed = parse_budget(budget)
    if not isinstance(recompute, bool) and recompute != "cheap":
        raise ValueError(f'recompute must be True, False or "cheap", not {recompute!r}.')
    if not isinstance(split, bool):
        raise TypeError(
            f"split must be True or False, not {split!r}. The budget sets the number of slices."
        )
    return Options(parsed, recompute, check_swap(swap), split)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def decorator_arguments(
    name: str, fn: Any, budget: BudgetLike, default: BudgetLike
) -> tuple[Any, BudgetLike]:
    """Return the function, or None, and the budget.

    In `@transform("2GB")` the budget stands where the function would.
    """
    if fn is None or callable(fn):
        return fn, budget
    if budget != default:
        raise TypeError(f"lowtide.{name} needs something to call, not {fn!r}.")
    return None, fn

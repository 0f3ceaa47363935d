"""The options that the transforms share, checked where the user gives them."""

from dataclasses import dataclass
from typing import Any

from lowtide.budget import Budget, BudgetLike, parse_budget
from lowtide.errors import UnsupportedError
from lowtide.planning.stages import Recompute


@dataclass(frozen=True)
class Options:
    budget: Budget
    recompute: Recompute = True


def check_options(budget: BudgetLike, recompute: Recompute, **unavailable: Any) -> Options:
    """`unavailable` holds reserved arguments, which must be None."""
    parsed = parse_budget(budget)
    if not isinstance(recompute, bool) and recompute != "cheap":
        raise ValueError(f'recompute must be True, False or "cheap", not {recompute!r}.')
    for name, value in unavailable.items():
        if value is not None:
            raise UnsupportedError(
                f"{name}={value!r} is not available in this version of lowtide. "
                "Leave it out; the budget is then met by recomputing."
            )
    return Options(parsed, recompute)


def decorator_arguments(
    name: str, fn: Any, budget: BudgetLike, default: BudgetLike
) -> tuple[Any, BudgetLike]:
    """In `@transform("2GB")` the budget stands where the function would."""
    if fn is None or callable(fn):
        return fn, budget
    if budget != default:
        raise TypeError(f"lowtide.{name} needs something to call, not {fn!r}.")
    return None, fn

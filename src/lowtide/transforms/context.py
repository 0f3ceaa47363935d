"""What a budget tells the code that is being traced under it, in this thread.

A loop's schedule is fixed as it is traced. So a budget reaches the loops inside its step by tracing
the step again, with loops that repeat more and hold less, until a plan fits.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

from lowtide.notices import caution
from lowtide.planning.loops import MOST_REPEATS

Value = TypeVar("Value")


@dataclass
class _Repeats:
    """How often loops may run each of their steps again, and whether one has asked."""

    allowed: int
    was_asked: bool = False
    may_replace: bool = True
    """Whether a planned loop may take the place of a layer's own."""
    has_replaced: bool = False


@dataclass(frozen=True)
class _Context:
    is_planning: bool = False
    is_in_loop: bool = False
    repeats: _Repeats | None = None
    caps: list[int] | None = None
    """Collects the budgets of the limited models that the innermost loop's step calls."""


_OUTSIDE = _Context()
_context = ContextVar("context", default=_OUTSIDE)


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_planning() -> bool:
    """Whether an outer plan covers what is being traced, so that a limited model runs as it is."""
    return _context.get().is_planning


def planning(flag: bool = True) -> AbstractContextManager[None]:
    """Set what `is_planning` says inside a block."""
    return setting(_context, replace(_context.get(), is_planning=flag))


def in_loop() -> AbstractContextManager[None]:
    """Say that a loop's step is being traced inside a block. The loop's plan covers it."""
    return setting(_context, replace(_context.get(), is_planning=True, is_in_loop=True))


def may_replace_loop() -> bool:
    """Whether a layer's own loop is to give way to a planned one, which then has to follow."""
    context = _context.get()
    if context.repeats is None or context.is_in_loop or not context.repeats.may_replace:
        return False
    context.repeats.has_replaced = bool(allowed_repeats())
    return context.repeats.has_replaced


def allowed_repeats() -> int | None:
    """Return the repeats for a loop that has no budget of its own. None outside a planned step."""
    repeats = _context.get().repeats
    if repeats is None:
        return None
    repeats.was_asked = True
    return repeats.allowed


def traced_with(allowed: int, trace: Callable[[], Value]) -> tuple[Value, bool]:
    """Call `trace` with that many repeats for loops. Return its result, and if any loop asked."""
    repeats = _Repeats(allowed)
    try:
        return _traced(repeats, trace)
    except Exception as error:
        if not repeats.has_replaced:
            raise
        # The step could be traced with the layers' own loops, so this is no fault of the user's.
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        caution(f"the loops of this step's recurrent layers cannot be planned: {cause[0].strip()}")
    return _traced(_Repeats(allowed, may_replace=False), trace)


def _traced(repeats: _Repeats, trace: Callable[[], Value]) -> tuple[Value, bool]:
    with setting(_context, replace(_context.get(), repeats=repeats)):
        return trace(), repeats.was_asked


def levels(budget_kind: str) -> tuple[int, ...]:
    """List the repeats to try when none are not enough."""
    return (MOST_REPEATS,) if budget_kind == "min" else (1, 2, 3, 5, MOST_REPEATS)


def cap_enclosing_loop(room: int) -> None:
    """Pass a limited model's budget on to the loop whose step calls it, if that has none."""
    if (caps := _context.get().caps) is not None:
        caps.append(room)


def collecting_caps(caps: list[int]) -> AbstractContextManager[None]:
    """Make `cap_enclosing_loop` add to `caps` inside this block."""
    return setting(_context, replace(_context.get(), caps=caps))

"""What a budget tells the code that is being traced under it, in this thread."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from lowtide.backends.protocol import Shapes
from lowtide.runtime.scopes import setting


@dataclass(frozen=True)
class _Context:
    is_planning: bool = False
    is_in_loop: bool = False
    is_in_rolled_loop: bool = False
    caps: list[int] | None = None
    """Collects the budgets of the limited models that the innermost loop's step calls."""
    declared: Shapes | None = None


_OUTSIDE = _Context()
_context = ContextVar("context", default=_OUTSIDE)


def is_planning() -> bool:
    """Whether an outer plan covers what is being traced, so that a limited model runs as it is."""
    return _context.get().is_planning


def planning(flag: bool = True) -> AbstractContextManager[None]:
    """Set what `is_planning` says inside a block."""
    return setting(_context, replace(_context.get(), is_planning=flag))


def declaring(shapes: Shapes) -> AbstractContextManager[None]:
    """Give the shapes with which the framework would trace the steps in this block."""
    return setting(_context, replace(_context.get(), declared=shapes))


def declared_shapes() -> Shapes | None:
    return _context.get().declared


def in_loop(is_unrolled: bool = False) -> AbstractContextManager[None]:
    """Say that a loop's step is being traced inside a block. The loop's plan covers it."""
    outer = _context.get()
    is_rolled = outer.is_in_rolled_loop or not is_unrolled
    inner = replace(outer, is_planning=True, is_in_loop=True, is_in_rolled_loop=is_rolled)
    return setting(_context, inner)


def is_in_loop() -> bool:
    return _context.get().is_in_loop


def is_in_rolled_loop() -> bool:
    """Whether what is being traced is hidden from the step's plan inside a loop's operation."""
    return _context.get().is_in_rolled_loop


def cap_enclosing_loop(room: int) -> None:
    """Pass a limited model's budget on to the loop whose step calls it, if that has none."""
    if (caps := _context.get().caps) is not None:
        caps.append(room)


def collecting_caps(caps: list[int]) -> AbstractContextManager[None]:
    """Make `cap_enclosing_loop` add to `caps` inside this block."""
    return setting(_context, replace(_context.get(), caps=caps))

"""How a budget reaches the loops inside its step, whose schedules are fixed as they are traced.

The step is traced again, with loops that repeat more and hold less, until a plan fits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from lowtide.planning.loops import MOST_REPEATS
from lowtide.transforms.tracing import setting

Traced = TypeVar("Traced")


@dataclass
class _Pressure:
    repeats: int
    felt: bool = False


_current: ContextVar[_Pressure | None] = ContextVar("pressure", default=None)


def allowed_repeats() -> int | None:
    """For a loop that has no budget of its own. None outside a planned step."""
    pressure = _current.get()
    if pressure is None:
        return None
    pressure.felt = True
    return pressure.repeats


def traced_with(repeats: int, trace: Callable[[], Traced]) -> tuple[Traced, bool]:
    """Also says whether any loop asked."""
    pressure = _Pressure(repeats)
    with setting(_current, pressure):
        return trace(), pressure.felt


def levels(budget_kind: str) -> tuple[int, ...]:
    """The repeats to try when none are not enough."""
    return (MOST_REPEATS,) if budget_kind == "min" else (1, 2, 3, 5, MOST_REPEATS)


_caps: ContextVar[list[int] | None] = ContextVar("caps", default=None)


def cap_enclosing_loop(room: int) -> None:
    """A limited model that a loop's step calls passes its budget on to a loop that has none."""
    if (caps := _caps.get()) is not None:
        caps.append(room)


def collecting_caps(caps: list[int]) -> AbstractContextManager[None]:
    return setting(_caps, caps)

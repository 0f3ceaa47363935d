"""Whether this thread is tracing something that will be planned as a whole."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")

_planning = ContextVar("planning", default=False)


def is_planning() -> bool:
    """A limited model inside a planned step must run as it is; the outer plan covers it."""
    return _planning.get()


def planning(flag: bool = True) -> AbstractContextManager[None]:
    return setting(_planning, flag)


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

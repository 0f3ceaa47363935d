"""Whether this thread is tracing something that will be planned as a whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_planning = ContextVar("planning", default=False)


def is_planning() -> bool:
    """A limited model inside a planned step must run as it is; the outer plan covers it."""
    return _planning.get()


@contextmanager
def planning() -> Iterator[None]:
    token = _planning.set(True)
    try:
        yield
    finally:
        _planning.reset(token)

"""How lowtide talks to the user: status lines, warnings and planning progress."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lowtide.errors import LowtideWarning

_QUIET_SECONDS = 1.0


def say(message: str) -> None:
    """Print one status line."""
    print(f"lowtide: {message}", file=sys.stderr, flush=True)


def caution(message: str, stacklevel: int = 2) -> None:
    warnings.warn(f"lowtide: {message}", LowtideWarning, stacklevel=stacklevel + 1)


class Warner:
    """Warns once about each topic, however Python's warning filters are set."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def is_first(self, topic: str) -> bool:
        first = topic not in self._topics
        self._topics.add(topic)
        return first

    def forget(self, topic: str) -> None:
        self._topics.discard(topic)

    def __call__(self, topic: str, message: str) -> None:
        if self.is_first(topic):
            caution(message)


class Silent(Warner):
    """Never warns. It is for a decision that is only tried out."""

    def is_first(self, topic: str) -> bool:
        return False


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that rewrites one line. It shows only on a terminal, for slow work."""
    stream, start, width = sys.stderr, time.monotonic(), 0

    def show(text: str) -> None:
        nonlocal width
        if stream.isatty() and time.monotonic() - start > _QUIET_SECONDS:
            line = f"lowtide: {text}"
            print("\r" + line.ljust(width), end="", file=stream, flush=True)
            width = len(line)

    try:
        yield show
    finally:
        if width:
            print("\r" + " " * width + "\r", end="", file=stream, flush=True)

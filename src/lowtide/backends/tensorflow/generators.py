"""The global random generators that run in Python. TensorFlow's hands out operations' seeds."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lowtide.backends.tensorflow import private


def _generators() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    seeds = private.seed_generator() or random.Random(0)
    pairs = [(source.getstate, source.setstate) for source in (random, seeds)]
    return [*pairs, (np.random.get_state, np.random.set_state)]


def states() -> list[Any]:
    return [get_state() for get_state, _ in _generators()]


def restore(saved: list[Any]) -> None:
    """None leaves a generator as it is."""
    for (_, set_state), state in zip(_generators(), saved, strict=True):
        if state:
            set_state(state)


def is_same(old: Any, new: Any) -> bool:
    return all(
        np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b
        for a, b in zip(old, new, strict=True)
    )


@contextmanager
def wound_back(saved: list[Any]) -> Iterator[None]:
    """Restore `saved`, and afterwards today's states."""
    current = [old and get() for (get, _), old in zip(_generators(), saved, strict=True)]
    restore(saved)
    try:
        yield
    finally:
        restore(current)

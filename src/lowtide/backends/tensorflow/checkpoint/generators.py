"""Random numbers that a block or a trace draws in Python.

Draws through the functions of `random` and `numpy.random` are hooked, and no generator is touched.
A generator that is reached another way, as SciPy reaches NumPy's, shows only in its state. That is
wound back only while no other thread can run Python, since it would repeat that thread's draws.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np

from lowtide.backends.tensorflow import private
from lowtide.errors import TraceError
from lowtide.planning.planner import uncollected
from lowtide.runtime.generators import NUMPY, PYTHON, Draws, Rehearsal

Traced = TypeVar("Traced")


class BlockDraws:
    """Makes a block's later runs draw what its first run drew."""

    def __init__(self) -> None:
        self._draws = Draws(private.SEED_FUNCTIONS)
        self._states: list[Any] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = _states() if _is_only_thread() else None
        with self._draws.recording():
            yield
        if before and _is_only_thread():
            pairs = zip(before, _states(), strict=True)
            self._states = [None if _is_same(old, new) else old for old, new in pairs]

    def replaying(self) -> AbstractContextManager[None]:
        if any(self._states) and _is_only_thread():
            return self._wound_back()
        return self._draws.replaying()

    @contextmanager
    def _wound_back(self) -> Iterator[None]:
        today = _states()
        _restore(self._states)
        try:
            with self._draws.bypassed():
                yield
        finally:
            _restore(today)


def without_python_draws(trace: Callable[[], Traced], frozen: Callable[[Traced], Any]) -> Traced:
    """Return `trace()`, or raise TraceError if each eager call would draw new numbers in Python.

    `frozen` gives what a trace has taken from Python, in a form that can be compared.
    """
    was_alone = _is_only_thread()
    before, first = _states(), Rehearsal()
    with first.active():
        traced = trace()
    between = _states()
    if not first.calls and _are_same(before, between):
        return traced
    # Building layers draws only once, so a second trace tells what every call does.
    second = Rehearsal()
    with second.active():
        again = trace()
    has_moved, is_alone = not _are_same(between, _states()), was_alone and _is_only_thread()
    if second.calls or (has_moved and (is_alone or frozen(traced) != frozen(again))):
        if is_alone:
            _restore(before)
        raise TraceError("it draws random numbers in Python or NumPy, which a trace would freeze.")
    first.commit()
    return traced


def _is_only_thread() -> bool:
    """Say whether no other thread can run Python.

    A tf.data thread is invisible between two calls into Python, so any py_func counts as one.
    """
    # Python 3.11 lists them under a lock that a collected graph's destructor takes too.
    with uncollected():
        threads = len(sys._current_frames())
    return threads == 1 and not private.may_call_python()


def _generators() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    seeds = private.seed_generator() or random.Random(0)
    # Not the modules' functions, which an enclosing block has hooked.
    pairs = [(source.getstate, source.setstate) for source in (PYTHON, seeds)]
    return [*pairs, (NUMPY.get_state, NUMPY.set_state)]


def _states() -> list[Any]:
    return [get_state() for get_state, _ in _generators()]


def _restore(saved: list[Any]) -> None:
    """Set the generators' states. None leaves a generator as it is."""
    for (_, set_state), state in zip(_generators(), saved, strict=True):
        if state:
            set_state(state)


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return all(map(_is_same, old, new))


def _is_same(old: Any, new: Any) -> bool:
    return all(
        np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b
        for a, b in zip(old, new, strict=True)
    )

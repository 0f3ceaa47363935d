"""Repeats or rehearses one thread's draws from the global generators of Python and NumPy.

Those generators belong to the whole process, and a data loader may be drawing from them, so
nothing here ever sets their state. The functions that draw are hooked instead, on this thread.
"""

import copy
import functools
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from lowtide.runtime.patches import Function, patched, unpatched
from lowtide.runtime.user_code import is_users

Name = tuple[ModuleType, str]

_LARGEST_KEPT = 2**14  # bytes; for a larger array the generator's state is kept instead


PYTHON, NUMPY = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
# NumPy has a few plain functions besides its generator's methods. These are the methods they call.
_NUMPY_PLAIN = {"seed": "seed", "sample": "random_sample", "ranf": "random_sample"}


@dataclass(frozen=True)
class _Source:
    """A function of `random` or `numpy.random`, and the method of a generator that it calls."""

    function: Function
    generator: Any
    method: str


def _sources() -> Iterator[_Source]:
    for module, generator in ((random, PYTHON), (np.random, NUMPY)):
        for name, value in vars(module).items():
            if getattr(value, "__self__", None) is generator:
                yield _Source(value, generator, name)
            elif module is np.random and name in _NUMPY_PLAIN:
                yield _Source(value, generator, _NUMPY_PLAIN[name])


_SOURCES = {id(source.function): source for source in _sources()}


class Rehearsal:
    """Serves draws from copies of the generators, which leaves the real ones where they are."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self.calls: list[Callable[[], Any]] = []
        """The draws so far, as calls of the real generators."""

    def active(self) -> AbstractContextManager[None]:
        return _hooked(lambda function, _, args, kwargs: self.draw(function, args, kwargs))

    def draw(self, function: Function, args: Any, kwargs: Any) -> Any:
        source = _SOURCES[id(function)]
        if id(source.generator) not in self._copies:
            self._copies[id(source.generator)] = copy.deepcopy(source.generator)
        if source.method == "shuffle":  # which must not reorder the user's sequence a second time
            self.calls.append(functools.partial(function, [None] * len(_sequence(*args, **kwargs))))
        else:
            self.calls.append(functools.partial(function, *args, **kwargs))
        return getattr(self._copies[id(source.generator)], source.method)(*args, **kwargs)

    def commit(self) -> None:
        """Advance the real generators by the draws that were rehearsed."""
        for call in self.calls:
            call()


def draws_refused() -> AbstractContextManager[None]:
    """Make this thread's draws raise NotImplementedError, since a trace would freeze them."""

    def refuse(*_: Any) -> None:
        raise NotImplementedError("it draws from the generator of Python or of NumPy")

    return _hooked(refuse)


class Draws:
    """What one run of a block drew, to be served to its later runs.

    `others` names further functions that draw from, or reset, something process-wide.
    """

    def __init__(self, others: Sequence[Name] = ()) -> None:
        self._others = others
        # By function, since a first run also draws the seeds of the layers that it builds.
        self._repeats: defaultdict[int, list[Function]] = defaultdict(list)

    def recording(self) -> AbstractContextManager[None]:
        return _hooked(self._record, self._others)

    def replaying(self) -> AbstractContextManager[None]:
        waiting = {key: deque(repeats) for key, repeats in self._repeats.items()}
        rehearsal = Rehearsal()

        def replay(function: Function, inner: Function, args: Any, kwargs: Any) -> Any:
            if repeats := waiting.get(id(function)):
                return repeats.popleft()(*args, **kwargs)
            # If a new draw matters to the results, the comparison of the two runs shows it.
            if id(function) in _SOURCES:
                return rehearsal.draw(function, args, kwargs)
            return inner(*args, **kwargs)

        return _hooked(replay, self._others)

    def bypassed(self) -> AbstractContextManager[None]:
        """Send draws straight to the generators, unseen by any enclosing block."""
        return _hooked(lambda function, _, args, kwargs: function(*args, **kwargs), self._others)

    def _record(self, function: Function, inner: Function, args: Any, kwargs: Any) -> Any:
        source = _SOURCES.get(id(function))
        state = NUMPY.get_state(legacy=False) if source and source.generator is NUMPY else None
        result = inner(*args, **kwargs)
        repeat: Function | None = None
        if source and source.method == "shuffle":
            repeat = functools.partial(_reorder, copy.copy(_sequence(*args, **kwargs)))
        elif source and state and getattr(result, "nbytes", 0) > _LARGEST_KEPT:
            repeat = functools.partial(_draw_from, state, source.method)
            # Another thread may have drawn between the look at the state and this draw.
            if not np.array_equal(repeat(*args, **kwargs), result):
                repeat = None
        self._repeats[id(function)].append(repeat or functools.partial(_give, _detached(result)))
        return result


def _hooked(
    handle: Callable[[Function, Function, Any, Any], Any], others: Sequence[Name] = ()
) -> AbstractContextManager[None]:
    """Send this thread's random draws through `handle`.

    `handle` takes the real function, that with any enclosing hooks, and the arguments.
    """

    def hook(function: Function, inner: Function, /, *args: Any, **kwargs: Any) -> Any:
        return handle(function, inner, args, kwargs)

    found = [(module, name, unpatched(getattr(module, name))) for module, name in others]
    for module in (random, np.random, *_users_modules(len(sys.modules))):
        for name, value in list(vars(module).items()):
            if id(function := unpatched(value)) in _SOURCES:
                found.append((module, name, function))
    return patched((module, name, functools.partial(hook, fn)) for module, name, fn in found)


@functools.lru_cache(maxsize=1)
def _users_modules(_count: int) -> list[ModuleType]:
    """List the modules in which `from random import random` may have left a draw's name."""
    found = []
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType:
            filename = vars(module).get("__file__")
            if name == "__main__" or (filename and is_users(filename)):
                found.append(module)
    return found


def _draw_from(state: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    generator = copy.deepcopy(NUMPY)
    generator.set_state(state)
    return getattr(generator, method)(*args, **kwargs)


def _detached(result: Any) -> Any:
    """Return a copy of a container that the block may write to.

    `choice` returns the user's own items.
    """
    return result.copy() if type(result) in (np.ndarray, list) else result


def _give(result: Any, /, *_: Any, **__: Any) -> Any:
    return _detached(result)


def _sequence(x: Any) -> Any:
    """Return the argument of either `shuffle`."""
    return x


def _reorder(shuffled: Any, /, x: Any) -> None:
    for index, item in enumerate(shuffled):
        x[index] = item

"""One backend a framework, and the choice between them."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from lowtide.backends.protocol import Backend
from lowtide.devices.exhaustion import is_out_of_memory as is_out_of_memory
from lowtide.errors import UnsupportedError
from lowtide.extras import require

_OWNERS = {
    "tensorflow": "tensorflow",
    **dict.fromkeys(["jax", "jaxlib", "flax", "equinox"], "jax"),
    "torch": "torch",
}
NAMES = tuple(dict.fromkeys(_OWNERS.values()))


@cache
def load(name: str) -> Backend:
    """Return the backend called `name`."""
    if name not in NAMES:
        raise ValueError(f"Unknown backend {name!r}. Choose one of: {', '.join(NAMES)}.")
    require(name, name)
    backend: Backend = importlib.import_module(f"{__name__}.{name}.backend").BACKEND
    return backend


def choose(*clues: Any) -> Backend:
    """Return the backend whose tensors or modules appear in the first clue that has any.

    Without one, it is Keras's backend, or else the first framework that is imported.
    """
    return load(name_for(*clues))


def owner(*clues: Any) -> str | None:
    """Return the name of the backend that the clues show, if they show one."""
    packages = (package for clue in clues for package in _packages(clue))
    return next((_OWNERS[package] for package in packages if package in _OWNERS), None)


def name_for(*clues: Any) -> str:
    if name := owner(*clues):
        return name
    if "keras" in sys.modules and (name := sys.modules["keras"].backend.backend()) in NAMES:
        return str(name)
    for name in NAMES:
        if sys.modules.get(name):
            return name
    raise UnsupportedError(f"Import a framework first. lowtide works with: {', '.join(NAMES)}.")


def names_used_by(fn: Callable[..., Any]) -> list[Any]:
    """Return the globals and closed-over objects of `fn`, which give away its framework."""
    target = inspect.unwrap(getattr(fn, "func", fn))
    if not (inspect.isfunction(target) or inspect.ismethod(target)):
        return [fn]
    try:
        used = inspect.getclosurevars(target)
    except ValueError:  # a cell that is not filled yet
        return [fn]
    return [fn, *used.nonlocals.values(), *used.globals.values()]


def _packages(clue: Any) -> Iterator[str]:
    if isinstance(clue, Mapping):
        clue = list(clue.values())
    if isinstance(clue, list | tuple):
        for item in clue:
            yield from _packages(item)
    else:
        module = clue.__name__ if isinstance(clue, type(sys)) else type(clue).__module__
        yield module.partition(".")[0]

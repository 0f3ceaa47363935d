"""One backend a framework, and the choice between them."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, cast

from lowtide.backends.protocol import Backend, Loops, Tapes
from lowtide.errors import UnsupportedError

_OWNERS = {"tensorflow": "tensorflow", "jax": "jax", "jaxlib": "jax"}
NAMES = tuple(dict.fromkeys(_OWNERS.values()))


def load(name: str) -> Backend:
    """The backend called `name`."""
    if name not in NAMES:
        raise ValueError(f"Unknown backend {name!r}. Choose one of: {', '.join(NAMES)}.")
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"{name} cannot be imported ({error}). Install it with: pip install {name}"
        ) from error
    return cast(Backend, importlib.import_module(f"{__name__}.{name}.backend"))


@cache
def tapes() -> Tapes:
    """TensorFlow's tapes. JAX has none."""
    load("tensorflow")
    return cast(Tapes, importlib.import_module(f"{__name__}.tensorflow.tapes"))


@cache
def loops() -> Loops:
    """TensorFlow's loops."""
    load("tensorflow")
    return cast(Loops, importlib.import_module(f"{__name__}.tensorflow.loops"))


def choose(*clues: Any) -> Backend:
    """The backend whose tensors or modules appear in the first clue that has any.

    Without one, it is Keras's backend, or else the first framework that is imported.
    """
    for clue in clues:
        for package in _packages(clue):
            if package in _OWNERS:
                return load(_OWNERS[package])
    if "keras" in sys.modules and (name := sys.modules["keras"].backend.backend()) in NAMES:
        return load(name)
    for name in NAMES:
        if name in sys.modules:
            return load(name)
    raise UnsupportedError(f"Import a framework first. lowtide works with: {', '.join(NAMES)}.")


def _packages(clue: Any) -> Iterator[str]:
    if isinstance(clue, Mapping):
        clue = list(clue.values())
    if isinstance(clue, list | tuple):
        for item in clue:
            yield from _packages(item)
    else:
        module = clue.__name__ if isinstance(clue, type(sys)) else type(clue).__module__
        yield module.partition(".")[0]

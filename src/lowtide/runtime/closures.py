"""Finds the objects that a function can reach without being given them."""

import dis
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from lowtide.runtime.user_code import is_users

_Names = frozenset[str]

_LONGEST_CONTAINER = 256  # anything longer is a data set or the like
_MOST_VISITS = 4096
# These lead from a wrapper, or from an object that is called, to the code that runs.
_ALWAYS = frozenset({"__call__", "__wrapped__", "original"})


def reachable(
    fn: Callable[..., Any], arguments: Iterable[Any], is_wanted: Callable[[Any], bool]
) -> list[Any]:
    """List the wanted objects in the closures and globals of `fn` and of the user's code it names.

    An attribute of an object, or of one of the `arguments`, is followed if the code has its name.
    """
    names = _names_in(fn)
    waiting = deque((value, names) for value in (fn, *arguments))
    found: dict[int, Any] = {}
    seen: dict[tuple[int, _Names], Any] = {}  # it holds the values, so that no id is used again
    while waiting and len(seen) < _MOST_VISITS:
        value, names = waiting.popleft()
        if (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if is_wanted(value):
            found[id(value)] = value
        elif isinstance(value, types.FunctionType) and (value is fn or _is_users(value.__code__)):
            waiting += ((each, mentioned_names(value.__code__)) for each in _free_values(value))
        else:
            waiting += _parts(value, names)
    return list(found.values())


@functools.lru_cache(maxsize=1024)
def mentioned_names(code: types.CodeType) -> _Names:
    """Return the names of the globals and attributes that occur in some code."""
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return frozenset(code.co_names).union(*map(mentioned_names, inner))


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """Return the names of the globals that some code reads."""
    return tuple(dict.fromkeys(_loaded_globals(code)))


def _loaded_globals(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _loaded_globals(constant)


@functools.lru_cache(maxsize=1024)
def _is_users(code: types.CodeType) -> bool:
    return is_users(code.co_filename)


def _names_in(fn: Any) -> _Names:
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    return mentioned_names(code) if isinstance(code, types.CodeType) else frozenset()


def _free_values(fn: types.FunctionType) -> Iterator[Any]:
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # a cell that is not filled yet
            yield cell.cell_contents
    yield from (fn.__globals__[n] for n in global_names(fn.__code__) if n in fn.__globals__)
    yield fn.__defaults__
    yield fn.__kwdefaults__


def _parts(value: Any, names: _Names) -> list[tuple[Any, _Names]]:
    """List what a value holds, each part with the names in the code that may use it."""
    parts: list[Any] = []
    if isinstance(value, types.MethodType):
        parts, names = [value.__func__, value.__self__], _names_in(value)
    elif isinstance(value, functools.partial):
        parts, names = [value.func, value.args, value.keywords], _names_in(value)
    elif isinstance(value, list | tuple | dict):
        if len(value) <= _LONGEST_CONTAINER:
            parts = list(value.values() if isinstance(value, dict) else value)
    elif attributes := getattr(value, "__dict__", None):
        for name in sorted(names | _ALWAYS):
            method = getattr(type(value), name, None)
            if name in attributes:
                parts.append(attributes[name])
            elif isinstance(method, types.FunctionType) and _is_users(method.__code__):
                parts.append(types.MethodType(method, value))
    return [(part, names) for part in parts]

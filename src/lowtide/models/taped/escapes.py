"""Keeps a trace of eager code from using up, or leaving behind, what no replay could repeat."""

import functools
import gc
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

_MOST_OBJECTS = 20_000
_SHARED = type, types.ModuleType, types.CodeType, types.FrameType
_CACHE = type(functools.cache(print))


class Unadvanced:
    """Stands in for an iterator, whose next item a trace would take once and then use forever."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)  # a file is an iterator too

    def __iter__(self) -> "Unadvanced":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        raise NotImplementedError("it takes the next item of an iterator")

    send = __next__


def holds(value: Any, is_symbol: Callable[[Any], bool], known: Collection[int] = ()) -> bool:
    """Whether an object leads to a symbol, other than through the objects with `known` ids."""
    waiting, seen = [value], set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.pop()
        if is_symbol(item):
            return True
        if id(item) in seen or id(item) in known or isinstance(item, _SHARED):
            continue
        seen.add(id(item))
        is_function = isinstance(item, types.FunctionType)
        waiting += [item.__closure__, item.__defaults__] if is_function else gc.get_referents(item)
    return False


def clear_caches(is_symbol: Callable[[Any], bool], known: set[int]) -> None:
    """Empty each `functools.lru_cache` that has kept a symbol, as one for masks or tables does."""
    caches: list[Any] = [each for each in gc.get_objects() if type(each) is _CACHE]
    for cache in caches:
        if cache.cache_info().currsize and holds(cache, is_symbol, known - {id(cache)}):
            cache.cache_clear()

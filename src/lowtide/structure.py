"""Takes nested containers apart and puts them together again."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

Outline = Hashable
"""The containers without their leaves."""


class Opened(NamedTuple):
    """A container that only its framework knows."""

    children: dict[str, Any]
    """By the step that reaches each, such as ".weight"."""
    rebuild: Callable[[list[Any]], Any]


Opener = Callable[[Any], Opened | None]


def flatten(value: Any, opener: Opener | None = None) -> tuple[list[Any], Outline]:
    """Return the leaves of lists, tuples, named tuples, dicts and dataclasses, and the outline.

    An `opener` is asked about each value first.
    """
    leaves: list[Any] = []
    return leaves, _outline(value, leaves, opener)


def unflatten(outline: Outline, leaves: Iterable[Any]) -> Any:
    return _build(outline, iter(leaves))


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    leaves, outline = flatten(value)
    return unflatten(outline, map(fn, leaves))


def paths(value: Any, opener: Opener | None = None) -> list[str]:
    """Return for each leaf how Python would reach it, such as "['h'][0]"."""
    return list(_paths(flatten(value, opener)[1]))


def _paths(outline: Any) -> Iterator[str]:
    if outline is None:
        yield ""
        return
    kind, keys, outlines = outline
    for key, child in zip(keys or range(len(outlines)), outlines, strict=True):
        step = str(key)  # an opener gives whole steps
        if isinstance(kind, type):
            step = f".{key}" if dataclasses.is_dataclass(kind) else f"[{key!r}]"
        yield from (step + path for path in _paths(child))


def _outline(value: Any, leaves: list[Any], opener: Opener | None) -> Outline:
    kind: Any = type(value)
    keys: tuple[Any, ...] = ()
    if opened := opener and opener(value):
        kind, keys, children = opened.rebuild, tuple(opened.children), [*opened.children.values()]
    elif isinstance(value, dict):
        keys, children = tuple(value), list(value.values())
        kind = kind if isinstance(value, OrderedDict) else dict
    elif isinstance(value, list):
        kind, children = list, value  # Keras's tracked lists cannot be built again
    elif isinstance(value, tuple):
        kind, children = kind if hasattr(value, "_fields") else tuple, list(value)
    elif dataclasses.is_dataclass(kind) and not callable(value):
        keys = tuple(field.name for field in dataclasses.fields(value))
        children = [getattr(value, key) for key in keys]
    else:
        leaves.append(value)
        return None
    return kind, keys, tuple(_outline(child, leaves, opener) for child in children)


def _build(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, outlines = outline
    children = [_build(child, leaves) for child in outlines]
    if not isinstance(kind, type):
        return kind(children)
    if issubclass(kind, dict) and dataclasses.is_dataclass(kind):
        table = kind.__new__(kind)  # the constructor of Hugging Face's outputs leaves out None
        for key, child in zip(keys, children, strict=True):
            table[key] = child
        return table
    if issubclass(kind, dict):
        return kind(zip(keys, children, strict=True))
    if kind in (list, tuple):
        return kind(children)
    if issubclass(kind, tuple):
        return kind(*children)
    record: Any = object.__new__(kind)  # a dataclass; its __post_init__ has run already
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(record, key, child)
    return record

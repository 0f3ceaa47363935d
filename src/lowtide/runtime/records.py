"""Takes apart objects that are only data, such as Hugging Face's outputs and caches."""

import enum
import types
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtide import structure

_PLAIN = (
    *(bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum),
    *(type, types.FunctionType, types.BuiltinFunctionType),
)
_LARGEST = 4096  # values; anything larger is a data set or the like


@dataclass(frozen=True)
class Records:
    """Knows a record as a small tree of plain values and of a framework's `leaves`."""

    leaves: tuple[type, ...]
    actors: tuple[type, ...]
    """Objects that a step changes, such as optimizers, and for which no copy can stand in."""

    def opened(self, value: Any) -> structure.Opened | None:
        is_builtin = isinstance(value, list | tuple) or type(value) in (dict, OrderedDict)
        if is_builtin or self._is_leaf(value) or not self._is_record(value):
            return None
        items = dict(value) if isinstance(value, dict) else {}
        children = {f"[{key!r}]": item for key, item in items.items()}
        children.update({f".{name}": item for name, item in vars(value).items()})
        return structure.Opened(children, _Rebuild(type(value), tuple(items), tuple(vars(value))))

    def _is_leaf(self, value: Any) -> bool:
        return isinstance(value, (*_PLAIN, *self.leaves))

    def _is_record(self, value: Any) -> bool:
        waiting, count = [value], 0
        while waiting and (count := count + 1) <= _LARGEST:
            item = waiting.pop()
            if self._is_leaf(item):
                continue
            if isinstance(item, list | tuple | dict):
                if len(item) > _LARGEST:
                    return False
                waiting += item.values() if isinstance(item, dict) else item
            elif callable(item) or isinstance(item, self.actors) or not _is_pure_python(item):
                return False
            waiting += getattr(item, "__dict__", {}).values()
        return not waiting and hasattr(value, "__dict__")


@dataclass(frozen=True)
class _Rebuild:
    """Builds an object from its items and its attributes, without running its constructor."""

    kind: Any
    keys: tuple[Any, ...]
    names: tuple[str, ...]

    def __call__(self, children: list[Any]) -> Any:
        record = self.kind.__new__(self.kind)
        base: Any = OrderedDict if isinstance(record, OrderedDict) else dict
        for key, item in zip(self.keys, children, strict=False):
            base.__setitem__(record, key, item)
        vars(record).update(zip(self.names, children[len(self.keys) :], strict=True))
        return record


def _is_pure_python(item: Any) -> bool:
    """Whether all of an object's state is in its attributes."""
    kind: Any = type(item)
    is_bare = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    return is_bare and hasattr(item, "__dict__")

"""Guards: what a call depends on besides its arguments, in attributes, closures and globals.

Eager code sees their current values on every call. A trace would freeze them, so numbers and
flags become part of its cache key, and tensors become arguments.
"""

import argparse
import enum
import functools
import numbers
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowtide import structure
from lowtide.backends.protocol import Eager
from lowtide.models import kinds
from lowtide.models.keras.private import BOOKKEEPING, is_private_table, stored_value
from lowtide.runtime.cache_keys import ByIdentity, static_key
from lowtide.runtime.closures import global_names, mentioned_names
from lowtide.runtime.user_code import is_users

PLAIN = (bool, int, float, complex, str, type(None))
# These have no code or attributes that would tell one from another.
_ATOMS = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, np.ufunc, type, types.ModuleType),
    *(enum.Enum, numbers.Number, np.dtype, bytes, range),
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Frameworks call these of the user's methods from their own code, which guards do not read.
_OVERRIDDEN = (
    *("forward", "backward", "setup_context", "__call__", "__getattr__", "__getitem__"),
    *("call", "compute_loss", "compute_metrics", "train_step"),
    *("result", "update_state", "update_step"),
)
_SHARED_NUMBERS = "ctypes", "multiprocessing.sharedctypes"
_TABLES = (dict, OrderedDict)
_LONGEST_CONTAINER = 1024
_COMPARED_ELEMENTS = 2**16


class _ClassAttributes(MutableMapping[str, Any]):
    """A class's own namespace, in a form that can be written to."""

    def __init__(self, owner: type) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self._owner))

    def __len__(self) -> int:
        return len(vars(self._owner))


@dataclass(frozen=True)
class Place:
    """An entry of a namespace, or a closure's cell."""

    holder: Any
    name: str = ""

    def get(self) -> Any:
        return self.holder.get(self.name) if self.name else self.holder.cell_contents

    def set(self, value: Any) -> None:
        if self.name:
            self.holder[self.name] = value
        else:
            self.holder.cell_contents = value


@dataclass
class Guards:
    """What was found by following a call's code and objects."""

    is_tensor: Callable[[Any], bool]
    eager: Eager | None = None
    """With it, the objects of libraries are followed too."""
    key: list[Hashable] = field(default_factory=list)
    """Equal for calls that one trace can serve."""
    places: list[Place] = field(default_factory=list)
    """All the entries that were met, each of which a call may change."""
    tensors: list[Place] = field(default_factory=list)
    """The places that hold tensors, perhaps inside containers."""
    layers: list[Any] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    """The framework's own objects that were met, such as parameters and optimizers."""
    namespaces: list[MutableMapping[str, Any]] = field(default_factory=list)
    """The attributes of every object met, where a call may leave tensors behind."""
    collections: list[Any] = field(default_factory=list)
    """Sets, queues and long containers, whose changes no replay makes again."""
    _seen: set[int] = field(default_factory=set)
    _order: dict[int, int] = field(default_factory=dict)
    _mentioned: set[str] = field(default_factory=set)
    """The names that occur in the user's code met so far."""
    _by_mention: list[tuple[Mapping[str, Any], Any]] = field(default_factory=list)
    """Entries that count only if mentioned, and their namespace if a call may write to it."""

    def flatten(self, value: Any) -> tuple[list[Any], structure.Outline]:
        """Take apart a value that a call is given or makes."""
        return structure.flatten(value, self.eager.opened if self.eager else None)

    @property
    def known(self) -> set[int]:
        """The ids of the objects that have been looked into."""
        return self._seen

    def visit(self, target: Any, is_owner: bool = False) -> None:
        """Look into a callable, a layer, or with `is_owner` any object."""
        if id(target) in self._seen or self.is_tensor(target) or self._is_frameworks(target):
            return
        if isinstance(target, functools.partial):
            self._note((target.func, target.args, target.keywords), None)
        elif isinstance(target, types.MethodType):
            self.visit(target.__self__, is_owner=True)
            self.visit(target.__func__)
        elif isinstance(target, types.FunctionType):
            self._seen.add(id(target))
            self._visit_function(target)
        elif kinds.is_layer(target):
            self.key.append(ByIdentity(target))
            for layer in (target, *kinds.descendants(target)):
                if id(layer) not in self._seen:
                    self.layers.append(layer)
                    kind = kinds.kind_of(layer)
                    self._visit_object(layer, kind.CALL, kind.is_bookkeeping)
        elif isinstance(target, staticmethod | classmethod):
            self.visit(target.__func__)
        elif isinstance(target, property):
            self.visit(target.fget)
        elif isinstance(target, type | types.ModuleType):
            self._visit_definitions(target)
        elif isinstance(target, weakref.ref):
            self._note(target(), None)
        elif type(target).__module__ in _SHARED_NUMBERS:
            self._note(getattr(target, "value", None), None)
        elif isinstance(target, ContextVar):
            self._note(target.get(None), None)
        elif hasattr(target, "__dict__") and (is_owner or self._is_followed(target)):
            self.key.append(ByIdentity(target))
            self._visit_object(target, "__call__", is_private_table)
        elif isinstance(target, set | frozenset | deque):
            self._seen.add(id(target))
            self.collections.append(target)
            self._note(list(target), None)
        elif _is_defined_by_user(type(target)) and (slots := _slots_of(target)):
            self._seen.add(id(target))
            self._note(slots, None)
            self._visit_definitions(type(target))
        elif hasattr(type(target), "get_config"):  # a regularizer, a loss or the like
            self._note(_settings(target), None)
        elif self.eager and hasattr(target, "__dict__"):
            self.key.append(ByIdentity(target))
            is_data = self.eager.opened(target) is not None
            self._visit_object(target, "__call__", lambda name, value: not is_data)

    def follow_mentions(self) -> None:
        """Visit the entries whose names the user's code mentions, until no more turn up."""
        done: set[tuple[int, str]] = set()
        count = -1
        while count != len(done):
            count = len(done)
            for index, (entries, namespace) in enumerate(self._by_mention):
                for name in sorted(self._mentioned.intersection(entries)):
                    if (index, name) not in done:
                        done.add((index, name))
                        place = None if namespace is None else Place(namespace, name)
                        self._note(entries[name], place)
        if not self._mentioned.isdisjoint(("environ", "getenv")):
            self.key.append(frozenset(os.environ.items()))

    def _is_followed(self, target: Any) -> bool:
        """Whether all of an object counts. An eager trace holds on to an optimizer's variables."""
        return _is_users_object(target) or bool(self.eager and hasattr(type(target), "get_config"))

    def _is_frameworks(self, target: Any) -> bool:
        """Note an object that the framework has a key for, and say whether it is one."""
        key = self.eager.key_of(target) if self.eager else None
        if key is not None:
            self.key.append(key)
            self.objects.append(target)
        return key is not None

    def _visit_definitions(self, target: type | types.ModuleType) -> None:
        for each in getattr(target, "__mro__", [target]):
            if id(each) not in self._seen:
                self._seen.add(id(each))
                if _is_defined_by_user(each):
                    self._by_mention.append((vars(each), self._writable(each)))

    def _writable(self, owner: type | types.ModuleType) -> MutableMapping[str, Any] | None:
        """Return the namespace of a class or a module, in which eager code may keep a cache."""
        if not self.eager or isinstance(owner, enum.EnumType):
            return None
        self.namespaces.append(_ClassAttributes(owner) if isinstance(owner, type) else vars(owner))
        return self.namespaces[-1]

    def _visit_object(
        self, target: Any, method: str, only_if_mentioned: Callable[[str, Any], bool]
    ) -> None:
        self._seen.add(id(target))
        self.key.append(id(target))
        namespace = vars(target)
        self.namespaces.append(namespace)
        private = {}
        for name, value in list(namespace.items()):
            if only_if_mentioned(name, value):
                private[name] = value
            elif name not in BOOKKEEPING:
                self._note(value, Place(namespace, name))
        self._by_mention.append((private, namespace))
        self._visit_definitions(type(target))
        self.visit(getattr(type(target), method, None))

    def _visit_function(self, fn: types.FunctionType) -> None:
        self.key.append(fn.__code__)
        if not _is_users_file(fn.__code__.co_filename):
            self.visit(getattr(fn, "__wrapped__", None) or vars(fn).get("original"))
            return
        self._mentioned.update(mentioned_names(fn.__code__))
        self._note((fn.__defaults__, fn.__kwdefaults__), None)
        names = (name for name in global_names(fn.__code__) if name in fn.__globals__)
        places = [*map(Place, fn.__closure__ or ()), *(Place(fn.__globals__, n) for n in names)]
        for place in places:
            try:
                value = place.get()
            except ValueError:  # a cell that is not filled yet
                continue
            self._note(value, place)

    def _name_for(self, leaf: Any) -> Hashable:
        """Tell an object from the others that were met, since each is looked into only once."""
        if isinstance(leaf, _ATOMS):
            return static_key(leaf)
        if isinstance(leaf, slice):
            return repr(leaf)
        return self._order.setdefault(id(leaf), len(self._order))

    def _note(self, value: Any, place: Place | None) -> None:
        """Add a value to the key, and visit the objects in it."""
        if isinstance(value, list | dict | tuple) and len(value) > _LONGEST_CONTAINER:
            self.collections.append(value)
            return
        if place:
            self.places.append(place)
        if isinstance(value, PLAIN):
            self.key.append(static_key(value))
            return
        if type(value) in _TABLES and not value:  # a module has a dozen of them
            self.key.append(())
            return
        holds_tensors = False
        leaves, outline = structure.flatten(value)
        self.key.append(outline)
        for leaf in leaves:
            if isinstance(leaf, PLAIN):
                self.key.append(static_key(leaf))
            elif self.is_tensor(leaf):
                holds_tensors = True
                self.key.append(None if place else ByIdentity(leaf))
            elif self._is_frameworks(leaf):
                continue
            elif getattr(leaf, "ndim", None) == 0 and hasattr(leaf, "item"):
                self.key.append(static_key(leaf.item()))
            elif isinstance(leaf, np.ndarray):
                self.key.append(_array_key(leaf))
            elif type(leaf) in _GENERATORS:
                self.key.append(pickle.dumps(leaf))  # a call that draws from it is traced anew
            elif hasattr(type(leaf), "assign") and hasattr(leaf, "trainable"):
                self.key.append((id(leaf), leaf.trainable))
                if self.eager:
                    self._is_frameworks(stored_value(leaf))
            else:
                self.key.append(self._name_for(leaf))
                self.visit(leaf)
        if holds_tensors and place:
            self.tensors.append(place)


def guards_for(
    fn: Any, arguments: Any, is_tensor: Callable[[Any], bool], eager: Eager | None = None
) -> Guards:
    """Find all that calling `fn` with these arguments depends on."""
    guards = Guards(is_tensor, eager, _mentioned=set(_OVERRIDDEN if eager else ()))
    guards.visit(fn, is_owner=True)
    for leaf in guards.flatten(arguments)[0]:
        guards.visit(leaf)
    guards.follow_mentions()
    return guards


def _settings(target: Any) -> list[Any]:
    """List the numbers, strings and flags among an object's attributes."""
    items = getattr(target, "__dict__", {}).items()
    return [value for name, value in items if isinstance(value, PLAIN) and name not in BOOKKEEPING]


def _slots_of(target: Any) -> list[Any]:
    members = (each for kind in type(target).__mro__ for each in vars(kind).values())
    names = (each.__name__ for each in members if isinstance(each, types.MemberDescriptorType))
    return [getattr(target, name, None) for name in names]


def _array_key(array: np.ndarray) -> Hashable:
    """Key an array by its contents, or one that may be a data set by its identity and a sample."""
    stride = array.size // _COMPARED_ELEMENTS + 1
    contents = hash(array.flat[::stride].tobytes())
    return array.shape, array.dtype, contents, ByIdentity(array) if stride > 1 else None


def _is_users_object(target: Any) -> bool:
    """Return whether it holds the user's own attributes, as a tf.Module or a configuration does."""
    bags = types.SimpleNamespace | argparse.Namespace | threading.local
    return isinstance(target, bags) or _is_defined_by_user(type(target))


def _is_defined_by_user(target: type | types.ModuleType) -> bool:
    if isinstance(target, types.ModuleType):
        filename = vars(target).get("__file__")
        return _is_users_file(filename) if filename else target.__name__ == "__main__"
    module = sys.modules.get(target.__module__)
    return module is None or _is_defined_by_user(module)


_is_users_file = functools.lru_cache(maxsize=1024)(is_users)

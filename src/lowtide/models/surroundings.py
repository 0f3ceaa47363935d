"""What a call depends on besides its arguments: attributes, closed-over names and globals.

Eager code sees their current values on every call. A trace would freeze them, so numbers and
flags become part of its cache key, and tensors become arguments.
"""

import dis
import functools
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lowtide import structure
from lowtide.backends.statics import ByIdentity, static_key
from lowtide.backends.tracing import is_users
from lowtide.models import scene
from lowtide.models.training import is_layer

_PLAIN = (bool, int, float, complex, str, type(None))
_VOLATILE = {"built", "_called", "stop_training", "_name_scope", "_parent_path", "_path", "call"}
_LONGEST_CONTAINER = 1024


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
class Surroundings:
    key: list[Hashable] = field(default_factory=list)
    tensors: list[Place] = field(default_factory=list)
    """Places that hold tensors, perhaps inside containers."""
    layers: list[Any] = field(default_factory=list)
    namespaces: list[dict[str, Any]] = field(default_factory=list)
    """The attributes of every object met, where a call may leave tensors behind."""
    _seen: set[int] = field(default_factory=set)

    def visit(self, target: Any, is_owner: bool = False) -> None:
        """Look into a callable, a layer, or with `is_owner` any object."""
        if id(target) in self._seen:
            return
        if isinstance(target, functools.partial):
            self._note((target.func, target.args, target.keywords), None)
        elif isinstance(target, types.MethodType):
            self.visit(target.__self__, is_owner=True)
            self.visit(target.__func__)
        elif isinstance(target, types.FunctionType):
            self._seen.add(id(target))
            self._visit_function(target)
        elif is_layer(target):
            self.key.append(ByIdentity(target))
            for layer in (target, *scene.sublayers(target, recursive=True)):
                if id(layer) not in self._seen:
                    self.layers.append(layer)
                    self._visit_object(layer, "call")
        elif hasattr(target, "__dict__") and (is_owner or _is_users_object(target)):
            self.key.append(ByIdentity(target))
            self._visit_object(target, "__call__")

    def _visit_object(self, target: Any, method: str) -> None:
        self._seen.add(id(target))
        self.key.append(id(target))
        namespace = vars(target)
        self.namespaces.append(namespace)
        for name, value in list(namespace.items()):
            # Private containers are Keras's bookkeeping.
            if name not in _VOLATILE and not (
                name[0] == "_" and isinstance(value, list | dict | tuple)
            ):
                self._note(value, Place(namespace, name))
        self.visit(getattr(type(target), method, None))

    def _visit_function(self, fn: types.FunctionType) -> None:
        self.key.append(fn.__code__)
        if not _is_users_code(fn.__code__):
            self.visit(getattr(fn, "__wrapped__", None))
            return
        self._note((fn.__defaults__, fn.__kwdefaults__), None)
        names = (name for name in _global_names(fn.__code__) if name in fn.__globals__)
        places = [*map(Place, fn.__closure__ or ()), *(Place(fn.__globals__, n) for n in names)]
        for place in places:
            try:
                value = place.get()
            except ValueError:  # a cell that is not filled yet
                continue
            self._note(value, place)

    def _note(self, value: Any, place: Place | None) -> None:
        if isinstance(value, _PLAIN):
            self.key.append(static_key(value))
            return
        if isinstance(value, list | dict | tuple) and len(value) > _LONGEST_CONTAINER:
            return
        holds_tensors = False
        for leaf in structure.flatten(value)[0]:
            if isinstance(leaf, _PLAIN) or (
                getattr(leaf, "ndim", None) == 0 and hasattr(leaf, "item")
            ):
                self.key.append(static_key(leaf if isinstance(leaf, _PLAIN) else leaf.item()))
            elif is_tensor(leaf):
                holds_tensors = True
                self.key.append(None if place else ByIdentity(leaf))
            elif hasattr(type(leaf), "assign") and hasattr(leaf, "trainable"):
                self.key.append((id(leaf), leaf.trainable))
            else:
                self.visit(leaf)
        if holds_tensors and place:
            self.tensors.append(place)


def survey(fn: Any, arguments: Any) -> Surroundings:
    found = Surroundings()
    found.visit(fn, is_owner=True)
    for leaf in structure.flatten(arguments)[0]:
        found.visit(leaf)
    return found


def is_tensor(value: Any) -> bool:
    return type(value).__name__ in ("EagerTensor", "SymbolicTensor")


def _is_users_object(target: Any) -> bool:
    """An instance of a class of the user's own, such as a tf.Module or a configuration."""
    return isinstance(target, types.SimpleNamespace) or (
        not isinstance(target, type | types.ModuleType) and _is_users_class(type(target))
    )


@functools.lru_cache(maxsize=1024)
def _is_users_class(kind: type) -> bool:
    functions = (item for item in vars(kind).values() if isinstance(item, types.FunctionType))
    return any(_is_users_code(function.__code__) for function in functions)


@functools.lru_cache(maxsize=1024)
def _is_users_code(code: types.CodeType) -> bool:
    return is_users(code.co_filename)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_loaded_globals(code)))


def _loaded_globals(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _loaded_globals(constant)

"""Twins of Flax NNX and Equinox modules, which a model can hold in the original's place."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

# A class is part of a trace's cache key, and JAX never forgets one that is a pytree.
_classes: dict[tuple[type, Hashable], type] = {}


def is_module(target: Any) -> bool:
    """Return whether it is a module of NNX or Equinox, and not one of Equinox's bound methods."""
    is_equinox = _is_module_of("equinox", target) and not hasattr(target, "__self__")
    return is_equinox or _is_module_of("flax.nnx", target)


def twin(module: Any, wrap: Wrap, key: Hashable) -> Any:
    """Return a module that shares all of this one's attributes, but whose `__call__` is wrapped.

    Its state has the same paths, so either loads what the other has saved. Wrappers with equal
    keys must do the same.
    """
    from lowtide.backends.jax.private import is_pytree_class

    cls: Any = type(module)
    if (cls, key) not in _classes:
        members = {"__call__": wrap(cls.__call__), "__module__": cls.__module__}
        # An NNX class does not inherit its choice to be no pytree.
        keywords = {} if is_pytree_class(cls) else {"pytree": False}
        _classes[cls, key] = type(cls)(cls.__name__, (cls,), members, **keywords)
    other: Any = object.__new__(_classes[cls, key])
    object.__setattr__(other, "__dict__", vars(module))
    return other


def _is_module_of(package: str, target: Any) -> bool:
    library = sys.modules.get(package)
    return library is not None and isinstance(target, library.Module)

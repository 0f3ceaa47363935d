"""Temporary hooks on functions of objects that threads share, such as layers, classes and modules.

A function is replaced once, by a dispatcher, for as long as any thread has a hook on it. The hooks
live in a context variable, so each thread meets only its own, and replicas inherit their parent's.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from lowtide.runtime.user_code import unconverted

Function = Callable[..., Any]
Hook = Callable[..., Any]
"""Takes the function that it stands in for, and then the call's arguments."""
Disguise = Callable[[Function, Function], Function]
"""Makes a wrapper pass for the original."""

_Site = tuple[int, str]
"""The id of a class or of any other object's namespace, and a name in it."""
_ABSENT = object()


@dataclass
class _Patch:
    owner: Any
    dispatcher: Function
    own: Any
    """What the owner itself had under the name, as opposed to its class."""
    users: int = 0


_lock = threading.RLock()
_patches: dict[_Site, _Patch] = {}
_for_modules: dict[_Site, Function] = {}
"""Dispatchers to use again, as every run of a block hooks some eighty functions that draw."""
_hooks = ContextVar[tuple[dict[_Site, Hook], ...]]("hooks", default=())


@contextmanager
def patched(
    hooks: Iterable[tuple[Any, str, Hook]], disguise: Disguise = functools.update_wrapper
) -> Iterator[None]:
    """Send this thread's calls of each (owner, name, hook) through its hook."""
    active: dict[_Site, Hook] = {}
    token = _hooks.set((*_hooks.get(), active))
    try:
        with _lock:
            for owner, name, hook in hooks:
                site = id(owner if isinstance(owner, type) else vars(owner)), name
                if site not in active:
                    _acquire(owner, site, disguise)
                    active[site] = hook
        yield
    finally:
        with _lock:
            for site in active:
                _release(site)
        active.clear()  # a copy of the context may outlive this block
        _hooks.reset(token)


def unpatched(value: Any) -> Any:
    """Return the function behind a dispatcher, or else `value` itself."""
    is_dispatcher = type(value) is FunctionType and value.__code__ is _DISPATCH
    return value.__wrapped__ if is_dispatcher else value


def twin_with(target: Any, name: str, method: Function) -> Any:
    """Return an object that shares all of `target`'s attributes, but has another method.

    It passes for `target`'s class, so that a model which holds it saves as if it did not.
    """
    cls = target.__class__
    members = {
        # A property wins over an attribute of that name among the shared ones.
        name: property(lambda self: method.__get__(self)),
        "__class__": property(lambda self: cls),
        "__reduce_ex__": lambda self, protocol: target.__reduce_ex__(protocol),
        "__module__": cls.__module__,
    }
    other = object.__new__(type(cls)(cls.__name__, (cls,), members))
    object.__setattr__(other, "__dict__", vars(target))
    return other


def _acquire(owner: Any, site: _Site, disguise: Disguise) -> None:
    if site not in _patches:
        name = site[1]
        own = vars(owner).get(name, _ABSENT)
        original = _inherited(owner, name) if own is _ABSENT else unpatched(own)
        dispatcher: Any = _for_modules.get(site)
        if isinstance(original, property):
            dispatcher = original.getter(unconverted(_dispatcher(site, original.__get__)))
        elif dispatcher is None or unpatched(dispatcher) is not original:
            dispatcher = unconverted(disguise(_dispatcher(site, original), original))
        if isinstance(owner, ModuleType):
            _for_modules[site] = dispatcher
        _store(owner, name, dispatcher)
        _patches[site] = _Patch(owner, dispatcher, own)
    _patches[site].users += 1


def _release(site: _Site) -> None:
    patch, name = _patches[site], site[1]
    patch.users -= 1
    if not patch.users:
        del _patches[site]
        # Whatever has been assigned in the meantime is meant to stay.
        if vars(patch.owner).get(name) is patch.dispatcher:
            _store(patch.owner, name, patch.own)


def _dispatcher(site: _Site, original: Function) -> Function:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        call = original
        for hooks in _hooks.get():
            if hook := hooks.get(site):
                call = _through(hook, call)
        return call(*args, **kwargs)

    return dispatch


_DISPATCH = _dispatcher((0, ""), print).__code__


def _through(hook: Hook, inner: Function) -> Function:
    return unconverted(lambda *args, **kwargs: hook(inner, *args, **kwargs))


def _inherited(owner: Any, name: str) -> Any:
    """Return the method that `owner` has from the class that it passes for.

    A layer's twin shares its namespace, so the twin's own method would lead back to the dispatcher.
    """
    if isinstance(owner, type):
        return getattr(owner, name)
    kind = owner.__class__
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    bind = getattr(found, "__get__", None)
    return bind(owner, kind) if bind else getattr(owner, name)


def _store(owner: Any, name: str, value: Any) -> None:
    """Set or remove an attribute, past any `__setattr__` that would track it."""
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value

"""Ways to get between Keras and a layer's `call` without touching the layer's class."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

from lowtide import backends
from lowtide.models.keras.detect import backend_name
from lowtide.models.protocol import Around
from lowtide.runtime.patches import patched, twin_with, unpatched
from lowtide.runtime.user_code import unconverted


def disguised(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Give `wrapper` the name and signature of `original`, from which Keras reads `training`."""
    functools.update_wrapper(wrapper, original, updated=())
    with suppress(ValueError):  # some built-ins have none
        vars(wrapper)["__signature__"] = inspect.signature(original)
    return unconverted(wrapper)


def replaced(owner: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make this thread's calls of a module's or an object's function `around(function, ...)`."""
    return patched([(owner, name, around)], disguised)


def calls_wrapped(layers: Iterable[Any], around: Around) -> AbstractContextManager[None]:
    """Send this thread's calls of the layers through `around`, inside a `with` block."""

    def hook(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return around(layer, _convertible(layer, call), args, kwargs)

    return patched([(layer, "call", functools.partial(hook, layer)) for layer in layers], disguised)


def wrap_call(layer: Any, around: Around) -> None:
    """Send all calls of one layer through `around`, from now on."""
    # Not `layer.call`, which on a twin leads back to the wrapper that is made here.
    cls, own = layer.__class__, unpatched(vars(layer).get("call"))
    original = own or inspect.getattr_static(cls, "call").__get__(layer, cls)

    def call(*args: Any, **kwargs: Any) -> Any:
        return around(layer, _convertible(layer, original), args, kwargs)

    set_own_call(layer, disguised(call, original))


def set_own_call(layer: Any, call: Callable[..., Any] | None) -> None:
    """Give one layer a `call` of its own, or with None its class's again."""
    if call is None:
        vars(layer).pop("call", None)
    else:
        vars(layer)["call"] = call


def twin(layer: Any, around: Around) -> Any:
    """Return a layer with the same weights and attributes, whose calls go through `around`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(layer, _convertible(layer, layer.call), args, kwargs)

    return twin_with(layer, "call", disguised(call, layer.__class__.call))


def _convertible(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """Return a layer's call as the framework would have converted it, but for our wrapper."""
    name = backend_name(layer)
    # A model with cut points still runs on a backend of Keras that lowtide does not have.
    tapes = backends.load(name).tapes if name in backends.NAMES else None
    return call if tapes is None else tapes.convertible(call)

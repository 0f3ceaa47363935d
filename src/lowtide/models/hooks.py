"""Ways to get between Keras and a layer's `call` without touching the layer's class."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lowtide import backends
from lowtide.backends.tracing import unconverted

Around = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a layer, its `call`, and the arguments."""


def disguised(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper` with the name and signature of `original`, from which Keras reads `training`."""
    functools.update_wrapper(wrapper, original, updated=())
    with suppress(ValueError):  # some built-ins have none
        vars(wrapper)["__signature__"] = inspect.signature(original)
    return unconverted(wrapper)


def convertible(fn: Callable[..., Any]) -> Callable[..., Any]:
    return backends.tapes().convertible(fn) if sys.modules.get("tensorflow") else fn


def wrapped_call(layer: Any, around: Around) -> Callable[..., Any]:
    # Not `layer.call`, which on a twin leads back to the wrapper that is made here.
    kind = layer.__class__
    original = vars(layer).get("call") or inspect.getattr_static(kind, "call").__get__(layer, kind)

    def call(*args: Any, **kwargs: Any) -> Any:
        return around(layer, convertible(original), args, kwargs)

    return disguised(call, original)


@contextmanager
def calls_wrapped(layers: Iterable[Any], around: Around) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in {id(layer): layer for layer in layers}.values():
            stack.callback(set_own_call, layer, vars(layer).get("call"))
            set_own_call(layer, wrapped_call(layer, around))
        yield


@contextmanager
def replaced(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """On this thread, a function of a module or of one object calls `around(function, ...)`."""
    original, own, thread = getattr(owner, name), vars(owner).get(name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return around(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    vars(owner)[name] = disguised(call, original)
    try:
        yield
    finally:
        vars(owner).pop(name) if own is None else vars(owner).update({name: own})


def set_own_call(layer: Any, call: Callable[..., Any] | None) -> None:
    """Give one layer a `call` of its own, or with None its class's again."""
    if call is None:
        vars(layer).pop("call", None)
    else:
        vars(layer)["call"] = call


def twin(layer: Any, around: Around) -> Any:
    """A second face of `layer`: the same attributes and weights, with `around` on its call.

    It passes for the layer's class, so that a model which holds it saves as if it did not.
    """
    kind = layer.__class__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(layer, convertible(layer.call), args, kwargs)

    method = disguised(call, kind.call)
    members = {
        # A property wins over a `call` among the shared attributes.
        "call": property(lambda self: method.__get__(self)),
        "__class__": property(lambda self: kind),
        "__reduce_ex__": lambda self, protocol: layer.__reduce_ex__(protocol),
        "__module__": kind.__module__,
    }
    other = object.__new__(type(kind)(kind.__name__, (kind,), members))
    object.__setattr__(other, "__dict__", vars(layer))
    return other


_patching = threading.RLock()


@contextmanager
def noticing(owner: type, name: str, notice: Callable[[Any], None]) -> Iterator[None]:
    """Tell `notice` of each instance on which this thread is about to call a method."""
    thread = threading.get_ident()
    with _patching:
        method = getattr(owner, name)

        def noticed(self: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                notice(self)
            return method(self, *args, **kwargs)

        setattr(owner, name, noticed)
        try:
            yield
        finally:
            setattr(owner, name, method)

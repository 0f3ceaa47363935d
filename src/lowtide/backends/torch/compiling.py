"""Keeps torch.compile out of lowtide's own code, and notes that the user has asked for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from lowtide.backends.torch import private
from lowtide.runtime.patches import patched
from lowtide.runtime.scopes import setting

Function = Callable[..., Any]

_REASON = "lowtide plans this call and fuses it by itself. Leave out fullgraph=True."

_callback = ContextVar[Any]("Dynamo's callback for the user's torch.compile", default=None)
_is_paused = ContextVar("compiled functions run as plain Python", default=False)


def is_wanted() -> bool:
    return _callback.get() is not None


def outside_compiler(
    fn: Function, without_gradients: Function | None = None, is_asked: bool = False
) -> Function:
    def usual(*args: Any, **kwargs: Any) -> Any:
        # Dynamo starts at no frame of PyTorch's own modules, so it needs this one.
        return without_gradients(*args, **kwargs)  # type: ignore[misc]

    def gate(*args: Any, **kwargs: Any) -> Any:
        if without_gradients is not None and not torch.is_grad_enabled():
            return usual(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # its caller is traced, and will call it again
            private.break_graph(_REASON)
        if (callback := private.set_dynamo_callback(None)) is None:
            return fn(*args, **kwargs)
        private.stop_counting_frames()
        try:
            with setting(_callback, callback):
                return fn(*args, **kwargs)
        finally:
            private.set_dynamo_callback(callback)

    usual.__code__ = usual.__code__.replace()  # Dynamo allows each code a few compilations
    private.skip_frames(gate)
    return torch.compile(gate) if is_asked else gate


@contextmanager
def paused(is_asked: bool = False) -> Iterator[None]:
    """Have compiled functions run as plain Python in this thread. Each one counts as a request."""

    def note(callback: Any) -> None:
        if callback is not None:
            _callback.set(callback)

    hooks, callback = private.hooks_on_compiled_calls(note), is_asked or _callback.get()
    with setting(_callback, callback), setting(_is_paused, True), patched(hooks):
        yield


def resumed(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    before = private.set_dynamo_callback(None if _is_paused.get() else _callback.get())
    try:
        return fn(*args, **kwargs)
    finally:
        private.set_dynamo_callback(before)


private.skip_frames(resumed)

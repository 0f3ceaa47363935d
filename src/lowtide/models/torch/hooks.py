"""Ways to get between PyTorch and a module's `forward` without touching the module's class."""

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, cast

from lowtide import backends
from lowtide.backends.protocol import Eager
from lowtide.errors import UnsupportedError
from lowtide.models.protocol import Around
from lowtide.runtime.patches import patched, twin_with, unpatched
from lowtide.runtime.user_code import Function


def outside_compiler(
    fn: Callable[..., Any],
    without_gradients: Callable[..., Any] | None = None,
    is_asked: bool = False,
) -> Callable[..., Any]:
    """Return `fn` as a function that torch.compile stops at. See `Eager.outside_compiler`."""
    if not sys.modules.get("torch"):
        return fn
    return _eager().outside_compiler(fn, without_gradients, is_asked)


def uncompiled(fn: Function) -> Function:
    """Keep torch.compile out of a function that is defined before PyTorch may be imported."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        return (torch.compiler.disable(fn) if torch else fn)(*args, **kwargs)

    return cast(Function, call)


def skip_frames(fn: Callable[..., Any]) -> None:
    if sys.modules.get("torch"):
        _eager().skip_frames(fn)


def unwrapped(module: Any) -> Any:
    return _eager().unwrapped(module)


def _eager() -> Eager:
    backend = backends.load("torch")
    return backend.needs(backend.eager, "torch.compile")


def calls_wrapped(layers: Iterable[Any], around: Around) -> AbstractContextManager[None]:
    """Send this thread's calls of the modules through `around`, inside a `with` block."""

    def hook(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return around(layer, call, args, kwargs)

    return patched([(layer, "forward", functools.partial(hook, layer)) for layer in layers])


def twin(layer: Any, around: Around) -> Any:
    """Return a module with the same parameters and attributes, whose calls go through `around`."""

    def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(layer, layer.forward, args, kwargs)

    def called(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__class__.__call__(self, *args, **kwargs)

    forward = outside_compiler(
        wrapped, lambda _, /, *args, **kwargs: layer.forward(*args, **kwargs)
    )
    functools.update_wrapper(forward, layer.__class__.forward, updated=())
    other = twin_with(layer, "forward", forward)
    # Dynamo looks for `forward` in the class that the twin passes for, but not for `__call__`.
    type(other).__call__ = outside_compiler(
        called, lambda _, /, *args, **kwargs: layer(*args, **kwargs)
    )
    return other


class _Wrapping:
    """Stands in for one module's `__getstate__`, so that its copies are plain modules."""

    def __init__(self, module: Any, wrapper: Callable[..., Any], settings: Any) -> None:
        self.module, self.wrapper, self.settings = module, wrapper, settings
        self.plain, self._own = unpatched(module.forward), unpatched(vars(module).get("forward"))

    def __call__(self) -> Any:
        kind: Any = type(self.module)
        state = kind.__getstate__(self.module)
        return self.undone(dict(state)) if isinstance(state, dict) else state

    def undone(self, attributes: dict[str, Any]) -> dict[str, Any]:
        attributes.pop("__getstate__", None)
        if attributes.get("forward") is self.wrapper:
            del attributes["forward"]
            attributes.update({"forward": self._own} if self._own else {})
        return attributes


def wrap_forward(module: Any, around: Around, settings: Any) -> None:
    """Send all calls of one module through `around`, from now on, in place of any earlier one."""
    unwrap_forward(module)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # Another library may have wrapped this function, and then calls it even after its removal.
        if _wrapping_of(module) is not wrapping:
            return wrapping.plain(*args, **kwargs)
        return around(module, wrapping.plain, args, kwargs)

    forward = outside_compiler(wrapped, unpatched(module.forward))
    functools.update_wrapper(forward, module.forward, updated=())
    wrapping = _Wrapping(module, forward, settings)
    vars(module).update(forward=forward, __getstate__=wrapping)


def unwrap_forward(module: Any) -> None:
    if wrapping := _wrapping_of(module):
        wrapping.undone(vars(module))


def settings_of(module: Any) -> Any:
    """Return what `wrap_forward` was given for this module, or None."""
    wrapping = _wrapping_of(module)
    return wrapping and wrapping.settings


def plain_forward(module: Any) -> Callable[..., Any]:
    wrapping = _wrapping_of(module)
    forward: Callable[..., Any] = wrapping.plain if wrapping else module.forward
    return forward


def check_plannable(module: Any) -> None:
    torch = sys.modules["torch"]
    if isinstance(module, torch.nn.DataParallel | torch.jit.ScriptModule):
        raise UnsupportedError(
            f"lowtide cannot limit a {type(module).__name__}, since it runs no Python of its own "
            "on one device. Limit the plain module. For several GPUs, use DistributedDataParallel."
        )


def checked_optimizers(given: Any) -> list[Any]:
    optimizers = (
        [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    )
    for each in optimizers:
        if not isinstance(each, sys.modules["torch"].optim.Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, not {type(each).__name__}."
            )
    return optimizers


def _wrapping_of(module: Any) -> _Wrapping | None:
    found = vars(module).get("__getstate__")
    return found if isinstance(found, _Wrapping) else None

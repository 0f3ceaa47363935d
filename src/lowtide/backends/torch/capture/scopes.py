"""Names each operation after the modules whose calls it comes from, in the backward pass too."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lowtide.backends.torch import private


class Scopes:
    def __init__(self) -> None:
        self._stack: list[tuple[torch.nn.Module, str]] = []
        self._of_node: dict[int, str] = {}
        self._names: dict[int, dict[int, str]] = {}

    def current(self) -> tuple[str, bool]:
        """Return the prefix for an operator that runs now, and whether it is a gradient's."""
        scope, node = self._stack[-1][1] if self._stack else "", private.running_node()
        if node is not None:
            return self._of_node.get(node, scope), True
        if not self._stack and (caller := _caller()):
            scope = caller[1]
        self._of_node.setdefault(private.newest_node(), scope)
        return scope, False

    @contextmanager
    def inside(self, module: Any, own_name: str = "") -> Iterator[None]:
        name, outer = type(module).__name__, ""
        if own_name:
            name, outer = own_name, self._stack[-1][1] if self._stack else ""
        elif caller := self._stack[-1] if self._stack else _caller():
            parent, outer = caller
            if id(parent) not in self._names:
                paths: Any = getattr(parent, "named_modules", tuple)()
                self._names[id(parent)] = {id(each): path for path, each in paths}
            name = self._names[id(parent)].get(id(module), name)
        self._stack.append((module, f"{outer}{name}/" if name else outer))
        try:
            yield
        finally:
            self._stack.pop()

    def around_call(
        self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for `Module.__call__`."""
        if private.has_backward_hooks(module):
            raise NotImplementedError(f"a {type(module).__name__} in it has a backward hook")
        if private.has_global_hooks():
            raise NotImplementedError("a hook is registered for all modules")
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise NotImplementedError("DistributedDataParallel has to see each real gradient")
        with self.inside(module):
            return call(module, *args, **kwargs)


def _caller() -> tuple[torch.nn.Module, str] | None:
    """Return the module whose `forward` is running, with its prefix. A trace may start there."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(module, torch.nn.Module):
            return module, f"{type(module).__name__}/"
    return None

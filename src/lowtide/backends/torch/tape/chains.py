"""Checkpoints code that is not traced, by noting its operators as they run.

Autograd's saved tensors are dropped a segment at a time, and a segment's operators run again when
one of them is asked for. The Python runs once, so it may branch on data, and no hook is repeated.
"""

import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from lowtide import structure
from lowtide.backends.protocol import SecondRun
from lowtide.backends.torch import compiling, private
from lowtide.backends.torch.capture import session
from lowtide.backends.torch.tape.segments import Saved, Segment
from lowtide.runtime.patches import patched
from lowtide.runtime.scopes import setting

_inside = ContextVar("inside a chain", default=False)


def is_inside_block() -> bool:
    return _inside.get()


class Chain(private.DispatchMode):  # type: ignore[misc]
    """Ends a segment once it has saved as much as all the segments' inputs take.

    That keeps both near the square root of the depth (Chen et al., 2016), by measured sizes.
    """

    def __init__(self, spare: int = 0) -> None:
        super().__init__()
        self._spare, self._boundaries = spare, 0
        self._segment = Segment()
        self._earlier: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._holding: deque[Segment] = deque()

    def single(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        return self.whole(fn, arguments)

    def whole(self, fn: Callable[..., Any], arguments: Any) -> Any:
        args, kwargs = arguments
        if _inside.get() or session.active.get():
            return fn(*args, **kwargs)
        exposures = [(torch.Tensor, name, self._exposed) for name in ("data_ptr", "numpy")]
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, Saved.unpack)
        with compiling.paused(), setting(_inside, True), patched(exposures), hooks, self:
            result = fn(*args, **kwargs)
        self._end_segment()
        self._drop_oldest()
        self._holding.clear()
        return result

    def block(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        result = fn(*arguments[0], **arguments[1])
        size = sum(x.nbytes for x in structure.flatten(result)[0] if private.is_plain(x))
        if self._segment.saved_bytes > self._boundaries + size:
            self._boundaries += size
            self._end_segment()
        self._drop_oldest()
        return result

    def cut(self) -> None:
        """Do nothing, since `block` has measured where segments end."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._segment.run(operator, args, kwargs or {}, self._earlier)

    def _pack(self, tensor: torch.Tensor) -> Saved:
        with private.modes_paused():
            return self._segment.save(tensor)

    def _exposed(self, method: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep a tensor whose memory goes to code that may change it without any operator."""
        self._segment.disown(tensor)
        return method(tensor, *args, **kwargs)

    def _end_segment(self) -> None:
        self._earlier.add(self._segment)
        self._holding.append(self._segment)
        self._segment = Segment()

    def _drop_oldest(self) -> None:
        room = self._spare - self._segment.saved_bytes
        with private.modes_paused():
            while self._holding and sum(each.saved_bytes for each in self._holding) >= room:
                self._holding.popleft().drop()

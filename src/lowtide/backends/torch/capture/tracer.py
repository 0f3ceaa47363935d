"""The protocol for a tracer: what code may ask of the trace that it runs in."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context
from typing import Any

import torch

from lowtide.backends.torch import private
from lowtide.backends.torch.capture.builder import OPAQUE
from lowtide.backends.torch.capture.recorder import Recorder
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.runtime.templates import Slot


class Tracer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def generator(self, seed: torch.Tensor) -> torch.Generator:
        return self._recorder.draws[seed.device].seeded(self._recorder.value_of(seed))

    @contextmanager
    def only_if(self, flag: torch.Tensor) -> Iterator[None]:
        recorder, builder = self._recorder, self._recorder.builder
        outer, known = builder.conditions, builder.value(OPAQUE)
        start = builder.add("bool", Kernel(bool, (Slot(0),)), [recorder.value_of(flag)], [known])
        values, states = recorder.aliases.intermediates(), self._states()
        builder.conditions = (*outer, known)
        try:
            yield
        finally:
            builder.conditions = outer
        if any(alias.value != value for alias, value in values.items()):
            raise NotImplementedError("a branch in it changes an earlier result in place")
        if states != self._states() or any(op.backward for op in builder.ops[start:]):
            raise NotImplementedError("a branch in it draws unseeded numbers, or takes a gradient")

    def scope(self, owner: Any, name: str) -> AbstractContextManager[None]:
        return self._recorder.scopes.inside(owner, name)

    def untraced(self, fn: Callable[[], Any]) -> Any:
        with private.modes_paused():
            return Context().run(fn)  # which has no hooks

    def _states(self) -> list[int]:
        return [draws.state() for draws in self._recorder.draws.values()]

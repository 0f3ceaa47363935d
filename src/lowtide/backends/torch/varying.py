"""The protocols for traces with open sizes, on PyTorch.

Code can tell a symbolic size from a number without leaving a guard, as `type(n) is int` does.
So an open trace is kept only if it gives for its example just what an ordinary trace has recorded.
Any failure only means that the call gets an ordinary trace, which will say if anything is wrong.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lowtide.backends.protocol import Call, JointTrace, Shapes, Traceable
from lowtide.backends.torch import compiling, private, steps
from lowtide.backends.torch.capture.sizes import OpenSizes, passing_for_numbers
from lowtide.backends.torch.tape import joint
from lowtide.backends.torch.tracing import StepTrace
from lowtide.runtime.loops.choices import are_met
from lowtide.runtime.stencils import Filling

Traced = TypeVar("Traced")


@dataclass(frozen=True)
class _Open(Generic[Traced]):
    sizes: OpenSizes
    filled: Callable[[Call, Filling], Traced | None]

    def at(self, call: Call) -> Traced | None:
        with suppress(Exception):
            filling = self.sizes.filling(call)
            return self.filled(call, filling) if filling else None
        return None

    def up_to(self, shapes: Shapes) -> None:
        """Return None, since a program has its sizes in its kernels' arguments."""


def trace(fn: Callable[..., Any], call: Call, xla: bool) -> _Open[StepTrace] | None:
    with suppress(Exception), private.failures_unlogged():
        usual = steps.trace(fn, call, xla=xla)
        if are_met():
            return None
        sizes = OpenSizes(call)
        with compiling.paused(is_asked=xla), passing_for_numbers():
            step = StepTrace(fn, call, sizes)
        if (filling := sizes.filling(call)) and step.filled(call, filling).is_like(usual):
            return _Open(sizes, step.filled)
    return None


def trace_joint(fn: Traceable, call: Call, usual: JointTrace) -> _Open[joint.JointTrace] | None:
    assert isinstance(usual, joint.JointTrace)
    with suppress(Exception), private.failures_unlogged():
        sizes = OpenSizes(call)
        with passing_for_numbers():
            traced = joint.TracedCall(fn, call, sizes)
        if (filling := sizes.filling(call)) and traced.is_like(usual.traced, filling):
            traced.record_all_gradients()
            return _Open(sizes, traced.filled)
    return None

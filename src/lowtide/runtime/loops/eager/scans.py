"""The protocol for loops, as far as it is the same for every eager framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from lowtide.planning.loops import Footprint, LoopPlan
from lowtide.runtime.loops.arrays import Tensor
from lowtide.runtime.loops.calls import Loop, Scanned, in_rows, steps_first
from lowtide.runtime.loops.eager.arrays import EagerArrays
from lowtide.runtime.loops.eager.body import Body
from lowtide.runtime.loops.eager.passes import Machine, Passes
from lowtide.runtime.loops.unrolled import unrolled


class Traced(NamedTuple):
    body: Body
    machine: Machine
    reached: Mapping[int, Tensor]
    """By their inputs, the tensors that the step closes over."""


class EagerLoops(ABC):
    arrays: EagerArrays

    @abstractmethod
    def wants_plan(self) -> bool:
        """Tell whether a loop that runs now may get a gradient, or is part of a trace."""

    @abstractmethod
    def trace(self, loop: Loop) -> Traced:
        """Record the step with its gradient. Any failure is raised as TraceError."""

    @abstractmethod
    def attach(self, passes: Passes, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Carry out the forward pass, and return results whose gradient is the backward pass."""

    @abstractmethod
    def detached(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the same memory, at which gradients stop."""

    @abstractmethod
    def checkpointed(self, fn: Callable[[], Any]) -> Any:
        """Return `fn()`, without keeping what its gradient needs."""

    def as_tensor(self, leaf: Any, path: str) -> Tensor:
        try:
            return self.arrays.library.as_tensor(leaf)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{path} is a {type(leaf).__name__}. A loop takes tensors, arrays, numbers and "
                "None, in lists, tuples, dicts and dataclasses. Close over anything else."
            ) from error

    def is_open(self, length: Any) -> bool:
        return False

    def converted(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    def eager_scan(self) -> Callable[[Loop], Scanned]:
        return self._plain

    def scan(self, loop: Loop, choose: Callable[[int, Footprint], LoopPlan]) -> Scanned:
        if loop.rows:
            return in_rows(self.arrays, loop, partial(self.scan, choose=choose), self.checkpointed)
        loop = steps_first(self.arrays, loop)
        length, count = _length(loop), len(loop.init)
        if length and not self.wants_plan():
            return self._plain(loop)
        body, machine, reached = self.trace(loop)
        if not length:
            ys = (self.arrays.like(body.graph.values[y], machine.device, 0) for y in body.ys)
            return Scanned(loop.init, list(map(self.arrays.zeros_like, ys)))
        variables = [reached[value] for value in body.variables]
        arguments = [*loop.init, *variables, *loop.xs, *(reached[value] for value in body.closed)]
        live = body.differentiable(i for i, each in enumerate(arguments) if each.requires_grad)
        results = self.attach(Passes(loop, length, body, machine, live, choose), arguments)
        for variable, last in zip(variables, results[count:], strict=False):
            self.arrays.put(self.detached(variable), ..., last)
        return Scanned(results[:count], results[len(body.carry) :], body.changed)

    def _plain(self, loop: Loop) -> Scanned:
        if loop.rows:
            return in_rows(self.arrays, loop, self._plain)
        loop = steps_first(self.arrays, loop)
        return unrolled(self.arrays, loop, _length(loop), self.detached)


def _length(loop: Loop) -> int:
    return len(loop.xs[0]) if loop.xs else int(loop.length or 0)

"""A recorded call of an operator, which can run on other tensors."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lowtide.backends.torch import devices


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for one of a kernel's operands among its arguments."""

    place: int


@dataclass(frozen=True)
class Write:
    """An operand that the operator changes in place, perhaps through a row of views."""

    place: int
    views: tuple["Kernel", ...] = ()


@dataclass(frozen=True)
class Kernel:
    """A pure function from operands to results, unless it `is_update`.

    Its results are the operator's new tensors, then a changed copy of each operand that is written,
    and then the generator's new state if it draws. The old state is then the last operand.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    picks: tuple[int, ...] = (0,)
    """Which leaves of what the function returns are new tensors."""
    writes: tuple[Write, ...] = ()
    is_update: bool = False
    """Whether it writes to its operands themselves, which are then the step's inputs."""
    draws_on: torch.device | None = None
    size_at: int | None = None
    """The argument that is the shape of its result."""
    into: Callable[..., torch.Tensor] | None = None
    """The same function with one more argument in front, which is the memory for its result."""
    reusable: tuple[int, ...] = ()
    """The operands that `into` may be given."""
    conditions: int = 0
    """How many of its last operands are flags, all of which must be true for it to run."""

    def run(self, operands: Sequence[Any], spent: Collection[int] = ()) -> list[Any]:
        """Return the results. The operands at the places `spent` may be overwritten."""
        if self.conditions and not all(operands[-self.conditions :]):
            return []
        if self.draws_on is None:
            return self._results(operands, spent)
        device = self.draws_on
        outer = devices.random_state(device)
        devices.set_random_state(device, operands[-1])
        try:
            return [*self._results(operands, spent), devices.random_state(device)]
        finally:
            devices.set_random_state(device, outer)

    def resized(self, shape: Sequence[int]) -> "Kernel":
        """Return the kernel that makes a result of another shape, from operands that suit it."""
        if self.size_at is None:
            return self
        args = (*self.args[: self.size_at], tuple(shape), *self.args[self.size_at + 1 :])
        return replace(self, args=args)

    def _results(self, operands: Sequence[Any], spent: Collection[int]) -> list[Any]:
        operands, changed = list(operands), []
        for write in self.writes:
            target = operands[write.place]
            if not self.is_update:
                target = target if write.place in spent else target.clone()
                changed.append(target)
            for view in write.views:
                (target,) = view.run([target])
            operands[write.place] = target
        args = [_filled(arg, operands) for arg in self.args]
        kwargs = {name: _filled(arg, operands) for name, arg in self.kwargs.items()}
        for place in self.reusable:
            if self.into and place in spent:
                return [self.into(operands[place], *args, **kwargs)]
        made = leaves_of(self.function(*args, **kwargs))
        return [*(made[pick] for pick in self.picks), *changed]


def leaves_of(result: Any) -> list[Any]:
    """List what an operator takes or returns, without the tuples and lists around it."""
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in leaves_of(item)]
    return [result]


def with_slots(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[torch.Tensor]]:
    """Return the arguments with slots in the places of their tensors, and those tensors.

    A generator is left out, since a kernel draws with the default one from the state it is given.
    """
    operands: list[torch.Tensor] = []
    template = tuple(_slotted(arg, operands) for arg in args)
    return template, {name: _slotted(arg, operands) for name, arg in kwargs.items()}, operands


def _slotted(arg: Any, operands: list[torch.Tensor]) -> Any:
    if isinstance(arg, torch.Tensor):
        operands.append(arg)
        return Slot(len(operands) - 1)
    if isinstance(arg, list | tuple) and any(isinstance(x, torch.Tensor) for x in arg):
        return _Operands(_slotted(item, operands) for item in arg)
    return None if isinstance(arg, torch.Generator) else arg


class _Operands(list[Any]):
    """A list that has slots in it."""


def _filled(arg: Any, operands: list[Any]) -> Any:
    if type(arg) is Slot:
        return operands[arg.place]
    return [_filled(item, operands) for item in arg] if type(arg) is _Operands else arg

"""A recorded call of an operator, which can run on other tensors."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lowtide.backends.torch import devices
from lowtide.runtime.templates import filled, leaves_of, slotted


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
        args = [filled(arg, operands) for arg in self.args]
        kwargs = {name: filled(arg, operands) for name, arg in self.kwargs.items()}
        for place in self.reusable:
            if self.into and place in spent:
                return [self.into(operands[place], *args, **kwargs)]
        made = leaves_of(self.function(*args, **kwargs))
        return [*(made[pick] for pick in self.picks), *changed]


def with_slots(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[torch.Tensor]]:
    """Return the arguments with slots in the places of their tensors, and those tensors.

    A generator is left out, since a kernel draws with the default one from the state it is given.
    """
    operands: list[torch.Tensor] = []

    def template(arg: Any) -> Any:
        return None if isinstance(arg, torch.Generator) else slotted(arg, operands, torch.Tensor)

    return tuple(map(template, args)), {key: template(x) for key, x in kwargs.items()}, operands

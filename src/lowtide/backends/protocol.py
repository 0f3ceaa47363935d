"""What lowtide needs from a framework."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from lowtide.graph import Graph
from lowtide.planning.schedule import Schedule

Tensor = Any
Program = Callable[[Sequence[Tensor]], Any]
"""Takes a call's tensors and returns what the user's function returns."""


@dataclass(frozen=True)
class Call:
    """The arguments of one call, split into tensors and everything else."""

    kind: Hashable
    """Equal for calls that differ at most in their tensors' sizes and contents."""
    shapes: tuple[tuple[int | None, ...], ...]
    """None for a size that is not fixed."""
    tensors: Sequence[Tensor]
    rebuild: Callable[[Sequence[Tensor]], tuple[tuple[Any, ...], dict[str, Any]]]
    """Puts other tensors in the places of `tensors`, giving (args, kwargs)."""
    symbolic: bool = False
    """Whether the call is itself being traced."""


class Variable(Protocol):
    """State that a step may change."""

    @property
    def name(self) -> str: ...

    def read(self) -> np.ndarray: ...

    def write(self, value: np.ndarray) -> None: ...


class Trace(Protocol):
    """A function, traced for one kind of call and one set of shapes.

    Stateful random operations draw from stream number `stream`; 0 is the framework's own.
    """

    @property
    def graph(self) -> Graph: ...

    def plain_peak(self) -> int | None:
        """The peak of `plain()` in bytes, if the framework's compiler knows it."""

    def plain(self, stream: int) -> Program:
        """The step as the framework would run it without lowtide."""

    def emit(self, schedule: Schedule, limit: int, stream: int) -> Program:
        """The step in the order of `schedule`. Any freedom left must stay under `limit` bytes."""

    def dtypes(self) -> set[str]:
        """The names of the types that the step computes in, such as "float32"."""

    def variables(self) -> Sequence[Variable]:
        """All the state that the step can change."""


@dataclass(frozen=True)
class Usage:
    """A reading of a device's memory, in bytes."""

    current: int
    peak: int


class Backend(Protocol):
    """A framework. Each backend is a module with these functions."""

    def compiles(self) -> bool:
        """Whether the programs that it emits go through XLA."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Split a call's arguments. NumPy arrays count as tensors."""

    def trace(self, fn: Callable[..., Any], call: Call, repeatable: bool = False) -> Trace:
        """Trace `fn`. Raises TraceError, naming the user's line, if that is impossible.

        With `repeatable`, programs of one stream draw the same numbers even if unseeded.
        """

    def any_size(self, fn: Callable[..., Any], call: Call, stream: int) -> Program:
        """The plain step, for tensors of any size where `call.shapes` has None."""

    def leaves(self, result: Any) -> list[tuple[str, np.ndarray]]:
        """The arrays in a program's result, each with its path."""

    def available(self, resident: int) -> int:
        """The bytes that a step may use in all, `resident` of which it already holds."""

    def usage(self) -> Usage | None:
        """The allocator's figures, or None if it keeps none."""

    def reset_peak(self) -> None:
        """Restart the allocator's peak from what is in use now."""

    def live_bytes(self) -> int:
        """Bytes in live tensors where `usage` is None; 0 if that is unknown too."""

    def synchronize(self) -> None:
        """Wait until the device has finished all work."""

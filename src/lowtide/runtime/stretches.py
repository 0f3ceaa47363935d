"""Runs a stretch of a schedule through a compiler, in a framework that runs kernels one by one."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from lowtide.graph import Op
from lowtide.planning.stretches import Stretch

Array = Any
Function = Callable[..., Sequence[Array]]
Apply = Callable[[Op, list[Array]], Sequence[Array]]
"""Runs or traces one operation, and overwrites none of its inputs."""


class Compiler(Protocol):
    def layout(self, array: Array) -> Hashable:
        """Return all that a compiled function takes for granted about one of its inputs."""

    def compiled(self, fn: Function, inputs: Sequence[Array], room: int) -> Function | None:
        """Compile `fn` for such inputs. None if that fails, or if it allocates more than `room`."""


@dataclass
class Fused:
    """A stretch, which is compiled when it first meets inputs of some layout."""

    stretch: Stretch
    ops: Sequence[Op]
    compiler: Compiler
    _functions: dict[Hashable, Function | None] = field(default_factory=dict)

    def run(self, values: dict[int, Array], apply: Apply) -> bool:
        """Add the stretch's results to `values`, or return False if it has to run step by step."""
        stretch, own = self.stretch, dict[int, Array]()
        if None in self._functions.values():
            return False

        def follow(indices: Iterable[int], held: dict[int, Array]) -> None:
            for op in map(self.ops.__getitem__, indices):
                given = [held[value] if value in held else values[value] for value in op.inputs]
                held.update(zip(op.outputs, apply(op, given), strict=True))

        def members(*arrays: Array) -> list[Array]:
            traced = dict(zip(stretch.inputs, arrays, strict=True))
            follow(stretch.members, traced)
            return [traced[value] for value in stretch.outputs]

        follow(stretch.ahead, own)
        inputs = [own[value] if value in own else values[value] for value in stretch.inputs]
        key = tuple(map(self.compiler.layout, inputs))
        if key not in self._functions:
            self._functions[key] = self.compiler.compiled(members, inputs, stretch.room)
        if (function := self._functions[key]) is None:
            return False
        own.update(zip(stretch.outputs, function(*inputs), strict=True))
        follow(stretch.behind, own)
        values.update((value, own[value]) for value in stretch.results)
        return True

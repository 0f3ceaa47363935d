"""Matches calls against shapes that have SymPy's symbols in them, and against guards on those.

Whatever compares an open size during a trace, or turns it into a number, leaves a guard. What was
recorded holds for all sizes that pass the guards.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lowtide.errors import TraceError
from lowtide.runtime.stencils import Filling, Formula, Stencils

LEAST = 2
"""An open size is assumed to be neither empty nor one that broadcasts."""

Expression = Any


@dataclass(frozen=True)
class Number(Formula):
    expression: Expression
    kind: type

    def __post_init__(self) -> None:
        if not _is_exact(self.expression):
            raise TraceError("it computes with a size in floating point.")

    def evaluated(self, filling: Filling) -> Any:
        return self.kind(self.expression.xreplace(filling.sizes))


@dataclass(frozen=True)
class Conditions:
    """What the sizes of a call have to meet."""

    patterns: Sequence[Sequence[int | Expression]]
    guards: Callable[[], Iterable[Expression]]
    """Lists those so far. Each may rely on the ones before it, as a division does."""
    stencils: Stencils

    def filling(self, shapes: Sequence[Sequence[Any]]) -> Filling | None:
        """Return the numbers for these shapes, or None if the recording does not hold for them."""
        if list(map(len, shapes)) != list(map(len, self.patterns)):
            return None
        numbers: dict[Expression, int] = {}
        for pattern, shape in zip(self.patterns, shapes, strict=True):
            for wanted, size in zip(pattern, shape, strict=True):
                is_open = not isinstance(wanted, int) and size >= LEAST
                if size != (numbers.setdefault(wanted, size) if is_open else wanted):
                    return None
        filling = Filling(self.stencils, numbers)
        return filling if self.hold_for(filling) else None

    def hold_for(self, filling: Filling) -> bool:
        return all(filling.value_of(Number(guard, bool)) for guard in self.guards())


def _is_exact(expression: Expression) -> bool:
    """Whether SymPy gets Python's result. It regroups sums and products, which changes rounding."""
    is_regrouped = expression.is_Add or expression.is_Mul or expression.is_Pow
    return (not is_regrouped or expression.is_integer) and all(map(_is_exact, expression.args))

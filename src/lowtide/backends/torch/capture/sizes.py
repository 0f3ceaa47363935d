"""Leaves some sizes of a trace open, as PyTorch's symbolic integers, and fills them in later.

Whatever compares such a size, or turns it into a number, leaves a guard in the shape environment.
The recording holds for all sizes that pass the guards.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from lowtide.backends.protocol import Call
from lowtide.backends.torch import private
from lowtide.backends.torch.private import FakeTensor
from lowtide.errors import TraceError
from lowtide.runtime.stencils import Filling, Formula, Stencils

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_LEAST = 2  # PyTorch assumes of an open size that it is not empty and does not broadcast


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _SYMBOLIC)


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare sizes for a shortcut. Sizes that differ leave no guard: the long way always holds."""
    return list(map(private.example_of, first)) == list(map(private.example_of, second)) and (
        tuple(first) == tuple(second)
    )


class OpenSizes:
    """The sizes for which `call.shapes` has None. Those that are equal in the call stay equal."""

    def __init__(self, call: Call) -> None:
        self._environment = private.shape_environment()
        self.fake_mode = private.fake_mode(self._environment)
        self.stencils = Stencils(_with_formulas)
        self._symbols: dict[int, Any] = {}
        self.shapes = [
            tuple(self._open(size) if fixed is None else size for fixed, size in zip(*pair))
            for pair in zip(call.shapes, _shapes(call), strict=True)
        ]
        self._patterns = [tuple(map(private.expression_of, shape)) for shape in self.shapes]

    def check_open(self) -> None:
        if all(private.expression_of(size).is_number for size in self._symbols.values()):
            raise TraceError("it needs to know all its sizes.")

    def filling(self, call: Call) -> Filling | None:
        """Return the numbers for a call, or None if what has been recorded does not hold for it."""
        numbers: dict[Any, Any] = {}
        for pattern, shape in zip(self._patterns, _shapes(call), strict=True):
            for wanted, size in zip(pattern, shape, strict=False):
                if not isinstance(wanted, int) and size >= _LEAST:
                    wanted = numbers.setdefault(wanted, sympy.Integer(size))
                if wanted != size:
                    return None
        filling = Filling(self.stencils, numbers)
        is_alike = list(map(len, self._patterns)) == list(map(len, call.shapes))
        return filling if is_alike and self.hold_for(filling) else None

    def hold_for(self, filling: Filling) -> bool:
        """Whether the numbers pass the guards, in the order in which each may rely on the last."""
        guards = private.guards_of(self._environment)
        return all(_is_exact(each) and filling.value_of(_Number(each)) for each in guards)

    def _open(self, size: int) -> Any:
        if size >= _LEAST and size not in self._symbols:
            self._symbols[size] = private.open_size(self._environment, size)
            # This guard lets indexing skip a slice without an end, as it does for a number.
            bool(self._symbols[size] <= sys.maxsize // 2)
        return self._symbols.get(size, size)


@dataclass(frozen=True)
class _Number(Formula):
    expression: Any
    kind: type = bool

    def evaluated(self, filling: Filling) -> Any:
        return self.kind(self.expression.xreplace(filling.numbers))


@dataclass(frozen=True)
class _Tensor(Formula):
    """A fake tensor."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    place: int
    """Tells it from the other tensors of its call."""

    def evaluated(self, filling: Filling) -> torch.Tensor:
        shape, strides = ([*map(filling.value_of, each)] for each in (self.shape, self.strides))
        return private.fake_tensor_with(shape, strides, self.dtype, self.device)


def _with_formulas(leaves: list[Any]) -> list[Any]:
    places: dict[int, int] = {}

    def formula(leaf: Any) -> Any:
        if isinstance(leaf, FakeTensor):
            shape, strides = (tuple(map(formula, each)) for each in (leaf.shape, leaf.stride()))
            place = places.setdefault(id(leaf), len(places))
            return _Tensor(shape, strides, leaf.dtype, leaf.device, place)
        if not is_symbolic(leaf):
            return leaf
        if not _is_exact(expression := private.expression_of(leaf)):
            raise TraceError("it computes with a size in floating point.")
        return _Number(expression, type(private.example_of(leaf)))

    return list(map(formula, leaves))


def _is_exact(expression: Any) -> bool:
    """Whether SymPy gets Python's result. It regroups sums and products, which rounds otherwise."""
    return all(each.is_integer for each in expression.atoms(sympy.Add, sympy.Mul, sympy.Pow))


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in call.tensors]

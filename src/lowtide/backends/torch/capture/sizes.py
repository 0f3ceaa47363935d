"""Leaves some sizes of a trace open, as PyTorch's symbolic integers."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

from lowtide import structure
from lowtide.backends.protocol import Call
from lowtide.backends.torch import private
from lowtide.backends.torch.arguments import sizes_of
from lowtide.errors import TraceError
from lowtide.runtime.open_sizes import LEAST, Conditions, Number
from lowtide.runtime.patches import patched
from lowtide.runtime.stencils import Filling, Formula, Stencils
from lowtide.runtime.user_code import is_caller_outside

_PREPARED = "torch", "keras", "sympy"
_one_at_a_time = threading.RLock()


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


@contextmanager
def passing_for_numbers() -> Iterator[None]:
    """Have `isinstance(size, int)` hold in the user's code, and `str(size)` leave a guard there."""

    def attribute(size: torch.SymInt, name: str) -> Any:
        is_asked_for_type = name == "__class__" and is_caller_outside(_PREPARED)
        return int if is_asked_for_type else object.__getattribute__(size, name)

    def text(original: Callable[[Any], str], size: torch.SymInt) -> str:
        return repr(int(size)) if is_caller_outside(_PREPARED) else original(size)

    # A hook for one thread would slow the trace down by a third, as attributes are read so often.
    for_all_threads = mock.patch.object(torch.SymInt, "__getattribute__", attribute)
    with _one_at_a_time, for_all_threads, patched([(torch.SymInt, "__repr__", text)]):
        yield


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare sizes for a shortcut. Sizes that differ leave no guard: the long way always holds."""
    one, other = (list(map(private.example_of, sizes)) for sizes in (first, second))
    return one == other and tuple(first) == tuple(second)


class OpenSizes:
    """The sizes for which `call.shapes` has None. Those that are equal in the call stay equal."""

    def __init__(self, call: Call) -> None:
        self._environment, self._symbols = private.shape_environment(), dict[int, Any]()
        self.fake_mode = private.fake_mode(self._environment)
        pairs = zip(call.shapes, sizes_of(call.tensors), strict=True)
        sizes = [tuple(map(self._opened, *pair)) for pair in pairs]
        patterns = [tuple(map(private.expression_of, each)) for each in sizes]
        guards = partial(private.guards_of, self._environment)
        self.conditions = Conditions(patterns, guards, Stencils(_with_formulas))
        strides = iter(sizes[len(call.tensors) :])
        self.layouts = [
            (shape, None if tensor.is_contiguous() else next(strides))
            for shape, tensor in zip(sizes, call.tensors, strict=False)
        ]
        """Each tensor's shape, and its strides unless they are the usual ones."""

    def filling(self, call: Call) -> Filling | None:
        return self.conditions.filling(sizes_of(call.tensors))

    def check_open(self) -> None:
        if all(private.expression_of(size).is_number for size in self._symbols.values()):
            raise TraceError("it needs to know all its sizes.")

    def _opened(self, fixed: int | None, size: int) -> Any:
        if fixed is not None or size < LEAST:
            return size
        if size not in self._symbols:
            self._symbols[size] = private.open_size(self._environment, size)
            # With this guard, indexing skips a slice that has no end, as it does for a number.
            bool(self._symbols[size] < sys.maxsize)
        return self._symbols[size]


@dataclass(frozen=True)
class _Fake(Formula):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    place: int
    """Tells it from the other tensors of its call."""

    def evaluated(self, filling: Filling) -> Any:
        shape, strides = ([*map(filling.value_of, each)] for each in (self.shape, self.strides))
        return private.fake_tensor_with(shape, strides, self.dtype, self.device)


class Literal(Formula):
    """The result of `torch.tensor` on data with open sizes in it."""

    def __init__(self, data: Any, like: torch.Tensor) -> None:
        self._data, self._like = data, like

    def evaluated(self, filling: Filling) -> Any:
        return self._like.new_tensor(filling.filled(self._data))


def _with_formulas(leaves: list[Any]) -> list[Any]:
    places: dict[int, int] = {}

    def formula(leaf: Any) -> Any:
        if isinstance(leaf, private.FakeTensor):
            shape, strides = structure.map_leaves(formula, (leaf.shape, leaf.stride()))
            place = places.setdefault(id(leaf), len(places))
            return _Fake(shape, strides, leaf.dtype, leaf.device, place)
        if is_symbolic(leaf):
            return Number(private.expression_of(leaf), type(private.example_of(leaf)))
        return leaf

    return list(map(formula, leaves))

"""Where a loop keeps records, such as a snapshot or one step's residuals, in numbered slots.

A store holds no tensors itself. Its contents are values that a framework's while loop carries.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from lowtide.runtime.loops.arrays import Arrays, Tensor, Tensors

Contents = Any


class Store(Protocol):
    """Slots that are written in any order."""

    def empty(self) -> Contents: ...

    def write(self, contents: Contents, slot: Tensor, record: Tensors) -> Contents: ...


class Stack(Store, Protocol):
    """A store that is only ever read at its top and written above it, so it may ignore `slot`."""

    def read(self, contents: Contents, slot: Tensor, remove: bool) -> tuple[Contents, Tensors]:
        """Return the contents and the record in `slot`. With `remove`, it is not read again."""


class Collector(Store, Protocol):
    """A store with a slot for each step."""

    def join(self, contents: Contents) -> Tensors:
        """Return one tensor for each part of a record, with all steps along its first axis."""


class ArrayStore:
    """A stack or a collector in arrays of fixed sizes, for loops that a compiler takes whole.

    It has `count` slots for records with the shapes and dtypes of `like`.
    """

    def __init__(self, arrays: Arrays, count: int, like: Sequence[Any]) -> None:
        self._arrays, self._count, self._like = arrays, count, like

    def empty(self) -> Tensors:
        return [self._arrays.slots(self._count, part) for part in self._like]

    def write(self, contents: Tensors, slot: Tensor, record: Tensors) -> Tensors:
        pairs = zip(contents, record, strict=True)
        return [self._arrays.put(array, slot, part) for array, part in pairs]

    def read(self, contents: Tensors, slot: Tensor, remove: bool) -> tuple[Tensors, Tensors]:
        return contents, [self._arrays.item(array, slot) for array in contents]

    def join(self, contents: Tensors) -> Tensors:
        return contents

"""Where a loop keeps records, such as a snapshot or one step's residuals, in numbered slots.

A store holds no tensors itself. Its contents are values that a framework's while loop carries.
"""

from collections.abc import Callable, Sequence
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


class HeldStore:
    """A stack for loops that run eagerly. It holds the very tensors that it is given."""

    def empty(self) -> dict[int, Tensors]:
        return {}

    def write(self, contents: dict[int, Tensors], slot: int, record: Tensors) -> Contents:
        contents[slot] = record
        return contents

    def read(
        self, contents: dict[int, Tensors], slot: int, remove: bool
    ) -> tuple[Contents, Tensors]:
        return contents, contents.pop(slot) if remove else contents[slot]


class Mover(Protocol):
    """Takes numbered tensors off a device and brings them back, by a schedule's actions."""

    values: dict[int, Tensor]

    def swap_out(self, value: int) -> None: ...

    def swap_in(self, value: int) -> None: ...

    def wait(self, value: int) -> None: ...


class MovedStore:
    """A stack for loops that run eagerly, off the device. Each record has a mover of its own."""

    def __init__(self, mover: Callable[[], Mover]) -> None:
        self._mover = mover

    def empty(self) -> dict[int, tuple[Mover, int]]:
        return {}

    def write(self, contents: Contents, slot: int, record: Tensors) -> Contents:
        mover = self._mover()
        mover.values.update(enumerate(record))
        self._move(mover, mover.swap_out, len(record))
        contents[slot] = mover, len(record)
        return contents

    def read(self, contents: Contents, slot: int, remove: bool) -> tuple[Contents, Tensors]:
        mover, count = contents.pop(slot) if remove else contents[slot]
        return contents, self._move(mover, mover.swap_in, count)

    def _move(self, mover: Mover, start: Callable[[int], None], count: int) -> Tensors:
        """Carry out a transfer of each tensor, and take the tensors from the mover."""
        for value in range(count):
            start(value)
            mover.wait(value)
        return [mover.values.pop(value) for value in range(count)]

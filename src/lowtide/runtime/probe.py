"""Learns a step's memory and its digest by following one eager run on a few rows."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

_ROWS = 2  # with one, code that squeezes its tensors would lose the first axis


class _Block(NamedTuple):
    """The memory behind a tensor and its views."""

    number: int
    has_rows: bool
    """Whether it may grow with the rows. What is made from weights alone does not."""


class Probe:
    """Is told of each operator that a step runs on `example`.

    Args:
        inputs: The shape and dtype of each input, for the batch that `peak` is about.
        memory_of: Gives an object that lives as long as a tensor's memory, and has `nbytes()`.
        as_numpy: Gives a tensor's values.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[tuple[int | None, ...], np.dtype[Any]]],
        memory_of: Callable[[Any], Any],
        as_numpy: Callable[[Any], np.ndarray],
    ) -> None:
        rows = inputs[0][0][0] or _ROWS
        self.example = [_example((min(rows, _ROWS), *x[1:]), dtype) for x, dtype in inputs]
        self.peak = 0
        """The most bytes that a whole batch is estimated to add."""
        self.is_opaque = False
        """Whether other rows might run code that this run has not shown."""
        self._memory_of, self._as_numpy = memory_of, as_numpy
        self._scale, self._held = rows / min(rows, _ROWS), 0
        self._blocks: dict[int, _Block] = {}
        self._count = 0
        self._constants: list[Any] = []
        self._code = xxhash.xxh3_128()

    def depends_on(self, tensors: Sequence[Any]) -> None:
        """Have the digest cover tensors that the step has not made."""
        self._constants += tensors

    def around_reading(self, read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a method that hands a tensor's values to Python."""
        self.is_opaque = True
        return read(*args, **kwargs)

    def note(
        self,
        text: str,
        operands: Sequence[Any],
        results: Sequence[Any],
        scratch: int,
        reads_values: bool,
    ) -> None:
        """Count one operator. With `reads_values`, what follows it depends on its operands."""
        given = [self._block_of(each) for each in operands]
        self.depends_on([x for x, block in zip(operands, given, strict=True) if block is None])
        has_rows = not operands or any(block and block.has_rows for block in given)
        self.is_opaque |= reads_values and has_rows
        layouts = [(tuple(each.shape), each.dtype) for each in operands]
        self._code.update(repr((text, given, layouts)).encode())
        shared = {id(self._memory_of(each)) for each in operands}
        for memory in map(self._memory_of, results):
            if id(memory) not in shared and id(memory) not in self._blocks:
                self._add(memory, has_rows)
        self.peak = max(self.peak, self._held + int(scratch * self._growth([*operands, *results])))

    def digest(self) -> str | None:
        """Return a digest of the operators and of all that they were given."""
        if self.is_opaque:
            return None
        hasher = self._code.copy()
        numbers: dict[int, int] = {}
        for tensor in self._constants:
            if id(tensor) not in numbers:
                hasher.update(self._as_numpy(tensor).tobytes())
            hasher.update(f"{numbers.setdefault(id(tensor), len(numbers))},".encode())
        return hasher.hexdigest()

    def _block_of(self, tensor: Any) -> _Block | None:
        return self._blocks.get(id(self._memory_of(tensor)))

    def _growth(self, tensors: Sequence[Any]) -> float:
        """Return how many times larger these tensors are together in a whole batch."""
        sizes = [self._memory_of(each).nbytes() for each in tensors]
        blocks = zip(sizes, map(self._block_of, tensors), strict=True)
        growing = sum(size for size, block in blocks if block and block.has_rows)
        return float(1 + (self._scale - 1) * growing / max(1, sum(sizes)))

    def _add(self, memory: Any, has_rows: bool) -> None:
        size = int(memory.nbytes() * (self._scale if has_rows else 1))
        self._blocks[id(memory)] = _Block(self._count, has_rows)
        self._count += 1
        self._held += size
        weakref.finalize(memory, _release, weakref.ref(self), id(memory), size)


def _release(held: weakref.ref[Probe], key: int, size: int) -> None:
    # A tensor that the model keeps must not keep the probe, and with it the weights, alive.
    if probe := held():
        del probe._blocks[key]
        probe._held -= size


def _example(shape: tuple[Any, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Return values that few models refuse: 1 is a valid token, length and mask."""
    if dtype.kind != "f":
        return np.ones(shape, dtype)
    return np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(dtype)

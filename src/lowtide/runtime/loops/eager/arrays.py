"""The array operations of loops, on a library that has NumPy's names.

While loops are Python's own, and so are the integers that count their trips.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtide.graph import Value
from lowtide.runtime.loops.arrays import Shape, Tensor


@dataclass(frozen=True)
class EagerArrays:
    library: Any

    def like(self, value: Value, device: Any, *leading: int) -> Tensor:
        """Return a tensor of a value's type with further axes in front, which takes no memory."""
        dtype = getattr(self.library, value.dtype)
        number = self.library.empty((), dtype=dtype, device=value.device or device)
        return self.library.broadcast_to(number, (*leading, *value.shape))

    def copy(self, tensor: Tensor) -> Tensor:
        return self.put(self.library.empty_like(tensor), ..., tensor)

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(tensor.shape)

    def while_loop(self, test: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
        while test(*state):
            state = body(*state)
        return state

    def integers(self, numbers: Any) -> Any:
        return np.asarray(numbers).tolist()

    def slots(self, count: int, like: Tensor) -> Tensor:
        return self.zeros_like(self.library.broadcast_to(like, (count, *like.shape)))

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return self.library.zeros_like(tensor)

    def fill_rows(self, number: Tensor, like: Tensor) -> Tensor:
        return self.library.broadcast_to(number, (len(like),))

    def item(self, array: Tensor, at: int) -> Tensor:
        return array[at]

    def put(self, array: Tensor, at: Any, item: Tensor) -> Tensor:
        array[at] = item
        return array

    def where(self, condition: bool, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return chosen if condition else otherwise

    def add(self, total: Tensor, gradient: Any) -> Tensor:
        total += gradient
        return total

    def sum(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        return tensor.sum(axis)

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor.mean()

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.reshape(shape)

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.library.concatenate(tensors)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.library.stack(tensors)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return list(tensor)

    def to_front(self, tensor: Tensor, axis: int) -> Tensor:
        return self.library.moveaxis(tensor, axis, 0)

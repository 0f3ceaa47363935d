"""The array operations that loops are written on."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

Tensor = Any
Tensors = list[Tensor]
Shape = tuple[int | None, ...] | None
"""It has None for a size, or is None for a rank, that is not fixed."""


class Arrays(Protocol):
    """A framework's own functions, under common names. Tensors also have Python's operators."""

    def shape(self, tensor: Tensor) -> Shape:
        """Return what is known of the tensor's shape while it is traced."""

    def while_loop(self, test: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
        """Run `body` while `test` holds, one trip at a time. Both take the parts of `state`."""

    def integers(self, numbers: Any) -> Tensor:
        """Return a number or an array as a tensor of int32."""

    def slots(self, count: int, like: Any) -> Tensor:
        """Return zeros for that many items of the type `like`."""

    def zeros_like(self, tensor: Tensor) -> Tensor: ...

    def fill_rows(self, number: Tensor, like: Tensor) -> Tensor:
        """Return a vector that holds `number` once for each row of `like`."""

    def item(self, array: Tensor, at: Tensor) -> Tensor:
        """Return `array[at]`."""

    def put(self, array: Tensor, at: Tensor, item: Tensor) -> Tensor:
        """Return the array with `item` as `array[at]`, in a way that a compiler does in place."""

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor: ...

    def add(self, total: Tensor, gradient: Any) -> Tensor:
        """Return the sum of a dense total and a gradient, which may be sparse."""

    def sum(self, tensor: Tensor, axis: int | None = None) -> Tensor: ...

    def mean(self, tensor: Tensor) -> Tensor: ...

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor: ...

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor: ...

    def stack(self, tensors: Sequence[Tensor]) -> Tensor: ...

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]: ...

    def to_front(self, tensor: Tensor, axis: int) -> Tensor:
        """Return the tensor with that axis first, and the others in their order."""

"""The contract between lowtide and a kind of model, such as Keras's.

A kind is a plain module that is listed in `kinds.py`, where mypy checks it. It lets `checkpoint`,
`microbatch`, cut points and reports see a model as a tree of layers whose calls can be wrapped.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

Layer = Any
"""A whole model or any part of one."""

Around = Callable[[Layer, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Runs in place of a layer's call. It takes the layer, that call, its args and its kwargs."""


class OptimizerState(NamedTuple):
    name: str
    size: int
    """In bytes."""


class ModelKind(Protocol):
    """A library of layers."""

    CALL: str
    """The name of the method in which a layer computes."""

    def is_layer(self, target: Any) -> bool:
        """Return whether `target` is a layer or a model of this kind."""

    def is_model(self, target: Any) -> bool:
        """Return whether `target` is a whole model of this kind."""

    def name(self, layer: Layer) -> str:
        """Return the name by which messages refer to a layer."""

    def names(self, layer: Layer) -> dict[int, str]:
        """Map the id of each descendant to the name that `cuts=` and reports give it there."""

    def is_bookkeeping(self, name: str, value: Any) -> bool:
        """Return whether a layer's attribute matters to a call only if the user's code names it."""

    def children(self, layer: Layer) -> list[Layer]:
        """List the layers that a layer holds itself."""

    def descendants(self, layer: Layer) -> list[Layer]:
        """List the layers at any depth below a layer, each once."""

    def parameter_sizes(self, layer: Layer) -> dict[int, int]:
        """Map the id of each weight of a layer and its descendants to its bytes."""

    def optimizer_state(self, model: Layer) -> OptimizerState:
        """Describe the optimizer that a model holds. Without one, the name is empty."""

    def is_outermost(self, layer: Layer) -> bool:
        """Return whether no other layer's call encloses the running call of this one."""

    def calls_wrapped(
        self, layers: Iterable[Layer], around: Around
    ) -> AbstractContextManager[None]:
        """Send this thread's calls of the layers through `around`, inside a `with` block."""

    def twin(self, layer: Layer, around: Around) -> Layer:
        """Return a layer with the same weights and attributes, whose calls go through `around`."""

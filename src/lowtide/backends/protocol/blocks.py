"""The ability to checkpoint a block inside a transformation such as jax.grad."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from lowtide.graph import Graph
from lowtide.planning.ladder import Plan
from lowtide.planning.segments import Segmenter
from lowtide.planning.slicing.pricing import Sliceable

PlanFor = Callable[[Graph], tuple[Plan, int]]
"""Returns a plan, and the bytes that it is to stay within."""


class Block(NamedTuple):
    """A block's joint graph, with its operations whole."""

    whole: Segmenter
    step: Sliceable
    sliced: Callable[[Graph], Segmenter]
    """Takes a graph that the slicing pass has made from `step`."""


class Planning(Protocol):
    """Keeps a block to its budget."""

    def form(self, capture: Callable[[], Block]) -> tuple[Segmenter, PlanFor]:
        """Choose a form of the block. `capture` is called for each choice for its loops."""


class Blocks(Protocol):
    """A framework whose gradients are transformations of traced functions."""

    def may_differentiate(self) -> bool: ...

    def checkpoint(
        self, fn: Callable[[], Any], planning: Planning | None, swap: str | None, strict: bool
    ) -> Any:
        """Return `fn()`, with a planned gradient or else one that runs all of it again.

        A plan has no second-order gradient. A `strict` one refuses it, and another gives way.
        """

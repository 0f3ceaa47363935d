"""The ability to checkpoint a block inside a transformation such as jax.grad."""

from collections.abc import Callable
from typing import Any, Protocol

from lowtide.graph import Graph
from lowtide.planning.ladder import Plan
from lowtide.planning.segments import Segmenter
from lowtide.planning.slicing.pricing import Sliceable

PlanFor = Callable[[Graph], tuple[Plan, int]]
"""Returns a plan, and the bytes that it is to stay within."""


class Planning(Protocol):
    """Keeps a block to its budget."""

    def form(
        self, whole: Segmenter, step: Sliceable, sliced: Callable[[Graph], Segmenter]
    ) -> tuple[Segmenter, PlanFor]:
        """Choose between a block as it was traced, and what `sliced` makes of a sliced graph."""


class Blocks(Protocol):
    """A framework whose gradients are transformations of traced functions."""

    def may_differentiate(self) -> bool: ...

    def checkpoint(
        self, fn: Callable[[], Any], planning: Planning | None, swap: str | None, strict: bool
    ) -> Any:
        """Return `fn()`, with a planned gradient or else one that runs all of it again.

        A plan has no second-order gradient. A `strict` one refuses it, and another gives way.
        """

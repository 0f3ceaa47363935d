"""The ability to run `scan` and `microbatch` by a plan.

A backend traces the step and describes it to `graph.loop_body`, which partitions it. Then
`runtime.loops.interpreter` follows the plan, with the backend's `Arrays`.
"""

from collections.abc import Callable
from typing import Any, Protocol

from lowtide.backends.protocol.steps import Tensor
from lowtide.planning.loops import Footprint, LoopPlan
from lowtide.runtime.loops.arrays import Arrays
from lowtide.runtime.loops.calls import Loop, Scanned
from lowtide.structure import Opened

Chooser = Callable[[int, Footprint], LoopPlan]
"""Returns the plan for a loop of that length."""


class Loops(Protocol):
    """A framework that can run a loop by a plan."""

    @property
    def arrays(self) -> Arrays: ...

    def opened(self, value: Any) -> Opened | None:
        """Take apart a container of a class that has been registered with the framework."""

    def as_tensor(self, leaf: Any, path: str) -> Tensor:
        """Convert a leaf, or raise an error that names `path` if a loop cannot carry it."""

    def is_batch(self, leaf: Any) -> bool:
        """Tell whether a leaf is data with a first axis."""

    def is_open(self, length: Any) -> bool:
        """Tell whether a length is a tensor whose value comes later, as the loop runs."""

    def converted(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return `fn` as the framework would prepare it for tracing."""

    def scan(self, loop: Loop, choose: Chooser) -> Scanned:
        """Trace the step and run the loop. Its gradient follows the plan from `choose`."""

    def eager_scan(self) -> Callable[[Loop], Scanned] | None:
        """Return a loop that runs the step's Python for each item, if that is possible here."""

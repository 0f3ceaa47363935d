"""The ability to trace a step once for inputs of many sizes."""

from collections.abc import Callable
from typing import Any, Protocol

from lowtide.backends.protocol.steps import Call, Shapes, Trace


class OpenTrace(Protocol):
    """A function that was traced with some sizes of its tensors left open.

    Its methods do not run the user's Python again. They return None if the trace does not hold for
    those sizes, as when that Python has branched on one.
    """

    def at(self, call: Call) -> Trace | None:
        """Return the trace for exactly the sizes of a call."""

    def up_to(self, shapes: Shapes) -> Trace | None:
        """Return a trace whose graph has these sizes, and whose programs take smaller ones too."""
        return None


class Varying(Protocol):
    """A framework whose traces can leave sizes open."""

    def trace(self, fn: Callable[..., Any], call: Call, xla: bool) -> OpenTrace | None:
        """Trace `fn` for any size where `call.shapes` has None. `call.tensors` are an example.

        None if the function needs to know those sizes. Nothing has then changed.
        """

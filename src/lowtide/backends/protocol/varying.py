"""The ability to trace a step once for inputs of many sizes."""

from collections.abc import Callable
from typing import Any, Protocol

from lowtide.backends.protocol.steps import Call, Trace


class OpenTrace(Protocol):
    """A function that was traced with some sizes of its tensors left open."""

    @property
    def shares_programs(self) -> bool:
        """Whether a program from one of its traces also runs on any other sizes.

        `at` then needs no more of a call than its `shapes`.
        """

    def at(self, call: Call) -> Trace | None:
        """Return the trace for a call's sizes, without running the user's Python again.

        None if it does not hold for them, as when that Python has branched on a size.
        """


class Varying(Protocol):
    """A framework whose traces can leave sizes open."""

    def trace(self, fn: Callable[..., Any], call: Call, xla: bool) -> OpenTrace | None:
        """Trace `fn` for any size where `call.shapes` has None. `call.tensors` are an example.

        None if the function needs to know those sizes. Nothing has then changed.
        """

"""What every backend provides to trace a step and to turn a plan into a function."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowtide.graph import Graph
from lowtide.graph.compilation import Compilation
from lowtide.planning.ladder import Plan
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.runtime.variables import Variable

Tensor = Any
Shapes = tuple[tuple[int | None, ...], ...]
"""One for each of some tensors, with None for a size that is not fixed."""
Program = Callable[[Sequence[Tensor]], Any]
"""Takes a call's tensors and returns what the user's function returns."""

SALVAGE = "lowtide_salvage"
"""The attribute of an error in mid-step that maps donated tensors' ids to their replacements."""

CUT = "lowtide_cut"
"""The reserved start of the names of operations and layers that mark a cut point."""


@dataclass(frozen=True)
class Call:
    """The arguments of one call, split into tensors and everything else."""

    kind: Hashable
    """Equal for calls that differ at most in their tensors' sizes and contents."""
    shapes: Shapes
    tensors: Sequence[Tensor]
    rebuild: Callable[[Sequence[Tensor]], tuple[tuple[Any, ...], dict[str, Any]]]
    """Puts other tensors in the places of `tensors`, giving (args, kwargs)."""
    symbolic: bool = False
    """Whether the call is itself being traced."""
    donated: tuple[int, ...] = ()
    """The positions of the tensors that the caller gives up."""
    has_data: bool = True
    """False if `tensors` are only shapes and dtypes."""
    is_declared_open: bool = False
    """Whether the framework itself would trace the function without the sizes that are None."""
    finish: Callable[[Any], Any] | None = None
    """Takes a program's result, updates the objects among the arguments, and returns the rest."""


class Rehearsal(NamedTuple):
    """What a run may do that learns the sizes which depend on a step's data."""

    may_slice: bool
    may_run: Callable[[Graph], bool]
    """Takes the step's graph, in which the values of unknown size take no memory."""


class Trace(Protocol):
    """A function, traced for one kind of call and one set of shapes.

    A backend subclasses this. It has to write the first three members. The others have defaults,
    which suit a framework with fixed shapes, no variables and no compiler of its own.

    Stateful random operations draw from stream number `stream`; 0 is the framework's own.
    """

    @property
    def graph(self) -> Graph:
        """The step as the planner sees it."""

    def plain(self, stream: int) -> Program:
        """Return the step as the framework would run it without lowtide."""

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        """Return the step in the plan's order. Any freedom left must stay under `limit` bytes."""

    def variables(self) -> Sequence[Variable]:
        """List all the state that the step can change."""
        return []

    def learn_sizes(self, tensors: Sequence[Tensor], rehearsal: Rehearsal) -> None:
        """Replace guessed sizes in `graph` with those that `tensors` lead to. Changes no state."""
        return

    def savepoint(self, tensors: Sequence[Tensor]) -> Callable[[], bool]:
        """Return a function that takes back a failed step on `tensors`, and says if it could."""
        return lambda: False

    def plain_peak(self) -> int | None:
        """Return the peak of `plain()` in bytes, if a compiler fixes its order. That is slow."""
        return None

    def refine(self, plan: Plan | None, limit: int) -> bool:
        """Ask the compiler about a plan, or before there is one. True if `graph` has changed."""
        return False

    def compiled(self, plan: Plan | None) -> Compilation | None:
        """Compile a plan, or the plain step, as one program for a GPU. That is slow, but only once.

        Returns None if it is not one program, or if there is no compiler to ask.
        """
        return None

    def for_swapping(self, swap: str) -> "Trace":
        """Return this trace if its plans can swap there, or else one in a slower form that can."""
        return self

    def sliceable(self) -> Sliceable | None:
        """Return the step as the slicing pass needs it. None if its operations stay whole."""
        return None

    def sliced(self, graph: Graph) -> "Trace":
        """Return this trace with a graph that the slicing pass has made from `sliceable()`."""
        raise TypeError(f"A {type(self).__name__} has nothing to slice.")


class Steps(Protocol):
    """Takes calls apart and traces them."""

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], donate: Sequence[int] = ()
    ) -> Call:
        """Split a call's arguments. NumPy arrays count as tensors. `donate` indexes `args`."""

    def trace(
        self, fn: Callable[..., Any], call: Call, repeatable: bool = False, xla: bool = False
    ) -> Trace:
        """Trace `fn`. Raises TraceError, naming the user's line, if that is impossible.

        With `repeatable`, programs of one stream draw the same numbers even if unseeded.
        With `xla`, they are compiled even by a framework that has the choice.
        """

    def any_size(
        self, fn: Callable[..., Any], call: Call, stream: int, xla: bool
    ) -> Program | None:
        """Return the plain step, for tensors of any size where `call.shapes` has None.

        None if the function needs to know those sizes.
        """

    def leaves(self, result: Any) -> list[tuple[str, np.ndarray]]:
        """Return the arrays in a program's result, each with its path."""

    def mark_cut(self, leaf: Any) -> Any:
        """Return a tensor that is being traced with a mark, which its operation in the graph keeps.

        Anything else is returned as it is.
        """

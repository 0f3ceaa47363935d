"""The ability to plan calls whose gradients are asked for later, by a tape of the user's."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from lowtide.backends.protocol.steps import Call, Program, Rehearsal, Tensor
from lowtide.graph import Graph
from lowtide.planning.schedule import Schedule
from lowtide.planning.slicing.pricing import Sliceable

Backward = Callable[[list[Any]], Any]
"""Takes the cotangents of a call's results to what `JointProgram.backward` returns for them.

None stands for no gradient.
"""
SecondRun = Callable[[Sequence[Any]], AbstractContextManager[None]]
"""Given its arguments' leaves, sets up what a block's first run saw, and undoes that afterwards."""
Traceable = Callable[[Sequence[Tensor]], tuple[Sequence[Tensor], Program]]
"""Takes a call's tensors. Returns its results, and what makes its return value from those."""


class JointProgram(Protocol):
    """The functions that run one plan for a call and its gradient."""

    saved_bytes: int
    """The size of the residuals."""

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any], list[Any]]:
        """Run the call, and return its results, what `again` needs, and the residuals.

        What `again` needs is the same for every plan.
        """

    def again(self, tensors: Sequence[Tensor], kept: list[Any], upstream: list[Any]) -> list[Any]:
        """Make the residuals a second time, without the call's effects."""

    def backward(self, tensors: Sequence[Tensor], saved: list[Any], upstream: list[Any]) -> Any:
        """Return the gradients for the cotangents `upstream`, freeing the residuals on the way."""


class JointTrace(Protocol):
    """A call, traced together with its gradient."""

    graph: Graph
    """The joint graph, with a barrier between its forward and its backward part."""
    unpack: Program
    """Makes the call's return value from the results of `forward`."""
    reusable: bool
    """False if the next call of the same kind may need another trace."""
    kept_bytes: int
    """The size of what `again` needs."""
    gradient_bytes: int
    """The size of one set of gradients for the weights."""
    most_unsummed: int
    """The most that a tape holds in gradients for the weights, however many calls there are."""
    earlier_gradients: int
    """The bytes among the graph's inputs that are gradients which earlier steps have left."""

    def serves(self) -> bool:
        """Return False once a tape watches something that the trace takes for a constant."""

    def for_cotangents(self, upstream: list[Any]) -> "JointTrace":
        """Return this trace, or one of the same call whose gradient starts from these results.

        The same results always give the same object.
        """

    def is_wanted(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether a tape watches any input or weight."""

    def arguments(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """List what the programs take: a call's tensors and all that it closes over."""

    def sliceable(self) -> Sliceable:
        """Return the joint graph as the slicing pass needs it, without the barrier."""

    def sliced(self, graph: Graph) -> "JointTrace":
        """Return this trace with a graph that the slicing pass has made from `sliceable()`."""

    def emit(self, schedule: Schedule, stream: int, swap: str | None) -> JointProgram:
        """Write a schedule of the joint graph out as functions of the framework."""

    def attach(
        self, tensors: Sequence[Tensor], results: list[Tensor], backward: Backward
    ) -> tuple[list[Tensor], bool]:
        """Put a call on the tapes.

        Returns the results to hand on, and whether the tapes will hold a new set of gradients.
        """


class OpenJoint(Protocol):
    """A call and its gradient, traced with some sizes of its tensors left open."""

    def at(self, call: Call) -> JointTrace | None:
        """Return the trace for a call's sizes, as `OpenTrace.at` does."""


class VaryingTapes(Protocol):
    """A framework whose traces of calls under a tape can leave sizes open."""

    def trace_joint(self, fn: Traceable, call: Call, usual: JointTrace) -> OpenJoint | None:
        """Do what `Varying.trace` does. `usual` is a new trace of the same call, without loops."""


class Chain(Protocol):
    """Checkpoints one call without a plan. `arguments` is (args, kwargs)."""

    def single(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        """Run the call as one block."""

    def whole(self, fn: Callable[..., Any], arguments: Any) -> Any:
        """Run the call in segments; it uses `block` and `cut` as it goes."""

    def block(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        """Run a part of the call as the next block of the current segment."""

    def cut(self) -> None:
        """End a segment."""


class Site(Protocol):
    """Where a call was traced. It is asked later, from where the call's gradient is traced."""

    def is_repeated(self) -> bool:
        """Return whether the call may run many times before this gradient runs once for each."""

    def is_in_function(self) -> bool:
        """Return whether that is because the gradient is taken outside the call's function."""

    def varies(self, tensor: Tensor) -> bool:
        """Return whether each of those runs has another value for this input."""

    def when_rounds_exceed(self, most: int, tell: Callable[[int], None]) -> None:
        """Have the program tell how often loops ran the call, if that is more than `most`."""


class Tapes(Protocol):
    """A framework in which users run the forward pass first and ask for gradients later."""

    def may_differentiate(self) -> bool:
        """Return whether a gradient of what runs now can be asked for."""

    def will_differentiate(self) -> bool:
        """Return whether such a gradient is also likely to be asked for."""

    def is_inside_block(self) -> bool:
        """Return whether this is inside a block whose two runs must match."""

    def scope(self) -> Hashable:
        """Return a key for the calls that share a device's memory: eager ones, or a graph's."""

    def device(self) -> str:
        """Name the device on which a call would run now. Each replica has its own."""

    def site(self) -> Site:
        """Return the place that is being traced now."""

    def context_key(self) -> Hashable:
        """Return a key for the framework's scopes, such as the device, that affect a call."""

    def convertible(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return `fn`, with its control flow converted if the calling code's is."""

    def is_tensor(self, value: Any) -> bool:
        """Return whether it is a dense tensor, eager or traced, and no variable."""

    def is_traced(self, leaf: Any) -> bool:
        """Return whether it is a tensor, of any sort, whose value comes when its graph runs."""

    def watched(self, call: Call) -> tuple[bool, ...]:
        """Return for each of a call's tensors whether its gradient may be asked for."""

    def trace_joint(self, fn: Traceable, call: Call, rehearsal: Rehearsal) -> JointTrace:
        """Trace a call together with its gradient. Any failure is raised as TraceError.

        `rehearsal` is as for `Trace.learn_sizes`.
        """

    def chain(self, spare: int = 0) -> Chain:
        """Return a new chain, for one call. It may keep `spare` bytes that it could make again."""

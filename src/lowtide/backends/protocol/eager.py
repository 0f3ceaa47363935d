"""The ability to plan code whose users expect its Python to run at every step."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from lowtide.backends.protocol.steps import Call, Tensor, Trace
from lowtide.structure import Opened


class Tracer(Protocol):
    """What a library of layers needs of a running trace, in which tensors have no values."""

    def generator(self, seed: Tensor) -> Any:
        """Return a generator of the framework's that is seeded with a traced integer."""

    def only_if(self, flag: Tensor) -> AbstractContextManager[None]:
        """Make a block's effects depend on a traced flag. Its results are computed in any case."""

    def scope(self, owner: Any, name: str) -> AbstractContextManager[None]:
        """Name a block's operations after a layer or an optimizer."""

    def untraced(self, fn: Callable[[], Any]) -> Any:
        """Run `fn` now and for real, as is needed to make a variable."""


class Eager(Protocol):
    """A framework without a tracing mode of its own, whose code may use any Python object.

    Every trace is then guarded, and code that cannot be traced runs as it is.
    """

    def opened(self, value: Any) -> Opened | None:
        """Take apart an object that is only data, such as a model's output or its settings."""

    def key_of(self, value: Any) -> Hashable:
        """Return what a trace takes from one of the framework's objects. None for any other."""

    def is_symbol(self, value: Any) -> bool:
        """Whether it is one of a trace's tensors, which have no values."""

    def updated_by(self, value: Any) -> list[Tensor]:
        """List the tensors that it updates, if it is an optimizer."""

    def on_accelerator(self, objects: Sequence[Any]) -> list[Tensor]:
        """List the weights among the framework's objects that are not on the CPU."""

    def count_state(self, value: Any) -> None:
        """If it is an optimizer, count its state as part of the step that is being traced."""

    def tracer(self) -> Tracer | None:
        """Return the tracer of the trace that this thread is making, if there is one."""

    def state_bytes(self, optimizer: Any) -> int:
        """Return the bytes that `count_state` counts for an optimizer on the current device."""

    def stand_in(self, like: Any, shape: Sequence[int]) -> Any:
        """Return a tensor like this one but of that shape, for a trace. It takes no memory."""

    def trace_with_gradient(self, fn: Callable[..., Any], call: Call) -> Trace:
        """Trace a forward pass and a backward pass from its results, as under a user's tape."""

    def outside_compiler(
        self,
        fn: Callable[..., Any],
        without_gradients: Callable[..., Any] | None = None,
        is_asked: bool = False,
    ) -> Callable[..., Any]:
        """Return `fn`, which is lowtide's, as a function that the framework's compiler stops at.

        Plans that are made inside it are fused if its caller is compiled, or if that `is_asked`.
        While gradients are off, `without_gradients` runs in its place, and is compiled as usual.
        """

    def is_compiler_wanted(self) -> bool:
        """Whether a plan that is made now would be fused."""

    def resumed(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the user's function under the compiler that `outside_compiler` has stopped."""

    def compiler_paused(self) -> AbstractContextManager[None]:
        """Have compiled functions run as plain Python in a block, and the plans in them fused."""

    def skip_frames(self, fn: Callable[..., Any]) -> None:
        """Keep the compiler from starting at a function that only passes its call on."""

    def unwrapped(self, module: Any) -> Any:
        """Return the module inside the wrappers for compiling and for data parallelism."""

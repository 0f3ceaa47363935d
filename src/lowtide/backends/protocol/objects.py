"""The ability to carry mutable objects, such as a Flax NNX model, through a trace that is pure."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol


class Split(NamedTuple):
    """A call's arguments, with plain values in the places of its mutable objects."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: Callable[[Sequence[Any]], Hashable]
    """Takes the call's static arguments. Returns a cache key for the objects that the function
    can reach but is not given."""
    finish: Callable[[Any], Any]
    """Takes what `run` has returned. Updates the objects, and returns the function's result."""


class PureFunction(Protocol):
    """A function that may change the objects among its arguments, in a form that does not."""

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], donate: Collection[int] = ()
    ) -> Split:
        """Take the objects apart, which changes none of them. `donate` indexes `args`."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function on copies, made from a split's arguments, and return its changes too.

        Raises UnsupportedError if it changes an object that it was not given.
        """


class Objects(Protocol):
    """A framework whose traces are pure, and whose libraries have objects that a call changes."""

    def purified(self, fn: Callable[..., Any]) -> PureFunction | None:
        """Return the pure form of `fn`. None as long as no such library is imported."""

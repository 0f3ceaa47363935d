"""Joins a call's arguments and its guards into one call of tensors, which a trace can serve."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from lowtide import structure
from lowtide.backends.protocol import Backend, Call, Steps, Tensor
from lowtide.errors import TraceError
from lowtide.models.keras import call_state, torch_tracing
from lowtide.models.taped.guards import Guards
from lowtide.models.taped.side_effects import Recording, changes_refused, record

_MOST_FAILURES = 8


class Failures:
    """The kinds of call that could not be traced.

    In an eager framework one path may fail and another not, as in training and in evaluation.
    """

    def __init__(self, backend: Backend) -> None:
        self._most = _MOST_FAILURES if backend.eager else 1
        self._kinds: set[Hashable] = set()

    def __contains__(self, call: Call) -> bool:
        return call.kind in self._kinds

    def add(self, call: Call) -> None:
        self._kinds.add(call.kind)

    @property
    def are_final(self) -> bool:
        """Whether there have been so many that no further call is tried."""
        return len(self._kinds) >= self._most


def guarded_call(steps: Steps, guards: Guards, args: Any, kwargs: Any) -> Call:
    """Make one call of the arguments, the tensors that `guards` found, and all their masks.

    Its `rebuild` gives three positional arguments: args, kwargs, and what `guards.tensors` hold.
    """
    given, outer = guards.flatten((args, kwargs))
    held, inner = structure.flatten([place.get() for place in guards.tensors])
    call = steps.bind((given, held, call_state.masks_of([*given, *held])), {})
    rebuild_leaves = call.rebuild

    def rebuild(tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        (given, held, masks), _ = rebuild_leaves(tensors)
        call_state.set_masks([*given, *held], masks)
        return (*structure.unflatten(outer, given), structure.unflatten(inner, held)), {}

    kind = call.kind, outer, inner, tuple(guards.key), call_state.context_key()
    return replace(call, kind=kind, rebuild=rebuild)


def recorded(
    fn: Callable[..., Any], guards: Guards, args: Any, kwargs: Any, held: list[Any]
) -> Recording:
    """Call `fn` with what a guarded call has rebuilt, and return all that it leaves behind."""
    before, outline = guards.flatten((args, kwargs))
    watch = partial(changes_refused, guards)

    def run() -> Any:
        tracer = guards.eager.tracer() if guards.eager else None
        with torch_tracing.traceable(tracer, watch) if tracer else nullcontext():
            result = fn(*args, **kwargs)
        if guards.eager:  # it has worked on copies, where its caller expects to see the change
            after, changed = guards.flatten((args, kwargs))
            if changed != outline or list(map(id, after)) != list(map(id, before)):
                raise TraceError("it changes a list, a dict or an object that it is given.")
        return result

    return record(run, guards, held)

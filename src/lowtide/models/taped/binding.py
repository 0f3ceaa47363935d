"""Joins a call's arguments and its guards into one call of tensors, which a trace can serve."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lowtide import structure
from lowtide.backends.protocol import Backend, Call, Steps, Tensor
from lowtide.errors import TraceError
from lowtide.models.keras import call_state, torch_tracing
from lowtide.models.taped.escapes import Unadvanced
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


class _Array:
    """A NumPy array that stays one, and so is a constant of the trace."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array.copy()
        self.key = array.shape, array.dtype, array.tobytes()

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Array) and self.key == other.key


def guarded_call(
    steps: Steps, guards: Guards, args: Any, kwargs: Any, converts_arrays: bool = False
) -> Call:
    """Make one call of the arguments, the tensors that `guards` found, and all their masks.

    Its `rebuild` gives three positional arguments: args, kwargs, and what `guards.tensors` hold.
    """
    given, outer = guards.flatten((args, kwargs))
    held, inner = structure.flatten([place.get() for place in guards.tensors])
    masks, updated, anchor = call_state.masks_of([*given, *held]), set[int](), []
    if eager := guards.eager:
        given, held = given if converts_arrays else list(map(_kept, given)), list(map(_kept, held))
        updated = {id(tensor) for each in guards.objects for tensor in eager.updated_by(each)}
        # A call's tensors say which device it is about, and it may get its batch on the CPU.
        anchor = sorted(eager.on_accelerator(guards.objects), key=lambda each: each.nbytes)[:1]
    call = steps.bind((given, held, masks, anchor), {})
    rebuild_leaves = call.rebuild

    def rebuild(tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        (given, held, masks, _), _ = rebuild_leaves(tensors)
        given, held = (
            [x.array if type(x) is _Array else x for x in each] for each in (given, held)
        )
        call_state.set_masks([*given, *held], masks)
        return (*structure.unflatten(outer, given), structure.unflatten(inner, held)), {}

    # An optimizer updates the very tensor that it was traced with.
    bound = tuple(id(each) if id(each) in updated else None for each in call.tensors)
    kind = call.kind, outer, inner, tuple(guards.key), bound, call_state.context_key()
    return replace(call, kind=kind, rebuild=rebuild)


def _kept(leaf: Any) -> Any:
    return _Array(leaf) if isinstance(leaf, np.ndarray) else leaf


def recorded(
    fn: Callable[..., Any], guards: Guards, args: Any, kwargs: Any, held: list[Any]
) -> Recording:
    """Call `fn` with what a guarded call has rebuilt, and return all that it leaves behind."""
    before, outline = guards.flatten((args, kwargs))
    tracer = guards.eager.tracer() if guards.eager else None
    if tracer and any(isinstance(each, Iterator) for each in before):
        before = [Unadvanced(each) if isinstance(each, Iterator) else each for each in before]
        args, kwargs = structure.unflatten(outline, before)
    watch = partial(changes_refused, guards)

    def run() -> Any:
        with torch_tracing.traceable(tracer, watch) if tracer else nullcontext():
            result = fn(*args, **kwargs)
        if guards.eager:  # it has worked on copies, where its caller expects to see the change
            after, changed = guards.flatten((args, kwargs))
            if changed != outline or list(map(id, after)) != list(map(id, before)):
                raise TraceError("it changes a list, a dict or an object that it is given.")
        return result

    return record(run, guards, held)

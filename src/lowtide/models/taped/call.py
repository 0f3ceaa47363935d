"""Runs a call under a tape from a plan, and leaves behind what its Python would have."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from lowtide import structure
from lowtide.backends.protocol import Backend, Call, Tensor, Traceable
from lowtide.errors import TraceError
from lowtide.models import cuts, kinds
from lowtide.models.keras.recurrent import loops_planned
from lowtide.models.taped.binding import Failures, guarded_call, recorded
from lowtide.models.taped.guards import Guards, guards_for
from lowtide.models.taped.layer_checkpoints import checkpointed_call
from lowtide.models.taped.side_effects import Recording, replay
from lowtide.notices import Silent, Warner
from lowtide.structure import Outline
from lowtide.transforms.context import is_planning, planning
from lowtide.transforms.options import Options
from lowtide.transforms.taped import TapedCalls

# A trace puts symbols in the attributes of layers, which another thread must not take for values.
_attributes_lock = threading.RLock()


class PlannedCall:
    """Traces and plans the calls of one function or layer, or else checkpoints its sub-layers.

    With `counts_resident`, the budget includes the weights and the inputs.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        counts_resident: bool,
        cut_layers: Sequence[Any] = (),
    ) -> None:
        self._backend, self._options = backend, options
        self.tapes = backend.needs(backend.tapes, "A call under a tape")
        self.calls = TapedCalls(backend, self.tapes, options, counts_resident)
        self._counts_resident, self._cuts = counts_resident, cut_layers
        self._failures = Failures(backend)
        # A plain checkpoint promises no budget, and loses only its fusion if it cannot be traced.
        self._warn = Warner() if options.saves else Silent()

    def __call__(self, fn: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
        """Return `fn(*args, **kwargs)`. `owner` is the layer that `fn` belongs to, if any."""
        tapes = self.tapes
        if is_planning():
            with cuts.marked(kinds.descendants(owner), self._cuts):
                return fn(*args, **kwargs)
        if tapes.is_inside_block() or not tapes.may_differentiate():
            return fn(*args, **kwargs)
        cause, call = None, None
        if not self._failures.are_final:
            with _attributes_lock:
                guards = guards_for(fn, (args, kwargs), tapes.is_tensor, self._backend.eager)
                call = self._bind(guards, args, kwargs)
            try:
                if any(None in shape for shape in call.shapes):
                    cause = "a size, such as the batch's, is not fixed in this graph."
                elif call not in self._failures:
                    # In an eager framework the tensors say which device the budget is about.
                    is_eager = self._backend.eager is not None
                    with self._backend.device.placed(call) if is_eager else nullcontext():
                        recording = self.calls(self._traceable(fn, guards, call), call)
                    if recording is None:  # no tape wants the gradient
                        return fn(*args, **kwargs)
                    with _attributes_lock:
                        return replay(recording, guards)
            except TraceError as error:
                cause = str(error)
        # A plain mistake in the user's code shows here, before anything is blamed on tracing.
        result = checkpointed_call(tapes, fn, args, kwargs, owner, self._spare(owner))
        if call and cause and tapes.will_differentiate():
            if not call.symbolic:
                self._failures.add(call)
            self._warn(
                "untraceable",
                f"this call cannot be planned: {cause}\nIt is checkpointed by its sub-layers "
                "instead, which saves memory, but the budget is not guaranteed.",
            )
        return result

    def _spare(self, owner: Any) -> int:
        """Return what a call without a plan may keep: half of what its gradients leave."""
        weights = sum(kinds.kind_of(owner).parameter_sizes(owner).values()) if owner else 0
        budget = self._options.budget
        if budget.kind == "bytes":
            room = int(budget.amount) - (weights if self._counts_resident else 0)
        else:
            room = self._backend.device.available(0) if budget.kind == "auto" else 0
        return max(0, room - weights) // 2

    def _bind(self, guards: Guards, args: Any, kwargs: Any) -> Call:
        call = guarded_call(self._backend.steps, guards, args, kwargs)
        kind = call.kind, self.tapes.watched(call), call.symbolic, self.tapes.context_key()
        return replace(call, kind=kind)

    def _traceable(self, fn: Callable[..., Any], guards: Guards, call: Call) -> Traceable:
        """Return `fn` as a function of the call's tensors that leaves Python's state alone."""

        def traced(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
            with (
                _attributes_lock,
                planning(),
                cuts.marked(guards.layers, self._cuts),
                loops_planned(),
            ):
                recording = recorded(fn, guards, *call.rebuild(tensors)[0])
            return self._packed(*guards.flatten(recording))

        return traced

    def _packed(
        self, leaves: list[Any], outline: Outline
    ) -> tuple[Sequence[Tensor], Callable[[Any], Recording]]:
        """Return a recording's traced tensors, and a function that puts values in their places."""
        traced = {id(leaf): leaf for leaf in leaves if self.tapes.is_traced(leaf)}
        packed: Call = self._backend.steps.bind((list(traced.values()),), {})

        def unpack(tensors: Sequence[Tensor]) -> Any:
            (values,), _ = packed.rebuild(tensors)
            by_id = dict(zip(traced, values, strict=True))
            return structure.unflatten(outline, (by_id.get(id(leaf), leaf) for leaf in leaves))

        return packed.tensors, unpack

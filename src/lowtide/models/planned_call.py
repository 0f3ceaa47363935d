"""Runs a Keras call under a tape from a plan, and leaves behind what the Python would have."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from lowtide import backends, structure
from lowtide.backends.protocol import Call, Tensor, Traceable
from lowtide.errors import TraceError
from lowtide.models import cuts, scene, segments
from lowtide.models.surroundings import Place, Surroundings, is_tensor, survey
from lowtide.notices import Warner
from lowtide.structure import Outline
from lowtide.transforms.options import Options
from lowtide.transforms.taped import TapedCalls
from lowtide.transforms.tracing import is_planning, planning


@dataclass(frozen=True)
class _Outcome:
    """All that a call returns or leaves behind."""

    result: Any
    masks: list[Any]
    losses: dict[int, list[Any]]
    """By index into the surrounding layers."""
    attributes: dict[tuple[int, str], Any]
    """By index into the surrounding namespaces, and name."""


class PlannedCall:
    """With `whole`, the budget includes the weights and the inputs."""

    def __init__(self, options: Options, whole: bool, cut_names: Sequence[str] = ()) -> None:
        self._backend, self._tapes = backends.load("tensorflow"), backends.tapes()
        self.calls = TapedCalls(self._backend, self._tapes, options, whole)
        self._cut_names = cut_names
        self._untraceable = False
        self._warn = Warner()

    def __call__(self, fn: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
        """`owner` is the layer that `fn` belongs to, if any."""
        tapes = self._tapes
        if is_planning() and owner is not None:
            with cuts.marked(scene.sublayers(owner, recursive=True), self._cut_names):
                return fn(*args, **kwargs)
        if is_planning() or tapes.is_running_again() or not tapes.may_differentiate():
            return fn(*args, **kwargs)
        cause = None
        if not self._untraceable:
            around = survey(fn, (args, kwargs))
            call, outline = self._bind(around, args, kwargs)
            try:
                if not any(None in shape for shape in call.shapes):
                    outcome = self.calls(self._traceable(fn, around, call, outline), call)
                    return (
                        fn(*args, **kwargs) if outcome is None else _leave_behind(outcome, around)
                    )
                cause = "a size, such as the batch's, is not fixed in this graph."
            except TraceError as error:
                cause = str(error)
        # A plain mistake in the user's code shows here, before anything is blamed on tracing.
        result = segments.checkpointed_call(fn, owner, args, kwargs, split=True)
        if cause and tapes.will_differentiate():
            self._untraceable = not call.symbolic
            self._warn(
                "untraceable",
                f"this call cannot be planned: {cause}\nIt is checkpointed by its sub-layers "
                "instead, which saves memory, but the budget is not guaranteed.",
            )
        return result

    def _bind(self, around: Surroundings, args: Any, kwargs: Any) -> tuple[Call, Outline]:
        leaves, outline = structure.flatten((args, kwargs, [p.get() for p in around.tensors]))
        call = self._backend.bind((leaves, [scene.mask_of(leaf) for leaf in leaves]), {})
        kind = call.kind, outline, tuple(around.key), scene.context_key(), self._tapes.watched(call)
        return replace(call, kind=(*kind, call.symbolic)), outline

    def _traceable(
        self, fn: Callable[..., Any], around: Surroundings, call: Call, outline: Outline
    ) -> Traceable:
        def traced(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
            (leaves, masks), _ = call.rebuild(tensors)
            for leaf, mask in zip(leaves, masks, strict=True):
                scene.set_mask(leaf, mask)
            args, kwargs, values = structure.unflatten(outline, leaves)
            with planning(), cuts.marked(around.layers, self._cut_names):
                outcome = _run_and_undo(lambda: fn(*args, **kwargs), around, values)
            return self._packed(outcome)

        return traced

    def _packed(self, outcome: _Outcome) -> tuple[Sequence[Tensor], Callable[[Any], _Outcome]]:
        leaves, outline = structure.flatten(outcome)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if self._tapes.is_traced(leaf)}
        packed: Call = self._backend.bind((arrays,), {})

        def unpack(tensors: Sequence[Tensor]) -> Any:
            (made,), _ = packed.rebuild(tensors)
            return structure.unflatten(outline, (made.get(*pair) for pair in enumerate(leaves)))

        return packed.tensors, unpack


def _run_and_undo(run: Callable[[], Any], around: Surroundings, values: list[Any]) -> _Outcome:
    """Run with symbolic `values` in the places that hold tensors, then take all symbols out."""
    slots = [scene.losses_slot(layer) for layer in around.layers]
    with ExitStack() as stack:
        for place, value in zip(around.tensors, values, strict=True):
            stack.callback(place.set, place.get())
            place.set(value)
        before = [dict(namespace) for namespace in around.namespaces]
        earlier = [list(getattr(*slot)) for slot in slots]
        try:
            result = run()
        finally:
            attributes = _take_new_tensors(around.namespaces, before)
            losses = {}
            for index, (slot, old) in enumerate(zip(slots, earlier, strict=True)):
                known = set(map(id, old))
                if added := [loss for loss in getattr(*slot) if id(loss) not in known]:
                    losses[index] = added
                scene.replace_losses(slot, old)
    masks = [scene.mask_of(leaf) for leaf in structure.flatten(result)[0]]
    return _Outcome(result, masks, losses, attributes)


def _take_new_tensors(
    namespaces: list[dict[str, Any]], before: list[dict[str, Any]]
) -> dict[tuple[int, str], Any]:
    """Attributes that the call has set to tensors, such as attention scores kept for a plot."""
    taken = {}
    for index, (namespace, old) in enumerate(zip(namespaces, before, strict=True)):
        for name, value in list(namespace.items()):
            if value is not old.get(name) and any(map(is_tensor, structure.flatten(value)[0])):
                taken[index, name] = value
                namespace[name] = old.get(name)
    return taken


def _leave_behind(outcome: _Outcome, around: Surroundings) -> Any:
    for leaf, mask in zip(structure.flatten(outcome.result)[0], outcome.masks, strict=True):
        scene.set_mask(leaf, mask)
    for index, added in outcome.losses.items():
        getattr(*scene.losses_slot(around.layers[index])).extend(added)
    for (index, name), value in outcome.attributes.items():
        Place(around.namespaces[index], name).set(value)
    return outcome.result
